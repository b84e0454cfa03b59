//! Convolution and pooling, over channels-last f32. An operand of another layout or type is first copied as that.
//!
//! A task takes some windows and some channels. It folds a block of them at a time, and runs the epilogue on the results
//! while they are in cache.

mod channelwise;
mod direct;
mod in_place;
mod windows;
pub mod winograd;

use std::ops::Range;

use bytemuck::cast_slice;
use tilewright_graph::{DType, Expr, Fold, Sliding, Term, TermOp, View};

use self::channelwise::Channelwise;
use self::direct::Direct;
use self::in_place::InPlace;
use self::winograd::Winograd;
use super::map::Piece;
use super::program::{Program, Sources, Tile};
use super::streams::Streams;
use super::{Io, Kernel, Packing, carve, carved, in_homes, part};
use crate::Isa;
use crate::pool::Scratch;

/// Multiply-adds that are worth handing to another thread.
const MIN_TASK: usize = 128 << 10;

/// How a method wants its work cut up. Its *rows* are windows, or patches of them.
struct Blocking {
    rows: usize,
    /// Rows that are never in one block, such as a group's.
    band: usize,
    /// The most rows in a block, and the rows and columns that come in wholes.
    block: usize,
    granules: [usize; 2],
    /// The most columns that go to the epilogue together.
    strip: usize,
    /// Multiply-adds for each row and column.
    depth: usize,
}

/// The epilogue, at work in one task.
struct Finisher<'a> {
    kernel: &'a SlidingKernel,
    io: &'a Io,
    scratch: &'a mut [u32],
    streams: Streams<'a>,
}

type Finish<'a, 'b> = &'a mut Finisher<'b>;

impl<'a> Finisher<'a> {
    fn new(kernel: &'a SlidingKernel, io: &'a Io, scratch: &'a mut [u32]) -> Self {
        let streams = Streams::new(&kernel.epilogue.expr, &io.inputs, (&io.outputs[0], &kernel.target));
        Finisher { kernel, io, scratch, streams }
    }

    /// Takes the results for a tile of the epilogue's space, with the step between their rows.
    fn run(&mut self, tile: Tile, results: &[f32], pitch: usize) {
        self.kernel.finish(tile, results, pitch, self.io, self.scratch);
    }
}

/// A way to fold windows.
trait Method: Send + Sync {
    fn blocking(&self) -> Blocking;
    fn scratch_words(&self) -> usize;
    /// The weights' input and packing.
    fn packing(&self) -> Option<&(usize, Packing)> {
        None
    }
    /// Folds a block. `is_staged` says that the scratch last served the same rows.
    fn fold(&self, block: &Tile, is_staged: bool, io: &Io, scratch: &mut [u32], finish: Finish);
}

/// The operands that are copied to the step's shared memory.
struct Copies {
    /// Each with its first byte.
    pieces: Vec<(Piece, usize)>,
    bytes: usize,
    /// The input that stands for that memory.
    input: usize,
    isa: Isa,
}

impl Copies {
    /// Reserves memory, and returns its first byte.
    fn reserve(&mut self, bytes: usize) -> usize {
        let start = self.bytes.next_multiple_of(64);
        self.bytes = start + bytes;
        start
    }

    /// A load of the same values as f32, with neighbouring columns.
    fn floats(&mut self, load: &Expr) -> Expr {
        let is_line = load.as_load().is_some_and(|(_, view)| view.column_stride() == usize::from(load.width() > 1));
        if is_line && load.dtype() == DType::F32 {
            return load.clone();
        }
        let (mut widened, start) = (load.clone(), self.reserve(4 * load.rows() * load.width()));
        widened.terms.extend((load.dtype() != DType::F32).then_some(Term { op: TermOp::Cast(0), dtype: DType::F32 }));
        self.pieces.push((Piece::dense(&widened, false, self.isa), start));
        let view = View { offset: start / 4, ..View::dense(&load.dims) };
        let term = Term { op: TermOp::Load { input: self.input, view }, dtype: DType::F32 };
        Expr { dims: load.dims.clone(), terms: vec![term] }
    }
}

