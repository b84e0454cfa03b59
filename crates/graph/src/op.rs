use crate::{BinaryOp, DType, Error, ReduceOp, Result, Type, UnaryOp, ensure};

/// What a plan may assume of an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// May differ in every run.
    Data,
    /// Used again and again: worth repacking, and its sizes are worth compiling in.
    Weight,
    /// Updated in place.
    State,
}

/// What a node computes. Operands of elementwise ops have one shape; the front end broadcasts them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The graph's next input.
    Input(Type, Role),
    /// A scalar, as its word.
    Const(DType, u32),
    /// The u32 values 0, 1, 2 and so on.
    Iota(usize),
    /// A function of each float.
    Unary(UnaryOp),
    /// A function of each pair of elements.
    Binary(BinaryOp),
    /// `(condition, then, otherwise)`.
    Select,
    /// A change of element type.
    Cast(DType),
    /// The same elements in another shape.
    Reshape(Vec<usize>),
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Permute(Vec<usize>),
    /// Repeats axes of size 1.
    Broadcast(Vec<usize>),
    /// A range along one axis.
    #[allow(missing_docs)]
    Slice { axis: usize, start: usize, len: usize },
    /// Folds the last axis to size 1.
    Reduce(ReduceOp),
    /// `(table, indices [n])`: the table's rows at those indices, and zeros for an index outside it.
    Gather,
    /// `(a [m, k], b [n, k])` gives `[m, n]`, summed in f32.
    Matmul,
    /// `(x, weight)`: x over the root of its mean square plus epsilon (f32 bits) along the last axis, times weight.
    RmsNorm(u32),
    /// `(x, cos, sin)`: `x * cos + partner * sin`, where partners lie half a row apart.
    Rope,
    /// Causal attention over a paged cache, with the scale as f32 bits.
    ///
    /// Operands: `q [tokens, heads, dim]`, `k` and `v [tokens, kv heads, dim]`, the pool (state, see [`PoolShape`]),
    /// and as u32 the page `tables [sequences, pages]` and each token's `sequence` and `position`. Every token's key
    /// and value are stored at its position; it then attends to its sequence up to there. A token whose sequence or
    /// position is outside the tables is padding: it stores nothing and gives zeros. A page number outside the pool
    /// means the pool's last page.
    PagedAttention(u32),
    /// `(scores, logits)`, both f32 `[rows, n]`, gives u32 `[rows, 2]`: the index of each row's highest score (the
    /// first of equals; NaN is highest), and the f32 bits of the log-softmax of the logits at that index.
    Pick,
}

/// The shape of a key-value pool, `[pages, 2, heads, page_size, dim]`: keys, then values, in each page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct PoolShape {
    pub pages: usize,
    pub heads: usize,
    pub page_size: usize,
    pub dim: usize,
}

impl PoolShape {
    /// The largest head that attention takes.
    pub const MAX_DIM: usize = 512;

    /// Reads a pool's shape.
    pub fn of(pool: &Type) -> Result<Self> {
        match *pool.shape() {
            [pages, 2, heads, page_size, dim] if pool.count() > 0 && pool.dtype().is_float() => {
                ensure!(dim <= Self::MAX_DIM, "attention takes heads of at most {} values, not {dim}", Self::MAX_DIM);
                Ok(PoolShape { pages, heads, page_size, dim })
            }
            _ => Err(Error::Invalid(format!("a pool holds floats as [pages, 2, heads, page size, dim], not {pool}"))),
        }
    }

    /// Elements from a key to its value.
    pub fn value_offset(&self) -> usize {
        self.heads * self.page_size * self.dim
    }

    /// The element at which the key for `head` starts, in slot `slot` of `page`.
    pub fn key(&self, page: usize, head: usize, slot: usize) -> usize {
        page.min(self.pages - 1) * 2 * self.value_offset() + (head * self.page_size + slot) * self.dim
    }
}

