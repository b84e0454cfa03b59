//! Attention over the paged cache, by [`Warps`] where tensor cores serve and else by [`Teams`].
//!
//! A token's own key and value come from its expressions, not from the cache. So a lone token needs no launch to store
//! them first, and its blocks fetch cached keys and values before the wait.

use tilewright_graph::{DType, Expr, PagedAttention, Result, UnaryOp};
use tilewright_kernel::{Array, Usage, Val};

use super::teams::Teams;
use super::warps::Warps;
use crate::kernels::loader::{Loader, vector_width};
use crate::kernels::{Frame, Recipe, Site, Sizes};

pub fn build(site: &Site, attention: &PagedAttention) -> Result<Vec<Recipe>> {
    let (limit, dim) = (16 / attention.k.dtype().size(), attention.pool_shape.dim);
    let vector =
        [&attention.q, &attention.k, &attention.v].map(|expr| vector_width(expr, limit)).into_iter().min().unwrap_or(1);
    let teams = Teams::new(site, attention.q.rows(), [dim, dim], vector, None, attention.output)?;
    let layout = Layout { attention, teams, stores_own: attention.q.dims[0] == 1 };
    let store =
        (!layout.stores_own).then(|| site.kernel("paged_store", teams.threads, Sizes::Fixed, |f| layout.store(f)));
    let attend = || site.kernel("paged_attention", teams.threads, Sizes::Fixed, |f| layout.attend(f));
    let rest =
        Warps::new(site, layout).map_or_else(|| [Some(attend()), teams.join_splits(site)], |warps| warps.build(site));
    [store].into_iter().chain(rest).flatten().collect()
}

#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub attention: &'a PagedAttention,
    pub teams: Teams,
    pub stores_own: bool,
}

/// One token's view of one cached head, from one thread.
#[derive(Clone, Copy)]
pub struct Cache<'k> {
    pub pool: Array<'k>,
    pub tables: Array<'k>,
    pub pages: Val<'k>,
    pub table: Val<'k>,
    pub head: Val<'k>,
    pub position: Val<'k>,
    /// False for padding.
    pub is_real: Val<'k>,
}