pub struct SlidingKernel {
    method: Box<dyn Method>,
    copies: Copies,
    /// The tasks that make each copy.
    shares: usize,
    /// Where panels go that are no weight's, and so are packed in every run.
    panels: Option<usize>,
    /// An input that is read only in its packed form.
    packed_only: Option<usize>,
    epilogue: Program,
    target: View,
    /// Each task's blocks.
    tasks: Vec<Vec<Tile>>,
}

impl SlidingKernel {
    pub fn new(sliding: &Sliding, inputs: usize, is_weight: impl Fn(usize) -> bool, isa: Isa, threads: usize) -> Self {
        let mut copies = Copies { pieces: Vec::new(), bytes: 0, input: inputs, isa };
        let shares = super::tasks_for(&sliding.image, threads);
        let plain = |copies: &mut Copies| Sliding { image: copies.floats(&sliding.image), ..sliding.clone() };
        let (mut panels, mut packed_only) = (None, None);
        let method: Box<dyn Method> = match &sliding.fold {
            Fold::Matrix(matrix) => {
                let (input, packing) = Packing::of(matrix, 2 * isa.lanes());
                let mut terms = sliding.image.terms.iter().chain(&sliding.epilogue.terms);
                let is_shared = terms.any(|term| input_of(term) == Some(input));
                if is_weight(input) && Winograd::pays(sliding, isa) {
                    Box::new(Winograd::new(&plain(&mut copies), matrix, isa))
                } else if is_weight(input) {
                    packed_only = (!is_shared).then_some(input);
                    match InPlace::suits(sliding) {
                        true => Box::new(InPlace::new(sliding, (input, packing), isa)),
                        false => Box::new(Direct::new(&plain(&mut copies), (input, packing), None, isa)),
                    }
                } else {
                    panels = Some(copies.reserve(packing.bytes()));
                    Box::new(Direct::new(&plain(&mut copies), (input, packing), panels, isa))
                }
            }
            Fold::Weighted(weights) => {
                let fold = Fold::Weighted(copies.floats(weights));
                Box::new(Channelwise::new(&Sliding { fold, ..plain(&mut copies) }, isa))
            }
            Fold::Plain(_) => Box::new(Channelwise::new(&plain(&mut copies), isa)),
        };
        let (blocking, n) = (method.blocking(), sliding.epilogue.width());
        let epilogue = Program::epilogue(&sliding.epilogue, [blocking.block.max(256), blocking.strip], isa);
        let (target, tasks) = (sliding.target.clone(), tasks(&blocking, n, threads));
        SlidingKernel { method, copies, shares, panels, packed_only, epilogue, target, tasks }
    }

    fn prepare(&self, task: usize, io: &Io, scratch: &mut [u32]) {
        let copying = self.copies.pieces.len() * self.shares;
        if let Some((piece, start)) = self.copies.pieces.get(task / self.shares) {
            let to = io.shared.part(*start, io.shared.len() - start);
            piece.run([task % self.shares, self.shares], &io.inputs, to, scratch);
        } else if let (Some(start), Some((input, packing))) = (self.panels, self.method.packing()) {
            let (to, panels) = (io.shared.part(start, packing.bytes()), packing.groups().nth(task - copying));
            // SAFETY: each panel is packed by one task.
            unsafe { packing.pack_whole(self.copies.isa, io.inputs[*input], panels.unwrap_or_default(), to) };
        }
    }

    /// Runs the epilogue on a tile's results, and stores them.
    fn finish(&self, whole: Tile, results: &[f32], pitch: usize, io: &Io, scratch: &mut [u32]) {
        let outer = self.epilogue.expr.outer_dims();
        // Rows are evenly spaced in the target along the last of these axes.
        let (band, step, mut row) = (outer[outer.len() - 1], self.target.strides[outer.len() - 1], whole.rows.start);
        while row < whole.rows.end {
            let rows = row..whole.rows.end.min((row + 1).next_multiple_of(band));
            row = rows.end;
            for tile in self.epilogue.tiles(Tile { rows, columns: whole.columns.clone() }) {
                let first = (tile.rows.start - whole.rows.start) * pitch + tile.columns.start - whole.columns.start;
                let sources = Sources { inputs: &io.inputs, products: (cast_slice(&results[first..]), [0, pitch]) };
                let place = [self.target.position(outer, tile.rows.start) + tile.columns.start, step];
                // SAFETY: tasks cover disjoint windows and channels, and the target gives each its own place.
                unsafe { self.epilogue.store(sources, &tile, scratch, io.outputs[0], place) };
            }
        }
    }
}

