//! The matrix engine of Metal and Vulkan: each subgroup multiplies squares of 8 or 16 rows from shared memory.
//!
//! Threads fetch the next slab into registers while subgroups multiply this one. Only the hardware knows which thread
//! holds which sum, so each square of sums goes through shared memory to reach the epilogue.
//!
//! Where squares hold only f16, wider floats are scaled so that a slab's largest is near f16's. A 16-bit float then
//! fits one f16, and an f32 two *planes*, and each slab's products are scaled back and added outside the matrix unit.
//! A tile with a value that is too small beside the largest, or not finite, is flagged, and redone in plain f32.

use tilewright_graph::{DType, Result};
use tilewright_kernel::ir::{Cooperative, Square};
use tilewright_kernel::{Array, Capabilities, SquareUnit, Usage, Val, Variable};

use super::choice::{Cost, LAUNCH, Problem};
use super::job::{Item, Job, Sums};
use super::mma::WARPS;
use crate::kernels::tiles::operand::{Operand, Piece, Reader, pieces};
use crate::kernels::{Frame, Recipe, Sizes};

/// Words after each line, which spread a square's lines over the banks.
const PADDING: u32 = 4;
/// The low plane is raised by this much, to stay clear of f16's smallest.
const RAISE: f32 = 2048.0;

/// What the squares hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Halves,
    Floats,
    Scaled,
}

impl Form {
    pub fn of(problem: &Problem, unit: SquareUnit) -> Form {
        match problem.dtype() {
            DType::F16 => Form::Halves,
            _ if unit.has_f32 => Form::Floats,
            _ => Form::Scaled,
        }
    }

    fn dtype(self) -> DType {
        if self == Form::Floats { DType::F32 } else { DType::F16 }
    }

    fn planes(self, operand: &Operand) -> u32 {
        if self == Form::Scaled { operand.dtype.size() as u32 / 2 } else { 1 }
    }

    /// The words that hold `len` elements.
    fn words(self, len: u32) -> u32 {
        len * self.dtype().size() as u32 / 4
    }

    /// The lines of one plane of a slab, and the words from one to the next.
    fn extent(self, operand: &Operand, [rows, depth]: [u32; 2]) -> (u32, u32) {
        let (lines, len) = operand.as_stored(rows, depth);
        (lines, self.words(len) + PADDING)
    }
}

/// How a block covers its tile.
#[derive(Clone, Copy)]
struct Shape {
    form: Form,
    side: u32,
    threads: u32,
    /// The subgroups across the tile, and the squares that each has down and across each matrix.
    across: u32,
    each: [u32; 2],
    depth: u32,
}

impl Shape {
    /// With the deepest slab that registers can fetch ahead and shared memory holds, if there is one.
    fn new(problem: &Problem, device: Capabilities, tile: [u32; 2]) -> Option<Shape> {
        let (unit, threads, matrices) = (device.squares?, WARPS * device.subgroup, problem.b.len() as u32);
        let (form, side) = (Form::of(problem, unit), unit.side);
        let across = (tile[1] / side).min(if tile[1] >= tile[0] { 4 } else { 2 });
        let each = [tile[0] / (WARPS / across) / side, tile[1] / across / side];
        let sums = tile[0] * tile[1] * matrices / (32 * WARPS) * if form == Form::Scaled { 2 } else { 1 };
        let fits = |&depth: &u32| {
            let staged = problem.total(tile, |operand, rows| {
                let (lines, pitch) = form.extent(operand, [rows, depth]);
                form.planes(operand) * lines * pitch
            });
            let others = WARPS * matrices * side * (side + PADDING) + 64 * (1 + matrices);
            let held = problem.total(tile, |operand, rows| rows * depth * operand.dtype.size() as u32 / 4);
            let loads = problem.total(tile, |operand, rows| rows * depth / operand.vector());
            let is_modest = held <= 32 * 32 * WARPS && loads <= 16 * 32 * WARPS && (depth as usize) < 2 * problem.k;
            4 * (staged + others) <= device.shared_bytes && (is_modest || depth == 16)
        };
        let depth = [128, 64, 32, 16].into_iter().find(fits)?;
        (each[0] > 0 && sums <= 64 && threads <= device.max_threads && device.subgroup <= side * side)
            .then_some(Shape { form, side, threads, across, each, depth })
    }
}

