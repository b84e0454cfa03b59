//! Hopper's pipeline: one thread has the copy engine fill a ring of stages in shared memory, while warpgroups multiply.

use tilewright_graph::{DType, Result};
use tilewright_kernel::ir::{Extent, Matrix, Place, Tile, TileMap};
use tilewright_kernel::{Array, Usage, Val};

use super::operand::{Axis, Operand, pieces};
use super::planes::Planes;
use crate::kernels::frame::Region;
use crate::kernels::{Frame, Recipe, Site, Sizes};

/// Threads in a warpgroup, and the rows that it multiplies.
pub const GROUP: u32 = 128;
pub const GROUP_ROWS: u32 = 64;

/// An operand as the copy engine reads it: where it is, or from a copy that is split into planes and aligned.
pub struct Source {
    pub operand: Operand,
    pub planes: Planes,
    copy: Option<Region>,
}

impl Source {
    /// Whether the copy engine can read the operand where it is.
    pub fn is_direct(operand: &Operand, dtype: DType) -> bool {
        let lines = operand.as_stored(operand.rows, operand.depth).0;
        operand.dtype == dtype
            && operand.aligns_to(8)
            && distinct(operand).len() <= 2
            && (lines.stride > 0 || lines.size == 1)
    }

    /// `reads` is how many blocks read each tile. Lines that straddle sectors are so slow to read that a copy pays if
    /// there are many.
    pub fn new(operand: &Operand, dtype: DType, reads: usize, scratch: &mut Region) -> Source {
        let mut source = Source { operand: operand.clone(), planes: Planes::of(operand.dtype, dtype), copy: None };
        let straddles = reads >= 24 && !operand.aligns_to(16) && operand.rows.size.min(operand.depth.size) >= 256;
        let matrices = source.copied()[3];
        source.copy = (straddles || !Source::is_direct(operand, dtype))
            .then(|| scratch.next(2 * matrices.size * matrices.stride));
        source
    }

    /// The copy's axes: along lines, across them, planes, and matrices that differ. Lines start on cache lines.
    fn copied(&self) -> [Axis; 4] {
        let (lines, along) = self.operand.as_stored(self.operand.rows, self.operand.depth);
        let pitch = along.size.next_multiple_of(along.size.next_power_of_two().clamp(8, TileMap::LINE as usize));
        let (planes, matrices) =
            (self.planes.count as usize, distinct(&self.operand).iter().map(|axis| axis.size).product());
        let mut stride = 1;
        [pitch, lines.size, planes, matrices].map(|size| {
            stride *= size;
            Axis { size, stride: stride / size }
        })
    }

    /// The one launch that makes the copies of these sources, if any needs one.
    pub fn copies(site: &Site, sources: &[Source]) -> Option<Result<Recipe>> {
        sources.iter().find_map(|source| source.copy)?;
        Some(site.kernel("planes", 256, Sizes::Variable, |f| {
            f.k.wait();
            sources
                .iter()
                .fold(0, |first, source| first + source.copy.map_or(0, |region| source.copy_to(f, region, first)))
        }))
    }

    /// Has the blocks from `first` make the copy, and returns their number.
    fn copy_to(&self, f: &Frame, region: Region, first: usize) -> usize {
        let (k, [along, lines, planes, matrices], run) = (f.k, self.copied(), self.planes.run());
        let len = (along.size.next_power_of_two() as u32).clamp(8 * run, 32 * run);
        let (height, compact) =
            (2 * k.threads() * run / len, Operand { batch: distinct(&self.operand), ..self.operand.clone() });
        let (down, across) = (lines.size.div_ceil(height as usize), along.size.div_ceil(len as usize));
        let (out, block, blocks) =
            (f.region(region, DType::U32, Usage::WRITE), k.block() - f.size(first), matrices.size * down * across);
        let [pitch, count, plane, matrix, down, across] =
            [along.size, lines.size, planes.stride, matrices.stride, down, across].map(|size| f.variable_size(size));
        k.when(block.lt(f.variable_size(blocks)), || {
            let (origin, batch) = ((block / across % down * height, block % across * len), block / across / down);
            let (reader, pieces) = (compact.reader(f, batch), pieces(f, (height, len), run));
            let loaded: Vec<_> = pieces.iter().map(|&piece| self.planes.load(&reader, origin, piece)).collect();
            for (piece, loaded) in pieces.iter().zip(loaded) {
                let (line, at) = (origin.0 + piece.line, origin.1 + piece.along);
                for (i, words) in (0u32..).zip(self.planes.words(&loaded)) {
                    let element = batch * matrix + plane * i + line * pitch + at;
                    out.store(element / 2, &words, Some(line.lt(count) & at.lt(pitch)));
                }
            }
        });
        blocks
    }

