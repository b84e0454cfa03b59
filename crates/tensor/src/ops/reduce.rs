//! Reductions over any [`Axes`], and running folds. Half-precision floats are summed in f32.

use tilewright_graph::{DType, Op, ReduceOp};

use crate::{Axes, Tensor};

impl Tensor {
    /// The sums. Bool and integers of under 32 bits give 32 bits.
    ///
    /// ```
    /// # use tilewright_tensor::{Keep, Tensor};
    /// let x = Tensor::from([[200u8, 100], [3, 4]]);
    /// assert_eq!(x.sum(-1).to_vec::<u32>()?, [300, 7]);
    /// assert_eq!(x.sum(..).item::<u32>()?, 307);
    /// assert_eq!(x.sum(Keep([0, 1])).shape(), [1, 1]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn sum(&self, axes: impl Axes) -> Tensor {
        self.summable().reduce(Op::Reduce(ReduceOp::Sum), &axes)
    }

    /// The products. Bool and integers of under 32 bits give 32 bits.
    #[track_caller]
    pub fn prod(&self, axes: impl Axes) -> Tensor {
        self.summable().reduce(Op::Reduce(ReduceOp::Product), &axes)
    }

    /// The largest values; NaN where there is one, and the type's lowest value where there are none.
    #[track_caller]
    pub fn max(&self, axes: impl Axes) -> Tensor {
        self.numeric().reduce(Op::Reduce(ReduceOp::Max), &axes).cast(self.dtype())
    }

    /// The smallest values; NaN where there is one, and the type's highest value where there are none.
    #[track_caller]
    pub fn min(&self, axes: impl Axes) -> Tensor {
        self.numeric().reduce(Op::Reduce(ReduceOp::Min), &axes).cast(self.dtype())
    }

    /// Whether some element is true or not zero.
    #[track_caller]
    pub fn any(&self, axes: impl Axes) -> Tensor {
        self.cast(DType::Bool).max(axes)
    }

    /// Whether every element is true or not zero.
    #[track_caller]
    pub fn all(&self, axes: impl Axes) -> Tensor {
        self.cast(DType::Bool).min(axes)
    }

    /// The u32 index of the first largest value, or of the first NaN. Several axes count as one, in row-major order.
    #[track_caller]
    pub fn argmax(&self, axes: impl Axes) -> Tensor {
        self.numeric().reduce(Op::ArgReduce(ReduceOp::Max), &axes)
    }

    /// The u32 index of the first smallest value, or of the first NaN. Several axes count as one, in row-major order.
    #[track_caller]
    pub fn argmin(&self, axes: impl Axes) -> Tensor {
        self.numeric().reduce(Op::ArgReduce(ReduceOp::Min), &axes)
    }

    /// The means.
    #[track_caller]
    pub fn mean(&self, axes: impl Axes) -> Tensor {
        let (rows, shape) = self.widened().rows_over(&axes);
        rows.row_mean(0).reshape(shape).cast(self.float_type())
    }

    /// The variances: the sums of squared distances from the mean, over their number less `correction`. That is 0 for a
    /// whole population, as in NumPy, and 1 for a sample, as in PyTorch.
    #[track_caller]
    pub fn var(&self, axes: impl Axes, correction: usize) -> Tensor {
        let (rows, shape) = self.widened().rows_over(&axes);
        (&rows - rows.row_mean(0)).square().row_mean(correction).reshape(shape).cast(self.float_type())
    }

    /// The roots of [`Tensor::var`].
    #[track_caller]
    pub fn std(&self, axes: impl Axes, correction: usize) -> Tensor {
        self.widened().var(axes, correction).sqrt().cast(self.float_type())
    }

    /// `log(sum(exp(x)))`, which does not overflow.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Axes) -> Tensor {
        let (rows, shape) = self.widened().rows_over(&axes);
        let top = Tensor::apply(Op::Reduce(ReduceOp::Max), &[&rows]);
        let shift = top.is_finite().select(&top, 0);
        let total = Tensor::apply(Op::Reduce(ReduceOp::Sum), &[&(rows - &shift).exp()]);
        (total.log() + shift).reshape(shape).cast(self.float_type())
    }

    /// The running sums along an axis, each element included. Bool and integers of under 32 bits give 32 bits.
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Tensor {
        self.scan(ReduceOp::Sum, axis)
    }

    /// The running products along an axis, each element included. Bool and integers of under 32 bits give 32 bits.
    #[track_caller]
    pub fn cumprod(&self, axis: isize) -> Tensor {
        self.scan(ReduceOp::Product, axis)
    }

    #[track_caller]
    fn scan(&self, op: ReduceOp, axis: isize) -> Tensor {
        let Some(axis) = self.axis(axis) else { return self.no_axis(axis) };
        Tensor::apply(Op::Scan(op), &[&self.summable().around(axis)]).reshape(self.shape())
    }

    #[track_caller]
    fn summable(&self) -> Tensor {
        match self.dtype() {
            DType::Bool => self.cast(DType::I32),
            dtype if dtype.is_integer() => self.cast(dtype.computed()),
            _ => self.clone(),
        }
    }

    #[track_caller]
    fn numeric(&self) -> Tensor {
        if self.dtype() == DType::Bool { self.cast(DType::U32) } else { self.clone() }
    }

    #[track_caller]
    fn row_mean(&self, correction: usize) -> Tensor {
        let count = self.shape().last().map_or(0, |count| count.saturating_sub(correction));
        Tensor::apply(Op::Reduce(ReduceOp::Sum), &[self]) / count
    }

    #[track_caller]
    fn reduce(&self, op: Op, axes: &impl Axes) -> Tensor {
        let (rows, shape) = self.rows_over(axes);
        Tensor::apply(op, &[&rows]).reshape(shape)
    }

    /// Itself with the axes moved to the end and joined into one, and the shape of a reduction over them.
    #[track_caller]
    fn rows_over<A: Axes>(&self, axes: &A) -> (Tensor, Vec<usize>) {
        let marked = match self.marked(axes) {
            Ok(marked) => marked,
            Err(mistake) => return (mistake, Vec::new()),
        };
        let (mut order, size): (Vec<_>, _) = ((0..self.rank()).collect(), |&axis: &usize| self.shape()[axis]);
        order.sort_by_key(|&axis| marked[axis]);
        let (kept, folded) = order.split_at(order.partition_point(|&axis| !marked[axis]));
        let rows: Vec<_> = kept.iter().map(size).chain([folded.iter().map(size).product()]).collect();
        let shape = match A::KEEP {
            true => (0..self.rank()).map(|axis| if marked[axis] { 1 } else { size(&axis) }).collect(),
            false => rows[..kept.len()].to_vec(),
        };
        (self.permute(order).reshape(rows), shape)
    }
}
