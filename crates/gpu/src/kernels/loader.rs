//! Evaluates a fused expression inside a kernel: the one way in which any kernel reads its operands.

use std::f32::consts::LOG2_E;

use rustc_hash::FxHashMap;
use tilewright_graph::{BinaryOp, DType, Expr, ReduceOp, TermId, TermOp, UnaryOp, View};
use tilewright_kernel::Val;

use super::Frame;
use super::index::Divisor;
use super::number::{Accumulator, Elements, Number};

/// Sweeps of at most this many rounds are unrolled, which keeps a row in registers between passes over it.
const MAX_UNROLLED: usize = 8;

/// The most columns, up to `limit`, that a thread can take at once from every row of the expression.
pub fn vector_width(expr: &Expr, limit: usize) -> u32 {
    let swaps = expr.terms.iter().any(|term| matches!(term.op, TermOp::RowSwap(2.., _)));
    (1 << (expr.width() >> u32::from(swaps)).trailing_zeros()).min(limit) as u32
}

/// `[x, y]` if a term is `x / (exp(y) + 1)` for an `x` that f16 holds, rounded to f16, as sigmoid and SiLU are. The
/// hardware's rough power and reciprocal are a thousand times finer than that rounding, and four times as fast.
fn logistic(expr: &Expr, id: TermId) -> Option<[TermId; 2]> {
    let (op, dtype) = (|id: TermId| &expr.terms[id].op, |id: TermId| expr.terms[id].dtype);
    let (&TermOp::Cast(quotient), DType::F16) = (op(id), dtype(id)) else { return None };
    let (&TermOp::Binary(BinaryOp::Div, x, sum), DType::F32) = (op(quotient), dtype(quotient)) else { return None };
    let &TermOp::Binary(BinaryOp::Add, power, one) = op(sum) else { return None };
    let &TermOp::Unary(UnaryOp::Exp, y) = op(power) else { return None };
    let is_one = |id| *op(id) == TermOp::Const(DType::F32.word(1.0));
    let is_small = is_one(x) || matches!(*op(x), TermOp::Cast(from) if dtype(from) == DType::F16);
    (is_one(one) && is_small).then_some([x, y])
}

/// Each reduction's term, operation and argument.
pub fn reductions(expr: &Expr) -> impl Iterator<Item = (TermId, ReduceOp, TermId)> {
    expr.terms.iter().enumerate().filter_map(|(id, term)| match term.op {
        TermOp::RowReduce(op, argument) => Some((id, op, argument)),
        _ => None,
    })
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
    /// The axes between the first and the row. The first is never divided by, so its size stays out of the kernel.
    middle: Vec<Divisor<'k>>,
    width: Val<'k>,
    terms: Vec<Declared<'k>>,
}

/// A view with its sizes declared.
pub struct Strides<'k> {
    offset: Val<'k>,
    strides: Vec<Val<'k>>,
}

impl<'k> Strides<'k> {
    pub fn new(frame: &Frame<'k>, view: &View) -> Self {
        Strides {
            offset: frame.size(view.offset),
            strides: view.strides.iter().map(|&step| frame.size(step)).collect(),
        }
    }