    /// Tiles of `[rows, depth]`, both multiples of 64.
    pub fn tiles<'f, 'k>(&'f self, f: &'f Frame<'k>, tile: [u32; 2]) -> Tiles<'f, 'k> {
        let operand = &self.operand;
        let (array, offset, axes) = match self.copy {
            Some(region) => (f.region(region, self.planes.dtype, Usage::READ), 0, self.copied()),
            None => {
                let ((lines, along), mut batch) = (operand.as_stored(operand.rows, operand.depth), distinct(operand));
                let mut next = || batch.pop().unwrap_or(Axis { size: 1, stride: 0 });
                (f.input(operand.input), operand.offset, [along, lines, next(), next()])
            }
        };
        let strides = [1, 2, 3].map(|i| axes[i].stride.max(8) as u32);
        let extent = Extent { offset: offset as u32, sizes: axes.map(|axis| axis.size as u32), strides };
        Tiles { f, source: self, panels: Panels::new(array, extent, tile, operand.is_transposed()) }
    }
}

/// The batch axes that are not broadcast.
fn distinct(operand: &Operand) -> Vec<Axis> {
    operand.batch.iter().copied().filter(|axis| axis.stride > 0).collect()
}

/// A tile as the copy engine leaves it in shared memory: in panels of lines that are 64 elements long.
pub struct Panels {
    map: usize,
    /// Words in a panel, and their number.
    panel: u32,
    count: u32,
    /// A line is a depth, and not a row.
    is_transposed: bool,
}

impl Panels {
    /// For tiles of `[rows, depth]`.
    pub fn new(array: Array, extent: Extent, [rows, depth]: [u32; 2], is_transposed: bool) -> Panels {
        let (lines, len) = if is_transposed { (depth, rows) } else { (rows, depth) };
        let map = array.tile_map(lines, extent);
        Panels { map, panel: lines * TileMap::LINE_WORDS, count: len / TileMap::LINE, is_transposed }
    }

    pub fn words(&self) -> u32 {
        self.count * self.panel
    }

    /// Starts copying the tile at these coordinates of the extent to the word `to` of a stage.
    pub fn copy<'k>(&self, stage: &Stage<'k>, to: u32, [along, line, inner, outer]: [Val<'k>; 4]) {
        for panel in 0..self.count {
            let place = stage.words.place(stage.start + (to + panel * self.panel));
            along.builder().copy_tile(self.map, [along + panel * TileMap::LINE, line, inner, outer], place, stage.full);
        }
    }

    /// Sixteen depths of the tile at the word `at` of a stage, from the `group`th 64 rows on.
    pub fn at<'k>(&self, stage: &Stage<'k>, at: u32, group: Val<'k>, depth: u32) -> Tile {
        let within = match self.is_transposed {
            true => group * self.panel + depth * TileMap::LINE_WORDS,
            false => {
                group * (GROUP_ROWS * TileMap::LINE_WORDS)
                    + (depth / TileMap::LINE * self.panel + depth % TileMap::LINE / 2)
            }
        };
        Tile { at: stage.words.place(stage.start + at + within), transposed: self.is_transposed.then_some(self.panel) }
    }
}

/// A source's tiles in shared memory, plane by plane.
pub struct Tiles<'f, 'k> {
    f: &'f Frame<'k>,
    source: &'f Source,
    panels: Panels,
}

impl<'k> Tiles<'_, 'k> {
    pub fn planes(&self) -> Planes {
        self.source.planes
    }

    pub fn words(&self) -> u32 {
        self.planes().count * self.panels.words()
    }

    /// The copy engine's last two coordinates for a batch index.
    pub fn locate(&self, batch: Val<'k>) -> [Val<'k>; 2] {
        let (operand, zero) = (&self.source.operand, self.f.k.uint(0));
        let mut own =
            operand.coordinates(self.f, batch).into_iter().zip(&operand.batch).filter(|(_, axis)| axis.stride > 0);
        match self.source.copy {
            Some(_) => [zero, own.fold(zero, |sum, (coordinate, axis)| sum * self.f.size(axis.size) + coordinate)],
            None => [(); 2].map(|()| own.next_back().map_or(zero, |(coordinate, _)| coordinate)),
        }
    }

    /// Starts copying the tile at a row and depth to the word `to` of a stage.
    pub fn copy(&self, stage: &Stage<'k>, to: u32, [inner, outer]: [Val<'k>; 2], row: Val<'k>, depth: Val<'k>) {
        let (line, along) = self.source.operand.as_stored(row, depth);
        for plane in 0..self.planes().count {
            self.panels.copy(stage, to + plane * self.panels.words(), [along, line, inner + plane, outer]);
        }
    }

    /// Sixteen depths of a plane of the tile at the word `at` of a stage, from the `group`th 64 rows on.
    pub fn at(&self, stage: &Stage<'k>, at: u32, plane: u32, group: Val<'k>, depth: u32) -> Tile {
        self.panels.at(stage, at + plane * self.panels.words(), group, depth)
    }
}

