//! Evaluates a fused expression inside a kernel: the one way in which any kernel reads its operands.

use tilewright_graph::{BinaryOp, DType, Expr, TermId, TermOp};
use tilewright_kernel::{Array, Val};

use super::Frame;

/// Sweeps of at most this many rounds are unrolled, which keeps a row in registers between passes over it.
const MAX_UNROLLED: usize = 8;

/// The most columns, up to `limit`, that a thread can take at once from every row of the expression.
pub fn vector_width(expr: &Expr, limit: usize) -> u32 {
    let swaps = expr.terms.iter().any(|term| matches!(term.op, TermOp::RowSwap(..)));
    (1 << (expr.width() >> u32::from(swaps)).trailing_zeros()).min(limit) as u32
}

/// Threads that share a row, each taking `vector` neighbouring columns a round.
#[derive(Clone, Copy)]
pub struct Team<'k> {
    pub size: u32,
    /// This thread's index in the team.
    pub member: Val<'k>,
    pub vector: u32,
}

/// An expression with its buffers and sizes declared.
pub struct Loader<'f, 'k> {
    frame: &'f Frame<'k>,
    expr: &'f Expr,
    uniform: Vec<bool>,
    dims: Vec<Val<'k>>,
    terms: Vec<Declared<'k>>,
}

#[derive(Default)]
struct Declared<'k> {
    array: Option<Array<'k>>,
    /// The view's offset, then its strides.
    view: Vec<Val<'k>>,
    /// A constant, or a gather's rows and stride.
    scalars: Vec<Val<'k>>,
}

/// One row of an expression.
pub struct Row<'f, 'k> {
    loader: &'f Loader<'f, 'k>,
    /// For each term, where its view's row starts or what its reduction gave.
    known: Vec<Option<Val<'k>>>,
}

/// Some neighbouring columns of a row, with the terms computed so far: for them, and for their partners.
struct Columns<'p, 'k> {
    first: Val<'k>,
    count: u32,
    products: &'p [Vec<Val<'k>>],
    computed: [Vec<Option<Vec<Val<'k>>>>; 2],
}

impl<'f, 'k> Loader<'f, 'k> {
    pub fn new(frame: &'f Frame<'k>, expr: &'f Expr) -> Self {
        let terms = expr.terms.iter().map(|term| {
            let (array, scalars) = match term.op {
                TermOp::Const(word) => (None, vec![frame.constant(term.dtype, word as u32)]),
                TermOp::Load { input, .. } => (Some(frame.input(input)), vec![]),
                TermOp::Gather { input, rows, stride, .. } => {
                    (Some(frame.input(input)), vec![frame.size(rows), frame.size(stride)])
                }
                _ => (None, vec![]),
            };
            let view = term.op.view().into_iter().flat_map(|view| [&view.offset].into_iter().chain(&view.strides));
            Declared { array, view: view.map(|&size| frame.size(size)).collect(), scalars }
        });
        let terms = terms.collect();
        // The first axis of several is never divided by, so its size stays out of the kernel.
        let dims = expr.dims.iter().skip(usize::from(expr.dims.len() > 1)).map(|&size| frame.size(size)).collect();
        Loader { frame, expr, uniform: expr.uniform_terms(), dims, terms }
    }

    pub fn width(&self) -> Val<'k> {
        self.dims[self.dims.len() - 1]
    }

    /// The result as a term that needs no reduction times one that a row shares, as in a norm; or else just the result.
    pub fn split_row_factor(&self) -> (TermId, Option<TermId>) {
        let mut needs_reduction: Vec<bool> = Vec::new();
        for term in &self.expr.terms {
            let is_reduction = matches!(term.op, TermOp::RowReduce(..));
            needs_reduction.push(is_reduction || term.op.arguments().any(|id| needs_reduction[id]));
        }
        match self.expr.terms[self.expr.result()].op {
            TermOp::Binary(BinaryOp::Mul, a, b) if !needs_reduction[a] && needs_reduction[b] && self.uniform[b] => {
                (a, Some(b))
            }
            _ => (self.expr.result(), None),
        }
    }

    /// The row with this index, which must exist.
    pub fn row(&'f self, mut index: Val<'k>) -> Row<'f, 'k> {
        let mut coordinates = Vec::new();
        for &size in self.dims.iter().rev().skip(1) {
            coordinates.push(index % size);
            index = index / size;
        }
        coordinates.extend((self.expr.dims.len() > 1).then_some(index));
        let start = |term: &Declared<'k>| {
            let (&offset, strides) = term.view.split_first()?;
            Some(
                coordinates
                    .iter()
                    .rev()
                    .zip(strides)
                    .fold(offset, |sum, (&coordinate, &stride)| sum + coordinate * stride),
            )
        };
        Row { loader: self, known: self.terms.iter().map(start).collect() }
    }

    /// Has a team visit every column once: `visit(first column, live)`. A thread past the end of the row gets the
    /// last columns again, with `live` false, so that loads need no guards.
    pub fn sweep(&self, team: Team<'k>, mut visit: impl FnMut(Val<'k>, Val<'k>)) {
        let (width, step) = (self.expr.width(), (team.size * team.vector) as usize);
        let mut round = |start: Val<'k>, is_full: bool| {
            let column = team.member * team.vector + start;
            if is_full {
                visit(column, self.frame.always());
            } else {
                visit(column.min(self.width() - team.vector), column.lt(self.width()));
            }
        };
        if width.div_ceil(step) <= MAX_UNROLLED {
            (0..width).step_by(step).for_each(|start| round(self.frame.k.uint(start as u32), start + step <= width));
        } else {
            self.frame.k.repeat(0, self.width(), step as u32, |start| round(start, width.is_multiple_of(step)));
        }
    }
}

