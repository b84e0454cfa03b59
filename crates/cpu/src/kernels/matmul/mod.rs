//! Matmul, for any number of rows.
//!
//! A task takes blocks of rows and a run of columns. It sums a strip of those columns at a time, and runs the epilogue
//! on the sums while they are in cache.

mod direct;
mod packed;
mod pairs;
mod panels;

use std::ops::Range;

use bytemuck::cast_slice;
use tilewright_graph::{Expr, Matmul, View};

use self::direct::Direct;
use self::packed::Packed;
use self::panels::Panels;
use super::program::{Program, Sources, Tile};
use super::streams::Streams;
use super::{Io, Kernel, Packing, carve, carved, in_homes, part, pieces};
use crate::Isa;
use crate::pool::Scratch;

/// Multiply-adds for each row, up to sixteen rows, that are worth handing to another thread.
const MIN_TASK: usize = 16 << 10;

/// The fewest rows that are worth a thread's own pass over all of the right operand.
pub const OWN_ROWS: usize = 48;

/// How a method wants the output cut up.
#[derive(Clone, Copy)]
struct Blocking {
    /// The most rows and columns whose sums wait for the epilogue together.
    rows: usize,
    strip: usize,
    /// Tasks start at multiples of this many columns.
    granule: usize,
}

/// Room for the sums of a part of the output.
struct Sums<'a> {
    tile: &'a Tile,
    values: &'a mut [f32],
    pitch: usize,
    /// What the epilogue will touch for them.
    later: &'a Streams<'a>,
}

/// A way to sum products. Right operands are numbered through all branches.
trait Method: Send + Sync {
    fn blocking(&self) -> Blocking;
    fn scratch_words(&self) -> usize;
    /// The tasks that come before any sum.
    fn preparations(&self) -> usize {
        0
    }
    fn prepare(&self, _task: usize, _io: &Io, _scratch: &mut [u32]) {}
    fn shared_bytes(&self) -> usize {
        0
    }
    fn weights(&self) -> Vec<(usize, &Packing)> {
        Vec::new()
    }
    /// Sums the products with one right operand. `is_staged` says that the scratch last served the same rows.
    fn sum(&self, matrix: usize, sums: Sums, is_staged: bool, io: &Io, scratch: &mut [u32]);
}

pub struct MatmulKernel {
    method: Box<dyn Method>,
    blocking: Blocking,
    /// Each branch's right operands and epilogue.
    branches: Vec<(Range<usize>, Program)>,
    tasks: Vec<Task>,
    m: usize,
    /// The inputs that are read as they are stored.
    plain: Vec<usize>,
}

#[derive(Default)]
struct Task {
    branches: Range<usize>,
    /// One block of rows, or whole matrices. Its columns end where a branch's do.
    tile: Tile,
}

impl MatmulKernel {
    pub fn new(matmul: &Matmul, is_weight: impl Fn(usize) -> bool, isa: Isa, threads: usize) -> Self {
        let matrices: Vec<&Expr> = matmul.branches.iter().flat_map(|branch| &branch.matrices).collect();
        // A chosen matrix is read where it lies, and so are others beside it.
        let is_direct = matmul.is_packed() || matrices.iter().any(|matrix| matrix.as_load().is_none());
        let is_packed = |matrix: &Expr| !is_direct && matrix.as_load().is_some_and(|(input, _)| is_weight(input));
        let method: Box<dyn Method> = if matmul.is_packed() {
            Box::new(Packed::new(matmul, isa))
        } else if !matrices.iter().any(|matrix| is_packed(matrix)) && Direct::suits(matmul, &matrices) {
            Box::new(Direct::new(matmul, &matrices, isa, threads))
        } else {
            Box::new(Panels::new(matmul, &matrices, &is_weight, isa, threads))
        };
        let (blocking, mut branches, mut first) = (method.blocking(), Vec::new(), 0);
        for branch in &matmul.branches {
            let epilogue = Program::epilogue(&branch.epilogue, [blocking.rows, blocking.strip], isa);
            branches.push((first..first + branch.matrices.len(), epilogue));
            first += branch.matrices.len();
        }
        let epilogues = matmul.branches.iter().map(|branch| &branch.epilogue);
        let unpacked = matrices.into_iter().filter(|matrix| !is_packed(matrix)).chain(epilogues).chain([&matmul.a]);
        let plain = unpacked.flat_map(Expr::inputs);
        let tasks = tasks(matmul, blocking, threads);
        MatmulKernel { method, blocking, branches, tasks, m: matmul.m(), plain: plain.collect() }
    }

    fn sums_words(&self) -> usize {
        let matrices = self.branches.iter().map(|(matrices, _)| matrices.len()).max().unwrap_or(0);
        matrices * self.blocking.rows * self.blocking.strip
    }

