//! Products with matrices that the device chooses, as in a mixture of experts.

use tilewright_graph::{DType, Op};

use super::arithmetic::common_shape;
use crate::Tensor;

impl Tensor {
    /// Each row, `[..., k]`, times the transpose of the one of `experts [count, n, k]` that its integer in `choices` names,
    /// giving `[..., n]`. The leading axes broadcast with `choices`. Only the chosen matrices are read, once for each row.
    /// A negative choice counts from the end, and one outside is a matrix of zeros.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let experts = Tensor::from([[1f32, 0.0], [0.0, 1.0], [1.0, 1.0]]).reshape([3, 1, 2]);
    /// let y = Tensor::from([3f32, 4.0]).linear_experts(&experts, &Tensor::from([2, 0]));
    /// assert_eq!(y.to_vec::<f32>()?, [7.0, 3.0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn linear_experts(&self, experts: &Tensor, choices: &Tensor) -> Tensor {
        let are_floats = [self, experts].iter().all(|x| x.dtype().computed() == DType::F32);
        let outer = self.shape().split_last().filter(|(depth, _)| are_floats && experts.shape().last() == Some(depth));
        let outer = outer.and_then(|(_, outer)| common_shape([outer, choices.shape()]));
        let (Some(outer), &[count, n, k]) = (outer, experts.shape()) else {
            let why = format!("cannot multiply {self:?} by the experts {experts:?} that {choices:?} chooses");
            return super::refuse(&[self, experts, choices], why);
        };
        let choices = choices.positions_in(count).broadcast(&outer).flatten(0, -1);
        let x = self.broadcast([&outer[..], &[k]].concat()).reshape([choices.count(), 1, k]);
        let products = match experts.packed() {
            _ if experts.count() == 0 => x.matmul(&experts.take(&choices).transpose(-1, -2)),
            Some(packed) => Tensor::apply(Op::Linear(Some(packed.packing)), &[&x, &packed.words, &choices]),
            None => Tensor::apply(Op::Linear(None), &[&x, experts, &choices]),
        };
        products.reshape([&outer[..], &[n]].concat())
    }
}
