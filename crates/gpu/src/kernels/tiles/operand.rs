//! A plain load seen as a batch of matrices, which a block reads along whichever axis is contiguous.

use tilewright_graph::{DType, Expr};
use tilewright_kernel::{Array, Val};

use super::windows::{Gather, Windows};
use crate::kernels::Frame;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Axis {
    pub size: usize,
    pub stride: usize,
}

/// Matrices of `rows` by `depth`, where a product sums over the depth.
#[derive(Clone)]
pub struct Operand {
    pub input: usize,
    pub dtype: DType,
    pub offset: usize,
    /// Outermost first, with neighbours joined where they can be.
    pub batch: Vec<Axis>,
    pub rows: Axis,
    pub depth: Axis,
    /// Where its elements are, if its rows are an image's windows.
    pub windows: Option<Windows>,
}

impl Operand {
    /// The expression's last two axes as rows and depth, if it is a plain load.
    pub fn of(expr: &Expr) -> Option<Operand> {
        let (input, view) = expr.as_load()?;
        let mut axes: Vec<_> =
            expr.dims.iter().zip(&view.strides).map(|(&size, &stride)| Axis { size, stride }).collect();
        let (depth, rows, mut batch) = (axes.pop()?, axes.pop()?, Vec::<Axis>::new());
        for axis in axes.into_iter().filter(|axis| axis.size > 1) {
            match batch.last_mut() {
                Some(outer) if outer.stride == axis.size * axis.stride => {
                    *outer = Axis { size: outer.size * axis.size, ..axis }
                }
                _ => batch.push(axis),
            }
        }
        Some(Operand { input, dtype: expr.dtype(), offset: view.offset, batch, rows, depth, windows: None })
    }

    /// With rows and depth exchanged.
    pub fn swapped(self) -> Operand {
        Operand { rows: self.depth, depth: self.rows, ..self }
    }

    /// Whether neighbours in memory are neighbouring rows.
    pub fn is_transposed(&self) -> bool {
        self.rows.stride == 1 && self.depth.stride != 1
    }

    /// Puts a pair for rows and depth in memory's order: across *lines*, then along them.
    pub fn as_stored<T>(&self, rows: T, depth: T) -> (T, T) {
        if self.is_transposed() { (depth, rows) } else { (rows, depth) }
    }

    /// Whether lines are contiguous and all start at multiples of `step`.
    pub fn aligns_to(&self, step: usize) -> bool {
        let (lines, along) = self.as_stored(self.rows, self.depth);
        along.stride == 1
            && self.windows.as_ref().is_none_or(|windows| windows.align_to(step))
            && self.batch.iter().map(|axis| axis.stride).chain([self.offset, lines.stride]).all(|size| size % step == 0)
    }

    /// The most elements that one load can take.
    pub fn vector(&self) -> u32 {
        let len = self.as_stored(self.rows, self.depth).1.size;
        [8, 4, 2]
            .into_iter()
            .find(|&n| n * self.dtype.size() <= 16 && len.is_multiple_of(n) && self.aligns_to(n))
            .unwrap_or(1) as u32
    }

    /// A batch index as coordinates.
    pub fn coordinates<'k>(&self, f: &Frame<'k>, mut index: Val<'k>) -> Vec<Val<'k>> {
        let mut coordinates = vec![index; self.batch.len()];
        for (axis, coordinate) in self.batch.iter().zip(&mut coordinates).skip(1).rev() {
            let size = f.size(axis.size);
            (*coordinate, index) = (index % size, index / size);
        }
        coordinates.iter_mut().take(1).for_each(|first| *first = index);
        coordinates
    }

