//! Operations that rearrange elements. All but `take` are free: they only change how the next operation loads.

use std::ops::Range;

use tilewright_graph::Op;

use crate::Tensor;

impl Tensor {
    /// The same elements in another shape.
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Tensor {
        if self.shape() == shape.as_ref() {
            self.clone()
        } else {
            Tensor::apply(Op::Reshape(shape.as_ref().into()), &[self])
        }
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this.
    #[track_caller]
    pub fn permute(&self, order: impl Into<Vec<usize>>) -> Tensor {
        Tensor::apply(Op::Permute(order.into()), &[self])
    }

    /// Swaps two axes. A negative axis counts from the end.
    #[track_caller]
    pub fn transpose(&self, a: isize, b: isize) -> Tensor {
        let (Some(i), Some(j)) = (self.axis(a), self.axis(b)) else {
            return self.refuse(format!("cannot swap axes {a} and {b} of {self:?}"));
        };
        let mut order: Vec<_> = (0..self.shape().len()).collect();
        order.swap(i, j);
        self.permute(order)
    }

    /// Repeats it to fill `shape`, by NumPy's rules.
    #[track_caller]
    pub fn broadcast(&self, shape: impl AsRef<[usize]>) -> Tensor {
        let shape = shape.as_ref();
        let padded = self.reshape([&vec![1; shape.len().saturating_sub(self.shape().len())], self.shape()].concat());
        if padded.shape() == shape { padded } else { Tensor::apply(Op::Broadcast(shape.into()), &[&padded]) }
    }

    /// A range along one axis.
    #[track_caller]
    pub fn slice(&self, axis: isize, range: Range<usize>) -> Tensor {
        match (self.axis(axis), range.end.checked_sub(range.start)) {
            (Some(axis), Some(len)) => Tensor::apply(Op::Slice { axis, start: range.start, len, step: 1 }, &[self]),
            _ => self.refuse(format!("cannot take {range:?} along axis {axis} of {self:?}")),
        }
    }

    /// The entries along the first axis at these integer indices, as an embedding looks them up. An index that is
    /// negative or too large gives zeros.
    #[track_caller]
    pub fn take(&self, indices: &Tensor) -> Tensor {
        let (mut column, mut shape) = (vec![1; self.shape().len().max(1)], self.shape().to_vec());
        column[0] = indices.count();
        shape.splice(..shape.len().min(1), [indices.count()]);
        let rows = Tensor::apply(Op::Gather(0), &[self, &indices.reshape(column).broadcast(shape)]);
        rows.reshape([indices.shape(), self.shape().get(1..).unwrap_or_default()].concat())
    }

    /// The index of an axis that may be counted from the end.
    pub(crate) fn axis(&self, axis: isize) -> Option<usize> {
        let rank = self.shape().len();
        if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize).filter(|&axis| axis < rank) }
    }
}
