//! The terms that bring values into a tile.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tilewright_graph::DType;

use crate::isa::{Isa, dispatch};
use crate::kernels::transpose::transpose;
use crate::kernels::{by_size, copy, decode};
use crate::memory::Region;

/// Lines that are shorter than this are read an element at a time.
const MIN_LINE: usize = 8;

/// `lines` lines, `pitch` elements apart, of `len` elements, `step` apart.
#[derive(Clone, Copy)]
pub struct Walk {
    pub start: usize,
    pub lines: usize,
    pub pitch: usize,
    pub len: usize,
    pub step: usize,
}

impl Walk {
    /// The same elements as one line, if they are evenly spaced.
    fn joined(self) -> Walk {
        match self.len {
            1 => Walk { lines: 1, len: self.lines, step: self.pitch, ..self },
            len if self.pitch == len * self.step => Walk { lines: 1, len: self.lines * len, ..self },
            _ => self,
        }
    }

    /// Elements from the first to the last.
    fn span(self) -> usize {
        (self.lines - 1) * self.pitch + (self.len - 1) * self.step + 1
    }

    /// Sets each of `out` to a function of its element's distance from the start.
    #[inline(always)]
    fn collect<T>(self, out: &mut [T], mut element: impl FnMut(usize) -> T) {
        if self.len < MIN_LINE && self.lines > self.len {
            for i in 0..self.len {
                let lines = out.chunks_exact_mut(self.len).take(self.lines).enumerate();
                lines.for_each(|(line, out)| out[i] = element(line * self.pitch + i * self.step));
            }
            return;
        }
        for (line, out) in out.chunks_exact_mut(self.len).take(self.lines).enumerate() {
            out.iter_mut().enumerate().for_each(|(i, out)| *out = element(line * self.pitch + i * self.step));
        }
    }
}

/// Repeats each of `values` over its equal share of `out`.
pub fn spread(isa: Isa, dtype: DType, values: &[u32], out: &mut [u32]) {
    #[inline(always)]
    fn typed<T: Pod>(values: &[T], out: &mut [T]) {
        const AHEAD: usize = 16;
        let (len, end) = (out.len() / values.len(), out.len());
        for (row, &value) in values.iter().enumerate() {
            // A short row is filled with one store, whose excess the next rows overwrite.
            if len <= AHEAD && row * len + AHEAD <= end {
                out[row * len..][..AHEAD].fill(value);
            } else {
                out[row * len..][..len].fill(value);
            }
        }
    }
    dispatch!(isa, _simd => match dtype.words() {
        1 => typed(values, out),
        _ => typed::<u64>(cast_slice(values), cast_slice_mut(out)),
    });
}

pub fn positions(isa: Isa, walk: Walk, out: &mut [u32]) {
    dispatch!(isa, _simd => walk.joined().collect(out, |distance| (walk.start + distance) as u32));
}

/// Reads the elements of a walk as words.
pub fn elements(isa: Isa, from: Region, dtype: DType, walk: Walk, spare: &mut [u32], out: &mut [u32]) {
    let (walk, size) = (walk.joined(), dtype.size());
    let bytes: &[u8] = from.get(walk.start * size, walk.span() * size);
    if walk.step == 1 && (walk.lines == 1 || walk.len >= MIN_LINE) {
        return dispatch!(isa, _simd => {
            for (line, out) in out.chunks_exact_mut(walk.len * dtype.words()).enumerate() {
                let bytes = &bytes[line * walk.pitch * size..][..walk.len * size];
                if size >= 4 { copy(cast_slice(bytes), out) } else { decode(isa, dtype, bytes, out) }
            }
        });
    }
    if size == 4 && walk.pitch == 1 && walk.step > 1 && walk.lines.min(walk.len) >= MIN_LINE {
        return transpose(isa, [walk.len, walk.lines], (cast_slice(bytes), walk.step), (out, walk.len));
    }
    widened(isa, dtype, spare, out, |out| {
        by_size!(size, T => {
            let elements: &[T] = cast_slice(bytes);
            walk.collect(cast_slice_mut(out), |distance| elements[distance]);
        })
    });
}

/// Fills `out` with the words of the stored elements that `collect` writes.
fn widened(isa: Isa, dtype: DType, spare: &mut [u32], out: &mut [u32], collect: impl FnOnce(&mut [u8])) {
    if dtype.size() >= 4 {
        return collect(cast_slice_mut(out));
    }
    let bytes = &mut cast_slice_mut(spare)[..out.len() * dtype.size()];
    collect(bytes);
    dispatch!(isa, _simd => decode(isa, dtype, bytes, out));
}

/// What a gather reads.
pub struct Table {
    pub from: Region,
    pub dtype: DType,
    pub rows: usize,
    pub stride: usize,
}

impl Table {
    /// Reads the elements of a walk, moved by an index for each line or for each element.
    pub fn gather(&self, isa: Isa, walk: Walk, indices: &[u32], spare: &mut [u32], out: &mut [u32]) {
        let Table { from, dtype, rows, stride } = *self;
        let per_element = indices.len() > walk.lines;
        if !per_element && walk.len >= MIN_LINE {
            for (line, (out, &index)) in out.chunks_exact_mut(walk.len * dtype.words()).zip(indices).enumerate() {
                if (index as usize) < rows {
                    let start = walk.start + line * walk.pitch + index as usize * stride;
                    elements(isa, from, dtype, Walk { start, lines: 1, ..walk }, spare, out);
                } else {
                    out.fill(0);
                }
            }
            return;
        }
        widened(isa, dtype, spare, out, |out| {
            by_size!(dtype.size(), T => {
                let elements: &[T] = &from.get(0, from.len() / size_of::<T>())[walk.start..];
                let element = |distance: usize, index: u32| match index as usize {
                    row if row < rows => elements[distance + row * stride],
                    _ => 0,
                };
                for (line, out) in cast_slice_mut::<u8, T>(out).chunks_exact_mut(walk.len).enumerate() {
                    let (start, out) = (line * walk.pitch, out.iter_mut().enumerate());
                    if per_element {
                        let indices = &indices[line * walk.len..];
                        out.zip(indices).for_each(|((i, out), &index)| *out = element(start + i * walk.step, index));
                    } else {
                        out.for_each(|(i, out)| *out = element(start + i * walk.step, indices[line]));
                    }
                }
            })
        });
    }
}
