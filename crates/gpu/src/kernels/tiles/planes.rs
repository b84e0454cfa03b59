//! Exact products of wider floats on 16-bit tensor cores.
//!
//! An f32 is the sum of three bf16 *planes*, and an f16 of two. A product is then the sum of the planes' products, less
//! those below f32's precision. Tensor cores round toward zero as they add, so small products go first and partial sums
//! are added up outside them.
//!
//! What planes cannot hold (infinities, and bits below bf16's smallest) becomes NaN. Each warp leaves a flag that says
//! whether its sums are finite, and a launch of plain f32 arithmetic redoes the work of those that are not.

use tilewright_graph::DType;
use tilewright_kernel::{Array, Val};

use super::operand::{Piece, Reader};
use crate::kernels::Frame;

/// The type in which tensor cores multiply operands of these types.
pub fn common_type(mut dtypes: impl Iterator<Item = DType>) -> DType {
    if dtypes.all(|dtype| dtype == DType::F16) { DType::F16 } else { DType::BF16 }
}

/// How an operand becomes planes.
#[derive(Clone, Copy)]
pub struct Planes {
    pub dtype: DType,
    pub count: u32,
}

impl Planes {
    pub fn of(stored: DType, dtype: DType) -> Planes {
        Planes { dtype, count: if stored == dtype { 1 } else { 1 + stored.size() as u32 / 2 } }
    }

    /// The pairs of planes whose products count, smallest first.
    pub fn products(self, other: Planes) -> Vec<(u32, u32)> {
        let pairs = (0..3u32).rev().flat_map(|sum| (0..=sum).map(move |mine| (mine, sum - mine)));
        pairs.filter(|&(mine, theirs)| mine < self.count && theirs < other.count).collect()
    }

    /// The elements that a thread copies at once: 16 bytes of f32 or of a 16-bit type.
    pub fn run(self) -> u32 {
        if self.count == 3 { 4 } else { 8 }
    }

    /// Loads a run, in the form that [`Planes::words`] takes.
    pub fn load<'k>(self, reader: &Reader<'k>, origin: (Val<'k>, Val<'k>), piece: Piece<'k>) -> Vec<Val<'k>> {
        if self.count == 1 { reader.pairs(origin, piece, self.run()) } else { reader.floats(origin, piece, self.run()) }
    }

    /// Each plane's words for a run.
    pub fn words<'k>(self, loaded: &[Val<'k>]) -> Vec<Vec<Val<'k>>> {
        if self.count == 1 {
            return vec![loaded.to_vec()];
        }
        let (mut planes, rest) = self.split(loaded);
        for (word, pair) in planes[self.count as usize - 1].iter_mut().zip(rest.chunks(2)) {
            let lost = (pair[0].bitcast(DType::U32) | pair[1].bitcast(DType::U32)) & 0xffff;
            *word = lost.equals(0).select(*word, 0x7fff_7fff);
        }
        planes
    }

    /// Each plane's words for an even number of floats, and what the last plane was rounded from.
    pub fn split<'k>(self, floats: &[Val<'k>]) -> (Vec<Vec<Val<'k>>>, Vec<Val<'k>>) {
        let (mut planes, mut rest) = (Vec::<Vec<Val>>::new(), floats.to_vec());
        for _ in 0..self.count {
            for (pair, &word) in rest.chunks_mut(2).zip(planes.last().into_iter().flatten()) {
                pair[0] = pair[0] - (word << 16).bitcast(DType::F32);
                pair[1] = pair[1] - (word & 0xffff_0000).bitcast(DType::F32);
            }
            planes.push(rest.chunks(2).map(|pair| pair[0].pack(self.dtype, pair[1])).collect());
        }
        (planes, rest)
    }
}

/// Sets `flags[index]` to whether any of the warp's sums is not finite.
pub fn flag<'k>(f: &Frame<'k>, flags: Array<'k>, index: Val<'k>, sums: impl Iterator<Item = Val<'k>>) {
    let total = sums.fold(f.k.float(0.0), |total, sum| sum.mul_add(f.k.float(0.0), total));
    let [total] = f.k.all_reduce(32, [total], |a, b| [a[0] + b[0]]);
    flags.store(index, &[total.equals(0.0).select(0, 1)], Some((f.k.thread() % 32).equals(0)));
}
