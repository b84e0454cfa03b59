//! The engine for a few dozen rows by weights, which are 16-bit or quantised, on tensor cores that a warp drives.
//!
//! Both operands go from memory straight into fragments, 16 bytes a load, since a product does not care in which order
//! its depths come. Each warp has sums for the block's whole tile and takes turns at the depth, so warps meet only at the
//! end. Their first weights are fetched before the wait. Branches share one launch.

use tilewright_graph::packed::SLAB;
use tilewright_graph::{DType, Engine, Matmul, Result, Tiling};
use tilewright_kernel::{Array, MatrixUnit, Usage, Val, Variable};

use super::choice::{Choice, LAUNCH, Problem};
use super::job::{Item, Job, Sums};
use crate::kernels::frame::Region;
use crate::kernels::loader::Loader;
use crate::kernels::tiles::ahead::read_ahead;
use crate::kernels::tiles::operand::Operand;
use crate::kernels::tiles::packed::{Rows, pairs};
use crate::kernels::{Frame, Recipe, Site, Sizes};

/// The most rows in a tile, and the most columns over all of a branch's matrices.
const ROWS: usize = 32;
const COLUMNS: usize = 64;
/// The most rows for which dense weights are better read again for each tile than staged.
const MAX_DENSE_ROWS: usize = 64;
/// The depths in one load of 16-bit values.
const RUN: u32 = 8;
/// The loads that a thread holds ahead.
const HELD_LOADS: usize = 36;

/// The fewest columns of a matrix in a tile.
fn least_columns(matmul: &Matmul) -> usize {
    if matmul.is_packed() { 32 } else { 16 }
}

fn most_matrices(matmul: &Matmul) -> usize {
    matmul.branches.iter().map(|branch| branch.matrices.len().next_power_of_two()).max().unwrap_or(1)
}

pub fn serves(site: &Site, matmul: &Matmul) -> bool {
    let (dtype, matrices) = (matmul.a.dtype(), || matmul.branches.iter().flat_map(|branch| &branch.matrices));
    let is_plain =
        |operand: &Operand| operand.dtype == dtype && !operand.is_transposed() && operand.aligns_to(RUN as usize);
    let are_plain = || {
        matrices().all(|b| Operand::of(b).is_some_and(|b| is_plain(&b) && site.inputs[b.input].is_weight))
            && Operand::of(&matmul.a)
                .is_some_and(|a| is_plain(&a) && dtype.size() == 2 && a.depth.size.is_multiple_of(SLAB))
    };
    let needed = if dtype == DType::F16 && !matmul.is_packed() { MatrixUnit::WarpF16 } else { MatrixUnit::Warp };
    (matmul.is_packed() || matmul.m() <= MAX_DENSE_ROWS && are_plain())
        && (matmul.batch(), matmul.tiling) == (1, Tiling::default())
        && site.capabilities.matrix >= needed
        && most_matrices(matmul) * least_columns(matmul) <= COLUMNS
}

/// Narrow tiles fill the device without a split of the depth, but each reads the whole left operand from L2.
fn choose(site: &Site, matmul: &Matmul) -> Choice {
    let (processors, depth, rows) = (site.capabilities.processors as usize, matmul.a.width(), matmul.m().min(ROWS));
    let cycles = |&(columns, splits): &(usize, usize)| {
        let tiles =
            |columns: usize| matmul.branches.iter().map(move |branch| branch.epilogue.width().div_ceil(columns));
        let blocks = tiles(columns).sum::<usize>() * matmul.m().div_ceil(ROWS) * splits;
        let bytes = depth / splits * (2 * columns * most_matrices(matmul) + rows * matmul.a.dtype().size());
        // The bytes in a cycle of one multiprocessor: when all read, and alone.
        let reading = (blocks * bytes / processors / 22).max(blocks.div_ceil(processors) * bytes / 45);
        reading as f64 + if splits > 1 { (2 * matmul.branches.len()) as f64 * LAUNCH } else { 0.0 }
    };
    let widths = [64, 32, 16]
        .into_iter()
        .filter(|&columns| columns >= least_columns(matmul) && columns * most_matrices(matmul) <= COLUMNS);
    let offers = widths
        .flat_map(|columns| [1, 2, 4, 8].map(|splits| (columns, splits)))
        .filter(|&(_, splits)| splits == 1 || depth >= 512 * splits);
    let (columns, splits) = offers.min_by(|a, b| cycles(a).total_cmp(&cycles(b))).expect("the narrowest tile fits");
    Choice { engine: Engine::Mma, tile: [rows.next_multiple_of(8) as u32, columns as u32], splits }
}

