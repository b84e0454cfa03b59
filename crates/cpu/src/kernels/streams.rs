//! The memory that an epilogue reads or writes for each result, so that it can be asked for while results are computed.

use std::ops::Range;

use smallvec::SmallVec;
use tilewright_graph::{Expr, TermOp, View};

use crate::memory::{Region, prefetch};

const MAX_STREAMS: usize = 4;

/// For each array: where it is, as an empty slice; the word for the first row and column; and the step to the next row's.
#[derive(Default)]
pub struct Streams<'a>(SmallVec<(&'a [u32], usize, usize), MAX_STREAMS>);

impl<'a> Streams<'a> {
    pub fn new(epilogue: &Expr, inputs: &'a [Region], (output, target): (&'a Region, &View)) -> Self {
        let loads = epilogue.terms.iter().filter_map(|term| match &term.op {
            TermOp::Load { input, view } => Some((&inputs[*input], view, term.dtype)),
            _ => None,
        });
        let streams =
            [(output, target, epilogue.dtype())].into_iter().chain(loads).filter_map(|(region, view, dtype)| {
                let is_stream = matches!(view.strides[..], [(1..), 1]) && dtype.size() == 4;
                is_stream.then(|| (region.get(0, 0), view.offset, view.strides[0]))
            });
        Streams(streams.take(MAX_STREAMS).collect())
    }

    /// The same from this row and column on.
    pub fn at(&self, row: usize, column: usize) -> Self {
        Streams(self.0.iter().map(|&(array, first, pitch)| (array, first + row * pitch + column, pitch)).collect())
    }

    /// Visits the part of each array for some results: the array, and each run of words in it.
    #[inline(always)]
    pub fn parts(&self, rows: Range<usize>, columns: Range<usize>, mut visit: impl FnMut(&'a [u32], usize, usize)) {
        for &(array, first, pitch) in &self.0 {
            if pitch == columns.len() {
                visit(array, first + rows.start * pitch + columns.start, rows.len() * pitch);
                continue;
            }
            for row in rows.clone() {
                visit(array, first + row * pitch + columns.start, columns.len());
            }
        }
    }

    #[inline(always)]
    pub fn expect(&self, rows: Range<usize>, columns: Range<usize>) {
        self.parts(rows, columns, |array, first, len| prefetch(array, 4 * first, 4 * len));
    }
}

/// Cache lines that a kernel asks for one at a time, among its multiply-adds. Those past its room are left out.
pub struct Wishes {
    lines: [*const u32; 256],
    count: usize,
}

impl Wishes {
    pub const NONE: Wishes = Wishes { lines: [std::ptr::null(); 256], count: 0 };

    pub fn clear(&mut self) {
        self.count = 0;
    }

    #[inline(always)]
    pub fn add<T>(&mut self, array: &[T], first_word: usize, words: usize) {
        let start = array.as_ptr().cast::<u32>().wrapping_add(first_word);
        let count = words.div_ceil(16).min(self.lines.len() - self.count);
        for (line, slot) in self.lines[self.count..][..count].iter_mut().enumerate() {
            *slot = start.wrapping_add(16 * line);
        }
        self.count += count;
    }

    pub fn lines(&self) -> &[*const u32] {
        &self.lines[..self.count]
    }
}