pub fn offers(problem: &Problem, device: Capabilities) -> Vec<([u32; 2], Cost)> {
    let offer = |tile: [u32; 2]| {
        let Shape { form, depth, .. } = Shape::new(problem, device, tile)?;
        let (left, is_scaled) = (problem.a.iter().map(|a| form.planes(a)).sum::<u32>(), form == Form::Scaled);
        let products: u32 = problem.b.iter().map(|b| left + form.planes(b) - 1).sum();
        let multiplying = f64::from(tile[0] * tile[1] * products) / f64::from(device.matrix_rate);
        let staged = problem.total(tile, |operand, rows| rows * form.planes(operand));
        let loads = problem.total(tile, |operand, rows| rows / operand.vector());
        let per_depth = multiplying + if is_scaled { 0.1 } else { 0.05 } * f64::from(staged) + 0.2 * f64::from(loads);
        let (per_slab, extra) = if is_scaled { (600.0, LAUNCH) } else { (400.0, 0.0) };
        let resident = if tile[0] * tile[1] > 4096 { 1 } else { 2 };
        Some((tile, Cost { slab: depth, per_depth, per_store: 0.5, per_slab, fixed: 500.0, resident, extra }))
    };
    let tiles = [[128, 128], [64, 128], [128, 64], [64, 64], [32, 128], [128, 32], [32, 64], [64, 32], [128, 16]];
    tiles.into_iter().filter_map(offer).collect()
}

pub fn build(job: &Job) -> Result<Recipe> {
    let (problem, [rows, columns]) = (&job.problem, job.choice.tile);
    let shape = Shape::new(problem, job.site.capabilities, job.choice.tile).expect("the tile was offered");
    let Shape { form, side, each, depth, .. } = shape;
    job.site.kernel("matmul_squares", shape.threads, Sizes::Variable, |f| {
        let (k, item, subgroup) = (f.k, job.item(f, f.k.block()), f.k.thread() / f.k.capabilities().subgroup);
        let corner = [subgroup / shape.across * (each[0] * side), subgroup % shape.across * (each[1] * side)];
        let a = problem.a.iter().map(|a| Slab::new(f, a, shape, item, (item.row, rows)));
        let slabs =
            Vec::from_iter(a.chain(problem.b.iter().map(|b| Slab::new(f, b, shape, item, (item.column, columns)))));
        let sums = Vec::from_iter(problem.b.iter().map(|_| k.square_sums(side, each[0] * each[1])));
        let partial = k.square_sums(side, if form == Form::Scaled { each[0] * each[1] } else { 0 });
        let clear = |sums: &[usize]| sums.iter().for_each(|&sum| k.cooperate(Cooperative::Clear(sum)));
        let multiply = |b: &Slab, planes: [u32; 2], sums: &[usize]| {
            for depth in (0..depth).step_by(side as usize) {
                let a = slabs[0].squares(planes[0], corner[0], each[0], depth);
                let b = b.squares(planes[1], corner[1], each[1], depth);
                k.cooperate(Cooperative::Multiply { dtype: form.dtype(), sums: sums.into(), a, b });
            }
        };
        let fetch = |start| Vec::from_iter(slabs.iter().map(|slab| slab.fetch(start)));

        k.wait();
        sums.iter().for_each(|sums| clear(sums));
        stage(f, &slabs, fetch(item.depths[0]));
        k.repeat(item.depths[0], item.depths[1], depth, |start| {
            let next = fetch(start + depth);
            k.barrier();
            for (b, sums) in slabs[1..].iter().zip(&sums) {
                if form != Form::Scaled {
                    multiply(b, [0, 0], sums);
                    continue;
                }
                let factor = slabs[0].unscale.get() * b.unscale.get();
                let crossed = [[1, 0], [0, 1]].into_iter().filter(|it| it[0] < slabs[0].planes && it[1] < b.planes);
                for (pairs, factor) in [(Vec::from_iter(crossed), factor * (1.0 / RAISE)), (vec![[0, 0]], factor)] {
                    if !pairs.is_empty() {
                        clear(&partial);
                        pairs.into_iter().for_each(|planes| multiply(b, planes, &partial));
                        sums.iter().zip(&partial).for_each(|(&to, &from)| k.add_square(to, from, factor));
                    }
                }
            }
            k.barrier();
            k.when((start + depth).lt(item.depths[1]), || stage(f, &slabs, next));
        });

        let results = scatter(f, job, shape, corner, &sums);
        if let Some(flags) = job.flags {
            let is_lost = slabs.iter().fold(k.uint(0), |any, slab| any | slab.is_lost.get());
            let [any] = k.all_reduce(k.capabilities().subgroup, [is_lost], |a, b| [a[0] | b[0]]);
            let is_first = (k.thread() % k.capabilities().subgroup).equals(0);
            f.region(flags, DType::U32, Usage::WRITE).store(item.index * WARPS + subgroup, &[any], Some(is_first));
        }
        job.finish(f, item, results);
        job.items()
    })
}

