use crate::{BinaryOp, Custom, DType, Error, ReduceOp, Result, Sizes, Slide, Type, UnaryOp, ensure};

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
    Const(DType, u64),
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
    /// The same bits as another type of the same size, 32 or 64 bits.
    Bitcast(DType),
    /// The same elements in another shape.
    Reshape(Sizes),
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Permute(Sizes),
    /// Repeats axes of size 1, and adds leading ones.
    Broadcast(Sizes),
    /// `len` elements along one axis, from `start`, `step` apart.
    #[allow(missing_docs)]
    Slice { axis: usize, start: usize, len: usize, step: usize },
    /// Any number of operands, one after the other along an axis.
    Concat(usize),
    /// Folds the last axis to size 1, in the computed type.
    Reduce(ReduceOp),
    /// The u32 index along the last axis, which gets size 1, of the first largest (`Max`) or smallest (`Min`) value, or
    /// of the first NaN.
    ArgReduce(ReduceOp),
    /// The running fold, each element's own value included, along the middle axis of `[outer, n, inner]`.
    Scan(ReduceOp),
    /// `(table, indices)`, of one shape but for this axis. Each u32 or i32 index replaces its own coordinate along the
    /// axis; one outside the table gives zero.
    Gather(usize),
    /// `(base [outer, n, inner], indices, updates [outer, m, inner])`: the base, with each update put where its u32
    /// index says along the middle axis, or joined with what is there and rounded to the type. Updates take effect in
    /// their order, and those whose index is outside the base are dropped.
    Scatter(Option<ReduceOp>),
    /// For u32 keys `[rows, n]`, the u32 indices of this many of each row's smallest, in order; equal keys keep theirs.
    ArgSort(usize),
    /// u32 `(keys, weights [rows, n], targets [rows, 1])` gives `[rows, 1]`: the largest `t` for which the weights of the
    /// keys that are `t` or more add up to the target, or 0 if there is none. A row's weights add up to less than 2³².
    Threshold,
    /// `(a [batch..., m, k], b [batch..., n, k])`, in f32, f16 or bf16, gives `[batch..., m, n]`, summed in f32.
    Matmul(Tiling),
    /// The same, for floats that are all small whole numbers, which a device may multiply as integers.
    WholeMatmul(Whole),
    /// `(a [m, k], words [1, _])` gives f32 `[m, n]`, the product with the transpose of a quantised matrix. Devices may
    /// round `a` to 8 bits. With u32 `choices [m]` as well, `a` is `[m, 1, k]` and each row meets the matrix that it
    /// chooses, or zeros: of quantised `words [count, _]`, or with no packing of floats `[count, n, k]`.
    Linear(Option<crate::packed::Packing>),
    /// `(x [batch, axes..., channels], weights [groups, n, taps * channels / groups])` and perhaps a bias `[groups, n]`,
    /// in f32, f16 or bf16, gives `[batch, outputs..., groups * n]`, summed in f32.
    Conv(Vec<Slide>),
    /// The maximum, or the f32 sum, of each window of `[batch, axes..., channels]` in f32, f16 or bf16.
    Pool(ReduceOp, Vec<Slide>),
    /// A function of each row of floats.
    Rows(RowFunction),
    /// `q [batch, heads, queries, dim]`, `k [batch, kv heads, keys, dim]` and `v [batch, kv heads, keys, value dim]`, of
    /// one type, f32, f16 or bf16, and perhaps an f32 `[batch, heads, queries, keys]` that is added to the scores. A query
    /// that sees no key gives zeros.
    Attention(Scoring),
    /// Causal attention over a paged cache.
    ///
    /// Operands: `q [tokens, heads, dim]`, `k` and `v [tokens, kv heads, dim]`, the pool (state, see [`PoolShape`]),
    /// and as u32 the page `tables [sequences, pages]` and each token's `sequence` and `position`. Every token's key
    /// and value are stored at its position; it then attends to its sequence up to there, and pages before its
    /// window are not read. A token whose sequence or position is outside the tables is padding: it stores nothing and
    /// gives zeros. A page number outside the pool means the pool's last page.
    PagedAttention(Scoring),
    /// `(scores, logits)`, both f32 `[rows, n]`, gives u32 `[rows, 2]`: the index of each row's highest score (the
    /// first of equals; NaN is highest), and the f32 bits of the log-softmax of the logits at that index.
    Pick,
    /// The nth result of a routine. Nodes that differ only in that number share one step.
    Custom(Custom, usize),
}

/// A function of a row, whose operands have the first one's shape or that of one row. Epsilons are f32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowFunction {
    /// `(x)`.
    Softmax,
    /// `(x)`.
    LogSoftmax,
    /// `(x, weight)`: x over the root of its mean square plus epsilon, times weight.
    RmsNorm(u32),
    /// `(x, weight, bias)`: x less its mean, over the root of its variance plus epsilon, times weight, plus bias.
    LayerNorm(u32),
    /// `(x, cos, sin)`: `x * cos + partner * sin`. Runs of this many columns, 1 or half the row, pair up.
    Rope(usize),
}

/// How attention turns the products of queries and keys into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scoring {
    /// What products are multiplied by, as f32 bits.
    pub scale_bits: u32,
    /// `c`, as f32 bits, to turn a scaled product `s` into `c * tanh(s / c)` before the mask is added.
    pub soft_cap_bits: Option<u32>,
    /// A query sees no key past its own position. The last query's position is that of the last key.
    pub causal: bool,
    /// A query sees only keys that are fewer than this many positions away.
    pub window: Option<usize>,
}

impl Scoring {
    /// The keys, of `keys`, that the `query`th of `queries` sees.
    pub fn visible(&self, query: usize, queries: usize, keys: usize) -> std::ops::Range<usize> {
        let (position, reach) = ((query + keys) as i128 - queries as i128, self.window.unwrap_or(usize::MAX) as i128);
        let within = |edge: i128| edge.clamp(0, keys as i128) as usize;
        within(position + 1 - reach)..within(position + if self.causal { 1 } else { reach })
    }
}

/// A way to sum a matmul's products.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// The CPU's vector units.
    Simd,
    /// A GPU's plain multiply-adds, for any shape.
    Fma,
    /// The same, for a few rows, at the speed of memory.
    Streaming,
    /// A GPU's matrix unit, a subgroup at a time: NVIDIA's tensor cores, or cooperative matrices through wgpu.
    Mma,
    /// Hopper's tensor cores, four warps at a time, fed by its copy engine.
    Wgmma,
    /// The same, fed by the threads' own asynchronous copies, which can gather.
    Pipelined,
}

/// What a caller requires of a matmul. By default the device chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The engine.
    pub engine: Option<Engine>,
    /// The rows and columns of the output that one block computes.
    pub tile: Option<[usize; 2]>,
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
    /// The largest head that attention, paged or not, takes.
    pub const MAX_DIM: usize = 512;

    /// Reads a pool's shape.
    pub fn of(pool: &Type) -> Result<Self> {
        match *pool.shape() {
            [pages, 2, heads, page_size, dim] if pool.count() > 0 && pool.dtype().computed() == DType::F32 => {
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

/// The ranges of a matmul's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Whole {
    /// Both are within ±255.
    Differences,
    /// The left is a u8, and the right an i8.
    Bytes,
    /// The left is a u8 and the right within ±64, so that two products fit an i16.
    NarrowBytes,
}