impl Layout<'_> {
    fn column<'k>(&self, f: &Frame<'k>) -> (Val<'k>, Val<'k>) {
        self.teams.column(f, self.attention.pool_shape.dim)
    }

    /// The thread's part of one row of q, k or v.
    fn head_of<'k>(&self, f: &Frame<'k>, expr: &Expr, row: Val<'k>) -> Vec<Val<'k>> {
        Loader::new(f, expr).row(row).reduced(self.teams.team(f)).at(self.column(f).0, self.teams.vector)
    }

    /// The pool's first use in a kernel decides its usage; this is that of one that attends.
    pub fn cache<'k>(&self, f: &Frame<'k>, token: Val<'k>, head: Val<'k>) -> Cache<'k> {
        let (a, usage) =
            (self.attention, Usage { written: self.stores_own, settled: self.stores_own, streamed: false });
        let [sequences, pages] = a.table_shape.map(|size| f.variable_size(size));
        let (sequence, position) = (f.input(a.sequences).get(token), f.input(a.positions).get(token));
        Cache {
            pool: f.input_as(a.pool, |_| usage),
            tables: f.input(a.tables),
            pages: f.variable_size(a.pool_shape.pages),
            table: sequence * pages,
            head,
            position,
            is_real: sequence.lt(sequences) & position.lt(pages * a.pool_shape.page_size as u32),
        }
    }

    /// The positions that a token reads from the cache.
    pub fn seen<'k>(&self, f: &Frame<'k>, cache: &Cache<'k>) -> [Val<'k>; 2] {
        let own = cache.is_real.select(cache.position, 0);
        let reach = self.attention.scoring.window.map(|window| u32::try_from(window - 1).unwrap_or(u32::MAX));
        let end = if self.stores_own { own } else { cache.is_real.select(own + 1, 0) };
        [reach.map_or(f.k.uint(0), |reach| own.max(reach) - reach), end]
    }

    /// A product, scaled and capped.
    pub fn score<'k>(&self, product: Val<'k>) -> Val<'k> {
        let scoring = self.attention.scoring;
        let (scale, cap) = (f32::from_bits(scoring.scale_bits), scoring.soft_cap_bits.map(f32::from_bits));
        cap.map_or_else(|| product * scale, |cap| (product * (scale / cap)).unary(UnaryOp::Tanh) * cap)
    }

    /// Where the key and the value at `position` are, if `live`.
    pub fn locate<'k>(&self, cache: &Cache<'k>, position: Val<'k>, live: Val<'k>) -> [Val<'k>; 2] {
        let shape = self.attention.pool_shape;
        let (page_size, value_offset) = (shape.page_size as u32, shape.value_offset() as u32);
        let page = cache.tables.load(cache.table + position / page_size, 1, Some(live))[0].min(cache.pages - 1);
        let slot = cache.head * page_size + position % page_size;
        let key = page * (2 * value_offset) + slot * shape.dim as u32;
        [key, key + value_offset]
    }

    fn store_own<'k>(&self, f: &Frame<'k>, cache: &Cache<'k>, key: &[Val<'k>], value: &[Val<'k>], live: Val<'k>) {
        let live = live & cache.is_real & self.column(f).1;
        for (at, values) in self.locate(cache, cache.position, live).into_iter().zip([key, value]) {
            cache.pool.store(at + self.column(f).0, values, Some(live));
        }
    }

    /// Has the block's first team store a lone token's key and value for one head, if `live`.
    pub fn store_lone<'k>(&self, f: &Frame<'k>, head: Val<'k>, live: Val<'k>) {
        let ([key, value], cache) = (
            [&self.attention.k, &self.attention.v].map(|expr| self.head_of(f, expr, head)),
            self.cache(f, f.k.uint(0), head),
        );
        self.store_own(f, &cache, &key, &value, live & f.k.thread().lt(self.teams.lanes));
    }

    /// Stores every token's keys and values, a team to a head.
    fn store(&self, f: &Frame) -> usize {
        let (k, a, teams) = (f.k, self.attention, f.k.threads() / self.teams.lanes);
        let (index, rows, heads) =
            (k.block() * teams + k.thread() / self.teams.lanes, f.variable_size(a.k.rows()), a.pool_shape.heads as u32);
        let row = index.min(rows - 1);
        k.wait();
        f.input_as(a.pool, |_| Usage::WRITE);
        let cache = self.cache(f, row / heads, row % heads);
        self.store_own(f, &cache, &self.head_of(f, &a.k, row), &self.head_of(f, &a.v, row), index.lt(rows));
        a.k.rows().div_ceil(teams as usize)
    }

    fn attend<'k>(&self, f: &Frame<'k>) -> usize {
        let (k, a, teams) = (f.k, self.attention, self.teams);
        let (heads, kv_heads) = (a.q.dims[1] as u32, a.pool_shape.heads as u32);
        let (row, split) = (k.block() / teams.splits, k.block() % teams.splits);
        let (token, kv_head) = (row / heads, row % heads / (heads / kv_heads));
        k.wait();
        let (cache, q) = (self.cache(f, token, kv_head), self.head_of(f, &a.q, row));
        let [own_key, own_value] = [&a.k, &a.v].map(|expr| self.head_of(f, expr, token * kv_heads + kv_head));
        let score = |key: &[Val<'k>]| self.score(teams.dot(f, &q, key));
        // Every team starts from a lone token's own score; one team counts it.
        let is_first = split.equals(0) & k.thread().lt(teams.lanes) & k.constant(DType::Bool, self.stores_own.into());
        let own = [k.float(1.0)].into_iter().chain(own_value.iter().copied());
        let own = own.map(|value| (is_first & cache.is_real).select(value, 0.0));
        let top = if self.stores_own { cache.is_real.select(score(&own_key), 0.0) } else { k.float(f32::MIN) };

        let fetch = |position, live| {
            let load = |at| cache.pool.load(at + self.column(f).0, teams.vector, Some(live));
            self.locate(&cache, position, live).map(load)
        };
        teams.attend(f, (row, split), [top].into_iter().chain(own).collect(), self.seen(f, &cache), fetch, |key, _| {
            score(key)
        });
        if self.stores_own {
            self.store_own(f, &cache, &own_key, &own_value, is_first & (row % (heads / kv_heads)).equals(0));
        }
        a.q.rows() * teams.splits as usize
    }
}
