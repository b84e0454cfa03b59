//! Stores expressions, tile by tile.

use tilewright_graph::{Expr, Map, Part, View};

use super::program::{Program, Tile};
use super::{Io, Kernel, part, tasks_for};
use crate::Isa;
use crate::memory::Region;
use crate::pool::Scratch;

/// An expression and where its values go.
pub struct Piece {
    pub program: Program,
    target: View,
    /// The rows whose places in the target are evenly spaced, and their spacing.
    band: usize,
    pitch: usize,
}

impl Piece {
    /// Dense values, or one for each row.
    pub fn dense(expr: &Expr, per_row: bool, isa: Isa) -> Piece {
        let program = Program::tiled(expr, per_row, isa);
        let pitch = if per_row { 1 } else { expr.width() };
        Piece { program, target: View::dense(&[expr.outer_dims(), &[pitch]].concat()), band: expr.rows(), pitch }
    }

    fn placed(Part { expr, target }: &Part, isa: Isa) -> Piece {
        let mut axes = expr.outer_dims().iter().zip(&target.strides).rev().filter(|(size, _)| **size > 1).peekable();
        let (mut band, pitch) = (1, axes.peek().map_or(0, |(_, stride)| **stride));
        while let Some((size, _)) = axes.next_if(|(_, stride)| **stride == band * pitch) {
            band *= size;
        }
        Piece { program: Program::tiled(expr, false, isa), target: target.clone(), band, pitch }
    }

    /// Tiles down a band, and along a row.
    fn grid(&self) -> [usize; 2] {
        [self.band.div_ceil(self.program.height), self.program.expr.width().div_ceil(self.program.stretch)]
    }

    fn tiles(&self) -> usize {
        self.program.expr.rows() / self.band * self.grid()[0] * self.grid()[1]
    }

    pub fn tasks(&self, threads: usize) -> usize {
        tasks_for(&self.program.expr, threads).min(self.tiles())
    }

    /// Stores the `task`th of `tasks` shares of the tiles.
    pub fn run(&self, [task, tasks]: [usize; 2], inputs: &[Region], to: Region, scratch: &mut [u32]) {
        let (Program { expr, height, stretch, .. }, [down, along]) = (&self.program, self.grid());
        for index in part(self.tiles(), tasks, task) {
            let (band, row, column) =
                (index / along / down * self.band, index / along % down * height, index % along * stretch);
            let rows = band + row..band + self.band.min(row + height);
            // SAFETY: each tile belongs to one task, and pieces do not overlap.
            unsafe {
                self.store(&Tile { rows, columns: column..expr.width().min(column + stretch) }, inputs, to, scratch)
            };
        }
    }

    /// # Safety
    /// No other task of the phase touches the tile's place in `to`.
    pub unsafe fn store(&self, tile: &Tile, inputs: &[Region], to: Region, scratch: &mut [u32]) {
        let first = self.target.position(self.program.expr.outer_dims(), tile.rows.start) + tile.columns.start;
        // SAFETY: the caller's.
        unsafe { self.program.store(inputs.into(), tile, scratch, to, [first, self.pitch]) };
    }
}

/// Fills an output with pieces.
pub struct MapKernel {
    pieces: Vec<Piece>,
    /// Each task's piece, its number among that piece's tasks, and their count.
    tasks: Vec<(usize, [usize; 2])>,
}

impl MapKernel {
    pub fn new(map: &Map, isa: Isa, threads: usize) -> Self {
        MapKernel::of(vec![Piece::dense(&map.expr, map.per_row, isa)], threads)
    }

    pub fn assembling(parts: &[Part], isa: Isa, threads: usize) -> Self {
        MapKernel::of(parts.iter().map(|part| Piece::placed(part, isa)).collect(), threads)
    }

    fn of(pieces: Vec<Piece>, threads: usize) -> Self {
        let counts = pieces.iter().map(|piece| piece.tasks(threads)).enumerate();
        let tasks = counts.flat_map(|(piece, count)| (0..count).map(move |task| (piece, [task, count]))).collect();
        MapKernel { pieces, tasks }
    }
}

impl Kernel for MapKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.tasks.len()]
    }

    fn scratch_words(&self) -> usize {
        self.pieces.iter().map(|piece| piece.program.scratch_words()).max().unwrap_or(0)
    }

    fn run(&self, _: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        let (piece, share) = self.tasks[task];
        self.pieces[piece].run(share, &io.inputs, io.outputs[0], scratch.block.as_mut());
    }
}
