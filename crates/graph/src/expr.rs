use std::fmt;

use crate::{BinaryOp, DType, ReduceOp, Sizes, UnaryOp, View};

/// A term's index in its expression.
pub type TermId = usize;

/// What a term computes at one point of its expression's space. Arithmetic is done in the computed type: a result
/// in a narrower one is an explicit cast.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TermOp {
    /// A word, or a pair of words.
    Const(u64),
    /// The view's position, as u32.
    Index(View),
    /// An element of one of the step's inputs.
    #[allow(missing_docs)]
    Load { input: usize, view: View },
    /// The input's element at the view's position plus `index * stride`, or zero unless `index < rows`.
    #[allow(missing_docs)]
    Gather { input: usize, view: View, index: TermId, rows: usize, stride: usize },
    /// In a matmul's epilogue, the product with the branch's nth matrix.
    Product(usize),
    /// A function of one term.
    Unary(UnaryOp, TermId),
    /// A function of two terms.
    Binary(BinaryOp, TermId, TermId),
    /// The second term where the first holds, else the third.
    Select(TermId, TermId, TermId),
    /// A term converted to this term's type.
    Cast(TermId),
    /// A term's bits as this term's type.
    Bitcast(TermId),
    /// A term folded over the whole row, in its computed type.
    RowReduce(ReduceOp, TermId),
    /// A term's value in the neighbouring run of this many columns, which is 1 or half the row.
    RowSwap(usize, TermId),
}

impl TermOp {
    /// The terms it reads.
    pub fn arguments(&self) -> impl Iterator<Item = TermId> + use<> {
        let ids = match *self {
            TermOp::Const(_) | TermOp::Index(_) | TermOp::Load { .. } | TermOp::Product(_) => [None; 3],
            TermOp::Gather { index: a, .. }
            | TermOp::Unary(_, a)
            | TermOp::Cast(a)
            | TermOp::Bitcast(a)
            | TermOp::RowReduce(_, a)
            | TermOp::RowSwap(_, a) => [Some(a), None, None],
            TermOp::Binary(_, a, b) => [Some(a), Some(b), None],
            TermOp::Select(a, b, c) => [Some(a), Some(b), Some(c)],
        };
        ids.into_iter().flatten()
    }

    /// A copy whose argument `i` has become `ids[i]`.
    pub(crate) fn renumbered(&self, ids: &[TermId]) -> TermOp {
        let mut op = self.clone();
        match &mut op {
            TermOp::Const(_) | TermOp::Index(_) | TermOp::Load { .. } | TermOp::Product(_) => {}
            TermOp::Gather { index: a, .. }
            | TermOp::Unary(_, a)
            | TermOp::Cast(a)
            | TermOp::Bitcast(a)
            | TermOp::RowReduce(_, a)
            | TermOp::RowSwap(_, a) => *a = ids[*a],
            TermOp::Binary(_, a, b) => (*a, *b) = (ids[*a], ids[*b]),
            TermOp::Select(a, b, c) => (*a, *b, *c) = (ids[*a], ids[*b], ids[*c]),
        }
        op
    }

    /// Its view of the expression's space, if it has one.
    pub fn view(&self) -> Option<&View> {
        match self {
            TermOp::Index(view) | TermOp::Load { view, .. } | TermOp::Gather { view, .. } => Some(view),
            _ => None,
        }
    }

    pub(crate) fn view_mut(&mut self) -> Option<&mut View> {
        match self {
            TermOp::Index(view) | TermOp::Load { view, .. } | TermOp::Gather { view, .. } => Some(view),
            _ => None,
        }
    }
}

/// One value of an expression.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    /// How it is computed.
    pub op: TermOp,
    /// Its type.
    pub dtype: DType,
}

/// A value at every point of a space, whose last axis is the *row*.
///
/// This is the one thing that fusion produces. It is the body of an elementwise or row-wise kernel, how a matmul or
/// attention loads its operands, and a matmul's epilogue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expr {
    /// The space: at least one axis, none empty.
    pub dims: Sizes,
    /// Arguments come first; the last term is the result.
    pub terms: Vec<Term>,
}

impl Expr {
    /// Fusion stops at this many terms.
    pub const MAX_TERMS: usize = 64;

