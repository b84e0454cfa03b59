//! Other shapes for the same elements. They are free: they only change how the next operation loads.

use tilewright_graph::{Op, Sizes};

use super::axes::resolve;
use crate::{Axes, Tensor};

/// In [`Tensor::reshape`], the size that the others leave over: NumPy's -1.
pub const INFER: usize = usize::MAX - 1;

impl Tensor {
    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The same elements in another shape, in which one size may be [`INFER`].
    ///
    /// ```
    /// # use tilewright_tensor::{INFER, Tensor};
    /// assert_eq!(Tensor::arange(24).reshape([2, INFER, 4]).shape(), [2, 3, 4]);
    /// ```
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Tensor {
        if self.shape() == shape.as_ref() {
            return self.clone();
        }
        let mut shape = Sizes::from(shape.as_ref());
        if let Some(open) = shape.iter().position(|&size| size == INFER) {
            shape.remove(open);
            let known = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size).filter(|_| size != INFER));
            let Some(known) = known.filter(|&known| known > 0 && self.count().is_multiple_of(known)) else {
                return self.refuse(format!("cannot infer one size of {self:?} beside {shape:?}"));
            };
            shape.insert(open, self.count() / known);
        }
        Tensor::apply(Op::Reshape(shape), &[self])
    }

    /// Joins the axes from `first` to `last` into one.
    #[track_caller]
    pub fn flatten(&self, first: isize, last: isize) -> Tensor {
        let shape = if self.rank() == 0 { &[1] } else { self.shape() };
        match (resolve(first, shape.len()), resolve(last, shape.len())) {
            (Some(i), Some(j)) if i <= j => {
                self.reshape([&shape[..i], &[shape[i..=j].iter().product()], &shape[j + 1..]].concat())
            }
            _ => self.refuse(format!("cannot join axes {first} to {last} of {self:?}")),
        }
    }

    /// Splits one axis into several, of which one may be [`INFER`].
    #[track_caller]
    pub fn unflatten(&self, axis: isize, sizes: impl AsRef<[usize]>) -> Tensor {
        let Some(axis) = self.axis(axis) else { return self.no_axis(axis) };
        self.reshape([&self.shape()[..axis], sizes.as_ref(), &self.shape()[axis + 1..]].concat())
    }

    /// Removes axes of size 1: those named, or with `..` all there are.
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Tensor {
        let marked = match self.marked(&axes) {
            Ok(marked) => marked,
            Err(mistake) => return mistake,
        };
        let sizes = || self.shape().iter().zip(&marked);
        if let Some(listed) = axes.listed().filter(|_| sizes().any(|(&size, &marked)| marked && size != 1)) {
            return self.refuse(format!("cannot remove axes {listed:?} of {self:?}: only those of size 1 can go"));
        }
        self.reshape(Vec::from_iter(sizes().filter(|&(&size, &marked)| !marked || size != 1).map(|(&size, _)| size)))
    }

    /// Adds an axis of size 1, which is axis `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Tensor {
        let Some(axis) = resolve(axis, self.rank() + 1) else { return self.no_axis(axis) };
        self.reshape([&self.shape()[..axis], &[1], &self.shape()[axis..]].concat())
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this.
    #[track_caller]
    pub fn permute(&self, order: impl Into<Vec<usize>>) -> Tensor {
        let order = order.into();
        if order.iter().copied().eq(0..self.rank()) {
            self.clone()
        } else {
            Tensor::apply(Op::Permute(order.into()), &[self])
        }
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, a: isize, b: isize) -> Tensor {
        let (Some(i), Some(j)) = (self.axis(a), self.axis(b)) else {
            return self.refuse(format!("cannot swap axes {a} and {b} of {self:?}"));
        };
        let mut order = Sizes::from_iter(0..self.rank());
        order.swap(i, j);
        if i == j { self.clone() } else { Tensor::apply(Op::Permute(order), &[self]) }
    }

    /// Moves one axis to another place; the others keep their order.
    #[track_caller]
    pub fn move_axis(&self, from: isize, to: isize) -> Tensor {
        let (Some(i), Some(j)) = (self.axis(from), self.axis(to)) else {
            return self.refuse(format!("cannot move axis {from} of {self:?} to {to}"));
        };
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != i).collect();
        order.insert(j, i);
        self.permute(order)
    }

    /// Repeats it to fill `shape`, by NumPy's rules.
    #[track_caller]
    pub fn broadcast(&self, shape: impl AsRef<[usize]>) -> Tensor {
        let shape = shape.as_ref();
        if self.shape() == shape { self.clone() } else { Tensor::apply(Op::Broadcast(shape.into()), &[self]) }
    }

    /// Repeats each entry along an axis: `a b` becomes `a a b b`.
    #[track_caller]
    pub fn repeat(&self, axis: isize, times: usize) -> Tensor {
        let Some(axis) = self.axis(axis) else { return self.no_axis(axis) };
        self.copies(axis, axis + 1, times)
    }

    /// Repeats the whole along an axis: `a b` becomes `a b a b`.
    #[track_caller]
    pub fn tile(&self, axis: isize, times: usize) -> Tensor {
        let Some(axis) = self.axis(axis) else { return self.no_axis(axis) };
        self.copies(axis, axis, times)
    }

    /// Broadcasts along a new axis at `new`, and joins that with `axis`.
    #[track_caller]
    fn copies(&self, axis: usize, new: usize, times: usize) -> Tensor {
        let spread = [&self.shape()[..new], &[times], &self.shape()[new..]].concat();
        self.unsqueeze(new as isize).broadcast(spread).flatten(axis as isize, axis as isize + 1)
    }
}
