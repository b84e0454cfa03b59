//! Tensors put together from others.

use std::borrow::Borrow;

use tilewright_graph::{DType, Op};

use crate::{Scalar, Tensor};

/// More parts are joined in groups, which bounds a kernel's size and keeps planning linear in their number.
const MAX_PARTS: usize = 32;

impl Tensor {
    /// The parts one after the other along an axis, promoted to one type.
    #[track_caller]
    pub fn concat(parts: &[impl Borrow<Tensor>], axis: isize) -> Tensor {
        let Some(first) = parts.first().map(Borrow::borrow) else {
            return super::refuse(&[], "there are no tensors to join".into());
        };
        let Some(axis) = first.axis(axis) else { return first.no_axis(axis) };
        let dtype = parts.iter().fold(DType::Bool, |dtype, part| dtype.promote(part.borrow().dtype()));
        let parts: Vec<Tensor> = parts.iter().map(|part| part.borrow().cast(dtype)).collect();
        match &parts[..] {
            [only] => only.clone(),
            _ if parts.len() <= MAX_PARTS => Tensor::apply(Op::Concat(axis), &parts.iter().collect::<Vec<_>>()),
            _ => {
                let mut groups = Vec::new();
                for group in parts.chunks(MAX_PARTS) {
                    groups.push(Tensor::concat(group, axis as isize));
                }
                Tensor::concat(&groups, axis as isize)
            }
        }
    }

    /// Parts of one shape, along a new axis.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let x = Tensor::from([1, 2]);
    /// assert_eq!(Tensor::stack(&[&x, &-&x], -1).to_vec::<i32>()?, [1, -1, 2, -2]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn stack(parts: &[impl Borrow<Tensor>], axis: isize) -> Tensor {
        let mut widened = Vec::with_capacity(parts.len());
        for part in parts {
            widened.push(part.borrow().unsqueeze(axis));
        }
        Tensor::concat(&widened, axis)
    }

    /// Adds entries of one value before and after an axis.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let x = Tensor::from([1, 2, 3]);
    /// assert_eq!(x.pad(0, [2, 1], 0).to_vec::<i32>()?, [0, 0, 1, 2, 3, 0]);
    /// assert_eq!(x.pad_edge(0, [2, 1]).to_vec::<i32>()?, [1, 1, 1, 2, 3, 3]);
    /// assert_eq!(x.pad_reflect(0, [2, 1]).to_vec::<i32>()?, [3, 2, 1, 2, 3, 2]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn pad(&self, axis: isize, [before, after]: [usize; 2], value: impl Into<Scalar>) -> Tensor {
        let Some(index) = self.axis(axis) else { return self.no_axis(axis) };
        let value = value.into().tensor(self.dtype());
        self.between(
            axis,
            &value.broadcast(self.shape_with(index, before)),
            &value.broadcast(self.shape_with(index, after)),
        )
    }

    /// Adds copies of the first and last entries before and after an axis.
    #[track_caller]
    pub fn pad_edge(&self, axis: isize, [before, after]: [usize; 2]) -> Tensor {
        self.between(axis, &self.slice(axis, ..1).repeat(axis, before), &self.slice(axis, -1..).repeat(axis, after))
    }

    /// Mirrors the entries next to the first and the last before and after an axis, which must be longer than both.
    #[track_caller]
    pub fn pad_reflect(&self, axis: isize, [before, after]: [usize; 2]) -> Tensor {
        let Some(size) = self.axis(axis).map(|axis| self.shape()[axis]).filter(|&size| size > before.max(after)) else {
            return self.refuse(format!("cannot mirror {before} and {after} entries along axis {axis} of {self:?}"));
        };
        self.between(
            axis,
            &self.slice_by(axis, 1..before + 1, -1),
            &self.slice_by(axis, size - 1 - after..size - 1, -1),
        )
    }

    /// Moves entries `shift` places along an axis; those that leave at one end come back at the other.
    #[track_caller]
    pub fn roll(&self, axis: isize, shift: isize) -> Tensor {
        let Some(size) = self.axis(axis).map(|axis| self.shape()[axis]) else { return self.no_axis(axis) };
        let cut = size - shift.rem_euclid(size.max(1) as isize) as usize;
        Tensor::concat(&[self.slice(axis, cut..), self.slice(axis, ..cut)], axis)
    }

    #[track_caller]
    fn between(&self, axis: isize, before: &Tensor, after: &Tensor) -> Tensor {
        Tensor::concat(&[before, self, after], axis)
    }
}
