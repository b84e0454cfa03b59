//! New tensors. All but those made from Rust values are formulas, which take no memory until they are stored.

use tilewright_graph::{DType, Op, Result, ensure};

use crate::{Element, Scalar, Tensor};

impl Tensor {
    /// A copy of these values, in row-major order. Nested arrays convert with their shape.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let (a, b) = (Tensor::from_slice(&[1u8, 2, 3, 4], [2, 2]), Tensor::from([[1u8, 2], [3, 4]]));
    /// assert!(a.equals(b).all(..).item::<bool>()?);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn from_slice<T: Element>(values: &[T], shape: impl Into<Vec<usize>>) -> Tensor {
        Tensor::from_vec(values.to_vec(), shape)
    }

    /// One value with no axes. It is data, so all values share a plan; a bare number in an operation is compiled in.
    #[track_caller]
    pub fn scalar<T: Element>(value: T) -> Tensor {
        Tensor::from_vec(vec![value], [])
    }

    /// The value of a tensor that has exactly one, computed as by [`Tensor::to_vec`].
    pub fn item<T: Element>(&self) -> Result<T> {
        self.check()?;
        ensure!(self.count() == 1, "{self:?} has {} elements, not one", self.count());
        Ok(self.to_vec()?[0])
    }

    /// One value everywhere.
    #[track_caller]
    pub fn full(dtype: DType, shape: impl AsRef<[usize]>, value: impl Into<Scalar>) -> Tensor {
        value.into().tensor(dtype).broadcast(shape)
    }

    /// Zero everywhere.
    #[track_caller]
    pub fn zeros(dtype: DType, shape: impl AsRef<[usize]>) -> Tensor {
        Tensor::full(dtype, shape, 0)
    }

    /// One everywhere.
    #[track_caller]
    pub fn ones(dtype: DType, shape: impl AsRef<[usize]>) -> Tensor {
        Tensor::full(dtype, shape, 1)
    }

    /// One value everywhere, in this tensor's type and shape.
    #[track_caller]
    pub fn full_like(&self, value: impl Into<Scalar>) -> Tensor {
        if self.check().is_ok() { Tensor::full(self.dtype(), self.shape(), value) } else { self.clone() }
    }

    /// The u32 values from 0 up to `count`.
    #[track_caller]
    pub fn arange(count: usize) -> Tensor {
        Tensor::apply(Op::Iota(count), &[])
    }

    /// The values from `start`, `step` apart, that come before `end`.
    ///
    /// ```
    /// # use tilewright_tensor::{DType, Tensor};
    /// assert_eq!(Tensor::range(DType::I8, 5, -4, -3).to_vec::<i8>()?, [5, 2, -1]);
    /// assert_eq!(Tensor::range(DType::F32, 0, 1, 0.25).to_vec::<f32>()?, [0.0, 0.25, 0.5, 0.75]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn range(dtype: DType, start: impl Into<Scalar>, end: impl Into<Scalar>, step: impl Into<Scalar>) -> Tensor {
        let (start, end, step) = (start.into(), end.into(), step.into());
        let steps = (end.to_f64() - start.to_f64()) / step.to_f64();
        let refusal = || format!("cannot count from {start} to {end} by {step} in {dtype}");
        match (start, end, step) {
            _ if !steps.is_finite() || !step.to_f64().is_finite() => super::refuse(&[], refusal()),
            (Scalar::Integer(first), Scalar::Integer(end), Scalar::Integer(by)) if dtype.is_integer() => {
                let distance = if (end > first) == (by > 0) { end.abs_diff(first) } else { 0 };
                let count = usize::try_from(distance.div_ceil(by.unsigned_abs())).unwrap_or(usize::MAX);
                let last = first.saturating_add(by.saturating_mul(count.saturating_sub(1) as i128));
                if !Scalar::Integer(last).fits(dtype) {
                    return super::refuse(&[], refusal());
                }
                // Wrapping arithmetic is exact, since every result fits.
                let wide = if dtype.words() == 2 { DType::U64 } else { DType::U32 };
                let word = |value: i128| value as u64 & (u64::MAX >> (64 - 8 * wide.size()));
                (Tensor::arange(count).cast(wide) * word(by) + word(first)).cast(dtype)
            }
            _ if !dtype.is_float() => super::refuse(&[], refusal()),
            _ => (Tensor::arange(steps.ceil() as usize).cast(dtype.computed()) * step + start).cast(dtype),
        }
    }

    /// `count` evenly spaced floats from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace(dtype: DType, start: f64, end: f64, count: usize) -> Tensor {
        if !dtype.is_float() {
            return super::refuse(&[], format!("evenly spaced values are floats, not {dtype}"));
        }
        let (index, last) = (Tensor::arange(count).cast(dtype.computed()), count.max(2) - 1);
        let step = (end - start) / last as f64;
        // Each half counts from its own end, so both ends are exact.
        index.lt(last as f64 / 2.0).select(&index * step + start, (&index - last) * step + end).cast(dtype)
    }

    /// The identity matrix.
    #[track_caller]
    pub fn eye(dtype: DType, size: usize) -> Tensor {
        Tensor::arange(size).one_hot(dtype, size)
    }

    /// Adds a last axis of `classes`, which is 1 at each of these indices. A negative index counts from the end, and
    /// one outside gives only zeros.
    #[track_caller]
    pub fn one_hot(&self, dtype: DType, classes: usize) -> Tensor {
        self.positions_in(classes).unsqueeze(-1).equals(Tensor::arange(classes)).cast(dtype)
    }

    /// Zeroes what lies above a diagonal of the last two axes. 0 is the main one, and 1 the one above it.
    #[track_caller]
    pub fn tril(&self, diagonal: isize) -> Tensor {
        self.above(diagonal).select(false, self)
    }

    /// Zeroes what lies below a diagonal of the last two axes. 0 is the main one, and 1 the one above it.
    #[track_caller]
    pub fn triu(&self, diagonal: isize) -> Tensor {
        self.above(diagonal.saturating_sub(1)).select(self, false)
    }

    #[track_caller]
    fn above(&self, diagonal: isize) -> Tensor {
        let Some(&[rows, columns]) = self.shape().last_chunk() else {
            return self.refuse(format!("{self:?} has no triangles: it needs two axes"));
        };
        let dtype = if rows.max(columns) <= i32::MAX as usize { DType::I32 } else { DType::I64 };
        (Tensor::arange(columns).cast(dtype) - Tensor::arange(rows).cast(dtype).reshape([rows, 1])).gt(diagonal)
    }
}

impl<T: Element, const N: usize> From<[T; N]> for Tensor {
    fn from(values: [T; N]) -> Tensor {
        Tensor::from_slice(&values, [N])
    }
}

impl<T: Element, const M: usize, const N: usize> From<[[T; N]; M]> for Tensor {
    fn from(rows: [[T; N]; M]) -> Tensor {
        Tensor::from_slice(rows.as_flattened(), [M, N])
    }
}

impl<T: Element> From<Vec<T>> for Tensor {
    fn from(values: Vec<T>) -> Tensor {
        let shape = [values.len()];
        Tensor::from_vec(values, shape)
    }
}
