use std::fmt;

use crate::{DType, Expr, PoolShape};

/// Stores an expression, densely.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Map {
    /// The values.
    pub expr: Expr,
    /// Whether one value is stored per row, which the whole row shares.
    pub per_row: bool,
}

/// Multiplies one matrix by several others. Branch `i` writes the step's output `i`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    /// The left operand, `[m, k]`. It is a plain load unless `m` is at most [`Matmul::MAX_FUSED_ROWS`].
    pub a: Expr,
    /// What becomes of it.
    pub branches: Vec<Branch>,
}

impl Matmul {
    /// The most rows for which computing the left operand again in every task beats storing it.
    pub const MAX_FUSED_ROWS: usize = 4;
}

/// One output of a [`Matmul`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Branch {
    /// Right operands: plain loads of `[n, k]`.
    pub matrices: Vec<Expr>,
    /// An elementwise function, over `[m, n]`, of the products with them.
    pub epilogue: Expr,
}

/// See [`crate::Op::PagedAttention`]. Indices name the step's inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Attention {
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
    pub scale_bits: u32,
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
    Attention(Box<Attention>),
    Pick(Pick),
}

impl Work {
    pub(crate) fn exprs_mut(&mut self) -> Vec<&mut Expr> {
        match self {
            Work::Map(map) => vec![&mut map.expr],
            Work::Matmul(Matmul { a, branches }) => {
                let rest = branches.iter_mut().flat_map(|b| b.matrices.iter_mut().chain([&mut b.epilogue]));
                std::iter::once(a).chain(rest).collect()
            }
            Work::Attention(attention) => vec![&mut attention.q, &mut attention.k, &mut attention.v],
            Work::Pick(pick) => vec![&mut pick.scores, &mut pick.logits],
        }
    }

    /// Visits every reference to an input.
    pub(crate) fn for_each_input(&mut self, mut visit: impl FnMut(&mut usize)) {
        self.exprs_mut().into_iter().flat_map(Expr::inputs_mut).for_each(&mut visit);
        if let Work::Attention(a) = self {
            [&mut a.pool, &mut a.tables, &mut a.sequences, &mut a.positions].into_iter().for_each(visit);
        }
    }
}

/// One fused piece of a plan.
#[derive(Clone, Debug)]
pub struct Step {
    /// What it does.
    pub work: Work,
    /// The plan's values that the work's inputs stand for.
    pub inputs: Vec<usize>,
    /// The plan's values that it writes.
    pub outputs: Vec<usize>,
}

/// One line, or with `{:#}` every expression too.
impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let fused = |expr: &Expr, what| if expr.terms.len() > 1 { what } else { "" };
        match self {
            Work::Map(Map { expr, .. }) => {
                write!(f, "{} {:?}", if expr.reduces() { "reduce" } else { "map" }, expr.dims)?
            }
            Work::Matmul(Matmul { a, branches }) => {
                write!(f, "matmul {:?}{} by", a.dims, fused(a, "+prologue"))?;
                for Branch { matrices, epilogue } in branches {
                    write!(f, " {}x{}{}", matrices.len(), epilogue.width(), fused(epilogue, "+epilogue"))?;
                }
            }
            Work::Attention(attention) => {
                write!(f, "attention {:?}{}", attention.q.dims, fused(&attention.q, "+prologue"))?
            }
            Work::Pick(pick) => write!(f, "pick {:?}{}", pick.scores.dims, fused(&pick.scores, "+prologue"))?,
        }
        if f.alternate() {
            self.clone().exprs_mut().into_iter().try_for_each(|expr| write!(f, "\n    {expr}"))?;
        }
        Ok(())
    }
}
