//! Attention over whole tensors of keys and values: what its kernels share, and the one that takes a query at a time.

use tilewright_graph::{Attention, DType, Result, Term, TermOp, UnaryOp};
use tilewright_kernel::{Usage, Val};

use super::teams::{Order, Teams};
use crate::kernels::frame::Region;
use crate::kernels::loader::{Loader, vector_width};
use crate::kernels::tiles::operand::{Operand, Piece};
use crate::kernels::{Frame, Recipe, Site, Sizes};

pub struct Dense<'a> {
    pub work: &'a Attention,
    /// Queries, keys and values as the operands of their products; the values' depth is the keys.
    pub operands: [Operand; 3],
    /// Heads of queries over the whole batch, and how many share a head of keys.
    pub heads: usize,
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    /// The sizes of a key and of a value.
    pub dims: [usize; 2],
}

/// The scoring's numbers, in a kernel.
#[derive(Clone, Copy)]
pub struct Scores<'k> {
    pub queries: Val<'k>,
    pub keys: Val<'k>,
    pub group: Val<'k>,
    pub scale: Val<'k>,
    cap: Option<Val<'k>>,
    /// The positions that queries have: as many as they, or one that all share.
    positions: Val<'k>,
    /// How far a query sees back, and ahead, counting its own position.
    reach: [Val<'k>; 2],
}

impl<'k> Scores<'k> {
    /// The keys that a query sees, as [`tilewright_graph::Scoring::visible`] has them.
    pub fn visible(&self, query: Val<'k>) -> [Val<'k>; 2] {
        let less = |a: Val<'k>, b: Val<'k>| a.max(b) - b;
        let query = query.min(self.positions - 1);
        let end = less(query + self.keys + self.reach[1], self.positions).min(self.keys);
        [less(query + self.keys + 1, self.positions + self.reach[0]).min(end), end]
    }

    /// A product, scaled and capped.
    pub fn of(&self, product: Val<'k>) -> Val<'k> {
        self.cap.map_or(product * self.scale, |cap| (product * (self.scale / cap)).unary(UnaryOp::Tanh) * cap)
    }
}

impl<'a> Dense<'a> {
    pub fn new(work: &'a Attention) -> Self {
        let (mut q, mut group) = (work.q.clone(), work.q.dims[1] / work.k.dims[1]);
        // Lone queries that share keys count as the queries of one head, so that those keys are read once.
        if let (1, [Term { op: TermOp::Load { view, .. }, .. }]) = (q.dims[2], &mut q.terms[..]) {
            (q.dims[1], q.dims[2]) = (work.k.dims[1], group);
            (view.strides[1], view.strides[2], group) = (view.strides[1] * group, view.strides[1], 1);
        }
        let [q, k, v] =
            [&q, &work.k, &work.v].map(|expr| Operand::of(expr).expect("attention's operands are plain loads"));
        let (queries, keys, dims) = (q.rows.size, k.rows.size, [q.depth.size, v.depth.size]);
        Dense { work, operands: [q, k, v.swapped()], heads: work.q.rows() / queries, group, queries, keys, dims }
    }

    pub fn dtype(&self) -> DType {
        self.work.q.dtype()
    }

