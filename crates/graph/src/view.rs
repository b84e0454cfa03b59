use std::fmt;
use std::iter::repeat_n;

use smallvec::SmallVec;

/// A shape, strides or a few indices. Usual ones need no allocation, which would be most of the time that planning takes.
pub type Sizes = SmallVec<usize, 4>;

/// An affine map from coordinates to element positions. Axes of size 1 have stride 0, so equal maps compare equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// The position of the first element.
    pub offset: usize,
    /// The step along each axis.
    pub strides: Sizes,
}

impl View {
    /// The row-major layout of `dims`.
    pub fn dense(dims: &[usize]) -> View {
        let mut strides = Sizes::from(dims);
        let mut step = 1;
        for (stride, &size) in strides.iter_mut().zip(dims).rev() {
            *stride = if size == 1 { 0 } else { step };
            step *= size;
        }
        View { offset: 0, strides }
    }

    /// The same, repeated along as many new leading axes as make `rank`.
    pub(crate) fn with_rank(&self, rank: usize) -> View {
        View {
            offset: self.offset,
            strides: repeat_n(0, rank - self.strides.len()).chain(self.strides.iter().copied()).collect(),
        }
    }

    /// The step along the last axis.
    pub fn column_stride(&self) -> usize {
        self.strides.last().copied().unwrap_or(0)
    }

    /// The position of the element that is `index`th in row-major order over `dims`, the view's leading axes.
    #[inline]
    pub fn position(&self, dims: &[usize], mut index: usize) -> usize {
        let mut position = self.offset;
        for axis in (1..dims.len()).rev() {
            position += index % dims[axis] * self.strides[axis];
            index /= dims[axis];
        }
        if dims.is_empty() { position } else { position + index * self.strides[0] }
    }

    /// Whether every row starts at a multiple of `step`.
    pub fn rows_align_to(&self, step: usize) -> bool {
        self.strides.iter().rev().skip(1).chain([&self.offset]).all(|value| value.is_multiple_of(step))
    }

    /// Looks through an array that is never stored.
    ///
    /// The array has shape `dims` and its elements lie where `self` says; `outer` addresses it, over `outer_dims`,
    /// as if it were dense. Returns the view that reaches the same elements directly, if one is affine.
    pub fn compose(&self, dims: &[usize], outer: &View, outer_dims: &[usize]) -> Option<View> {
        if dims.contains(&0) || outer_dims.contains(&0) {
            return Some(View::dense(outer_dims));
        }
        // Runs of axes that are contiguous in `self`, innermost first, as (size, stride).
        let mut runs = SmallVec::<(usize, usize), 4>::new();
        for (&size, &stride) in dims.iter().zip(&self.strides).rev().filter(|(size, _)| **size > 1) {
            match runs.last_mut() {
                Some(run) if run.0 * run.1 == stride => run.0 *= size,
                _ => runs.push((size, stride)),
            }
        }
        // A dense position is a number with one digit per run. The map is affine if no digit ever carries.
        let mut reach = Sizes::from_iter(repeat_n(0, runs.len()));
        let mut translate = |mut position: usize, times: usize| {
            let mut translated = 0;
            for (&(size, stride), reach) in runs.iter().zip(&mut reach) {
                *reach += position % size * times;
                translated += position % size * stride;
                position /= size;
            }
            translated
        };
        let offset = self.offset + translate(outer.offset, 1);
        let strides =
            outer.strides.iter().zip(outer_dims).map(|(&stride, &size)| translate(stride, size - 1)).collect();
        runs.iter().zip(&reach).all(|(run, &reach)| reach < run.0).then_some(View { offset, strides })
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}+{}", self.strides, self.offset)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn view(max_stride: usize) -> impl Strategy<Value = (Vec<usize>, View)> {
        (prop::collection::vec((1..5usize, 0..max_stride), 1..4), 0..4usize).prop_map(|(axes, offset)| {
            let strides = axes.iter().map(|&(size, stride)| if size == 1 { 0 } else { stride }).collect();
            (axes.iter().map(|axis| axis.0).collect(), View { offset, strides })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_composed_view_reaches_the_same_elements((dims, inner) in view(20), (outer_dims, outer) in view(7)) {
            let count: usize = outer_dims.iter().product();
            let in_bounds = outer.position(&outer_dims, count - 1) < dims.iter().product();
            if let Some(direct) = inner.compose(&dims, &outer, &outer_dims).filter(|_| in_bounds) {
                for i in 0..count {
                    prop_assert_eq!(direct.position(&outer_dims, i), inner.position(&dims, outer.position(&outer_dims, i)));
                }
            }
        }
    }

    #[test]
    fn a_transpose_splits_but_does_not_flatten() {
        let transposed = View { offset: 0, strides: [1, 4].into() };
        let reshape = |to: &[usize]| transposed.compose(&[4, 6], &View::dense(to), to);
        assert_eq!(reshape(&[4, 2, 3]), Some(View { offset: 0, strides: [1, 12, 4].into() }));
        assert_eq!(reshape(&[24]), None);
    }
}