pub fn build(site: &Site, matmul: &Matmul) -> Result<Vec<Recipe>> {
    let (choice, mut scratch) = (choose(site, matmul), Region::default());
    let jobs = matmul.branches.iter().enumerate().map(|(index, branch)| {
        let job = Job::with_choice(site, Problem::new(matmul, branch, None), index, choice, scratch);
        scratch = job.scratch;
        job
    });
    let jobs = Vec::from_iter(jobs);
    let (blocks, device) = (jobs.iter().map(Job::items).sum::<usize>(), site.capabilities);
    let words = most_matrices(matmul) as u32 * choice.tile[0] * (choice.tile[1] + 4);
    // Two small blocks on a multiprocessor hide each other's ends.
    let warps = if blocks <= device.processors as usize && 8 * 4 * words <= device.shared_bytes { 8 } else { 4 };
    let product = site.kernel("matmul_thin", 32 * warps, Sizes::Variable, |f| {
        let (k, totals, mut first) = (f.k, f.k.shared(DType::F32, warps * words), 0);
        for job in &jobs {
            let block = k.block() - f.variable_size(first);
            let is_mine = if jobs.len() == 1 { f.always() } else { block.lt(f.variable_size(job.items())) };
            k.when(is_mine, || Tile::new(f, job, job.item(f, block)).run(totals));
            first += job.items();
        }
        blocks
    });
    let product = product.map(|recipe| Recipe { engine: Some(Engine::Mma), ..recipe });
    [product].into_iter().chain(jobs.iter().filter_map(Job::sum_splits)).collect()
}

/// A block's work. Weights are the left operand of the tensor cores, so a thread has every eighth column, or with
/// quantised weights every eighth run of four; and the sums of two of every eight rows.
struct Tile<'a, 'k> {
    f: &'a Frame<'k>,
    job: &'a Job<'a>,
    item: Item<'k>,
    /// The thread's columns in the tile.
    columns: Vec<Val<'k>>,
    /// For each matrix and pair of those, four sums for each eight rows.
    sums: Vec<Vec<Variable<'k>>>,
}

impl<'a, 'k> Tile<'a, 'k> {
    fn new(f: &'a Frame<'k>, job: &'a Job<'a>, item: Item<'k>) -> Self {
        let ([rows, columns], lane, run) =
            (job.choice.tile, f.k.thread() % 32, if job.problem.matmul.is_packed() { 4 } else { 1 });
        let sums = (0..job.branch().matrices.len() as u32 * columns / 16).map(|_| f.zeros(rows / 2)).collect();
        let columns = (0..columns / 8).map(|i| lane / 4 * run + (i / run * 8 * run + i % run)).collect();
        Tile { f, job, item, columns, sums }
    }