/// Hands each thread some neighbouring columns of one row of each of its subgroup's squares.
fn scatter<'k>(f: &Frame<'k>, job: &Job, shape: Shape, corner: [Val<'k>; 2], sums: &[Vec<usize>]) -> Vec<Sums<'k>> {
    let (k, Shape { side, each, .. }, size) = (f.k, shape, f.k.capabilities().subgroup);
    let (pitch, own, matrices) = (side + PADDING, side * side / size, sums.len() as u32);
    let (shared, vector) = (k.shared(DType::F32, WARPS * matrices * side * pitch), job.vector().min(own));
    let start = |matrix: u32| (k.thread() / size * matrices + matrix) * (side * pitch);
    let mut results = Vec::new();
    for square in 0..each[0] * each[1] {
        if square > 0 {
            k.barrier();
        }
        for (matrix, sums) in (0..).zip(sums) {
            let to = Square { at: shared.place(start(matrix)), pitch, transposed: false };
            k.cooperate(Cooperative::Store { sum: sums[square as usize], to });
        }
        k.barrier();
        for round in 0..own / vector {
            let at = (k.thread() % size + round * size) * vector;
            let (row, column) = (at / side, at % side);
            results.push(Sums {
                row: corner[0] + row + square / each[1] * side,
                column: corner[1] + column + square % each[1] * side,
                products: (0..matrices).map(|i| shared.load(start(i) + row * pitch + column, vector, None)).collect(),
            });
        }
    }
    results
}

/// Puts what the slabs have fetched in shared memory. The whole block gets here.
fn stage<'k>(f: &Frame<'k>, slabs: &[Slab<'_, 'k>], fetched: Vec<Vec<Vec<Val<'k>>>>) {
    if slabs[0].shape.form != Form::Scaled {
        return slabs.iter().zip(fetched).for_each(|(slab, runs)| slab.store(0, runs));
    }
    let larger = |a: &[Val<'k>], b: &[Val<'k>]| a.iter().zip(b).map(|(&a, &b)| a.max(b)).collect();
    let own = fetched.iter().map(|runs| sizes(runs).fold(f.k.uint(0), |largest, size| largest.max(size)));
    let [_, largest] = f.k.scan(f.k.threads(), 1, own.collect(), &vec![f.k.uint(0); slabs.len()], larger);
    slabs.iter().zip(fetched).zip(largest).for_each(|((slab, runs), largest)| slab.store_scaled(runs, largest));
}

/// The bits of each float's magnitude.
fn sizes<'k>(runs: &[Vec<Val<'k>>]) -> impl Iterator<Item = Val<'k>> {
    runs.iter().flatten().map(|value| value.bitcast(DType::U32) & 0x7fff_ffff)
}

/// A block's rows of one operand, a slab at a time, in the order in which they are stored.
struct Slab<'f, 'k> {
    operand: &'f Operand,
    reader: Reader<'k>,
    shape: Shape,
    pieces: Vec<Piece<'k>>,
    shared: Array<'k>,
    planes: u32,
    lines: u32,
    pitch: u32,
    /// The block's first row, and the end of its depths.
    first: Val<'k>,
    end: Val<'k>,
    /// What undoes the staged slab's scale, and whether any of the thread's values has not fitted so far.
    unscale: Variable<'k>,
    is_lost: Variable<'k>,
}

