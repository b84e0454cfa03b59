//! A program with the sizes of one launch.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use tilewright_graph::{CustomStep, Result, Routine, Strided, Type, View, ensure};

use super::{Number, Program};

/// The routine of a user's kernel. Its operands are the program's inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// What it does for each tile.
    pub program: Arc<Program>,
    /// The whole outputs.
    pub outputs: Vec<Type>,
    /// The words of the run-time scalars.
    pub scalars: Vec<u32>,
    /// The number of tiles along each axis of the outputs.
    pub grid: Vec<usize>,
}

impl Call {
    /// Fails unless the outputs have the same number of tiles along each axis. An axis that one lacks has one tile.
    pub fn new(program: Arc<Program>, outputs: Vec<Type>, scalars: Vec<u32>) -> Result<Call> {
        let rank = outputs.iter().map(|ty| ty.shape().len()).max().unwrap_or(0);
        let mut grids = outputs.iter().zip(&program.parameters.outputs).map(|(whole, tile)| {
            let counts = whole.shape().iter().zip(tile.shape()).map(|(size, tile)| size.div_ceil(*tile));
            Vec::from_iter(counts.chain(std::iter::repeat(1)).take(rank))
        });
        let grid = grids.next().unwrap_or_default();
        for (index, other) in (1..).zip(grids) {
            ensure!(other == grid, "output 0 has {grid:?} tiles and output {index} has {other:?}; they must agree");
        }
        Ok(Call { program, outputs, scalars, grid })
    }

    /// The call that a step makes.
    pub fn of(CustomStep { custom, .. }: &CustomStep) -> Result<&Call> {
        custom.get().ok_or_else(super::outside)
    }

    /// The number of tiles in each output.
    pub fn tiles(&self) -> usize {
        self.grid.iter().product()
    }

    /// The `tile`th tile's index along an axis.
    #[inline]
    pub fn position(&self, tile: usize, axis: usize) -> usize {
        match (self.grid[axis], self.grid[axis + 1..].iter().product()) {
            (1, _) => 0,
            (tiles, 1) if tile < tiles => tile,
            (tiles, inner) => tile / inner % tiles,
        }
    }

    /// A number's word in the `tile`th tile.
    #[inline]
    pub fn word(&self, number: Number, tile: usize, inputs: &[Strided]) -> u32 {
        match number {
            Number::Position(axis) => self.position(tile, axis) as u32,
            Number::InputSize(input, axis) => inputs[input].ty.shape()[axis] as u32,
            Number::OutputSize(output, axis) => self.outputs[output].shape()[axis] as u32,
            Number::Scalar(index) => self.scalars[index],
        }
    }
}

impl Routine for Call {
    fn results(&self) -> &[Type] {
        &self.outputs
    }

    fn evaluate(&self, operands: &[Vec<f64>], types: &[&Type]) -> Result<Vec<Vec<f64>>> {
        super::reference::evaluate(self, operands, types)
    }
}

/// One line, or with `{:#}` the program too.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} on {:?} tiles", self.program.name, self.grid)?;
        if f.alternate() { write!(f, "\n{}", self.program) } else { Ok(()) }
    }
}

/// The part of a tile that lies inside an array.
pub struct Window<'a> {
    tile: &'a [usize],
    strides: &'a [usize],
    /// The position of its first element, and its size along each axis.
    start: usize,
    inside: [usize; Window::MAX_RANK],
}

impl<'a> Window<'a> {
    /// The most axes of a kernel's input or output.
    pub const MAX_RANK: usize = 8;

    /// The tile of shape `tile` that is the `index(axis)`th along each axis of an array.
    #[inline]
    pub fn new(shape: &[usize], view: &'a View, tile: &'a [usize], index: impl Fn(usize) -> usize) -> Self {
        let mut window = Window { tile, strides: &view.strides, start: view.offset, inside: [1; Window::MAX_RANK] };
        for (axis, (&size, &len)) in shape.iter().zip(tile).enumerate() {
            let first = index(axis).saturating_mul(len).min(size);
            window.inside[axis] = len.min(size - first);
            window.start += first * view.strides[axis];
        }
        window
    }

    fn is_whole(&self) -> bool {
        self.tile.iter().zip(&self.inside).all(|(len, inside)| len == inside)
    }

    /// The position of the tile's first element, if the others follow it in order.
    #[inline]
    pub fn as_run(&self) -> Option<usize> {
        let axes = self.tile.iter().zip(self.strides).rev().filter(|(len, _)| **len > 1);
        let is_dense = axes.into_iter().try_fold(1, |step, (len, &stride)| (stride == step).then_some(step * len));
        is_dense.filter(|_| self.is_whole()).map(|_| self.start)
    }

    /// The step between neighbours in a line.
    #[inline]
    pub fn step(&self) -> usize {
        self.strides.last().copied().unwrap_or(0)
    }

    /// Cuts some of the tile's elements into lines along its last axis. Each comes with its position in the array, and
    /// with how many of its elements are inside.
    #[inline]
    pub fn lines(&self, elements: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize, usize)> {
        let (outer, width) = (self.tile.len().saturating_sub(1), self.tile.last().copied().unwrap_or(1));
        (elements.start >> width.ilog2()..(elements.end + width - 1) >> width.ilog2()).map(move |mut line| {
            let own = elements.start.max(line * width)..elements.end.min((line + 1) * width);
            let column = own.start - line * width;
            let (mut position, mut len) =
                (self.start + column * self.step(), self.inside[outer].saturating_sub(column));
            for axis in (0..outer).rev() {
                let coordinate = line & (self.tile[axis] - 1);
                line >>= self.tile[axis].ilog2();
                position += coordinate * self.strides[axis];
                len *= usize::from(coordinate < self.inside[axis]);
            }
            (own.clone(), position, len.min(own.len()))
        })
    }
}
