//! Parts of a tensor. Those that run forwards are views, and free.

use std::fmt;
use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use tilewright_graph::Op;

use crate::{Axes, Tensor};

/// A part of one axis: a range of any kind, or one position, which removes the axis. Negative numbers count from the
/// end. Unlike in NumPy, a range that reaches outside the axis is an error.
#[derive(Clone, Copy, Debug)]
pub struct Span(Bounds);

#[derive(Clone, Copy, Debug)]
enum Bounds {
    At(i128),
    From(i128),
    Before(i128, i128),
    Through(i128, i128),
}

macro_rules! spans {
    ($($integer:ty),*) => {$(
        spans!(@from $integer, |at| At(at as i128));
        spans!(@from RangeFrom<$integer>, |range| From(range.start as i128));
        spans!(@from Range<$integer>, |range| Before(range.start as i128, range.end as i128));
        spans!(@from RangeTo<$integer>, |range| Before(0, range.end as i128));
        spans!(@from RangeInclusive<$integer>, |range| Through(*range.start() as i128, *range.end() as i128));
        spans!(@from RangeToInclusive<$integer>, |range| Through(0, range.end as i128));
    )*};
    (@from $source:ty, |$value:pat_param| $kind:ident $numbers:tt) => {
        impl From<$source> for Span {
            fn from($value: $source) -> Span {
                Span(Bounds::$kind $numbers)
            }
        }
    };
}
spans!(i32, i64, isize, u32, usize);
spans!(@from RangeFull, |_| From(0));

impl Span {
    /// The positions that it covers in an axis of this size.
    fn within(self, size: usize) -> Option<Range<usize>> {
        let size = size as i128;
        let place = |position: i128| if position < 0 { position + size } else { position };
        let (start, end) = match self.0 {
            Bounds::At(at) => (place(at), place(at) + 1),
            Bounds::From(start) => (place(start), size),
            Bounds::Before(start, end) => (place(start), place(end)),
            Bounds::Through(start, last) => (place(start), place(last) + 1),
        };
        (0 <= start && start <= end && end <= size).then_some(start as usize..end as usize)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Bounds::At(at) => write!(f, "{at}"),
            Bounds::From(start) => write!(f, "{start}.."),
            Bounds::Before(start, end) => write!(f, "{start}..{end}"),
            Bounds::Through(start, last) => write!(f, "{start}..={last}"),
        }
    }
}

/// A [`Span`], or a tuple of up to six, for the leading axes of a tensor.
pub trait Spans {
    /// One for each axis, in order.
    fn spans(self) -> Vec<Span>;
}

impl<A: Into<Span>> Spans for A {
    fn spans(self) -> Vec<Span> {
        vec![self.into()]
    }
}

macro_rules! tuples {
    ($(($($name:ident $field:tt),*))*) => {$(
        impl<$($name: Into<Span>),*> Spans for ($($name,)*) {
            fn spans(self) -> Vec<Span> {
                vec![$(self.$field.into()),*]
            }
        }
    )*};
}
tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

impl Tensor {
    /// A part of each leading axis, as NumPy's `x[1, :, -2:]`.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let x = Tensor::arange(12).reshape([2, 2, 3]);
    /// assert_eq!(x.at((1, .., -2..)).to_vec::<u32>()?, [7, 8, 10, 11]);
    /// assert_eq!(x.slice(-1, 0).to_vec::<u32>()?, [0, 3, 6, 9]);
    /// assert_eq!(x.at((0, 0)).slice_by(0, .., -2).to_vec::<u32>()?, [2, 0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[doc(alias = "index")]
    #[track_caller]
    pub fn at(&self, spans: impl Spans) -> Tensor {
        let mut part = self.clone();
        for (axis, span) in spans.spans().into_iter().enumerate().rev() {
            part = part.slice(axis as isize, span);
        }
        part
    }

    /// A part of one axis.
    #[track_caller]
    pub fn slice(&self, axis: isize, span: impl Into<Span>) -> Tensor {
        self.slice_by(axis, span, 1)
    }

    /// Every `step`th entry of a part of one axis. A negative step starts from the part's last entry.
    #[track_caller]
    pub fn slice_by(&self, axis: isize, span: impl Into<Span>, step: isize) -> Tensor {
        let (span, stride) = (span.into(), step.unsigned_abs());
        let Some(index) = self.axis(axis) else { return self.no_axis(axis) };
        let Some(range) = span.within(self.shape()[index]).filter(|_| step != 0) else {
            return self.refuse(format!("cannot take {span} in steps of {step} along axis {axis} of {self:?}"));
        };
        let len = range.len().div_ceil(stride);
        let part = if step < 0 && len > 1 {
            self.take_axis(axis, &Tensor::range(crate::DType::U32, range.end - 1, range.start as i64 - 1, step))
        } else if len == self.shape()[index] {
            self.clone()
        } else if self.packed().is_some() && index + 2 == self.rank() && step > 0 {
            self.take_rows(&Vec::from_iter(range.step_by(stride)))
        } else {
            let start = if step < 0 { range.end - len } else { range.start };
            Tensor::apply(Op::Slice { axis: index, start, len, step: stride }, &[self])
        };
        if matches!(span.0, Bounds::At(_)) { part.squeeze(axis) } else { part }
    }

    /// Reverses the order along these axes.
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Tensor {
        let (marked, mut flipped) = match self.marked(&axes) {
            Ok(marked) => (marked, self.clone()),
            Err(mistake) => return mistake,
        };
        for axis in (0..marked.len()).filter(|&axis| marked[axis]) {
            flipped = flipped.slice_by(axis as isize, .., -1);
        }
        flipped
    }

    /// Consecutive parts of an axis, whose sizes add up to it.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let [q, k, v] = Tensor::arange(8).split(-1, [4, 2, 2]);
    /// let [low, high] = q.chunk(0);
    /// assert_eq!(Tensor::concat(&[v, k, high, low], 0).to_vec::<u32>()?, [6, 7, 4, 5, 2, 3, 0, 1]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn split<const N: usize>(&self, axis: isize, sizes: [usize; N]) -> [Tensor; N] {
        let parts = self.split_vec(axis, &sizes);
        std::array::from_fn(|index| parts[index].clone())
    }

    /// [`Tensor::split`], for a number of parts that is known only at run time.
    #[track_caller]
    pub fn split_vec(&self, axis: isize, sizes: &[usize]) -> Vec<Tensor> {
        let total = sizes.iter().fold(0usize, |total, &size| total.saturating_add(size));
        if self.axis(axis).is_none_or(|axis| self.shape()[axis] != total) {
            return vec![self.refuse(format!("cannot split axis {axis} of {self:?} into {sizes:?}")); sizes.len()];
        }
        let (mut parts, mut start) = (Vec::with_capacity(sizes.len()), 0);
        for size in sizes {
            parts.push(self.slice(axis, start..start + size));
            start += size;
        }
        parts
    }

    /// `N` parts of an axis. If they cannot be equal, the first ones are longer by one.
    #[track_caller]
    pub fn chunk<const N: usize>(&self, axis: isize) -> [Tensor; N] {
        let size = self.axis(axis).map_or(0, |axis| self.shape()[axis]);
        self.split(axis, std::array::from_fn(|index| size / N + usize::from(index < size % N)))
    }
}