impl<'f, 'k> Slab<'f, 'k> {
    fn new(f: &Frame<'k>, operand: &'f Operand, shape: Shape, item: Item<'k>, (first, rows): (Val<'k>, u32)) -> Self {
        let ((lines, pitch), planes) = (shape.form.extent(operand, [rows, shape.depth]), shape.form.planes(operand));
        Slab {
            operand,
            reader: operand.reader(f, item.batch),
            shape,
            pieces: pieces(f, operand.as_stored(rows, shape.depth), run(operand)),
            shared: f.k.shared(DType::U32, planes * lines * pitch),
            planes,
            lines,
            pitch,
            first,
            end: item.depths[1],
            unscale: f.k.variable(f.k.float(1.0)),
            is_lost: f.k.variable(f.k.uint(0)),
        }
    }

    /// The thread's runs of the slab from this depth: pairs of f16, or else floats.
    fn fetch(&self, start: Val<'k>) -> Vec<Vec<Val<'k>>> {
        let origin = self.operand.as_stored(self.first, start);
        let fetch = |&piece: &Piece<'k>| {
            // A slab may be deeper than the rest of its split.
            let depth = start + self.operand.as_stored(piece.line, piece.along).1;
            let piece = Piece { live: piece.live & depth.lt(self.end), ..piece };
            match self.shape.form {
                Form::Halves => self.reader.pairs(origin, piece, run(self.operand)),
                _ => self.reader.floats(origin, piece, run(self.operand)),
            }
        };
        self.pieces.iter().map(fetch).collect()
    }

    fn store(&self, plane: u32, runs: impl IntoIterator<Item = Vec<Val<'k>>>) {
        for (piece, words) in self.pieces.iter().zip(runs) {
            let along = if self.shape.form == Form::Floats { piece.along } else { piece.along / 2 };
            self.shared.store((piece.line + plane * self.lines) * self.pitch + along, &words, Some(piece.live));
        }
    }

    /// `largest` is the bits of the slab's largest magnitude, which comes to lie between 2^14 and 2^15.
    fn store_scaled(&self, runs: Vec<Vec<Val<'k>>>, largest: Val<'k>) {
        // Within these exponents, the product of two scales is a normal float.
        let (k, exponent) = (largest.builder(), (largest >> 23).max(90).min(190));
        let scale = ((k.uint(268) - exponent) << 23).bitcast(DType::F32);
        self.unscale.set(((exponent - 14) << 23).bitcast(DType::F32));
        // How many powers of two below the largest a value still keeps its bits. Less one, a zero is never the least.
        let reach = if self.operand.dtype == DType::BF16 { 31 } else { 27 };
        let least = sizes(&runs).fold(k.uint(u32::MAX), |least, size| least.min(size - 1));
        let is_lost = least.lt(((exponent - reach) << 23) - 1) | exponent.lt(largest >> 23);
        self.is_lost.set(self.is_lost.get() | is_lost.cast(DType::U32));

        let high = |x: Val<'k>| match self.planes {
            1 => x * scale,
            _ => (((x * scale).bitcast(DType::U32) + 0x1000) & 0xffff_e000).bitcast(DType::F32),
        };
        for plane in 0..self.planes {
            let part = |x: Val<'k>| if plane == 0 { high(x) } else { (x * scale - high(x)) * RAISE };
            let pack = |pair: &[Val<'k>]| part(pair[0]).pack(DType::F16, part(pair[1]));
            self.store(plane, runs.iter().map(|run| run.chunks(2).map(pack).collect()));
        }
    }

    /// `count` squares of a plane, down the rows from `row`, at one depth.
    fn squares(&self, plane: u32, row: Val<'k>, count: u32, depth: u32) -> Vec<Square> {
        let (Shape { form, side, .. }, k) = (self.shape, row.builder());
        let steps = self.operand.as_stored(side * self.pitch, form.words(side));
        let start = row / side * steps.0 + k.uint(depth / side * steps.1 + plane * self.lines * self.pitch);
        let (pitch, transposed) = (self.pitch, self.operand.is_transposed());
        (0..count).map(|i| Square { at: self.shared.place(start + i * steps.0), pitch, transposed }).collect()
    }
}

/// The elements that a thread copies at once.
fn run(operand: &Operand) -> u32 {
    16 / operand.dtype.size() as u32
}
