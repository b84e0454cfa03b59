//! The streaming engine for quantised weights.
//!
//! A thread keeps four columns of the output for its whole life, and takes every so-manyth slab of their depth, which is
//! 16 bytes a load. Its first slabs are fetched before the wait, and each later one while those before it are multiplied.
//! The block rounds the left operand to bytes once, into shared memory, so four products are one instruction, and
//! threads meet only at the end. Branches share one launch.

use tilewright_graph::packed::SLAB;
use tilewright_graph::{DType, Matmul, Result, TermId, UnaryOp};
use tilewright_kernel::{Array, Usage, Val, Variable};

use super::job::{Output, Sums};
use crate::kernels::loader::{Loader, Row, Team};
use crate::kernels::tiles::fragment::values;
use crate::kernels::tiles::packed::Rows;
use crate::kernels::{Frame, Recipe, Site, Sizes};

/// The columns of a thread.
const COLUMNS: u32 = 4;
/// The values that a thread rounds at once.
const RUN: u32 = 8;
/// The words of a rounded slab: its quads, and for each half the sum of its bytes and the scale.
const SLAB_WORDS: u32 = 12;

fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// How blocks share the work.
struct Grid<'a> {
    matmul: &'a Matmul,
    /// The rows and columns of a block.
    rows: u32,
    columns: u32,
    slabs: u32,
    /// Threads that are this far apart have the same columns, and as many as are within `reach` can shuffle.
    across: u32,
    reach: u32,
}

pub fn build(site: &Site, matmul: &Matmul) -> Result<Recipe> {
    let (device, slabs) = (site.capabilities, (matmul.a.width() / SLAB) as u32);
    let matrices = matmul.branches.iter().map(|branch| branch.matrices.len() as u32).max().unwrap_or(1);
    // The sums that meet in shared memory take at most half of it.
    let room = device.shared_bytes / 2 / (4 * COLUMNS * matrices);
    let most = (1 << room.ilog2()).min(knob("Q_THREADS", 256) as u32).min(device.max_threads);
    let rows = matmul.m().div_ceil(matmul.m().div_ceil((room / most).min(16 / matrices).min(8) as usize)) as u32;
    // As few blocks as fill the device, since each rounds the whole left operand.
    let all: usize = matmul.branches.iter().map(|branch| branch.epilogue.width()).sum();
    let share = all * matmul.batch() * matmul.m().div_ceil(rows as usize) * 16
        / (knob("Q_FILL", 15) * device.processors as usize);
    let columns = 1 << share.min(all).clamp(8, most as usize).ilog2();
    let (across, threads) = (columns / COLUMNS, (columns / COLUMNS * slabs.next_power_of_two()).clamp(most / 2, most));
    let grid = Grid { matmul, rows, columns, slabs, across, reach: device.subgroup.max(across) };

    site.kernel("matmul_packed", site.block_of(threads as usize), Sizes::Fixed, |f| {
        let (k, a) = (f.k, Loader::new(f, &matmul.a));
        let totals = k.shared(DType::F32, k.threads() / grid.reach * rows * matrices * columns);
        let is_shared =
            device.subgroup >= SLAB as u32 / RUN && 4 * rows * slabs * SLAB_WORDS <= device.shared_bytes / 2 - 1024;
        let rounded = is_shared.then(|| k.shared(DType::U32, rows * slabs * SLAB_WORDS));
        let mut blocks = 0;
        for (index, branch) in matmul.branches.iter().enumerate() {
            let count = matmul.batch()
                * matmul.m().div_ceil(rows as usize)
                * branch.epilogue.width().div_ceil(columns as usize);
            let block = k.block() - f.variable_size(blocks);
            let is_mine = if matmul.branches.len() == 1 { f.always() } else { block.lt(f.variable_size(count)) };
            k.when(is_mine, || grid.tile(f, &a, index, block, (rounded, totals)));
            blocks += count;
        }
        blocks
    })
}

