//! The type of each op's result.

use crate::DType::{self, Bool, F32, I32, U32};
use crate::{Error, Op, PoolShape, ReduceOp, Result, RowFunction, Scoring, Sizes, Type, ensure};

/// The longest axis that is indexed, so that an index also fits an i32.
const MAX_INDEXED: usize = i32::MAX as usize;

impl Op {
    /// The type of the result, or why the operands do not fit.
    pub fn infer(&self, operands: &[&Type]) -> Result<Type> {
        match (self, operands) {
            (Op::Input(ty, _), []) => Ok(ty.clone()),
            (Op::Const(dtype, _), []) => Type::new(*dtype, []),
            (Op::Iota(count), []) => {
                ensure!(u32::try_from(*count).is_ok(), "cannot count to {count} in u32");
                Type::new(U32, [*count])
            }
            (Op::Unary(op), [x]) => {
                ensure!(x.dtype().is_float(), "{op:?} takes floats, not {x}");
                Ok((*x).clone())
            }
            (Op::Binary(op), [a, b]) => {
                let dtype = op.result(a.dtype()).filter(|_| a == b);
                Type::new(dtype.ok_or_else(|| Error::Invalid(format!("{op:?} does not take {a} and {b}")))?, a.shape())
            }
            (Op::Select, [condition, a, b]) => {
                let fits = condition.dtype() == Bool && condition.shape() == a.shape() && a == b;
                ensure!(fits, "cannot select between {a} and {b} by {condition}");
                Ok((*a).clone())
            }
            (Op::Cast(dtype), [x]) => Type::new(*dtype, x.shape()),
            (Op::Bitcast(dtype), [x]) => {
                ensure!(
                    dtype.size() == x.dtype().size() && dtype.size() >= 4,
                    "cannot read the bits of {x} as {dtype}"
                );
                Type::new(*dtype, x.shape())
            }
            (Op::Reshape(shape), [x]) => {
                let ty = Type::new(x.dtype(), &shape[..])?;
                ensure!(ty.count() == x.count(), "cannot reshape {x} to {shape:?}");
                Ok(ty)
            }
            (Op::Permute(order), [x]) => {
                let rank = x.shape().len();
                let complete = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
                ensure!(complete, "{order:?} is not an order of the axes of {x}");
                Type::new(x.dtype(), order.iter().map(|&axis| x.shape()[axis]).collect::<Sizes>())
            }
            (Op::Broadcast(shape), [x]) => {
                let fits = shape.len() >= x.shape().len()
                    && x.shape().iter().rev().zip(shape.iter().rev()).all(|(a, b)| a == b || *a == 1);
                ensure!(fits, "cannot broadcast {x} to {shape:?}");
                Type::new(x.dtype(), &shape[..])
            }
            (&Op::Slice { axis, start, len, step }, [x]) => {
                let span = len.saturating_sub(1).saturating_mul(step).saturating_add(len.min(1));
                let fits = step > 0 && x.shape().get(axis).is_some_and(|&size| start <= size && span <= size - start);
                ensure!(fits, "cannot take {len} elements from {start} along axis {axis} of {x}");
                resized(x, x.dtype(), axis, len)
            }
            (&Op::Concat(axis), [first, ..]) => {
                for other in operands {
                    let fits = other.dtype() == first.dtype() && differ_only_at(axis, first, other);
                    ensure!(fits, "cannot join {first} and {other} along axis {axis}");
                }
                resized(
                    first,
                    first.dtype(),
                    axis,
                    operands.iter().fold(0, |sum, x| x.shape()[axis].saturating_add(sum)),
                )
            }
            (Op::Reduce(op), [x]) => {
                ensure!(x.dtype() != Bool && !x.shape().is_empty(), "{op:?} takes rows of numbers, not {x}");
                resized(x, x.dtype(), x.shape().len() - 1, 1)
            }
            (Op::ArgReduce(ReduceOp::Max | ReduceOp::Min), [x]) => {
                let fits = x.dtype() != Bool && matches!(x.shape().last(), Some(1..=MAX_INDEXED));
                ensure!(fits, "cannot find the position of an extreme in the rows of {x}");
                resized(x, U32, x.shape().len() - 1, 1)
            }
            (Op::Scan(op), [x]) => {
                ensure!(x.dtype() != Bool && x.shape().len() == 3, "a running {op:?} cannot take {x}");
                Ok((*x).clone())
            }
            (&Op::Gather(axis), [table, indices]) => {
                let fits = matches!(indices.dtype(), U32 | I32) && differ_only_at(axis, table, indices);
                ensure!(fits, "cannot take elements of {table} at {indices} along axis {axis}");
                Type::new(table.dtype(), indices.shape())
            }
            (Op::Scatter(join), [base, indices, updates]) => {
                let shaped =
                    base.shape().len() == 3 && differ_only_at(1, base, updates) && indices.shape() == updates.shape();
                let typed = indices.dtype() == U32
                    && updates.dtype() == base.dtype()
                    && (join.is_none() || base.dtype() != Bool);
                let fits = shaped && typed && base.shape()[1].max(updates.shape()[1]) <= MAX_INDEXED;
                ensure!(fits, "cannot put {updates} into {base} at {indices}");
                Ok((*base).clone())
            }
            (&Op::ArgSort(keep), [keys]) => {
                let fits = keys.dtype() == U32 && matches!(*keys.shape(), [_, n] if (keep..=MAX_INDEXED).contains(&n));
                ensure!(fits, "cannot take the first {keep} of the sorted rows of {keys}");
                resized(keys, U32, 1, keep)
            }
            (Op::Threshold, [keys, weights, targets]) => {
                let typed = keys == weights && keys.dtype() == U32 && targets.dtype() == U32;
                let fits = typed && matches!(*keys.shape(), [rows, 1..=MAX_INDEXED] if targets.shape() == [rows, 1]);
                ensure!(fits, "cannot find thresholds of {keys} weighted by {weights} for {targets}");
                Ok((*targets).clone())
            }
            (Op::Matmul(_) | Op::WholeMatmul(_), [a, b]) => {
                let rank = a.shape().len();
                let fits = rank >= 2 && differ_only_at(rank - 2, a, b) && are_single(operands);
                ensure!(fits, "cannot multiply {a} by the transpose of {b}");
                resized(a, a.dtype().promote(b.dtype()), rank - 1, b.shape()[rank - 2])
            }
            (Op::Linear(packing), _) => crate::linear::infer(*packing, operands),
            (Op::Conv(slides), [x, weights, bias @ ..]) if bias.len() <= 1 => {
                crate::window::infer_conv(slides, x, weights, bias.first())
            }
            (Op::Pool(op, slides), [x]) => crate::window::infer_pool(*op, slides, x),
            (Op::Rows(function), [x, ..]) => rows(*function, operands).map(|()| (*x).clone()),
            (Op::Attention(scoring), [q, k, v, mask @ ..]) if mask.len() <= 1 => {
                attention(scoring, q, k, v, mask.first())
            }
            (Op::PagedAttention(scoring), [q, k, v, pool, tables, sequences, positions]) => {
                ensure!(
                    scoring.causal && scoring.window != Some(0),
                    "paged attention sees its own token and none after"
                );
                let PoolShape { heads, dim, page_size, .. } = PoolShape::of(pool)?;
                let tokens = positions.count();
                let fits = matches!(*q.shape(), [t, h, d] if t == tokens && d == dim && h > 0 && h % heads == 0)
                    && [k, v].iter().all(|ty| ty.shape() == [tokens, heads, dim])
                    && are_single(&operands[..3]);
                ensure!(fits, "attention cannot take q {q}, k {k} and v {v} for {tokens} tokens and the pool {pool}");
                let fits = matches!(*tables.shape(), [s, p] if s > 0 && p > 0 && p.saturating_mul(page_size) <= MAX_INDEXED)
                    && [sequences, positions].iter().all(|ty| ty.shape() == [tokens])
                    && [tables, sequences, positions].iter().all(|ty| ty.dtype() == U32);
                ensure!(fits, "attention cannot take tables {tables}, sequences {sequences} and positions {positions}");
                Ok((*q).clone())
            }
            (Op::Pick, [scores, logits]) => match *scores.shape() {
                [rows, 1..=MAX_INDEXED] if scores == logits && scores.dtype() == F32 => Type::new(U32, [rows, 2]),
                _ => Err(Error::Invalid(format!("cannot pick from the rows of {scores} and {logits}"))),
            },
            (&Op::Custom(ref custom, which), _) if which < custom.routine().results().len() => {
                Ok(custom.routine().results()[which].clone())
            }
            _ => Err(Error::Invalid(format!("{self:?} does not take {} operands", operands.len()))),
        }
    }
}

