//! Sorting. Devices sort only u32, so every type is first turned into keys that are ordered as it is.

use tilewright_graph::{DType, Op};

use crate::Tensor;

impl Tensor {
    /// The values along an axis, smallest first and NaN last.
    #[track_caller]
    pub fn sort(&self, axis: isize) -> Tensor {
        self.gather(axis, &self.argsort(axis))
    }

    /// The u32 indices that sort an axis, smallest first and NaN last. Equal values keep their order.
    #[track_caller]
    pub fn argsort(&self, axis: isize) -> Tensor {
        Tensor::composite([self], axis, |[x], axis| x.order(axis, None))
    }

    /// The `k` largest values along an axis, largest first, and their u32 indices. NaN is largest, and equal values keep
    /// their order. With the axis's size for `k` it is a descending sort.
    ///
    /// ```
    /// # use tilewright_tensor::Tensor;
    /// let (values, indices) = Tensor::from([2f32, 9.0, -1.0, 9.0]).top_k(-1, 3);
    /// assert_eq!(values.to_vec::<f32>()?, [9.0, 9.0, 2.0]);
    /// assert_eq!(indices.to_vec::<u32>()?, [1, 3, 0]);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn top_k(&self, axis: isize, k: usize) -> (Tensor, Tensor) {
        let indices = Tensor::composite([self], (axis, k), |[x], (axis, k)| x.order(axis, Some(k)));
        (self.gather(axis, &indices), indices)
    }

    /// The indices of the `largest` values in falling order, or else of all in rising order.
    #[track_caller]
    fn order(&self, axis: isize, largest: Option<usize>) -> Tensor {
        let Some(index) = self.axis(axis) else { return self.no_axis(axis) };
        let (size, lines) = (self.shape()[index], self.move_axis(axis, -1));
        let keep = largest.unwrap_or(size);
        if keep > size {
            return self.refuse(format!("cannot take the {keep} largest along axis {axis} of {self:?}"));
        }
        let keys = lines.reshape([lines.shape()[..self.rank() - 1].iter().product(), size]).sort_keys();
        let keys = if largest.is_some() { !keys } else { keys };
        let order = if keys.dtype() == DType::U32 {
            Tensor::apply(Op::ArgSort(keep), &[&keys])
        } else {
            // The sort is stable, so the order by low words survives among equal high words.
            let by_low = Tensor::apply(Op::ArgSort(size), &[&keys.cast(DType::U32)]);
            let high = (keys >> 32).cast(DType::U32).gather(1, &by_low);
            by_low.gather(1, &Tensor::apply(Op::ArgSort(keep), &[&high]))
        };
        order.reshape(lines.shape_with(self.rank() - 1, keep)).move_axis(-1, axis)
    }

    /// u32, or u64 for the 64-bit types, in the order of the elements. Both zeros get one key, and NaN the highest.
    #[track_caller]
    pub(crate) fn sort_keys(&self) -> Tensor {
        let (x, bits) = (self.cast(self.dtype().computed()), 32 * self.dtype().words());
        let (unsigned, sign) = (if bits == 64 { DType::U64 } else { DType::U32 }, 1u64 << (bits - 1));
        if x.dtype().is_float() {
            let word = x.bitcast(unsigned);
            x.equals(&x).select(x.lt(0).select(!&word, word | sign), sign | (sign - 1))
        } else if x.dtype().is_signed() {
            x.cast(unsigned) ^ sign
        } else {
            x.cast(unsigned)
        }
    }
}
