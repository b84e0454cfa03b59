//! Scatters without atomics: each element of the output collects its own updates.
//!
//! A few updates are all looked at. More are first sorted by index, and an element finds its range by bisection. So
//! that a range of any length takes few steps, long lists also get a tree of partial folds, each level a 32nd of the
//! one below. Half floats round after every sum and product, so theirs are always joined one by one.

use tilewright_graph::{DType, Expr, ReduceOp, Result, Scatter};
use tilewright_kernel::{Usage, Val};

use super::index::{Divisor, permuted};
use super::loader::{Loader, vector_width};
use super::number::{Accumulator, Elements, Number};
use super::sort::{self, bisect};
use super::{Frame, Recipe, Site, Sizes};

const THREADS: u32 = 256;
/// The most updates to a line that are not sorted, and the most that get no tree.
const MAX_UNSORTED: usize = 16;
const MAX_FLAT: usize = 256;
const FAN: u32 = 32;

struct Layout {
    join: Option<ReduceOp>,
    /// Over `[outer, n, inner]`, and `[outer, m, inner]` twice.
    base: Expr,
    indices: Expr,
    updates: Expr,
    /// Whether a row's columns share their index, so that they are sorted once and a thread can take several.
    is_shared: bool,
    vector: u32,
    /// Where the sorted entries start in scratch, in words.
    sorted: Option<usize>,
    /// For each level above the updates, its first element in scratch and its length.
    levels: Vec<[usize; 2]>,
    scratch_len: usize,
}

pub fn build(site: &Site, scatter: &Scatter) -> Result<Vec<Recipe>> {
    let [base, indices, updates] = [&scatter.base, &scatter.indices, &scatter.updates].map(|e| permuted(e, &[0, 1, 2]));
    let (dtype, count, is_shared) = (base.dtype(), updates.dims[1], indices.uniform_terms()[indices.result()]);
    let vector = if is_shared { vector_width(&base, (16 / dtype.size()).min(8)) } else { 1 };
    let (mut recipes, mut sorted, mut scratch_len) = (Vec::new(), None, 0);
    if count > MAX_UNSORTED {
        let entries = sort::into_scratch(site, &permuted(&indices, if is_shared { &[0, 1] } else { &[0, 2, 1] }))?;
        (recipes, sorted, scratch_len) = (entries.recipes, Some(entries.start), entries.scratch_len);
    }
    let rounds = |op| dtype.is_float() && dtype != DType::F32 && matches!(op, ReduceOp::Sum | ReduceOp::Product);
    let (mut levels, mut len) = (Vec::new(), count);
    while count > MAX_FLAT && len > 2 * FAN as usize && scatter.join.is_some_and(|op| !rounds(op)) {
        len /= FAN as usize;
        let start = scratch_len.next_multiple_of(16);
        levels.push([start / dtype.words(), len]);
        scratch_len = start + base.dims[0] * len * base.width() * dtype.words();
    }
    let layout = Layout { join: scatter.join, base, indices, updates, is_shared, vector, sorted, levels, scratch_len };
    for level in 0..layout.levels.len() {
        recipes.push(site.kernel("scatter_level", THREADS, Sizes::Variable, |f| layout.fold_level(f, level))?);
    }
    recipes.push(site.kernel("scatter", THREADS, Sizes::Variable, |f| layout.collect(f))?);
    Ok(recipes)
}

/// One thread's columns of `[outer, len, inner]`.
struct Line<'f, 'k> {
    layout: &'f Layout,
    f: &'f Frame<'k>,
    updates: Loader<'f, 'k>,
    usage: Usage,
    outer: Val<'k>,
    along: Val<'k>,
    column: Val<'k>,
    /// The first element's position, and whether it is this thread's to store.
    position: Val<'k>,
    live: Val<'k>,
    /// The updates to each line.
    count: Val<'k>,
    blocks: usize,
}

impl Layout {
    fn line<'f, 'k>(&'f self, f: &'f Frame<'k>, len: usize, usage: Usage) -> Line<'f, 'k> {
        let pieces = self.base.dims[0] * len * self.base.width() / self.vector as usize;
        let (piece, all) = (f.k.block() * THREADS + f.k.thread(), f.variable_size(pieces));
        let position = piece.min(all - 1) * self.vector;
        let (row, column) = Divisor::new(f, self.base.width()).split(position);
        let (outer, along) = Divisor::new(f, len).split(row);
        let (updates, count) = (Loader::new(f, &self.updates), f.variable_size(self.updates.dims[1]));
        let (live, blocks) = (piece.lt(all), pieces.div_ceil(THREADS as usize));
        Line { layout: self, f, updates, usage, outer, along, column, position, live, count, blocks }
    }

