//! The engine for a few rows, where the time goes to reading the right operand once.
//!
//! A block takes a few rows of each matrix and spreads their length over its threads, 16 bytes a load. All of a
//! block's loads are issued at once, before the wait, so weights stream into registers while the previous launch
//! ends. Each block computes the left operand for itself, norm included. Branches share one launch.

use tilewright_graph::{Engine, Expr, Matmul, Result};
use tilewright_kernel::{MatrixUnit, Usage, Val};

use super::job::{Output, Sums};
use crate::kernels::loader::{Loader, Team, vector_width};
use crate::kernels::tiles::operand::Operand;
use crate::kernels::{Frame, Recipe, Site, Sizes};

/// The most rows that it takes.
pub const MAX_ROWS: usize = 8;

const MAX_THREADS: usize = 256;
/// The most loads of weights that a thread has in flight, and the most sums that it carries.
const MAX_LOADS: usize = 16;
const MAX_SUMS: usize = 32;

fn matrices(matmul: &Matmul) -> impl Iterator<Item = &Expr> {
    matmul.branches.iter().flat_map(|branch| &branch.matrices)
}

/// Whether this kernel takes the whole step. If not, each branch's engine is chosen by cost.
pub fn serves(site: &Site, matmul: &Matmul) -> bool {
    let is_wanted = match matmul.tiling.engine {
        Some(engine) => engine == Engine::Streaming && matmul.m() <= MAX_ROWS,
        // Every block reads the whole left operand, which with more rows outweighs its share of the right.
        None => {
            matmul.m() <= if site.capabilities.matrix >= MatrixUnit::Warp { Matmul::MAX_FUSED_ROWS } else { MAX_ROWS }
        }
    };
    is_wanted && matmul.tiling.tile.is_none() && !matrices(matmul).filter_map(Operand::of).any(|b| b.is_transposed())
}

pub fn build(site: &Site, matmul: &Matmul) -> Result<Recipe> {
    let inputs = || matrices(matmul).filter_map(Expr::as_load).map(|(input, _)| input);
    let sizes = if inputs().all(|input| site.inputs[input].is_weight) { Sizes::Fixed } else { Sizes::Variable };
    let widest = matrices(matmul).map(|matrix| matrix.dtype().size()).max().unwrap_or(4);
    let vector = vector_width(&matmul.a, 16 / widest);
    let pieces = matmul.a.width() / vector as usize;
    // Without shuffles every sum goes through shared memory, which bounds the block.
    let most_threads = MAX_THREADS.min(64 * site.capabilities.subgroup as usize);
    let rounds = pieces.div_ceil(most_threads);
    let threads = site.block_of(pieces.div_ceil(rounds));
    let all_columns: usize = matrices(matmul).map(Expr::rows).sum();
    // Rows of matrices per block: as many as registers hold, while every multiprocessor still gets blocks.
    let share = (MAX_LOADS / rounds).min(all_columns / (2 * site.capabilities.processors as usize));
    // The sums that meet in shared memory take at most half of it.
    let room = site.capabilities.shared_bytes / 8 / (threads / site.capabilities.subgroup);
    let most_sums = MAX_SUMS.min(room as usize / matmul.branches.len());

    site.kernel("matmul_streaming", threads, sizes, |f| {
        inputs().for_each(|input| _ = f.input_as(input, |usage| Usage { streamed: true, ..usage }));
        let (k, a) = (f.k, Loader::new(f, &matmul.a));
        let team = Team { size: threads, member: k.thread(), vector };
        let mut blocks = 0;
        for (index, branch) in matmul.branches.iter().enumerate() {
            let sums_per_column = matmul.m().next_power_of_two() * branch.matrices.len().next_power_of_two();
            let columns = 1 << (share / branch.matrices.len()).min(most_sums / sums_per_column).max(1).ilog2();
            let (first, count) = (f.size(blocks), matmul.batch() * branch.epilogue.width().div_ceil(columns));
            let block = k.block() - first;
            let is_mine = if matmul.branches.len() == 1 { f.always() } else { block.lt(f.size(count)) };
            k.when(is_mine, || tile(f, &a, matmul, index, team, block, columns as u32));
            blocks += count;
        }
        blocks
    })
}