fn input_of(term: &Term) -> Option<usize> {
    if let TermOp::Load { input, .. } | TermOp::Gather { input, .. } = term.op { Some(input) } else { None }
}

/// Cuts the work into even blocks, and those into tasks. Where blocks are too few to share out, so are their columns.
fn tasks(blocking: &Blocking, n: usize, threads: usize) -> Vec<Vec<Tile>> {
    let &Blocking { rows, band, block, granules: [down, across], depth, .. } = blocking;
    let threads = threads.min((rows * n).saturating_mul(depth) / MIN_TASK).max(1);
    let (bands, units, panels) = (rows / band, band.div_ceil(down), n.div_ceil(across));
    let least = band.div_ceil(block);
    // Cutting columns repeats the gathering of rows, and cutting rows repeats the reading of weights.
    let cuts = if bands * least >= 2 * threads || n < band || band >= super::matmul::OWN_ROWS * threads {
        1
    } else {
        threads.min(panels)
    };
    let count = if bands == 1 { least.next_multiple_of(threads.div_ceil(cuts)).min(units) } else { least };
    let scaled = |range: Range<usize>, unit: usize, end: usize| range.start * unit..end.min(range.end * unit);
    let blocks = (0..bands * count).map(|index| {
        let (first, within) = (index / count * band, scaled(part(units, count, index % count), down, band));
        first + within.start..first + within.end
    });
    let columns = (0..cuts).map(|cut| scaled(part(panels, cuts, cut), across, n));
    let tiles = Vec::from_iter(
        columns.flat_map(|columns| blocks.clone().map(move |rows| Tile { rows, columns: columns.clone() })),
    );
    // Tasks shrink toward the end of a thread's share, so that threads read long runs and still finish together.
    let home = |thread| {
        let (mut tasks, mut rest) = (Vec::new(), &tiles[part(tiles.len(), threads, thread)]);
        while let Some(taken) = rest.split_off(..if threads == 1 { rest.len() } else { rest.len() / 2 }.max(1)) {
            tasks.push(taken.to_vec());
        }
        tasks
    };
    in_homes((0..threads).map(home).collect())
}

impl Kernel for SlidingKernel {
    fn phases(&self) -> Vec<usize> {
        let packing = self.panels.and(self.method.packing()).map_or(0, |(_, packing)| packing.groups().count());
        vec![self.copies.pieces.len() * self.shares + packing, self.tasks.len()]
    }

    fn scratch_words(&self) -> usize {
        let copying = self.copies.pieces.iter().map(|(piece, _)| piece.program.scratch_words());
        copying.fold(carved(self.method.scratch_words()) + self.epilogue.scratch_words(), usize::max)
    }

    fn shared_bytes(&self) -> usize {
        self.copies.bytes
    }

    fn weights(&self) -> Vec<(usize, &Packing)> {
        Vec::from_iter(
            self.method.packing().filter(|_| self.panels.is_none()).map(|(input, packing)| (*input, packing)),
        )
    }

    fn reads_plain(&self, input: usize) -> bool {
        self.packed_only != Some(input)
    }

    fn run(&self, phase: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        let mut rest = scratch.block.as_mut();
        if phase == 0 {
            return self.prepare(task, io, rest);
        }
        let own = carve(&mut rest, self.method.scratch_words());
        let mut finisher = Finisher::new(self, io, rest);
        for block in &self.tasks[task] {
            let is_staged = scratch.holds.replace(block.rows.start) == Some(block.rows.start);
            self.method.fold(block, is_staged, io, own, &mut finisher);
        }
    }
}
