//! Reductions of floats along one axis, always summed in f32.

use tilewright_graph::{DType, Op, ReduceOp};

use crate::Tensor;

impl Tensor {
    /// The sums along an axis, which is removed.
    #[track_caller]
    pub fn sum(&self, axis: isize) -> Tensor {
        self.reduce(ReduceOp::Sum, axis)
    }

    /// The largest values along an axis, which is removed; NaN where there is one.
    #[track_caller]
    pub fn max(&self, axis: isize) -> Tensor {
        self.reduce(ReduceOp::Max, axis)
    }

    /// The means along an axis, which is removed.
    #[track_caller]
    pub fn mean(&self, axis: isize) -> Tensor {
        let count = self.axis(axis).map_or(1, |axis| self.shape()[axis]);
        (self.cast(DType::F32).sum(axis) / count as f32).cast(self.float_type())
    }

    #[track_caller]
    fn reduce(&self, op: ReduceOp, axis: isize) -> Tensor {
        let Some(axis) = self.axis(axis) else { return self.refuse(format!("{self:?} has no axis {axis}")) };
        let (mut order, mut shape): (Vec<_>, _) = ((0..self.shape().len()).collect(), self.shape().to_vec());
        order[axis..].rotate_left(1);
        shape.remove(axis);
        Tensor::apply(Op::Reduce(op), &[&self.permute(order)]).reshape(shape)
    }
}