    /// The rows of the left operand that the thread loads.
    fn rows(&self) -> impl Iterator<Item = Val<'k>> {
        let (first, last) = (self.item.row + self.f.k.thread() % 32 / 4, self.f.variable_size(self.job.problem.m - 1));
        (0..self.job.choice.tile[0]).step_by(8).map(move |eight| (first + eight).min(last))
    }

    /// Adds products over the same depths, given as words: of each matrix's columns, and of the rows.
    fn multiply(&self, dtype: DType, weights: &[Vec<Val<'k>>], rows: &[Vec<Val<'k>>]) {
        for word in (0..rows[0].len()).step_by(2) {
            for (pair, sums) in weights.chunks(2).zip(&self.sums) {
                let a = [0, 1, 2, 3].map(|i| pair[i % 2][word + i / 2]);
                rows.iter()
                    .zip(sums.chunks(4))
                    .for_each(|(row, sums)| self.f.k.multiply(dtype, sums, a, [row[word], row[word + 1]]));
            }
        }
    }

    /// Where the warp's depths start and end, and the step between its turns, if a lane takes `run` at a time.
    fn turns(&self, run: u32) -> ([Val<'k>; 2], u32) {
        let k = self.f.k;
        ([self.item.depths[0] + k.thread() / 32 * (4 * run), self.item.depths[1]], k.threads() / 32 * 4 * run)
    }

    fn dense(&self) {
        let (f, problem, last) = (self.f, &self.job.problem, self.f.variable_size(self.job.problem.n - 1));
        let line = |array: Array<'k>, operand: &Operand, line: Val<'k>| {
            (array, f.size(operand.offset) + line * f.size(operand.rows.stride) + f.k.thread() % 4 * RUN)
        };
        let weights = problem.b.iter().flat_map(|b| {
            let array = f.input_as(b.input, |usage| Usage { streamed: problem.m <= ROWS, ..usage });
            self.columns.iter().map(move |&column| line(array, b, (self.item.column + column).min(last)))
        });
        let rows = problem.a.iter().flat_map(|a| self.rows().map(|row| line(f.input(a.input), a, row)));
        let (lines, count) = (Vec::from_iter(weights.chain(rows)), 2 * self.sums.len());
        let fetch = |depth: Val<'k>| {
            Vec::from_iter(lines.iter().map(|&(array, start)| array.words(start + depth, RUN, f.always())))
        };
        let (depths, step) = self.turns(RUN);
        let most = problem.depth_per_split(self.job.choice.splits).div_ceil(step as usize);
        let ahead = (HELD_LOADS / lines.len()).clamp(1, most) as u32;
        read_ahead(
            depths,
            (step, ahead),
            f.variable_size(problem.k - SLAB),
            fetch,
            || (),
            |(), _, words| self.multiply(problem.dtype(), &words[..count], &words[count..]),
        );
    }

    fn packed(&self) {
        let (f, k, depth) = (self.f, self.f.k, self.job.problem.k as u32);
        let matrices = self.job.branch().packed().flat_map(|(input, _, packing)| {
            self.columns
                .iter()
                .step_by(4)
                .map(move |&column| Rows::new(f.input(input), packing, k.uint(0), self.item.column + column, 4))
        });
        let (matrices, a) = (Vec::from_iter(matrices), Loader::new(f, &self.job.problem.matmul.a));
        let own = |first: Val<'k>| first + k.thread() % 4 * SLAB as u32;
        let last = k.argument(DType::U32, depth - SLAB as u32);
        let fetch = |first| Vec::from_iter(matrices.iter().map(|rows| rows.fetch(own(first).min(last) / SLAB as u32)));
        let (depths, step) = self.turns(SLAB as u32);
        read_ahead(
            depths,
            (step, 1),
            last,
            fetch,
            || (),
            |(), first, fetched| {
                for run in (0..SLAB).step_by(RUN as usize) {
                    let weights = matrices.iter().zip(fetched).flat_map(|(rows, fetched)| {
                        (0..4).map(|row| pairs(&rows.values(fetched, row, run..run + RUN as usize)))
                    });
                    let rows = self.rows().map(|row| {
                        let words = pairs(&a.row(row).at(own(first).min(last) + run as u32, RUN));
                        Vec::from_iter(words.into_iter().map(|word| own(first).lt(depths[1]).select(word, 0)))
                    });
                    let rows = Vec::from_iter(rows);
                    self.multiply(DType::BF16, &Vec::from_iter(weights), &rows);
                }
            },
        );
    }

    fn run(&self, totals: Array<'k>) {
        let (k, job, [rows, columns]) = (self.f.k, self.job, self.job.choice.tile);
        k.wait();
        if job.problem.matmul.is_packed() {
            self.packed()
        } else {
            self.dense()
        }
        // As `[warp][matrix][row][column]`.
        let (matrices, pitch) = (job.branch().matrices.len() as u32, columns + 4);
        let first = (k.thread() / 32 * matrices * rows + k.thread() % 4 * 2) * pitch;
        for (matrix, sums) in (0u32..).zip(self.sums.chunks(self.columns.len() / 2)) {
            for (pair, (i, sum)) in
                self.columns.chunks(2).zip(sums).flat_map(|(pair, sums)| (0u32..).zip(sums).map(move |sum| (pair, sum)))
            {
                totals.set(first + pair[i as usize / 2 % 2] + (matrix * rows + i / 4 * 8 + i % 2) * pitch, sum.get());
            }
        }
        k.barrier();
        let vector = job.vector().min(4);
        k.repeat(k.thread() * vector, rows * columns, k.threads() * vector, |index| {
            let (row, column) = (index / columns, index % columns);
            let products = (0..matrices).map(|matrix| {
                let parts = (0..k.threads() / 32).map(|warp| {
                    totals.load(row * pitch + column + (warp * matrices + matrix) * rows * pitch, vector, None)
                });
                parts
                    .reduce(|sums, part| sums.iter().zip(part).map(|(&sum, value)| sum + value).collect())
                    .unwrap_or_default()
            });
            job.finish(self.f, self.item, [Sums { row, column, products: products.collect() }]);
        });
    }
}