impl Op {
    /// The type of the result, or why the operands do not fit.
    pub fn infer(&self, operands: &[&Type]) -> Result<Type> {
        match (self, operands) {
            (Op::Input(ty, _), []) => Ok(ty.clone()),
            (Op::Const(dtype, _), []) => Type::new(*dtype, []),
            (Op::Iota(count), []) => {
                ensure!(u32::try_from(*count).is_ok(), "cannot count to {count} in u32");
                Type::new(DType::U32, [*count])
            }
            (Op::Unary(op), [x]) => {
                ensure!(x.dtype().is_float(), "{op:?} takes floats, not {x}");
                Ok((*x).clone())
            }
            (Op::Binary(op), [a, b]) => {
                let defined = a == b && (*op != BinaryOp::Div || a.dtype().is_float());
                let dtype = op.result(a.dtype()).filter(|_| defined);
                Type::new(dtype.ok_or_else(|| Error::Invalid(format!("{op:?} does not take {a} and {b}")))?, a.shape())
            }
            (Op::Select, [condition, a, b]) => {
                let fits = condition.dtype() == DType::Bool && condition.shape() == a.shape() && a == b;
                ensure!(fits, "cannot select between {a} and {b} by {condition}");
                Ok((*a).clone())
            }
            (Op::Cast(dtype), [x]) => Type::new(*dtype, x.shape()),
            (Op::Reshape(shape), [x]) => {
                let ty = Type::new(x.dtype(), &shape[..])?;
                ensure!(ty.count() == x.count(), "cannot reshape {x} to {shape:?}");
                Ok(ty)
            }
            (Op::Permute(order), [x]) => {
                let rank = x.shape().len();
                let complete = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
                ensure!(complete, "{order:?} is not an order of the axes of {x}");
                Type::new(x.dtype(), order.iter().map(|&axis| x.shape()[axis]).collect::<Vec<_>>())
            }
            (Op::Broadcast(shape), [x]) => {
                let fits =
                    shape.len() == x.shape().len() && x.shape().iter().zip(shape).all(|(a, b)| a == b || *a == 1);
                ensure!(fits, "cannot broadcast {x} to {shape:?}");
                Type::new(x.dtype(), &shape[..])
            }
            (&Op::Slice { axis, start, len }, [x]) => {
                let fits = x.shape().get(axis).is_some_and(|&size| start <= size && len <= size - start);
                ensure!(fits, "cannot take {len} elements from {start} along axis {axis} of {x}");
                resized(x, axis, len)
            }
            (Op::Reduce(op), [x]) => {
                ensure!(x.dtype().is_float() && !x.shape().is_empty(), "{op:?} takes rows of floats, not {x}");
                resized(x, x.shape().len() - 1, 1)
            }
            (Op::Gather, [table, indices]) => {
                let fits = indices.dtype().is_integer() && indices.shape().len() == 1 && !table.shape().is_empty();
                ensure!(fits, "cannot take rows of {table} at {indices}");
                resized(table, 0, indices.count())
            }
            (Op::Matmul, [a, b]) => match (a.shape(), b.shape()) {
                (&[m, k], &[n, depth]) if k == depth && a.dtype().is_float() && b.dtype().is_float() => {
                    Type::new(a.dtype().promote(b.dtype()), [m, n])
                }
                _ => Err(Error::Invalid(format!("cannot multiply {a} by the transpose of {b}"))),
            },
            (Op::RmsNorm(_) | Op::Rope, [x, rest @ ..]) if rest.len() == if *self == Op::Rope { 2 } else { 1 } => {
                let width = x.shape().last().copied();
                let fits = operands.iter().all(|ty| ty.dtype().is_float() && ty.shape() == x.shape());
                ensure!(fits && width.is_some(), "expected rows of floats of one shape, not {x} and {}", rest[0]);
                ensure!(
                    *self != Op::Rope || width.is_some_and(|width| width % 2 == 0),
                    "RoPE needs even rows, not {x}"
                );
                Ok((*x).clone())
            }
            (Op::PagedAttention(_), [q, k, v, pool, tables, sequences, positions]) => {
                let PoolShape { heads, dim, page_size, .. } = PoolShape::of(pool)?;
                let tokens = positions.count();
                let fits = matches!(*q.shape(), [t, h, d] if t == tokens && d == dim && h > 0 && h % heads == 0)
                    && [k, v].iter().all(|ty| ty.shape() == [tokens, heads, dim])
                    && [q, k, v].iter().all(|ty| ty.dtype().is_float());
                ensure!(fits, "attention cannot take q {q}, k {k} and v {v} for {tokens} tokens and the pool {pool}");
                let fits = matches!(*tables.shape(), [s, p] if s > 0 && p > 0 && p.saturating_mul(page_size) < 1 << 31)
                    && [sequences, positions].iter().all(|ty| ty.shape() == [tokens])
                    && [tables, sequences, positions].iter().all(|ty| ty.dtype() == DType::U32);
                ensure!(fits, "attention cannot take tables {tables}, sequences {sequences} and positions {positions}");
                Ok((*q).clone())
            }
            (Op::Pick, [scores, logits]) => match *scores.shape() {
                [rows, 1..=0x7fff_ffff] if scores == logits && scores.dtype() == DType::F32 => {
                    Type::new(DType::U32, [rows, 2])
                }
                _ => Err(Error::Invalid(format!("cannot pick from the rows of {scores} and {logits}"))),
            },
            _ => Err(Error::Invalid(format!("{self:?} does not take {} operands", operands.len()))),
        }
    }
}

fn resized(ty: &Type, axis: usize, size: usize) -> Result<Type> {
    let mut shape = ty.shape().to_vec();
    shape[axis] = size;
    Type::new(ty.dtype(), shape)
}
