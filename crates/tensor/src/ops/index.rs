//! Reading and writing at indices, which are tensors of any integer type. A negative index counts from the end. Indices
//! stay on the device, so one outside the axis is no error: it reads zero and writes nothing.

use tilewright_graph::{DType, Op, ReduceOp};

use super::arithmetic::common_shape;
use crate::{Operand, Tensor};

impl Tensor {
    /// The entries along the first axis at these indices, as an embedding looks them up. A negative index counts from
    /// the end, and one outside gives zeros.
    #[track_caller]
    pub fn take(&self, indices: &Tensor) -> Tensor {
        self.take_axis(0, indices)
    }

    /// [`Tensor::take`] along any axis, which the axes of `indices` replace.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let x = Tensor::from([[1, 2, 3], [4, 5, 6]]);
    /// assert_eq!(x.take_axis(1, &Tensor::from([-1, 0])).to_vec::<i32>()?, [3, 1, 6, 4]);
    /// assert_eq!(x.gather(1, &Tensor::from([[-1], [0]])).to_vec::<i32>()?, [3, 4]);
    /// assert_eq!(x.scatter_add(1, &Tensor::from([[0, 0]]), 10).to_vec::<i32>()?, [21, 2, 3, 24, 5, 6]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[doc(alias = "index_select")]
    #[track_caller]
    pub fn take_axis(&self, axis: isize, indices: &Tensor) -> Tensor {
        let Some(axis) = self.axis(axis) else { return self.no_axis(axis) };
        let (before, after) = (&self.shape()[..axis], &self.shape()[axis + 1..]);
        if let Some(packed) = self.packed().filter(|_| axis == 0) {
            let (size, rows) = (self.shape()[0], after[..after.len() - 1].iter().product());
            let firsts = indices.positions_in(size).minimum(size).reshape([indices.count(), 1]);
            let taken = packed.take(&if rows == 1 { firsts } else { firsts * rows + Tensor::arange(rows) });
            return taken.reshape([indices.shape(), after].concat());
        }
        let mut column = vec![1; after.len() + 1];
        column[0] = indices.count();
        let positions = indices.positions_in(self.shape()[axis]).reshape(column);
        let taken =
            Tensor::apply(Op::Gather(axis), &[self, &positions.broadcast(self.shape_with(axis, indices.count()))]);
        taken.reshape([before, indices.shape(), after].concat())
    }

    /// One element for each index, which replaces its own coordinate along the axis: NumPy's `take_along_axis`. The
    /// other axes broadcast. A negative index counts from the end, and one outside gives zero.
    #[doc(alias = "take_along_axis")]
    #[track_caller]
    pub fn gather(&self, axis: isize, indices: &Tensor) -> Tensor {
        let Some(axis) = self.axis(axis) else { return self.no_axis(axis) };
        let others = (indices.rank() == self.rank())
            .then(|| common_shape([&self.shape_with(axis, 1)[..], &indices.shape_with(axis, 1)]));
        let Some(mut shape) = others.flatten() else {
            return indices.refuse(format!("cannot gather from {self:?} at {indices:?} along axis {axis}"));
        };
        shape[axis] = self.shape()[axis];
        let (table, positions) = (self.broadcast(&shape), indices.positions_in(shape[axis]));
        shape[axis] = indices.shape()[axis];
        Tensor::apply(Op::Gather(axis), &[&table, &positions.broadcast(shape)])
    }

    /// A copy with `updates` put where [`Tensor::gather`] would read them. Of updates to one place the last stays, and
    /// those outside are dropped. Indices and updates broadcast, and updates take this tensor's type.
    #[doc(alias = "put_along_axis")]
    #[track_caller]
    pub fn scatter(&self, axis: isize, indices: &Tensor, updates: impl Into<Operand>) -> Tensor {
        self.scatter_with(None, axis, indices, updates.into())
    }

    /// Like [`Tensor::scatter`], but adds the updates, in a fixed order, so every run on a device gives the same bits.
    #[track_caller]
    pub fn scatter_add(&self, axis: isize, indices: &Tensor, updates: impl Into<Operand>) -> Tensor {
        self.scatter_with(Some(ReduceOp::Sum), axis, indices, updates.into())
    }

    /// Like [`Tensor::scatter_add`], but joins each update with what is there by any fold.
    #[track_caller]
    pub fn scatter_reduce(&self, join: ReduceOp, axis: isize, indices: &Tensor, updates: impl Into<Operand>) -> Tensor {
        self.scatter_with(Some(join), axis, indices, updates.into())
    }

    #[track_caller]
    fn scatter_with(&self, join: Option<ReduceOp>, axis: isize, indices: &Tensor, updates: Operand) -> Tensor {
        let Some(axis) = self.axis(axis) else { return self.no_axis(axis) };
        let updates = updates.tensor(self.dtype());
        let shape = common_shape([&self.shape_with(axis, 1)[..], indices.shape(), updates.shape()]);
        let fits = |shape: &tilewright_graph::Sizes| {
            indices.rank() == self.rank() && *shape == self.shape_with(axis, shape[axis])
        };
        let Some(shape) = shape.filter(fits) else {
            let why = format!("cannot put {updates:?} into {self:?} at {indices:?} along axis {axis}");
            return super::refuse(&[indices, &updates], why);
        };
        let positions = indices.positions_in(self.shape()[axis]).broadcast(&shape).around(axis);
        let operands = [&self.around(axis), &positions, &updates.broadcast(shape).around(axis)];
        Tensor::apply(Op::Scatter(join), &operands).reshape(self.shape())
    }

    /// These indices into an axis of `size`, as u32 that count from its start. Those outside it stay outside.
    #[track_caller]
    pub(super) fn positions_in(&self, size: usize) -> Tensor {
        if !self.dtype().is_integer() {
            return self.refuse(format!("indices must be integers, not {self:?}"));
        } else if size > u32::MAX as usize {
            return self.refuse(format!("an axis of {size} entries is too long to index"));
        }
        let mut index = self.clone();
        if self.dtype().is_signed() {
            index = index.cast(if size > i32::MAX as usize { DType::I64 } else { self.dtype().computed() });
            index = index.lt(0).select(&index + size, &index);
        }
        if index.dtype().words() == 2 {
            index = (&index >> 32).equals(0).select(&index, u32::MAX);
        }
        index.cast(DType::U32)
    }
}
