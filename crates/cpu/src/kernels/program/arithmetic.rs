//! The terms that are functions of other terms.

use std::ops::{BitXor, Mul};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tilewright_graph::{DType, TermOp};

use crate::isa::{Isa, dispatch};
use crate::kernels::convert;

/// Computes a term of type `to`, whose first argument has type `from`.
pub fn apply(isa: Isa, op: &TermOp, [from, to]: [DType; 2], [a, b, c]: [&[u32]; 3], out: &mut [u32]) {
    match *op {
        TermOp::Unary(op, _) => dispatch!(isa, _simd => op.apply(to, out, a)),
        TermOp::Binary(op, ..) => dispatch!(isa, _simd => op.apply(from, out, a, b)),
        TermOp::Select(..) if to.words() == 1 => dispatch!(isa, _simd => select::<u32>(a, b, c, out)),
        TermOp::Select(..) => dispatch!(isa, _simd => select::<u64>(a, b, c, out)),
        TermOp::Cast(_) => convert(isa, from, to, out, a),
        TermOp::Bitcast(_) => out.copy_from_slice(a),
        TermOp::RowSwap(run, _) => dispatch!(isa, _simd => swap(run * to.words(), a, out)),
        _ => unreachable!("{op:?} is not a function of other terms"),
    }
}

/// By arithmetic, since a choice between two loads would become a gather.
#[inline(always)]
fn select<T>(conditions: &[u32], then: &[u32], otherwise: &[u32], out: &mut [u32])
where
    T: Pod + From<bool> + Mul<Output = T> + BitXor<Output = T>,
{
    let choices = cast_slice::<u32, T>(then).iter().zip(cast_slice(otherwise));
    for ((out, &condition), (&then, &otherwise)) in cast_slice_mut(out).iter_mut().zip(conditions).zip(choices) {
        *out = otherwise ^ (T::from(condition != 0) * (then ^ otherwise));
    }
}

/// Exchanges neighbouring runs of words.
#[inline(always)]
fn swap(run: usize, words: &[u32], out: &mut [u32]) {
    if run == 1 {
        let pairs = out.as_chunks_mut().0.iter_mut().zip(words.as_chunks().0);
        return pairs.for_each(|(out, &[first, second])| *out = [second, first]);
    }
    for (out, words) in out.chunks_exact_mut(2 * run).zip(words.chunks_exact(2 * run)) {
        crate::kernels::copy(&words[run..], &mut out[..run]);
        crate::kernels::copy(&words[..run], &mut out[run..]);
    }
}
