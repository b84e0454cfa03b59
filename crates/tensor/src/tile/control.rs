//! What tiles have beyond tensors: loops of a length that only a launch knows, and what hardware does quickly.

use tilewright_graph::{Custom, DType, Op, Result, UnaryOp, ensure};
use tilewright_kernel::tile::Primitive;

use super::handles::single;
use crate::{Operand, Tensor, Tensors};

/// Inside a kernel, runs `body` for each u32 round below `count`, on the tiles that the round before gave.
///
/// `count` is an integer tile with one element, or a Rust integer; with a count of zero or less the result is `first`.
/// The body is traced once. It keeps each tile's type and shape, and whatever in it no round changes is computed once.
#[track_caller]
pub fn fold<T: Tensors>(count: impl Into<Operand>, first: T, body: impl FnOnce(Tensor, T) -> T) -> T {
    let (first, counter) = (first.list(), Tensor::placeholder(DType::U32, []));
    let carried: Vec<_> = first.iter().map(|tile| Tensor::placeholder(tile.dtype(), tile.shape())).collect();
    let next = body(counter.clone(), T::from_list(carried.iter().cloned()));
    let node = || -> Result<_> {
        let (count, next) = (single(count.into(), 0)?, next.list());
        let types = |tiles: &[Tensor]| tiles.iter().map(|tile| Ok(tile.node()?.ty.clone())).collect::<Result<Vec<_>>>();
        let (before, after) = (types(first)?, types(next)?);
        ensure!(
            before.len() == after.len(),
            "a loop starts with {} tiles and its body gives {}",
            first.len(),
            next.len()
        );
        for (before, after) in before.iter().zip(&after) {
            ensure!(before == after, "a loop starts with {before} and its body gives {after}; they must be the same");
        }
        Ok((Custom::new(Primitive::Loop(before)), [&[count, counter], &carried[..], first, next].concat()))
    };
    let node = node();
    let mut results = Vec::new();
    for which in 0..first.len() {
        results.push(Tensor::attempt(|| {
            let (custom, operands) = node.as_ref().map_err(Clone::clone)?;
            Ok(Tensor::apply(Op::Custom(custom.clone(), which), &Vec::from_iter(operands)))
        }));
    }
    T::from_list(results.into_iter())
}

/// `sums` plus the matrix product of `a` and `b`, in f32, with no rounding to their type in between.
///
/// In a kernel, tensor cores take two matrices of f16, or two of bf16, whose sizes are 16 or more.
#[track_caller]
pub fn mma(a: &Tensor, b: &Tensor, sums: impl Into<Operand>) -> Tensor {
    a.cast(DType::F32).matmul(&b.cast(DType::F32)) + sums.into().tensor(DType::F32)
}

/// `x.exp()` in f32, by a GPU's own instruction: a tenth of the work, for weights that will be rounded anyway.
///
/// Its relative error is at most `(3 + |x|) * 1e-7`, a result under 1.2e-38 may be zero, and its last bits differ from
/// one device to another.
#[track_caller]
pub fn quick_exp(x: &Tensor) -> Tensor {
    x.cast(DType::F32).unary(UnaryOp::QuickExp)
}