    pub fn scores<'k>(&self, f: &Frame<'k>) -> Scores<'k> {
        let (scoring, float) = (self.work.scoring, |bits| f.k.argument(DType::F32, bits));
        let window = scoring.window.unwrap_or(usize::MAX).min(self.queries + self.keys);
        Scores {
            queries: f.variable_size(self.queries),
            positions: f.variable_size(self.work.q.dims[2]),
            keys: f.variable_size(self.keys),
            group: f.size(self.group),
            scale: float(scoring.scale_bits),
            cap: scoring.soft_cap_bits.map(float),
            reach: [window, if scoring.causal { 1 } else { window }].map(|size| f.variable_size(size)),
        }
    }

    pub fn teams(&self, site: &Site) -> Result<Teams> {
        let limit = 16 / self.dtype().size();
        let vector = vector_width(&self.work.k, limit).min(vector_width(&self.work.v, limit));
        let mut teams = Teams::new(site, self.work.q.rows(), self.dims, vector, Some(self.keys), self.dtype())?;
        teams.order = self.order();
        Ok(teams)
    }

    pub fn order(&self) -> Order {
        Order(self.work.joins_heads.then(|| [self.work.q.dims[1], self.queries]))
    }

    pub fn by_teams(&self, site: &Site) -> Result<Vec<Recipe>> {
        let teams = self.teams(site)?;
        let attend = site.kernel("attention", teams.threads, Sizes::Variable, |f| {
            f.k.wait();
            self.attend(f, teams, f.k.block() / teams.splits, f.k.block() % teams.splits);
            self.work.q.rows() * teams.splits as usize
        });
        [Some(attend), teams.join_splits(site)].into_iter().flatten().collect()
    }

    /// Redoes the queries that tensor cores have flagged. Each head has `per_head` runs of sixteen queries, each with a
    /// flag for each split.
    pub fn repair(&self, site: &Site, flags: Region, per_head: usize, splits: u32) -> Result<Recipe> {
        let teams = self.teams(site)?.with_splits(1);
        site.kernel("attention_repair", teams.threads, Sizes::Variable, |f| {
            let (k, count, flags) = (f.k, self.heads * per_head, f.region(flags, DType::U32, Usage::READ));
            let (blocks, per_head, queries) = (
                count.min(4 * site.capabilities.processors as usize),
                f.variable_size(per_head),
                f.variable_size(self.queries),
            );
            k.wait();
            k.repeat(k.block(), f.variable_size(count), f.variable_size(blocks), |index| {
                let first = index % per_head * 16;
                let any = flags.load(index * splits, splits, None).into_iter().fold(k.uint(0), |any, flag| any | flag);
                k.repeat(first, (first + any * 16).min(queries), 1, |query| {
                    self.attend(f, teams, index / per_head * queries + query, k.uint(0));
                    k.barrier();
                });
            });
            blocks
        })
    }

    fn attend<'k>(&self, f: &Frame<'k>, teams: Teams, row: Val<'k>, split: Val<'k>) {
        let (k, scores, work) = (f.k, self.scores(f), self.work);
        let (q, mask) = (Loader::new(f, &work.q), work.mask.as_ref().map(|mask| Loader::new(f, mask)));
        let (columns, mask) = (self.dims.map(|dim| teams.column(f, dim).0), mask.as_ref().map(|mask| mask.row(row)));
        let q = q.row(row).at(columns[0], teams.vector);
        let cached = [self.operands[1].clone(), self.operands[2].clone().swapped()];
        let readers = cached.each_ref().map(|operand| operand.reader(f, row / scores.queries / scores.group));
        let fetch = |position: Val<'k>, live| {
            [0, 1].map(|i| {
                let run = if cached[i].is_transposed() { 1 } else { teams.vector };
                let pieces = (0..teams.vector)
                    .step_by(run as usize)
                    .map(|more| cached[i].as_stored(position, columns[i] + more));
                pieces
                    .flat_map(|(line, along)| {
                        readers[i].floats((k.uint(0), k.uint(0)), Piece { line, along, live }, run)
                    })
                    .collect()
            })
        };
        let score = |key: &[Val<'k>], position: Val<'k>| {
            mask.iter().fold(scores.of(teams.dot(f, &q, key)), |score, mask| {
                score + mask.at(position.min(scores.keys - 1), 1)[0]
            })
        };
        let start =
            [f32::MIN].into_iter().chain(vec![0.0; 1 + teams.vector as usize]).map(|value| k.float(value)).collect();
        teams.attend(f, (row, split), start, scores.visible(row % scores.queries), fetch, score);
    }
}
