use std::fmt;

use smallvec::SmallVec;

use crate::{CustomStep, DType, Expr, PoolShape, ReduceOp, Scoring, Sizes, Sliding, Tiling, View};

/// Stores an expression, densely.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Map {
    /// The values.
    pub expr: Expr,
    /// Whether one value is stored per row, which the whole row shares.
    pub per_row: bool,
}

/// One of the pieces that together fill an output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    /// Its values, elementwise or row-wise.
    pub expr: Expr,
    /// Where they go. Neighbouring columns are neighbours there too.
    pub target: View,
}

/// See [`crate::Op::Scan`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Scan {
    pub op: ReduceOp,
    /// Elementwise, over `[outer, n, inner]`, or over `[outer, n]` if `inner` is 1. The output has its type.
    pub expr: Expr,
}

/// See [`crate::Op::Scatter`]. The expressions are elementwise, over three axes, or over two if `inner` is 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Scatter {
    pub join: Option<ReduceOp>,
    pub base: Expr,
    pub indices: Expr,
    pub updates: Expr,
}

/// See [`crate::Op::ArgSort`]. The keys are elementwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Sort {
    pub keys: Expr,
    pub keep: usize,
}

/// See [`crate::Op::Threshold`]. The expressions are elementwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Threshold {
    pub keys: Expr,
    pub weights: Expr,
    pub targets: Expr,
}

/// Multiplies one matrix by several others. Branch `i` writes the step's output `i`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    /// The left operand, `[batch..., m, k]`. It is a plain load unless it has at most [`Matmul::MAX_FUSED_ROWS`] rows.
    pub a: Expr,
    /// What becomes of it.
    pub branches: Vec<Branch>,
    /// What the caller requires.
    pub tiling: Tiling,
    /// See [`crate::Op::WholeMatmul`].
    pub whole: Option<crate::Whole>,
}

impl Matmul {
    /// The most rows for which computing the left operand again in every task beats storing it.
    pub const MAX_FUSED_ROWS: usize = 4;

    /// The rows of each of the left operand's matrices.
    pub fn m(&self) -> usize {
        self.a.dims[self.a.dims.len() - 2]
    }

    /// The number of those matrices.
    pub fn batch(&self) -> usize {
        self.a.rows() / self.m()
    }
}

/// One output of a [`Matmul`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Branch {
    /// Right operands, `[batch..., n, k]`: plain loads, but for those of [`crate::Op::Linear`].
    pub matrices: Vec<Expr>,
    /// Theirs, if they are quantised; see [`Branch::packed`].
    pub layouts: Vec<crate::packed::Layout>,
    /// An elementwise function, over `[batch..., m, n]`, of the products with them.
    pub epilogue: Expr,
}

/// See [`crate::Op::Attention`]. The output has q's type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Attention {
    /// A plain load, as `k` and `v` are.
    pub q: Expr,
    pub k: Expr,
    pub v: Expr,
    /// Elementwise.
    pub mask: Option<Expr>,
    pub scoring: Scoring,
    /// The output is `[batch, queries, heads, dim]`, in place of `[batch, heads, queries, dim]`.
    pub joins_heads: bool,
}

/// See [`crate::Op::PagedAttention`]. Indices name the step's inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct PagedAttention {
    pub q: Expr,
    /// New keys, in the pool's type.
    pub k: Expr,
    /// New values, in the pool's type.
    pub v: Expr,
    pub pool: usize,
    pub tables: usize,
    pub sequences: usize,
    pub positions: usize,
    pub pool_shape: PoolShape,
    /// Sequences, and pages for each.
    pub table_shape: [usize; 2],
    pub scoring: Scoring,
    pub output: DType,
}

/// See [`crate::Op::Pick`]. Both expressions are elementwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Pick {
    pub scores: Expr,
    pub logits: Expr,
}

/// What a step does. Equal work on other values, as in the layers of a model, shares its kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Work {
    Map(Map),
    Matmul(Matmul),
    Sliding(Box<Sliding>),
    Assemble(Vec<Part>),
    Scan(Scan),
    Scatter(Scatter),
    Sort(Sort),
    Threshold(Threshold),
    Attention(Box<Attention>),
    PagedAttention(Box<PagedAttention>),
    Pick(Pick),
    Custom(CustomStep),
}

