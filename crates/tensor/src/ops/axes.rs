//! How callers name axes.

use std::ops::RangeFull;

use crate::Tensor;

/// One axis (`-1`), several (`[0, 2]`) or all (`..`). Negative ones count from the end.
pub trait Axes {
    /// Whether a reduction leaves the axes in place, with size 1.
    const KEEP: bool = false;

    /// The axes, or `None` for all.
    fn listed(&self) -> Option<&[isize]>;
}

/// Axes that a reduction leaves in place with size 1, so that its result broadcasts against its operand.
///
/// ```
/// # use tilewright_tensor::{Keep, Tensor};
/// let x = Tensor::from([[1f32, 3.0], [2.0, 2.0]]);
/// assert_eq!((&x / x.sum(Keep(-1))).to_vec::<f32>()?, [0.25, 0.75, 0.5, 0.5]);
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
#[doc(alias = "keepdims")]
#[derive(Clone, Copy, Debug)]
pub struct Keep<A>(pub A);

impl<A: Axes> Axes for Keep<A> {
    const KEEP: bool = true;

    fn listed(&self) -> Option<&[isize]> {
        self.0.listed()
    }
}

impl Axes for isize {
    fn listed(&self) -> Option<&[isize]> {
        Some(std::slice::from_ref(self))
    }
}

impl<const N: usize> Axes for [isize; N] {
    fn listed(&self) -> Option<&[isize]> {
        Some(self)
    }
}

impl Axes for &[isize] {
    fn listed(&self) -> Option<&[isize]> {
        Some(self)
    }
}

impl Axes for RangeFull {
    fn listed(&self) -> Option<&[isize]> {
        None
    }
}

/// A position among `count` that may be counted from the end.
pub(super) fn resolve(position: isize, count: usize) -> Option<usize> {
    if position < 0 { count.checked_add_signed(position) } else { Some(position as usize).filter(|&at| at < count) }
}

impl Tensor {
    /// The index of an axis that may be counted from the end.
    pub(crate) fn axis(&self, axis: isize) -> Option<usize> {
        resolve(axis, self.rank())
    }

    #[track_caller]
    pub(crate) fn no_axis(&self, axis: isize) -> Tensor {
        self.refuse(format!("{self:?} has no axis {axis}"))
    }

    /// For each axis, whether it is among `axes`; or a tensor that holds the mistake.
    #[track_caller]
    pub(super) fn marked(&self, axes: &impl Axes) -> Result<Vec<bool>, Tensor> {
        let mut marked = vec![axes.listed().is_none(); self.rank()];
        for &axis in axes.listed().unwrap_or_default() {
            let Some(index) = self.axis(axis) else { return Err(self.no_axis(axis)) };
            if std::mem::replace(&mut marked[index], true) {
                return Err(self.refuse(format!("axis {index} of {self:?} is named twice")));
            }
        }
        Ok(marked)
    }

    /// Its shape with another size along one axis.
    pub(crate) fn shape_with(&self, axis: usize, size: usize) -> Vec<usize> {
        let mut shape = self.shape().to_vec();
        shape[axis] = size;
        shape
    }

    /// The same elements as `[before, along, after]` an axis.
    #[track_caller]
    pub(super) fn around(&self, axis: usize) -> Tensor {
        let shape = self.shape();
        let Some((before, [along, after @ ..])) = shape.split_at_checked(axis) else {
            return self.no_axis(axis as isize);
        };
        self.reshape([before.iter().product(), *along, after.iter().product()])
    }
}