    fn multiply(&self, branch: usize, tile: &Tile, io: &Io, scratch: &mut Scratch) {
        let (mut rest, (matrices, epilogue)) = (scratch.block.as_mut(), &self.branches[branch]);
        let sums: &mut [f32] = carve(&mut rest, self.sums_words());
        let for_method = carve(&mut rest, self.method.scratch_words());
        let (step, width) = (self.blocking.rows * self.blocking.strip, epilogue.expr.width());
        let target = View::dense(&[epilogue.expr.rows(), width]);
        let streams = Streams::new(&epilogue.expr, &io.inputs, (&io.outputs[branch], &target));
        for rows in pieces(tile.rows.clone(), self.m).flat_map(|matrix| pieces(matrix, self.blocking.rows)) {
            for columns in pieces(tile.columns.start..tile.columns.end.min(width), self.blocking.strip) {
                let pitch = columns.len().next_multiple_of(self.blocking.granule).min(self.blocking.strip);
                let later = &streams.at(rows.start, columns.start);
                let strip = Tile { rows: rows.clone(), columns };
                for (matrix, values) in matrices.clone().zip(sums.chunks_mut(step)) {
                    let is_staged = scratch.holds.replace(rows.start) == Some(rows.start);
                    self.method.sum(matrix, Sums { tile: &strip, values, pitch, later }, is_staged, io, for_method);
                }
                for tile in epilogue.tiles(strip.clone()) {
                    let first = (tile.rows.start - rows.start) * pitch + tile.columns.start - strip.columns.start;
                    let sources = Sources { inputs: &io.inputs, products: (cast_slice(&sums[first..]), [step, pitch]) };
                    let place = [tile.rows.start * width + tile.columns.start, width];
                    // SAFETY: tasks cover disjoint rows and columns of each output.
                    unsafe { epilogue.store(sources, &tile, rest, io.outputs[branch], place) };
                }
            }
        }
    }
}

/// Whether each thread gets rows of its own. It then stages only those, and finds them in its cache.
fn splits_rows(matmul: &Matmul, threads: usize) -> bool {
    matmul.batch() == 1 && !matmul.is_packed() && matmul.m() >= OWN_ROWS * threads
}

/// Cuts each thread's share into tasks that shrink toward its end, so that threads read long runs and still finish together.
fn tasks(matmul: &Matmul, blocking: Blocking, threads: usize) -> Vec<Task> {
    let all_columns: usize = matmul.branches.iter().map(|branch| branch.epilogue.width() * branch.matrices.len()).sum();
    let (m, total, mut row) = (matmul.m(), matmul.a.rows() * all_columns, 0);
    if splits_rows(matmul, threads) && m <= blocking.rows * threads {
        let whole = |thread| Task {
            branches: 0..matmul.branches.len(),
            tile: Tile { rows: part(m, threads, thread), columns: 0..usize::MAX },
        };
        return (0..threads).map(whole).collect();
    }
    let least = (MIN_TASK * m.min(16) / matmul.a.width()).max(1);
    let (each, mut done) = (total.div_ceil(threads).max(least), 0);
    let mut homes = Vec::from_iter((0..threads).map(|_| Vec::new()));
    let share = |done: usize| {
        let left = (each - done % each).min(total - done);
        if threads == 1 || left < 2 * least { left } else { left / 2 }
    };
    while row < matmul.a.rows() {
        let matrices = if row % m == 0 { share(done) / (m * all_columns) } else { 0 };
        let rows = row..row + if matrices > 0 { matrices * m } else { blocking.rows.min(m - row % m) };
        for (index, branch) in matmul.branches.iter().enumerate() {
            let (n, per_column, mut start) = (branch.epilogue.width(), rows.len() * branch.matrices.len(), 0);
            while start < n {
                let columns = if matrices > 0 { n } else { (share(done) / per_column).max(1) };
                let end = n.min(start + columns.next_multiple_of(blocking.granule));
                let tile = Tile { rows: rows.clone(), columns: start..end };
                homes[done / each].push(Task { branches: index..index + 1, tile });
                done += (end - start) * per_column;
                start = end;
            }
        }
        row = rows.end;
    }
    in_homes(homes)
}

impl Kernel for MatmulKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.method.preparations(), self.tasks.len()]
    }

    fn scratch_words(&self) -> usize {
        let epilogues = self.branches.iter().map(|(_, epilogue)| epilogue.scratch_words());
        carved(self.sums_words()) + carved(self.method.scratch_words()) + epilogues.max().unwrap_or(0)
    }

    fn shared_bytes(&self) -> usize {
        self.method.shared_bytes()
    }

    fn weights(&self) -> Vec<(usize, &Packing)> {
        self.method.weights()
    }

    fn reads_plain(&self, input: usize) -> bool {
        self.plain.contains(&input)
    }

    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        if phase == 0 {
            self.method.prepare(task, io, scratch.block.as_mut())
        } else {
            let Task { branches, tile } = &self.tasks[task];
            branches.clone().for_each(|branch| self.multiply(branch, tile, io, scratch))
        }
    }
}
