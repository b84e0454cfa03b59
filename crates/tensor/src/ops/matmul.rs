//! Matrix products. Floats of up to 32 bits are summed in f32, and no operand is widened in memory.

use tilewright_graph::{DType, Op, Sizes, Tiling, Whole};

use super::arithmetic::common_shape;
use crate::Tensor;

impl Tensor {
    /// The matrix product, by NumPy's rules: leading axes broadcast, and a vector is a row on the left and a column on
    /// the right.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        self.matmul_with(other, Tiling::default())
    }

    /// The same, on a required engine or tile size. Evaluation fails where the device cannot serve them.
    #[track_caller]
    pub fn matmul_with(&self, other: &Tensor, tiling: Tiling) -> Tensor {
        if let Some(weight) = other.transposed_packed().filter(|_| tiling == Tiling::default()) {
            return self.linear(&weight);
        } else if self.rank() > 2 && other.rank() == 2 && other.packed().is_none() {
            // A model has many such layers, each of which would be four nodes.
            return Tensor::composite([self, other], tiling, |[a, b], tiling| {
                a.matmul_by(b, |x, weight| x.times_transposed(weight, tiling))
            });
        }
        self.matmul_by(other, |x, weight| x.times_transposed(weight, tiling))
    }

    /// [`Tensor::matmul`] of floats that are all whole numbers within ±255, as differences of bytes are. A device may
    /// multiply them as integers, so other values give an unspecified result.
    #[doc(hidden)]
    #[track_caller]
    pub fn matmul_of_whole_numbers(&self, other: &Tensor) -> Tensor {
        self.matmul_by(other, |x, weight| Tensor::apply(Op::WholeMatmul(Whole::Differences), &[x, weight]))
    }

    /// The product of u8 codes less `zero`, which is one number or one for each row, and a weight of `[k, n]` whose floats
    /// are all i8. `is_narrow` says that those are within ±64.
    #[doc(hidden)]
    #[track_caller]
    pub fn matmul_of_bytes(&self, zero: &Tensor, weight: &Tensor, is_narrow: bool) -> Tensor {
        let op = Op::WholeMatmul(if is_narrow { Whole::NarrowBytes } else { Whole::Bytes });
        let totals = weight.derived(&[], |weight| weight.cast(DType::F32).sum(0));
        self.cast(DType::F32).matmul_by(weight, |x, weight| Tensor::apply(op, &[x, weight]))
            - zero.cast(DType::F32) * totals
    }

    /// NumPy's rules around a product of `[batch..., m, k]` and `[batch..., n, k]`.
    #[track_caller]
    fn matmul_by(&self, other: &Tensor, product: impl FnOnce(&Tensor, &Tensor) -> Tensor) -> Tensor {
        let (a, b) = (self.shape(), other.shape());
        let ((left, rows, depth), (right, other_depth, columns)) = match (a, b) {
            ([], _) | (_, []) => return self.misfit(other, "a scalar has no rows"),
            _ => (matrix_axes(a, [1, a[0]]), matrix_axes(b, [b[0], 1])),
        };
        let Some(batch) = common_shape([left, right]).filter(|_| depth == other_depth) else {
            return self.misfit(other, "their sizes do not match");
        };
        // Trailing batch axes that share the right operand count as more rows.
        let shared = right.iter().rev().take_while(|&&size| size == 1).count();
        let own = if shared == right.len() { 0 } else { batch.len() - shared };
        let shaped = |batch: &[usize], rows| Sizes::from_iter(batch.iter().copied().chain([rows, depth]));
        let all_rows = batch[own..].iter().fold(rows, |rows, &size| rows.saturating_mul(size));
        let x = self.broadcast(shaped(&batch, rows)).reshape(shaped(&batch[..own], all_rows));
        let weight = if b.len() == 1 { other.clone() } else { other.transpose(-1, -2) };
        let weight =
            weight.reshape(shaped(&right[..right.len() - shared], columns)).broadcast(shaped(&batch[..own], columns));
        let kept = [(a.len() > 1, rows), (b.len() > 1, columns)].into_iter().filter(|axis| axis.0).map(|axis| axis.1);
        product(&x, &weight).reshape(Sizes::from_iter(batch.into_iter().chain(kept)))
    }

    /// `[..., k]` times the transpose of `weight [n, k]`, giving `[..., n]`.
    #[track_caller]
    pub fn linear(&self, weight: &Tensor) -> Tensor {
        match (self.shape().split_last(), weight.shape()) {
            (Some((&depth, outer)), &[n, k]) if depth == k => self
                .reshape([outer.iter().product(), k])
                .times_transposed(weight, Tiling::default())
                .reshape([outer, &[n]].concat()),
            _ => self.misfit(weight, "a linear layer takes [..., k] and [n, k]"),
        }
    }

    /// f32 `[B1, M, K]` times the transposes of bf16 `weights [B0, N, K]`, giving f32 `[B1, M, N]` at f32 accuracy. Each
    /// slice of the weights serves `B1 / B0` consecutive slices of this. [`crate::Device::eval_into`] puts the result in
    /// a buffer of the caller's.
    #[track_caller]
    pub fn mixed_matmul(&self, weights: &Tensor, tiling: Tiling) -> Tensor {
        let (&[slices, m, depth], &[groups, n, k]) = (self.shape(), weights.shape()) else {
            return self.misfit(weights, "a mixed matmul takes [B1, M, K] and [B0, N, K]");
        };
        if (self.dtype(), weights.dtype()) != (DType::F32, DType::BF16) {
            return self.misfit(weights, "a mixed matmul takes f32 inputs and bf16 weights");
        } else if depth != k {
            return self.misfit(weights, "their last axes differ");
        } else if !slices.is_multiple_of(groups) {
            return self.misfit(weights, "the first's slices are not a multiple of the second's");
        } else if tilewright_graph::Type::new(DType::F32, [slices, m, n]).is_err() {
            return self.misfit(weights, "the result would have too many elements");
        }
        self.reshape([groups, slices / groups.max(1) * m, k]).times_transposed(weights, tiling).reshape([slices, m, n])
    }

    /// `[batch..., m, k]` by `[batch..., n, k]`.
    #[track_caller]
    fn times_transposed(&self, other: &Tensor, tiling: Tiling) -> Tensor {
        let dtype = self.dtype().promote(other.dtype());
        if dtype.computed() == DType::F32 {
            let float = |x: &Tensor| if x.dtype().is_float() { x.clone() } else { x.cast(dtype) };
            if let Some(packed) = other.packed().filter(|_| other.rank() == 2 && tiling == Tiling::default()) {
                return Tensor::apply(Op::Linear(Some(packed.packing)), &[&float(self), &packed.words]);
            }
            return Tensor::apply(Op::Matmul(tiling), &[&float(self), &float(other)]);
        } else if tiling != Tiling::default() || dtype == DType::Bool {
            return self.misfit(other, "matmul's engines take f32, f16 and bf16");
        }
        // Integers and f64 go as sums of products, which fuse into one pass.
        let spread = |x: &Tensor, from_end: usize| {
            let (before, after) = x.shape().split_at(x.shape().len().saturating_sub(from_end));
            x.reshape([before, &[1], after].concat())
        };
        (spread(self, 1) * spread(other, 2)).sum(-1).cast(dtype)
    }

    #[track_caller]
    fn misfit(&self, other: &Tensor, why: &str) -> Tensor {
        let described = |x: &Tensor| format!("{}{:?}", x.dtype(), x.shape());
        if self.check().is_ok() { other } else { self }.refuse(format!(
            "cannot multiply {} by {}: {why}",
            described(self),
            described(other)
        ))
    }
}

/// A shape's batch axes, rows and columns; a vector has the given ones.
fn matrix_axes(shape: &[usize], vector: [usize; 2]) -> (&[usize], usize, usize) {
    let (batch, &[rows, columns]) = shape.split_last_chunk().unwrap_or((&[], &vector));
    (batch, rows, columns)
}