impl Work {
    pub(crate) fn exprs_mut(&mut self) -> SmallVec<&mut Expr, 8> {
        match self {
            Work::Map(map) => [&mut map.expr].into(),
            Work::Matmul(Matmul { a, branches, .. }) => {
                let rest = branches.iter_mut().flat_map(|b| b.matrices.iter_mut().chain([&mut b.epilogue]));
                std::iter::once(a).chain(rest).collect()
            }
            Work::Sliding(sliding) => sliding.exprs_mut().into(),
            Work::Assemble(parts) => parts.iter_mut().map(|part| &mut part.expr).collect(),
            Work::Scan(scan) => [&mut scan.expr].into(),
            Work::Scatter(scatter) => [&mut scatter.base, &mut scatter.indices, &mut scatter.updates].into(),
            Work::Sort(sort) => [&mut sort.keys].into(),
            Work::Threshold(search) => [&mut search.keys, &mut search.weights, &mut search.targets].into(),
            Work::Attention(a) => [&mut a.q, &mut a.k, &mut a.v].into_iter().chain(&mut a.mask).collect(),
            Work::PagedAttention(attention) => [&mut attention.q, &mut attention.k, &mut attention.v].into(),
            Work::Pick(pick) => [&mut pick.scores, &mut pick.logits].into(),
            Work::Custom(_) => SmallVec::new(),
        }
    }

    /// Visits every reference to an input.
    pub(crate) fn for_each_input(&mut self, mut visit: impl FnMut(&mut usize)) {
        if let Work::Map(map) = self {
            return map.expr.inputs_mut().for_each(visit);
        }
        self.exprs_mut().into_iter().flat_map(Expr::inputs_mut).for_each(&mut visit);
        if let Work::PagedAttention(a) = self {
            [&mut a.pool, &mut a.tables, &mut a.sequences, &mut a.positions].into_iter().for_each(visit);
        } else if let Work::Custom(step) = self {
            step.operands.iter_mut().for_each(|operand| visit(&mut operand.input));
        }
    }
}

/// One fused piece of a plan.
#[derive(Clone, Debug)]
pub struct Step {
    /// What it does.
    pub work: Work,
    /// The plan's values that the work's inputs stand for.
    pub inputs: Sizes,
    /// The plan's values that it writes. Several steps may each write their own part of one.
    pub outputs: Sizes,
}

/// One line, or with `{:#}` every expression too.
impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let fused = |expr: &Expr, what| if expr.terms.len() > 1 { what } else { "" };
        match self {
            Work::Map(Map { expr, .. }) => {
                write!(f, "{} {:?}", if expr.reduces() { "reduce" } else { "map" }, expr.dims)?
            }
            Work::Matmul(Matmul { a, branches, .. }) => {
                write!(f, "matmul {:?}{} by", a.dims, fused(a, "+prologue"))?;
                for Branch { matrices, epilogue, .. } in branches {
                    write!(f, " {}x{}{}", matrices.len(), epilogue.width(), fused(epilogue, "+epilogue"))?;
                }
            }
            Work::Sliding(sliding) => write!(f, "{sliding}")?,
            Work::Assemble(parts) => write!(f, "assemble {} parts", parts.len())?,
            Work::Scan(scan) => write!(f, "scan {:?}", scan.expr.dims)?,
            Work::Scatter(scatter) => write!(f, "scatter {:?} into {:?}", scatter.updates.dims, scatter.base.dims)?,
            Work::Sort(sort) => write!(f, "sort {:?} keeping {}", sort.keys.dims, sort.keep)?,
            Work::Threshold(threshold) => write!(f, "threshold {:?}", threshold.keys.dims)?,
            Work::Attention(attention) => write!(f, "attention {:?} to {:?}", attention.q.dims, attention.k.dims)?,
            Work::PagedAttention(attention) => {
                write!(f, "attention {:?}{}", attention.q.dims, fused(&attention.q, "+prologue"))?
            }
            Work::Custom(step) => step.custom.routine().fmt(f)?,
            Work::Pick(pick) => write!(f, "pick {:?}{}", pick.scores.dims, fused(&pick.scores, "+prologue"))?,
        }
        if f.alternate() {
            self.clone().exprs_mut().into_iter().try_for_each(|expr| write!(f, "\n    {expr}"))?;
        }
        Ok(())
    }
}