    /// Fills `levels[level]` from what lies below it.
    fn fold_level(&self, f: &Frame, level: usize) -> usize {
        let ([start, len], op) = (self.levels[level], self.join.expect("only joins have levels"));
        let line = self.line(f, len, Usage::WRITE);
        let identity = Number::identity(f.k, op, self.base.dtype().computed());
        f.k.wait();
        let sums: Vec<_> = (0..self.vector).map(|_| Accumulator::new(identity)).collect();
        f.k.repeat(line.along * FAN, line.along * FAN + FAN, 8, |first| {
            let items: Vec<_> = (0..8).map(|i| line.item(level, first + i)).collect();
            for (i, sum) in sums.iter().enumerate() {
                let values: Vec<_> = items.iter().map(|item| item[i]).collect();
                sum.set(sum.get().binary(op.join(), Number::fold(op, &values)));
            }
        });
        let values: Vec<_> = sums.iter().map(Accumulator::get).collect();
        line.tree().store(f.variable_size(start) + line.position, &values, Some(line.live));
        line.blocks
    }

    fn collect<'k>(&self, f: &Frame<'k>) -> usize {
        let (k, dtype, line) = (f.k, self.base.dtype(), self.line(f, self.base.dims[1], Usage::READ));
        let (base, out) = (Loader::new(f, &self.base), Elements::output(f, 0, dtype));
        k.wait();
        let first = base.row(line.outer * f.size(self.base.dims[1]) + line.along);
        let values: Vec<_> = first.numbers(line.column, self.vector, &[]).into_iter().map(Accumulator::new).collect();
        let apply = |updates: Vec<Number<'k>>| {
            for (value, update) in values.iter().zip(updates) {
                value.set(self.join.map_or(update, |op| value.get().binary(op.join(), update).cast(dtype)));
            }
        };
        if self.sorted.is_none() {
            let indices = Loader::new(f, &self.indices);
            k.repeat(0, line.count, 1, |at| {
                let index = indices.row(line.outer * line.count + at).at(line.column, 1)[0];
                k.when(index.equals(line.along), || apply(line.update(at)));
            });
        } else {
            let below = |start, index: Val<'k>| {
                bisect(f, [start, line.count], self.updates.dims[1], |at, live| line.entry(at, 0, live).lt(index))
            };
            let mut end = below(k.uint(0), line.along + 1);
            if self.join.is_none() {
                let last = end.max(1) - 1;
                k.when(line.entry(last, 0, f.always()).equals(line.along), || apply(line.item(0, last)));
            } else {
                let mut start = below(k.uint(0), line.along);
                // Each level joins the ends of the range that the next one cannot, or all of a short range.
                for level in 0..self.levels.len() {
                    let is_long = (start + 2 * FAN).lt(end);
                    let inside = [(start + (FAN - 1)) / FAN, end / FAN];
                    let [from, to] = inside.map(|edge| is_long.select(edge * FAN, end));
                    k.repeat(start, from, 1, |at| apply(line.item(level, at)));
                    k.repeat(to, end, 1, |at| apply(line.item(level, at)));
                    [start, end] = inside.map(|edge| is_long.select(edge, 0));
                }
                k.repeat(start, end, 1, |at| apply(line.item(self.levels.len(), at)));
            }
        }
        out.store(line.position, &values.iter().map(Accumulator::get).collect::<Vec<_>>(), Some(line.live));
        line.blocks
    }
}

impl<'k> Line<'_, 'k> {
    fn tree(&self) -> Elements<'k> {
        let array = self.f.scratch(self.layout.scratch_len, self.usage);
        Elements { array, dtype: self.layout.base.dtype().computed() }
    }

    /// One word of the line's `at`th sorted entry: its index into the base, or its place among the updates.
    fn entry(&self, at: Val<'k>, word: u32, live: Val<'k>) -> Val<'k> {
        let line = if self.layout.is_shared { self.outer } else { self.outer * self.updates.width() + self.column };
        let start = self.f.variable_size(self.layout.sorted.expect("entries are sorted"));
        self.tree().array.load(start + (line * self.count + at) * 2 + word, 1, Some(live))[0].bitcast(DType::U32)
    }

    fn update(&self, place: Val<'k>) -> Vec<Number<'k>> {
        self.updates.row(self.outer * self.count + place).numbers(self.column, self.layout.vector, &[])
    }

    /// The `at`th item of a level of the tree, whose lowest is the updates in sorted order.
    fn item(&self, level: usize, at: Val<'k>) -> Vec<Number<'k>> {
        let Some(above) = level.checked_sub(1) else { return self.update(self.entry(at, 1, self.f.always())) };
        let [start, len] = self.layout.levels[above].map(|size| self.f.variable_size(size));
        self.tree().load(start + (self.outer * len + at) * self.updates.width() + self.column, self.layout.vector, None)
    }
}
