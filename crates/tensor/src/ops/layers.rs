//! Functions of whole rows, each one node of the graph. They work in f32, or f64, and keep the tensor's type.

use tilewright_graph::{Op, RowFunction};

use crate::{Operand, Tensor};

impl Tensor {
    /// `exp(x) / sum(exp(x))` along an axis.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Tensor {
        self.along(axis, RowFunction::Softmax)
    }

    /// The logarithm of [`Tensor::softmax`], which does not underflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Tensor {
        self.along(axis, RowFunction::LogSoftmax)
    }

    /// Divides each row by the root of its mean square plus `epsilon`, and multiplies by `weight`.
    #[track_caller]
    pub fn rms_norm(&self, weight: impl Into<Operand>, epsilon: f32) -> Tensor {
        let x = self.cast(self.float_type());
        Tensor::apply(Op::Rows(RowFunction::RmsNorm(epsilon.to_bits())), &[&x, &x.companion(weight.into())])
    }

    /// Takes each row's mean from it, divides by the root of its variance plus `epsilon`, multiplies by `weight` and
    /// adds `bias`.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// assert_eq!(Tensor::from([3f32, 7.0]).layer_norm(1, 0, 0.0).to_vec::<f32>()?, [-1.0, 1.0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn layer_norm(&self, weight: impl Into<Operand>, bias: impl Into<Operand>, epsilon: f32) -> Tensor {
        let x = self.cast(self.float_type());
        let operands = [&x, &x.companion(weight.into()), &x.companion(bias.into())];
        Tensor::apply(Op::Rows(RowFunction::LayerNorm(epsilon.to_bits())), &operands)
    }

    #[track_caller]
    fn along(&self, axis: isize, function: RowFunction) -> Tensor {
        match self.axis(axis) {
            None => self.no_axis(axis),
            Some(index) if index + 1 < self.rank() => self.transpose(axis, -1).along(-1, function).transpose(axis, -1),
            Some(_) => Tensor::apply(Op::Rows(function), &[&self.cast(self.float_type())]),
        }
    }

    /// Another operand of a function of these rows: one row or all, and computed in their type.
    #[track_caller]
    pub(super) fn companion(&self, operand: Operand) -> Tensor {
        let other = match operand {
            Operand::Tensor(other) if other.dtype().computed() == self.dtype().computed() => other,
            other => other.tensor(self.dtype().computed()),
        };
        if other.rank() == 1 && self.shape().ends_with(other.shape()) { other } else { other.broadcast(self.shape()) }
    }
}