    fn start(&self, coordinates: &[Val<'k>]) -> Val<'k> {
        coordinates.iter().zip(&self.strides).fold(self.offset, |sum, (&coordinate, &stride)| sum + coordinate * stride)
    }

    fn along(&self, column: Val<'k>) -> Val<'k> {
        column * self.strides[self.strides.len() - 1]
    }
}

struct Declared<'k> {
    array: Option<Elements<'k>>,
    view: Option<Strides<'k>>,
    /// A constant, or a gather's rows and stride.
    scalars: Vec<Number<'k>>,
}

/// One row of an expression.
pub struct Row<'f, 'k> {
    loader: &'f Loader<'f, 'k>,
    coordinates: Vec<Val<'k>>,
    /// For each term, where its view's row starts or what its reduction gave.
    known: Vec<Option<Number<'k>>>,
}

/// Some neighbouring columns of a row, with the terms computed so far: for them, and for their partners.
struct Columns<'p, 'k> {
    first: Val<'k>,
    count: u32,
    products: &'p [Vec<Val<'k>>],
    /// By term, and by the runs of the swaps that lead to the partners.
    computed: FxHashMap<(TermId, Vec<usize>), Vec<Number<'k>>>,
}

impl<'f, 'k> Loader<'f, 'k> {
    pub fn new(frame: &'f Frame<'k>, expr: &'f Expr) -> Self {
        let terms = expr.terms.iter().map(|term| {
            let (input, scalars) = match term.op {
                TermOp::Const(bits) => {
                    (None, vec![Number::constant(term.dtype, bits, |dtype, word| frame.constant(dtype, word))])
                }
                TermOp::Load { input, .. } => (Some(input), vec![]),
                TermOp::Gather { input, rows, stride, .. } => {
                    (Some(input), [rows, stride].map(|size| Number::Word(frame.size(size))).into())
                }
                _ => (None, vec![]),
            };
            let array = input.map(|input| Elements { array: frame.input(input), dtype: term.dtype });
            Declared { array, view: term.op.view().map(|view| Strides::new(frame, view)), scalars }
        });
        let terms = terms.collect();
        let middle = expr.outer_dims().iter().skip(1).map(|&size| Divisor::new(frame, size)).collect();
        Loader { frame, expr, uniform: expr.uniform_terms(), middle, width: frame.size(expr.width()), terms }
    }

    pub fn width(&self) -> Val<'k> {
        self.width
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
        let mut coordinates = vec![index; self.expr.dims.len() - 1];
        for (axis, size) in self.middle.iter().enumerate().rev() {
            (index, coordinates[axis + 1]) = size.split(index);
            coordinates[0] = index;
        }
        let start = |term: &Declared<'k>| term.view.as_ref().map(|view| Number::Word(view.start(&coordinates)));
        Row { loader: self, known: self.terms.iter().map(start).collect(), coordinates }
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
        for (id, op, argument) in reductions(self.loader.expr) {
            let partial = self.partial(op, argument, team.vector, |visit| self.loader.sweep(team, visit));
            self.set_reduction(id, partial.scan(op, team.size, 1)[1]);
        }
        self
    }