impl Grid<'_> {
    fn tile<'k>(
        &self,
        f: &Frame<'k>,
        a: &Loader<'_, 'k>,
        index: usize,
        block: Val<'k>,
        (rounded, totals): (Option<Array<'k>>, Array<'k>),
    ) {
        let (k, matmul, branch) = (f.k, self.matmul, &self.matmul.branches[index]);
        let (output, down) = (Output::new(f, index, branch), matmul.m().div_ceil(self.rows as usize));
        let (m, n) = (if down == 1 { k.uint(self.rows) } else { f.variable_size(matmul.m()) }, output.epilogue.width());
        let (down, wide) = ((m + (self.rows - 1)) / self.rows, (n + (self.columns - 1)) / self.columns);
        // Blocks that read the same weights run together.
        let (first_row, block) = (block % down * self.rows, block / down);
        let (batch, block) = if matmul.batch() == 1 { (k.uint(0), block) } else { (block / wide, block % wide) };
        let row_of = |row: Val<'k>| batch * m + (first_row + row).min(m - 1);

        k.wait();
        let (own, lane, lanes) =
            (k.thread() % self.across * COLUMNS, k.thread() / self.across, k.threads() / self.across);
        let matrices = branch.packed().map(|(input, choice, packing)| {
            let array = f.input_as(input, |usage| Usage { streamed: self.rows as usize == matmul.m(), ..usage });
            let chosen = choice.map(|choice| (f.input(choice.input).get(batch), choice.count as u32));
            let start = chosen.map_or(k.uint(0), |(chosen, count)| chosen.min(count - 1) * packing.words() as u32);
            let rows = Rows::new(array, packing, start, block * self.columns + own, COLUMNS as usize);
            (rows, chosen.map_or(f.always(), |(chosen, count)| chosen.lt(count)))
        });
        let (matrices, are_real): (Vec<_>, Vec<_>) = matrices.unzip();
        let fetch = |slab: Val<'k>| Vec::from_iter(matrices.iter().map(|rows| rows.fetch(slab)));
        let bits: usize = matrices.iter().map(|rows| rows.layout.bits).sum();
        let ahead =
            ((knob("Q_BITS", 16) >> (self.rows / 4)) / bits).clamp(1, self.slabs.div_ceil(lanes) as usize) as u32;
        let first = Vec::from_iter((0..ahead).map(|step| fetch((lane + step * lanes).min(self.slabs - 1))));

        // A norm's scale is applied to the sums.
        let (team, (varying, factor)) =
            (Team { size: k.threads(), member: k.thread(), vector: RUN }, a.split_row_factor());
        let a_rows = || (0..self.rows).map(|row| a.row(row_of(k.uint(row))));
        let left = a_rows().map(|row| if factor.is_some() { row } else { row.reduced(team) });
        let left = Left { f, rows: left.collect(), term: varying, shared: rounded, slabs: self.slabs };
        let outputs = (0..self.rows * self.columns).step_by(k.threads() as usize).map(|first| {
            let (row, column) = ((k.thread() + first) / self.columns, (k.thread() + first) % self.columns);
            let is_live = row.lt(self.rows) & (first_row + row).lt(m) & (block * self.columns + column).lt(n);
            (row.min(self.rows - 1), column, (block * self.columns + column).min(n - 1), is_live)
        });
        let outputs = Vec::from_iter(outputs);
        left.stage(a, team);
        outputs.iter().for_each(|&(row, _, column, _)| output.epilogue.row(row_of(row)).preload(column, 1));
        let scales = factor
            .into_iter()
            .flat_map(|factor| a_rows().map(move |row| row.reduced(team).term_at(factor, k.uint(0), 1)[0]));
        let scales = Vec::from_iter(scales);
        k.barrier();

        let sums = Vec::from_iter((0..self.rows as usize * matrices.len()).map(|_| f.zeros(COLUMNS)));
        let multiply = |slab: Val<'k>, fetched: &[Vec<Val<'k>>]| {
            k.when(if self.slabs.is_multiple_of(ahead * lanes) { f.always() } else { slab.lt(self.slabs) }, || {
                for (row, sums) in sums.chunks(matrices.len()).enumerate() {
                    let x = left.slab(row, slab);
                    matrices
                        .iter()
                        .zip(fetched)
                        .zip(sums)
                        .for_each(|((rows, fetched), sums)| add_products(rows, fetched, &x, sums));
                }
            })
        };
        if ahead * lanes >= self.slabs {
            (0u32..).zip(&first).for_each(|(step, fetched)| multiply(lane + step * lanes, fetched));
        } else {
            let hold = |words: &Vec<Val<'k>>| Vec::from_iter(words.iter().map(|&word| k.variable(word)));
            let held = Vec::from_iter(first.iter().map(|fetched| Vec::from_iter(fetched.iter().map(hold))));
            k.repeat(lane, self.slabs, ahead * lanes, |slab| {
                for (step, held) in (0u32..).zip(&held) {
                    let (slab, next) = (slab + step * lanes, slab + (step + ahead) * lanes);
                    multiply(slab, &Vec::from_iter(held.iter().map(|words| values(words))));
                    k.when(next.lt(self.slabs), || {
                        held.iter().flatten().zip(fetch(next).concat()).for_each(|(held, word)| held.set(word))
                    });
                }
            });
        }

        let (parts, pitch) = (k.threads() / self.reach, sums.len() as u32 * self.columns);
        for (line, sums) in (0u32..).zip(&sums) {
            let joined = values(sums)
                .into_iter()
                .map(|sum| (self.across.ilog2()..self.reach.ilog2()).fold(sum, |sum, bit| sum + sum.shuffle(1 << bit)));
            let at = k.thread() / self.reach * pitch + own + line * self.columns;
            totals.store(at, &Vec::from_iter(joined), Some((k.thread() % self.reach).lt(self.across)));
        }
        k.barrier();
        for (row, within, column, is_live) in outputs {
            k.when(is_live, || {
                let scale =
                    (0u32..).zip(&scales).fold(k.float(1.0), |chosen, (i, &scale)| row.equals(i).select(scale, chosen));
                let products = (0u32..).zip(&are_real).map(|(matrix, is_real)| {
                    let at = (row * matrices.len() as u32 + matrix) * self.columns + within;
                    let [total] = k.fold(parts, |part| [totals.get(at + part * pitch)], |a, b| [a[0] + b[0]]);
                    vec![is_real.select(total * scale, 0.0)]
                });
                output.finish(&[(Sums { row: row_of(row), column, products: products.collect() }, f.always())]);
            });
        }
    }
}