/// Stages that are filled and emptied in turn. Each side counts its own uses.
pub struct Ring<'f, 'k> {
    f: &'f Frame<'k>,
    words: Array<'k>,
    /// For each stage, one that says it is full and one that says it is free.
    signals: Array<'k>,
    stages: u32,
    stage_words: u32,
}

pub struct Stage<'k> {
    words: Array<'k>,
    start: Val<'k>,
    full: Place,
}

impl<'f, 'k> Ring<'f, 'k> {
    /// A ring over `stages` times `stage_words` words, which is still to be started.
    pub fn new(f: &'f Frame<'k>, words: Array<'k>, stages: u32, stage_words: u32) -> Self {
        Ring { f, words, signals: f.k.shared(DType::U32, 4 * stages), stages, stage_words }
    }

    /// Rings for a block whose last warpgroup fills them, each given as its stages and their words.
    pub fn set_up<const N: usize>(f: &'f Frame<'k>, sizes: [(u32, u32); N]) -> [Self; N] {
        let arrays = sizes.map(|(stages, words)| (f.k.shared(DType::U32, stages * words), stages, words));
        let rings = arrays.map(|(words, stages, stage_words)| Ring::new(f, words, stages, stage_words));
        Ring::start(f, rings.iter(), f.k.threads() - GROUP);
        rings
    }

    /// Sets up the signals of rings that this many threads read.
    pub fn start<'r>(f: &Frame<'k>, rings: impl Iterator<Item = &'r Self>, readers: u32)
    where
        Self: 'r,
    {
        let k = f.k;
        k.when(k.thread().equals(0), || {
            for (ring, stage) in rings.flat_map(|ring| (0..ring.stages).map(move |stage| (ring, k.uint(stage)))) {
                k.matrix(Matrix::InitSignal { signal: ring.signal(stage, 0), count: 1 });
                k.matrix(Matrix::InitSignal { signal: ring.signal(stage, 1), count: readers / 32 });
            }
        });
        k.barrier();
    }

    /// Has one thread of the last warpgroup run `produce`, and gives that group's registers to the others.
    pub fn start_producer(f: &Frame<'k>, produce: impl FnOnce()) {
        let (k, consumers) = (f.k, f.k.threads() - GROUP);
        let set_registers = |count| (consumers > GROUP).then(|| k.matrix(Matrix::Registers(count)));
        k.fork(!k.thread().lt(consumers), || {
            set_registers(40);
            k.when(k.thread().equals(consumers), produce);
        });
        set_registers(232);
    }

    fn signal(&self, count: Val<'k>, which: u32) -> Place {
        self.signals.place(count % self.stages * 4 + 2 * which)
    }

    fn stage(&self, count: Val<'k>) -> Stage<'k> {
        Stage { words: self.words, start: count % self.stages * self.stage_words, full: self.signal(count, 0) }
    }

    /// Waits until the stage for the `count`th use is free. The caller then starts copies of all its words.
    pub fn to_fill(&self, count: Val<'k>) -> Stage<'k> {
        self.f.k.await_signal(self.signal(count, 1), (count / self.stages + 1) % 2);
        self.f.k.matrix(Matrix::Arrive { signal: self.signal(count, 0), bytes: 4 * self.stage_words });
        self.stage(count)
    }

    /// Waits until the stage for the `count`th use is full.
    pub fn to_read(&self, count: Val<'k>) -> Stage<'k> {
        self.f.k.await_signal(self.signal(count, 0), count / self.stages % 2);
        self.stage(count)
    }

    /// Says, if `when` holds, that this warp is done with the `count`th use.
    pub fn release(&self, count: Val<'k>, when: Val<'k>) {
        let (k, signal) = (self.f.k, self.signal(count, 1));
        k.when(when & (k.thread() % 32).equals(0), || k.matrix(Matrix::Arrive { signal, bytes: 0 }));
    }
}
