//! The streaming engine for a right operand that is stored depth by depth.
//!
//! Threads lie across the columns, 16 bytes each, and bands of them take turns at the depths, with several loads in
//! flight. The bands' sums meet in shared memory.

use tilewright_graph::{DType, Result};

use super::choice::{Cost, Problem};
use super::job::{Job, Sums};
use crate::kernels::loader::{Loader, Team, vector_width};
use crate::kernels::tiles::fragment::values;
use crate::kernels::tiles::operand::{Operand, Piece, Reader};
use crate::kernels::{Recipe, Sizes};

const THREADS: u32 = 256;
/// Threads across a tile.
const LANES: u32 = 16;

/// The columns that a thread takes, and the depths that it loads at once.
fn share(problem: &Problem) -> (u32, u32) {
    let widest = problem.b.iter().map(|b| if b.is_transposed() { b.vector() } else { 1 }).min().unwrap_or(1);
    let vector = widest.min(32 / (problem.m * problem.b.len()) as u32).max(1);
    (1 << vector.ilog2(), if problem.b.len() > 1 { 4 } else { 8 })
}

pub fn offers(problem: &Problem) -> Vec<([u32; 2], Cost)> {
    let (vector, depths) = share(problem);
    // A matrix that is stored the other way round costs a sector for each element.
    let bytes = f64::from(LANES * vector)
        * problem.b.iter().map(|b| if b.is_transposed() { b.dtype.size() as f64 } else { 32.0 }).sum::<f64>();
    let per_depth = (bytes / 20.0).max(f64::from(LANES * (vector + 2)) * (problem.m * problem.b.len()) as f64 / 100.0);
    let (slab, fixed) = (depths * THREADS / LANES, 400.0 * problem.m as f64);
    vec![(
        [problem.m as u32, LANES * vector],
        Cost { slab, per_depth, per_store: 0.25, per_slab: 700.0, fixed, resident: 4, extra: 0.0 },
    )]
}

pub fn build(job: &Job) -> Result<Recipe> {
    let (problem, bands) = (&job.problem, THREADS / LANES);
    let ((vector, depths), columns) = (share(problem), job.choice.tile[1]);
    job.site.kernel("matmul_across", THREADS, Sizes::Variable, |f| {
        let (k, a, item) = (f.k, Loader::new(f, &problem.matmul.a), job.item(f, f.k.block()));
        let (band, column, run) = (k.thread() / LANES, k.thread() % LANES * vector, vector_width(&problem.matmul.a, 4));
        let readers: Vec<_> = problem.b.iter().map(|b| (b, b.reader(f, item.batch))).collect();
        k.wait();
        let team = Team { size: THREADS, member: k.thread(), vector: run };
        let rows: Vec<_> =
            (0..problem.m as u32).map(|row| a.row(item.batch * problem.m as u32 + row).reduced(team)).collect();
        let sums: Vec<Vec<_>> = rows.iter().map(|_| readers.iter().map(|_| f.zeros(vector)).collect()).collect();

        k.repeat(item.depths[0] + band * depths, item.depths[1], bands * depths, |start| {
            let load = |depth: u32| {
                let run = |index: usize| {
                    let (b, reader): &(&Operand, _) = &readers[index];
                    let (line, along) = b.as_stored(column, k.uint(depth));
                    Reader::floats(
                        reader,
                        b.as_stored(item.column, start),
                        Piece { line, along, live: f.always() },
                        vector,
                    )
                };
                Vec::from_iter((0..readers.len()).map(run))
            };
            let weights: Vec<_> = (0..depths).map(load).collect();
            for (row, sums) in rows.iter().zip(&sums) {
                let xs = (0..depths).step_by(run as usize).flat_map(|i| {
                    let values = row.at((start + i).min(a.width() - run), run);
                    Vec::from_iter(values.into_iter().map(|x| (start + i).lt(a.width()).select(x, 0.0)))
                });
                for (x, weights) in xs.zip(&weights) {
                    sums.iter()
                        .flatten()
                        .zip(weights.iter().flatten())
                        .for_each(|(sum, &w)| sum.set(w.mul_add(x, sum.get())));
                }
            }
        });

        let table = k.shared(DType::F32, bands * columns);
        let total = |sums: &Vec<_>| {
            table.store(band * columns + column, &values(sums), None);
            k.barrier();
            let total = k.fold(bands, |band| [table.get(band * columns + k.thread() % columns)], |a, b| [a[0] + b[0]]);
            k.barrier();
            total.to_vec()
        };
        let results = (0..).zip(&sums).map(|(row, sums)| Sums {
            row: k.uint(row),
            column: k.thread(),
            products: sums.iter().map(total).collect(),
        });
        let results: Vec<_> = results.collect();
        k.when(k.thread().lt(columns), || job.finish(f, item, results));
        job.items()
    })
}