/// The block's rows of the left operand.
struct Left<'f, 'k> {
    f: &'f Frame<'k>,
    rows: Vec<Row<'f, 'k>>,
    term: TermId,
    /// Where they are rounded to. Without it, each thread rounds what it needs.
    shared: Option<Array<'k>>,
    slabs: u32,
}

/// Values as multiples of a scale.
struct Rounded<'k> {
    quads: Vec<Val<'k>>,
    scale: Val<'k>,
    /// The multiples' sum in each half of a slab.
    sums: Vec<Val<'k>>,
}

impl<'k> Left<'_, 'k> {
    /// Rounds the values of this thread, which shares a slab with those that shuffles by `masks` reach. One that is not
    /// finite makes the scale so.
    fn round(&self, values: &[Val<'k>], masks: &[u32]) -> Rounded<'k> {
        /// Adding this leaves a float no bits for a fraction.
        const WHOLE: f32 = (3 << 22) as f32;
        /// Its reciprocal is finite.
        const LEAST: f32 = 1e-36;
        let k = self.f.k;
        let own = values.iter().fold(k.float(LEAST), |largest, value| largest.max(value.unary(UnaryOp::Abs)));
        let largest = masks.iter().fold(own, |largest, &mask| largest.max(largest.shuffle(mask)));
        let inverse = k.float(127.0) / largest;
        let quads = values.chunks(4).map(|values| {
            let [a, b, c, d] = [0, 1, 2, 3].map(|i| values[i].mul_add(inverse, k.float(WHOLE)).bitcast(DType::U32));
            a.pick_bytes(b, 0x40).pick_bytes(c.pick_bytes(d, 0x40), 0x5410)
        });
        let quads = Vec::from_iter(quads);
        let sums = quads.chunks(4).map(|quads| {
            let own =
                quads.iter().fold(k.constant(DType::I32, 0), |sum, &quad| k.uint(0x0101_0101).dot_bytes(quad, sum));
            masks.iter().take(1).fold(own, |sum, &mask| sum + sum.shuffle(mask))
        });
        Rounded { sums: sums.collect(), quads, scale: largest * (1.0 / 127.0) }
    }

    fn stage(&self, a: &Loader<'_, 'k>, team: Team<'k>) {
        let Some(shared) = self.shared else { return };
        a.sweep(team, |depth, live| {
            let (slab, run) = (depth / SLAB as u32, depth % SLAB as u32 / RUN);
            for (index, row) in (0u32..).zip(&self.rows) {
                let Rounded { quads, scale, sums } = self.round(&row.term_at(self.term, depth, RUN), &[1, 2]);
                let at = (slab + index * self.slabs) * SLAB_WORDS;
                shared.store(at + run * 2, &quads, Some(live));
                // Two threads have each half's sum, and all four the scale.
                let word = (run % 2).equals(0).select(sums[0].bitcast(DType::U32), scale.bitcast(DType::U32));
                shared.store(at + run + 8, &[word], Some(live));
            }
        });
    }

    fn slab(&self, row: usize, slab: Val<'k>) -> Rounded<'k> {
        let Some(shared) = self.shared else {
            let runs = (0..SLAB as u32).step_by(RUN as usize).map(|first| slab * SLAB as u32 + first);
            return self
                .round(&Vec::from_iter(runs.flat_map(|depth| self.rows[row].term_at(self.term, depth, RUN))), &[]);
        };
        let at = (slab + row as u32 * self.slabs) * SLAB_WORDS;
        let words = Vec::from_iter([0, 4, 8].into_iter().flat_map(|more| shared.load(at + more, 4, None)));
        let sums = [8, 10].map(|i| words[i].bitcast(DType::I32)).into();
        Rounded { quads: words[..8].into(), scale: words[9].bitcast(DType::F32), sums }
    }
}

/// Adds a slab's products with each of the thread's columns to its sum.
fn add_products<'k>(rows: &Rows<'k>, fetched: &[Val<'k>], x: &Rounded<'k>, sums: &[Variable<'k>]) {
    let (k, parts) = (x.scale.builder(), rows.parts());
    let (integer, add) = (|value: u32| k.constant(DType::I32, value), |a: Val<'k>, b: Val<'k>| a + b);
    let totals = if parts == 1 { vec![x.sums[0] + x.sums[1]] } else { x.sums.clone() };
    for (column, sum) in sums.iter().enumerate() {
        let dots = (0..parts).map(|part| {
            // For quads as they are, and for those that are raised by four bits.
            let mut dots = [totals[part] * integer(rows.offset().wrapping_neg()), integer(0)];
            for quad in 8 / parts * part..8 / parts * (part + 1) {
                let (codes, raised) = rows.raised_quad(fetched, column, quad);
                dots[raised as usize / 4] = codes.dot_bytes(x.quads[quad], dots[raised as usize / 4]);
            }
            dots[0] + (dots[1] >> integer(4))
        });
        let terms = [dots.collect(), totals.clone()].into_iter().take(rows.layout.factors()).enumerate().map(
            |(which, integers)| {
                let (factor, multiples) = rows.factor(fetched, column, which);
                let weighted =
                    multiples.and_then(|multiples| integers.iter().zip(multiples).map(|(&a, b)| a * b).reduce(add));
                (factor, weighted.unwrap_or(integers[0]).cast(DType::F32))
            },
        );
        let total = terms.fold(None, |total, (factor, term)| {
            Some(total.map_or_else(|| factor * term, |total| factor.mul_add(term, total)))
        });
        total.into_iter().for_each(|total| sum.set(total.mul_add(x.scale, sum.get())));
    }
}
