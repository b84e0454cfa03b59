//! The engine for any shape on any device: plain f32 multiply-adds.
//!
//! A block of 16 by 16 threads owns a tile of the output, and each thread a grid of sums in it. Slabs of both
//! operands are staged in shared memory depth-major, so that a thread reads its rows and columns as vectors. The
//! next slab is fetched into registers while this one is multiplied.

use tilewright_graph::{DType, Expr, Matmul, Result};
use tilewright_kernel::{Array, Val};

use super::Parts;
use crate::kernels::loader::{Loader, vector_width};
use crate::kernels::{Frame, Recipe, Site, Sizes};

const SIDE: u32 = 16;
const THREADS: u32 = SIDE * SIDE;
const DEPTH: u32 = 16;

pub fn build(site: &Site, matmul: &Matmul, index: usize) -> Result<Recipe> {
    let branch = &matmul.branches[index];
    let (m, n, count) = (matmul.a.rows(), branch.epilogue.width(), branch.matrices.len());
    let large_tiles = m.div_ceil(128) * (n * count).div_ceil(128);
    let is_large =
        m > 64 && large_tiles >= site.capabilities.processors as usize && site.capabilities.max_threads > 256;
    let rows = if is_large { 8 } else { 4 };
    let columns = rows / count.next_power_of_two() as u32;
    let (tiles_down, tiles_across) = (m.div_ceil((SIDE * rows) as usize), n.div_ceil((SIDE * columns) as usize));

    site.kernel("matmul_fma", THREADS, Sizes::Variable, |f| {
        let (k, a, parts, down) =
            (f.k, Loader::new(f, &matmul.a), Parts::new(f, index, branch), f.variable_size(tiles_down));
        let a = Slab::new(f, &a, &matmul.a, k.block() % down, k.thread() / SIDE, rows);
        let b = parts.matrices.iter().zip(&branch.matrices);
        let b: Vec<_> =
            b.map(|(b, expr)| Slab::new(f, b, expr, k.block() / down, k.thread() % SIDE, columns)).collect();
        let slabs = || std::iter::once(&a).chain(&b);
        let zeros = |count| (0..count).map(|_| k.variable(k.float(0.0))).collect::<Vec<_>>();
        let sums: Vec<Vec<_>> = (0..rows).map(|_| b.iter().map(|_| zeros(columns)).collect()).collect();

        k.wait();
        slabs().for_each(|slab| slab.stage(slab.fetch(k.uint(0))));
        k.repeat(0, a.loader.width(), DEPTH, |start| {
            let next: Vec<_> = slabs().map(|slab| slab.fetch(start + DEPTH)).collect();
            k.barrier();
            for depth in 0..DEPTH {
                let (xs, ws) = (a.read(depth), b.iter().map(|b| b.read(depth)).collect::<Vec<_>>());
                for (sums, &x) in sums.iter().zip(&xs) {
                    sums.iter()
                        .flatten()
                        .zip(ws.iter().flatten())
                        .for_each(|(sum, &w)| sum.set(w.mul_add(x, sum.get())));
                }
            }
            k.barrier();
            slabs().zip(next).for_each(|(slab, values)| slab.stage(values));
        });

        let vector = vector_width(&branch.epilogue, columns.min(4) as usize);
        for (i, sums) in (0..).zip(&sums) {
            for j in (0..columns).step_by(vector as usize) {
                let (row, column) = (a.first + a.owned(i), b[0].first + b[0].owned(j));
                let products: Vec<_> = sums
                    .iter()
                    .map(|sums| sums[j as usize..][..vector as usize].iter().map(|sum| sum.get()).collect())
                    .collect();
                k.when(row.lt(a.len) & column.lt(b[0].len), || parts.finish(row, column, &products, f.always()));
            }
        }
        tiles_down * tiles_across
    })
}

/// A block's rows of one operand, `DEPTH` columns at a time.
struct Slab<'f, 'k> {
    f: &'f Frame<'k>,
    loader: &'f Loader<'f, 'k>,
    shared: Array<'k>,
    /// The block's first row, and the operand's number of rows.
    first: Val<'k>,
    len: Val<'k>,
    /// The thread's place along this side of the block, and how many rows it owns.
    lane: Val<'k>,
    each: u32,
    vector: u32,
}

impl<'f, 'k> Slab<'f, 'k> {
    fn new(f: &'f Frame<'k>, loader: &'f Loader<'f, 'k>, expr: &Expr, tile: Val<'k>, lane: Val<'k>, each: u32) -> Self {
        let shared = f.k.shared(DType::F32, DEPTH * Self::pitch(each));
        let vector = vector_width(expr, (16 / expr.dtype().size()).min(each as usize));
        Slab { f, loader, shared, first: tile * (SIDE * each), len: f.variable_size(expr.rows()), lane, each, vector }
    }

    /// Padding spreads the transposing stores over the banks.
    fn pitch(each: u32) -> u32 {
        SIDE * each + 4
    }

    /// The thread's `i`th row. Rows come in runs of four, so that neighbouring threads read neighbouring vectors.
    fn owned(&self, i: u32) -> Val<'k> {
        let run = self.each.min(4);
        self.lane * run + (i / run * run * SIDE + i % run)
    }

    /// The (row, column) of each vector that this thread copies.
    fn pieces(&self) -> impl Iterator<Item = (Val<'k>, Val<'k>)> {
        let (thread, across) = (self.f.k.thread(), DEPTH / self.vector);
        (0..self.each / self.vector)
            .map(move |i| (thread / across + i * (THREADS / across), thread % across * self.vector))
    }

    /// The thread's share of the slab at `start`; zeros past the operand's end.
    fn fetch(&self, start: Val<'k>) -> Vec<Val<'k>> {
        let width = self.loader.width();
        let values = self.pieces().flat_map(|(row, column)| {
            let values = self
                .loader
                .row((self.first + row).min(self.len - 1))
                .at((start + column).min(width - self.vector), self.vector);
            values.into_iter().map(move |value| (start + column).lt(width).select(value, 0.0))
        });
        values.collect()
    }

    fn stage(&self, values: Vec<Val<'k>>) {
        for ((row, column), values) in self.pieces().zip(values.chunks(self.vector as usize)) {
            (0u32..)
                .zip(values)
                .for_each(|(i, &value)| self.shared.set((column + i) * Self::pitch(self.each) + row, value));
        }
    }

    /// The thread's rows at one column of the staged slab.
    fn read(&self, depth: u32) -> Vec<Val<'k>> {
        let run = self.each.min(4);
        let runs = (0..self.each).step_by(run as usize);
        runs.flat_map(|i| self.shared.load(self.owned(i) + depth * Self::pitch(self.each), run, None)).collect()
    }
}