    /// One of its matrices, in a kernel.
    pub fn reader<'k>(&self, f: &Frame<'k>, batch: Val<'k>) -> Reader<'k> {
        let steps = self.coordinates(f, batch).into_iter().zip(&self.batch);
        let start = steps.fold(f.size(self.offset), |sum, (coordinate, axis)| sum + coordinate * f.size(axis.stride));
        let (lines, along) = self.as_stored(self.rows, self.depth);
        let sizes = [lines.size, along.size].map(|size| f.variable_size(size));
        Reader {
            array: f.input(self.input),
            start,
            sizes,
            strides: [f.size(lines.stride), f.size(along.stride)],
            vector: self.vector(),
            gather: self.windows.as_ref().map(|windows| windows.gather(f)),
        }
    }
}

/// Reads runs of a matrix's lines, with zeros outside it.
pub struct Reader<'k> {
    pub array: Array<'k>,
    start: Val<'k>,
    sizes: [Val<'k>; 2],
    strides: [Val<'k>; 2],
    vector: u32,
    gather: Option<Gather<'k>>,
}

/// A run that one thread copies: its line and its place along it, and whether the thread has one at all.
#[derive(Clone, Copy)]
pub struct Piece<'k> {
    pub line: Val<'k>,
    pub along: Val<'k>,
    pub live: Val<'k>,
}

/// This thread's share of `lines` lines of `len` elements, in runs of `run`.
pub fn pieces<'k>(f: &Frame<'k>, (lines, len): (u32, u32), run: u32) -> Vec<Piece<'k>> {
    let (thread, threads, across) = (f.k.thread(), f.k.threads(), len / run);
    let piece = |first: u32| {
        let (line, along) = if threads % across == 0 {
            (thread / across + first / across, thread % across)
        } else {
            ((thread + first) / across, (thread + first) % across)
        };
        Piece {
            line,
            along: along * run,
            live: if first + threads <= lines * across { f.always() } else { line.lt(lines) },
        }
    };
    (0..lines * across).step_by(threads as usize).map(piece).collect()
}

impl<'k> Reader<'k> {
    /// The loads of a run of `run` elements from `origin` plus the piece: each one's index, count and guard.
    fn loads(
        &self,
        origin: (Val<'k>, Val<'k>),
        piece: Piece<'k>,
        run: u32,
    ) -> impl Iterator<Item = (Val<'k>, u32, Val<'k>)> {
        let (line, along, count) = (origin.0 + piece.line, origin.1 + piece.along, self.vector.min(run));
        (0..run).step_by(count as usize).map(move |i| {
            let (index, is_inside) = self.locate(line, along + i);
            (index, count, piece.live & is_inside)
        })
    }

    /// The elements of a line from this one on.
    pub fn rest(&self, along: Val<'k>) -> Val<'k> {
        self.sizes[1] - along
    }

    /// An element's index, and whether there is one.
    pub fn locate(&self, line: Val<'k>, along: Val<'k>) -> (Val<'k>, Val<'k>) {
        let exists = line.lt(self.sizes[0]) & along.lt(self.sizes[1]);
        let Some(gather) = &self.gather else {
            return (self.start + line * self.strides[0] + along * self.strides[1], exists);
        };
        let (index, is_inside) = gather.locate(self.start, &gather.window(line), &gather.depth(along));
        (index, exists & is_inside)
    }

    pub fn floats(&self, origin: (Val<'k>, Val<'k>), piece: Piece<'k>, run: u32) -> Vec<Val<'k>> {
        self.loads(origin, piece, run)
            .flat_map(|(index, count, live)| self.array.load(index, count, Some(live)))
            .collect()
    }

    /// The same for 16-bit elements, left in pairs.
    pub fn pairs(&self, origin: (Val<'k>, Val<'k>), piece: Piece<'k>, run: u32) -> Vec<Val<'k>> {
        let words: Vec<_> = self
            .loads(origin, piece, run)
            .flat_map(|(index, count, live)| self.array.words(index, count, live))
            .collect();
        if self.vector > 1 { words } else { words.chunks(2).map(|pair| pair[0] | pair[1] << 16).collect() }
    }
}