    /// The length of a row.
    pub fn width(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    /// Every axis but the row.
    pub fn outer_dims(&self) -> &[usize] {
        &self.dims[..self.dims.len() - 1]
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.outer_dims().iter().product()
    }

    /// The result's term.
    pub fn result(&self) -> TermId {
        self.terms.len() - 1
    }

    /// The result's type.
    pub fn dtype(&self) -> DType {
        self.terms[self.result()].dtype
    }

    /// The input and view, if the expression is a single load.
    pub fn as_load(&self) -> Option<(usize, &View)> {
        match &self.terms[..] {
            [Term { op: TermOp::Load { input, view }, .. }] => Some((*input, view)),
            _ => None,
        }
    }

    /// Whether some term folds a row.
    pub fn reduces(&self) -> bool {
        self.terms.iter().any(|term| matches!(term.op, TermOp::RowReduce(..)))
    }

    /// Whether some term reads other columns than its own.
    pub fn is_row_wise(&self) -> bool {
        self.reduces() || self.terms.iter().any(|term| matches!(term.op, TermOp::RowSwap(..)))
    }

    /// For each term, whether it is the same along a row.
    pub fn uniform_terms(&self) -> Vec<bool> {
        let mut uniform: Vec<bool> = Vec::with_capacity(self.terms.len());
        for Term { op, .. } in &self.terms {
            uniform.push(match op {
                TermOp::RowReduce(..) => true,
                TermOp::Product(_) | TermOp::RowSwap(..) => false,
                _ => op.view().is_none_or(|view| view.column_stride() == 0) && op.arguments().all(|id| uniform[id]),
            });
        }
        uniform
    }

    /// The inputs that its terms read, once for each term.
    pub fn inputs(&self) -> impl Iterator<Item = usize> + Clone {
        self.terms.iter().filter_map(|term| match term.op {
            TermOp::Load { input, .. } | TermOp::Gather { input, .. } => Some(input),
            _ => None,
        })
    }

    pub(crate) fn inputs_mut(&mut self) -> impl Iterator<Item = &mut usize> {
        self.terms.iter_mut().filter_map(|term| match &mut term.op {
            TermOp::Load { input, .. } | TermOp::Gather { input, .. } => Some(input),
            _ => None,
        })
    }

    /// Joins neighbouring axes that every view walks as one. Rows stay whole where terms depend on them.
    pub(crate) fn coalesce(&mut self) {
        self.coalesce_first(self.dims.len() - usize::from(self.is_row_wise()));
    }

    /// The same for all but the last axis, where the values go to `target`.
    pub(crate) fn coalesce_rows(&mut self, target: &mut View) {
        self.terms.push(Term { op: TermOp::Index(target.clone()), dtype: DType::U32 });
        self.coalesce_first(self.dims.len() - 1);
        if let Some(Term { op: TermOp::Index(joined), .. }) = self.terms.pop() {
            *target = joined;
        }
    }

    fn coalesce_first(&mut self, axes: usize) {
        for inner in (1..axes).rev() {
            let (outer_size, inner_size) = (self.dims[inner - 1], self.dims[inner]);
            let mut views = self.terms.iter().filter_map(|term| term.op.view());
            if outer_size == 1
                || inner_size == 1
                || views.all(|v| v.strides[inner - 1] == v.strides[inner] * inner_size)
            {
                for view in self.terms.iter_mut().filter_map(|term| term.op.view_mut()) {
                    view.strides.remove(if inner_size == 1 { inner } else { inner - 1 });
                }
                self.dims[inner - 1] *= self.dims.remove(inner);
            }
        }
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}", self.dims)?;
        for (id, Term { op, dtype }) in self.terms.iter().enumerate() {
            write!(f, " t{id}:{dtype}=")?;
            match op {
                TermOp::Const(word) => write!(f, "{}", dtype.value(*word))?,
                TermOp::Index(view) => write!(f, "{view}")?,
                TermOp::Load { input, view } => write!(f, "in{input}{view}")?,
                TermOp::Gather { input, view, index, stride, .. } => write!(f, "in{input}{view}+t{index}*{stride}")?,
                op => write!(f, "{op:?}")?,
            }
        }
        Ok(())
    }
}

/// Builds an expression in which no term stands twice.
pub(crate) struct ExprBuilder {
    pub expr: Expr,
}

impl ExprBuilder {
    /// An empty expression over `dims`; a scalar is one row of one.
    pub fn new(dims: &[usize]) -> Self {
        let dims = if dims.is_empty() { &[1] } else { dims }.into();
        ExprBuilder { expr: Expr { dims, terms: Vec::new() } }
    }

    pub fn push(&mut self, mut op: TermOp, dtype: DType) -> TermId {
        if let Some(view) = op.view_mut() {
            view.strides.resize(self.expr.dims.len(), 0);
        }
        // Expressions are short, so a search is quicker than a table.
        let (term, terms) = (Term { op, dtype }, &mut self.expr.terms);
        terms.iter().position(|known| *known == term).unwrap_or_else(|| {
            terms.push(term);
            terms.len() - 1
        })
    }

    pub fn constant(&mut self, dtype: DType, value: f64) -> TermId {
        self.push(TermOp::Const(dtype.word(value)), dtype)
    }

    fn computed(&self, id: TermId) -> DType {
        self.expr.terms[id].dtype.computed()
    }

    pub fn unary(&mut self, op: UnaryOp, x: TermId) -> TermId {
        self.push(TermOp::Unary(op, x), self.computed(x))
    }

    pub fn binary(&mut self, op: BinaryOp, a: TermId, b: TermId) -> TermId {
        self.push(TermOp::Binary(op, a, b), op.result(self.computed(a)).expect("the graph has checked the types"))
    }

    /// An operation with a constant of the term's type.
    pub fn with_constant(&mut self, op: BinaryOp, x: TermId, value: f64) -> TermId {
        let constant = self.constant(self.computed(x), value);
        self.binary(op, x, constant)
    }

    pub fn reciprocal(&mut self, x: TermId) -> TermId {
        let one = self.constant(self.computed(x), 1.0);
        self.binary(BinaryOp::Div, one, x)
    }

    pub fn reduce(&mut self, op: ReduceOp, x: TermId) -> TermId {
        self.push(TermOp::RowReduce(op, x), self.computed(x))
    }

    /// Ends the expression with its last term, converted to `dtype`.
    pub fn finish(mut self, dtype: DType) -> Expr {
        if self.expr.dtype() != dtype {
            self.push(TermOp::Cast(self.expr.result()), dtype);
        }
        self.expr
    }
}