impl<'k> Row<'_, 'k> {
    /// Computes the row's reductions. If it has any, the whole block must get here.
    pub fn reduced(mut self, team: Team<'k>) -> Self {
        let k = self.loader.frame.k;
        for (id, term) in self.loader.expr.terms.iter().enumerate() {
            let TermOp::RowReduce(op, argument) = term.op else { continue };
            let partial = k.variable(k.constant(term.dtype, op.identity(term.dtype) as u32));
            self.loader.sweep(team, |column, live| {
                let mut values = self.term_at(argument, column, team.vector);
                while values.len() > 1 {
                    values = values.chunks(2).map(|pair| pair[0].binary(op.join(), pair[1])).collect();
                }
                partial.set(
                    partial.get().binary(
                        op.join(),
                        live.select(values[0], k.constant(term.dtype, op.identity(term.dtype) as u32)),
                    ),
                );
            });
            self.known[id] = Some(k.all_reduce(team.size, [partial.get()], |a, b| [a[0].binary(op.join(), b[0])])[0]);
        }
        self
    }

    /// The result at `count` columns from `column`, a multiple of `count`.
    pub fn at(&self, column: Val<'k>, count: u32) -> Vec<Val<'k>> {
        self.with_products(column, count, &[])
    }

    /// The same for any term.
    pub fn term_at(&self, id: TermId, column: Val<'k>, count: u32) -> Vec<Val<'k>> {
        self.evaluate(id, column, count, &[])
    }

    /// The same for an epilogue, given each matrix's products at those columns.
    pub fn with_products(&self, column: Val<'k>, count: u32, products: &[Vec<Val<'k>>]) -> Vec<Val<'k>> {
        self.evaluate(self.loader.expr.result(), column, count, products)
    }

    /// Starts the loads for these columns now; a later evaluation finds them done.
    pub fn preload(&self, column: Val<'k>, count: u32) {
        for (id, term) in self.loader.expr.terms.iter().enumerate() {
            if let TermOp::Load { .. } = term.op {
                self.term_at(id, column, count);
            }
        }
    }

    fn evaluate(&self, id: TermId, first: Val<'k>, count: u32, products: &[Vec<Val<'k>>]) -> Vec<Val<'k>> {
        let computed = [vec![None; id + 1], vec![None; id + 1]];
        self.term(id, false, &mut Columns { first, count, products, computed })
    }

    fn term(&self, id: TermId, swapped: bool, columns: &mut Columns<'_, 'k>) -> Vec<Val<'k>> {
        if let Some(values) = &columns.computed[usize::from(swapped)][id] {
            return values.clone();
        }
        let (term, declared, count) = (&self.loader.expr.terms[id], &self.loader.terms[id], columns.count);
        let swaps = matches!(term.op, TermOp::RowSwap(..));
        let arguments: Vec<_> = match term.op {
            TermOp::RowReduce(..) => vec![],
            _ => term.op.arguments().map(|argument| self.term(argument, swapped != swaps, columns)).collect(),
        };
        let column = if swapped { self.partner(columns.first) } else { columns.first };
        let each = |value: &dyn Fn(usize) -> Val<'k>| (0..count as usize).map(value).collect::<Vec<_>>();
        let position = |i: usize| {
            self.known[id].expect("views have a start") + (column + i as u32) * declared.view[declared.view.len() - 1]
        };
        let fetch = |step: usize, at: &dyn Fn(usize) -> (Val<'k>, Option<Val<'k>>)| {
            let (array, view) =
                (declared.array.expect("loads have an array"), term.op.view().expect("loads have a view"));
            let unit = (count as usize).min(16 / term.dtype.size());
            if view.column_stride() == 1 && view.rows_align_to(unit) && step.is_multiple_of(unit) {
                array.load(at(0).0, count, at(0).1)
            } else {
                each(&|i| array.load(at(i).0, 1, at(i).1)[0])
            }
        };
        let values = match term.op {
            TermOp::Const(_) => each(&|_| declared.scalars[0]),
            TermOp::Index(_) => each(&position),
            TermOp::Load { .. } => fetch(0, &|i| (position(i), None)),
            TermOp::Gather { index, stride, .. } => fetch(if self.loader.uniform[index] { stride } else { 1 }, &|i| {
                let index = arguments[0][i].bitcast(DType::U32);
                (position(i) + index * declared.scalars[1], Some(index.lt(declared.scalars[0])))
            }),
            TermOp::Product(matrix) => columns.products[matrix].clone(),
            TermOp::Unary(op, _) => each(&|i| arguments[0][i].unary(op)),
            TermOp::Binary(op, ..) => each(&|i| arguments[0][i].binary(op, arguments[1][i])),
            TermOp::Select(..) => each(&|i| arguments[0][i].select(arguments[1][i], arguments[2][i])),
            TermOp::Cast(_) => each(&|i| arguments[0][i].cast(term.dtype)),
            TermOp::Bitcast(_) => each(&|i| arguments[0][i].bitcast(term.dtype)),
            TermOp::RowReduce(..) => each(&|_| self.known[id].expect("reductions come first")),
            TermOp::RowSwap(..) => arguments[0].clone(),
        };
        columns.computed[usize::from(swapped)][id].insert(values).clone()
    }

    /// The column half a row away.
    fn partner(&self, column: Val<'k>) -> Val<'k> {
        let half = self.loader.width() >> 1;
        column.lt(half).select(column + half, column - half)
    }
}
