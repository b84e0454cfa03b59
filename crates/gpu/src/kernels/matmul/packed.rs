//! The streaming engine for quantised weights.
//!
//! A thread keeps four columns of the output for its whole life, and takes every so-manyth slab of their depth, which is
//! 16 bytes a load. Its first slabs are fetched before the wait, and each later one while those before it are multiplied.
//! The block rounds the left operand to bytes once, into shared memory, so four products are one instruction, and
//! threads meet only at the end. Branches share one launch.

use tilewright_graph::packed::SLAB;
use tilewright_graph::{DType, Matmul, Result};
use tilewright_kernel::{Array, Usage, Val};

use super::bytes::{Left, add_products};
use super::job::{Output, Sums};
use crate::kernels::loader::Loader;
use crate::kernels::tiles::ahead::read_ahead;
use crate::kernels::tiles::fragment::values;
use crate::kernels::tiles::packed::Rows;
use crate::kernels::{Frame, Recipe, Site, Sizes};

/// The columns of a thread.
const COLUMNS: u32 = 4;
/// The bits of a code, over all matrices and slabs, that it holds ahead. The sums of many rows leave less room.
const HELD_BITS: usize = 16;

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
    // The sums that meet in shared memory take at most half of it. Only one row leaves registers for large blocks.
    let room = device.shared_bytes / 2 / (4 * COLUMNS * matrices);
    let most = (1 << room.ilog2()).min(if matmul.m() == 1 { 512 } else { 256 }).min(device.max_threads);
    let rows = matmul.m().div_ceil(matmul.m().div_ceil((room / most).min(16 / matrices).min(8) as usize)) as u32;
    // As few blocks as fill the device, since each rounds the whole left operand.
    let all: usize = matmul.branches.iter().map(|branch| branch.epilogue.width()).sum();
    let share = all * matmul.batch() * matmul.m().div_ceil(rows as usize) * 16 / (15 * device.processors as usize);
    let columns = 1 << share.min(all).clamp(8, most as usize).ilog2();
    let (across, threads) = (columns / COLUMNS, (columns / COLUMNS * slabs.next_power_of_two()).clamp(most / 2, most));
    let grid = Grid { matmul, rows, columns, slabs, across, reach: device.subgroup.max(across) };

    site.kernel("matmul_packed", site.block_of(threads as usize), Sizes::Fixed, |f| {
        let (k, a) = (f.k, Loader::new(f, &matmul.a));
        let totals = k.shared(DType::F32, k.threads() / grid.reach * rows * matrices * columns);
        let rounded = Left::room(f, rows * slabs, device.shared_bytes / 2 - 1024);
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
        let ahead = ((HELD_BITS >> (self.rows / 4)) / bits).clamp(1, self.slabs.div_ceil(lanes) as usize) as u32;
        let outputs = (0..self.rows * self.columns).step_by(k.threads() as usize).map(|first| {
            let (row, column) = ((k.thread() + first) / self.columns, (k.thread() + first) % self.columns);
            let is_live = row.lt(self.rows) & (first_row + row).lt(m) & (block * self.columns + column).lt(n);
            (row.min(self.rows - 1), column, (block * self.columns + column).min(n - 1), is_live)
        });
        let outputs = Vec::from_iter(outputs);
        let prepare = || {
            let left = Left::new(f, a, (0..self.rows).map(|row| row_of(k.uint(row))).collect(), rounded, self.slabs);
            outputs.iter().for_each(|&(row, _, column, _)| output.epilogue.row(row_of(row)).preload(column, 1));
            k.barrier();
            left
        };
        let sums = Vec::from_iter((0..self.rows as usize * matrices.len()).map(|_| f.zeros(COLUMNS)));
        let (slabs, last) = ([lane, k.uint(self.slabs)], k.uint(self.slabs - 1));
        let Left { scales, .. } = read_ahead(slabs, (lanes, ahead), last, fetch, prepare, |left, slab, fetched| {
            for (row, sums) in sums.chunks(matrices.len()).enumerate() {
                let (x, each) = (left.slab(row, slab), matrices.iter().zip(fetched).zip(sums));
                each.for_each(|((rows, fetched), sums)| add_products(rows, fetched, &x, sums));
            }
        });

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