fn resized(ty: &Type, dtype: DType, axis: usize, size: usize) -> Result<Type> {
    let mut shape = Sizes::from(ty.shape());
    shape[axis] = size;
    Type::new(dtype, shape)
}

fn differ_only_at(axis: usize, a: &Type, b: &Type) -> bool {
    let (a, b) = (a.shape(), b.shape());
    axis < a.len() && a.len() == b.len() && a[..axis] == b[..axis] && a[axis + 1..] == b[axis + 1..]
}

/// Whether all are floats that are computed as f32.
fn are_single(types: &[&Type]) -> bool {
    types.iter().all(|ty| ty.dtype().computed() == F32)
}

fn rows(function: RowFunction, operands: &[&Type]) -> Result<()> {
    let count = match function {
        RowFunction::Softmax | RowFunction::LogSoftmax => 1,
        RowFunction::RmsNorm(_) => 2,
        RowFunction::LayerNorm(_) | RowFunction::Rope(_) => 3,
    };
    let x = operands[0];
    ensure!(operands.len() == count, "{function:?} does not take {} operands", operands.len());
    ensure!(x.dtype().is_float() && !x.shape().is_empty(), "expected rows of floats, not {x}");
    for other in operands {
        ensure!(
            (other.shape() == x.shape() || other.shape() == &x.shape()[x.shape().len() - 1..])
                && other.dtype().computed() == x.dtype().computed(),
            "{other} does not go with {x}"
        );
    }
    if let (RowFunction::Rope(run), Some(&width)) = (function, x.shape().last()) {
        ensure!(width.is_multiple_of(2) && (run == 1 || run == width / 2), "RoPE cannot pair up the rows of {x}");
    }
    Ok(())
}