    /// A term folded over the runs of `count` columns that `sweep` gives this thread.
    pub fn partial(
        &self,
        op: ReduceOp,
        id: TermId,
        count: u32,
        sweep: impl FnOnce(&mut dyn FnMut(Val<'k>, Val<'k>)),
    ) -> Number<'k> {
        let identity = Number::identity(self.loader.frame.k, op, self.loader.expr.terms[id].dtype.computed());
        let partial = Accumulator::new(identity);
        sweep(&mut |column, live| {
            let value = Number::fold(op, &self.evaluate(id, column, count, &[]));
            partial.set(partial.get().binary(op.join(), value.or_else(live, identity)));
        });
        partial.get()
    }

    /// Gives a reduction its value.
    pub fn set_reduction(&mut self, id: TermId, value: Number<'k>) {
        self.known[id] = Some(value);
    }

    /// Where a view of the expression's space puts one of the row's columns.
    pub fn locate(&self, view: &Strides<'k>, column: Val<'k>) -> Val<'k> {
        view.start(&self.coordinates) + view.along(column)
    }

    /// The result, of any type, at `count` columns from `column`, a multiple of `count`. An epilogue is given each
    /// matrix's products at those columns.
    pub fn numbers(&self, column: Val<'k>, count: u32, products: &[Vec<Val<'k>>]) -> Vec<Number<'k>> {
        self.evaluate(self.loader.expr.result(), column, count, products)
    }

    /// The same for a result of at most 32 bits.
    pub fn with_products(&self, column: Val<'k>, count: u32, products: &[Vec<Val<'k>>]) -> Vec<Val<'k>> {
        self.numbers(column, count, products).into_iter().map(Number::word).collect()
    }

    /// The same without products.
    pub fn at(&self, column: Val<'k>, count: u32) -> Vec<Val<'k>> {
        self.with_products(column, count, &[])
    }

    /// The same for any term.
    pub fn term_at(&self, id: TermId, column: Val<'k>, count: u32) -> Vec<Val<'k>> {
        self.evaluate(id, column, count, &[]).into_iter().map(Number::word).collect()
    }

    /// Starts the loads for these columns now; a later evaluation finds them done.
    pub fn preload(&self, column: Val<'k>, count: u32) {
        for (id, term) in self.loader.expr.terms.iter().enumerate() {
            if let TermOp::Load { .. } = term.op {
                self.evaluate(id, column, count, &[]);
            }
        }
    }

    fn evaluate(&self, id: TermId, first: Val<'k>, count: u32, products: &[Vec<Val<'k>>]) -> Vec<Number<'k>> {
        self.term(id, &[], &mut Columns { first, count, products, computed: FxHashMap::default() })
    }

    fn term(&self, id: TermId, swaps: &[usize], columns: &mut Columns<'_, 'k>) -> Vec<Number<'k>> {
        if let Some(values) = columns.computed.get(&(id, swaps.to_vec())) {
            return values.clone();
        }
        let (term, declared, count) = (&self.loader.expr.terms[id], &self.loader.terms[id], columns.count);
        if let Some([numerator, exponent]) = logistic(self.loader.expr, id) {
            let [numerators, exponents] = [numerator, exponent].map(|id| self.term(id, swaps, columns));
            let quotient = |(x, y): (Number<'k>, Number<'k>)| {
                Number::Word((x.word() * ((y.word() * LOG2_E).exp2() + 1.0).rough_reciprocal()).cast(DType::F16))
            };
            return numerators.into_iter().zip(exponents).map(quotient).collect();
        }
        let arguments: Vec<_> = match term.op {
            TermOp::RowReduce(..) => vec![],
            // A thread that has several columns has both of each pair.
            TermOp::RowSwap(run, argument) if run > 1 || count == 1 => {
                let further = swaps.strip_suffix(&[run]).map_or_else(|| [swaps, &[run]].concat(), Vec::from);
                return self.term(argument, &further, columns);
            }
            _ => term.op.arguments().map(|argument| self.term(argument, swaps, columns)).collect(),
        };
        let column = swaps.iter().fold(columns.first, |column, &run| self.partner(column, run));
        let each = |value: &dyn Fn(usize) -> Number<'k>| (0..count as usize).map(value).collect::<Vec<_>>();
        let known = || self.known[id].expect("views have a start, and reductions come first");
        let position =
            |i: usize| known().word() + declared.view.as_ref().expect("the term has a view").along(column + i as u32);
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
            TermOp::Index(_) => each(&|i| Number::Word(position(i))),
            TermOp::Load { .. } => fetch(0, &|i| (position(i), None)),
            TermOp::Gather { index, stride, .. } => fetch(if self.loader.uniform[index] { stride } else { 1 }, &|i| {
                let index = arguments[0][i].word().bitcast(DType::U32);
                (position(i) + index * declared.scalars[1].word(), Some(index.lt(declared.scalars[0].word())))
            }),
            TermOp::Product(matrix) => columns.products[matrix].iter().copied().map(Number::Word).collect(),
            TermOp::Unary(op, _) => each(&|i| Number::Word(arguments[0][i].word().unary(op))),
            TermOp::Binary(op, ..) => each(&|i| arguments[0][i].binary(op, arguments[1][i])),
            TermOp::Select(..) => each(&|i| arguments[1][i].or_else(arguments[0][i].word(), arguments[2][i])),
            TermOp::Cast(_) => each(&|i| arguments[0][i].cast(term.dtype)),
            TermOp::Bitcast(_) => each(&|i| Number::of(term.dtype, &arguments[0][i].words())),
            TermOp::RowReduce(..) => each(&|_| known()),
            TermOp::RowSwap(..) => each(&|i| arguments[0][i ^ 1]),
        };
        columns.computed.insert((id, swaps.to_vec()), values.clone());
        values
    }

    /// The column in the neighbouring run, of one column or of half the row.
    fn partner(&self, column: Val<'k>, run: usize) -> Val<'k> {
        let half = self.loader.width() >> 1;
        if run == 1 { column ^ 1 } else { column.lt(half).select(column + half, column - half) }
    }
}