/// Computes some neighbouring columns of the output, for every row of one matrix of the batch.
fn tile<'k>(
    f: &Frame<'k>,
    a: &Loader<'_, 'k>,
    matmul: &Matmul,
    index: usize,
    team: Team<'k>,
    block: Val<'k>,
    columns: u32,
) {
    let (k, m, branch) = (f.k, matmul.m() as u32, &matmul.branches[index]);
    let (matrices, output) =
        (Vec::from_iter(branch.matrices.iter().map(|b| Loader::new(f, b))), Output::new(f, index, branch));
    let (n, is_exact) = (output.epilogue.width(), branch.epilogue.width().is_multiple_of(columns as usize));
    let clamped = |column: Val<'k>| if is_exact { column } else { column.min(n - 1) };
    let across = (n + (columns - 1)) / columns;
    let (batch, block) = if matmul.batch() == 1 { (k.uint(0), block) } else { (block / across, block % across) };
    let b = (0..columns).flat_map(|c| matrices.iter().map(move |b| b.row(batch * n + clamped(block * columns + c))));
    let b: Vec<_> = b.collect();
    let (out_row, out_column) = (k.thread() / columns, block * columns + k.thread() % columns);
    let (row, column) = (out_row.min(m - 1), clamped(out_column));

    k.wait();
    // Without a wait to move them above, the loads still belong ahead of the left operand's reductions.
    a.sweep(team, |depth, _| b.iter().for_each(|b| b.preload(depth, team.vector)));
    output.epilogue.row(batch * m + row).preload(column, 1);
    let reduced = || (0..m).map(|row| a.row(batch * m + row).reduced(team)).collect::<Vec<_>>();
    // A norm's scale is applied to the sums, so that the products do not wait for its reduction.
    let (varying, factor) = a.split_row_factor();
    let a_rows = if factor.is_some() { (0..m).map(|row| a.row(batch * m + row)).collect() } else { reduced() };
    let sums: Vec<Vec<_>> = (0..m).map(|_| f.zeros(b.len() as u32)).collect();
    a.sweep(team, |depth, live| {
        for (a, sums) in a_rows.iter().zip(&sums) {
            let x = a.term_at(varying, depth, team.vector);
            for (b, sum) in b.iter().zip(sums) {
                let before = sum.get();
                let after = b.at(depth, team.vector).iter().zip(&x).fold(before, |sum, (&w, &x)| w.mul_add(x, sum));
                sum.set(live.select(after, before));
            }
        }
    });

    // Sums are laid out by row, column and matrix, each padded to a power of two.
    let group = matrices.len().next_power_of_two();
    let mut values = vec![k.float(0.0); (m.next_power_of_two() * columns) as usize * group];
    for (slots, sums) in values.chunks_mut(group).zip(sums.iter().flat_map(|row| row.chunks(matrices.len()))) {
        slots.iter_mut().zip(sums).for_each(|(slot, sum)| *slot = sum.get());
    }
    let totals = k.sum_each(values, group as u32);
    let scales =
        factor.into_iter().flat_map(|factor| reduced().into_iter().map(move |a| a.term_at(factor, k.uint(0), 1)[0]));
    let scale = scales.zip(0u32..).reduce(|(chosen, _), (scale, i)| (row.equals(i).select(scale, chosen), i));
    let products: Vec<_> = totals().into_iter().map(|sum| vec![scale.map_or(sum, |(scale, _)| sum * scale)]).collect();
    k.when(out_row.lt(m) & out_column.lt(n), || {
        output.finish(&[(Sums { row: batch * m + row, column, products }, f.always())])
    });
}