fn attention(scoring: &Scoring, q: &Type, k: &Type, v: &Type, mask: Option<&&Type>) -> Result<Type> {
    let misfit = || Error::Invalid(format!("attention cannot take q {q}, k {k} and v {v}"));
    let (&[batch, heads, queries, dim], &[_, kv_heads, keys, _]) = (q.shape(), k.shape()) else { return Err(misfit()) };
    let shaped =
        k.shape() == [batch, kv_heads, keys, dim] && differ_only_at(3, k, v) && kv_heads > 0 && heads % kv_heads == 0;
    if !shaped
        || !are_single(&[q])
        || [k, v].iter().any(|ty| ty.dtype() != q.dtype())
        || dim == 0
        || queries + keys > MAX_INDEXED
    {
        return Err(misfit());
    }
    let widest = dim.max(v.shape()[3]);
    ensure!(
        widest <= PoolShape::MAX_DIM,
        "attention takes heads of at most {} values, not {widest}",
        PoolShape::MAX_DIM
    );
    ensure!(scoring.window != Some(0), "attention's window cannot be empty");
    if let Some(mask) = mask {
        ensure!(
            mask.dtype() == F32 && mask.shape() == [batch, heads, queries, keys],
            "the mask {mask} does not fit q {q} and k {k}"
        );
    }
    resized(q, q.dtype(), 3, v.shape()[3])
}
