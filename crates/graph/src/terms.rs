//! What the elementwise and row-wise ops are made of.

use crate::BinaryOp::{Add, Eq, Mul, Or, Sub, Xor};
use crate::expr::ExprBuilder;
use crate::{DType, Node, Op, ReduceOp, RowFunction, TermId, TermOp, UnaryOp, View};

/// The terms of an op whose operands all have the result's shape.
pub(crate) fn function(e: &mut ExprBuilder, node: &Node, arguments: &[TermId]) -> TermId {
    let dtype = node.ty.dtype();
    match (&node.op, arguments) {
        (&Op::Const(_, word), []) => e.push(TermOp::Const(word), dtype),
        (Op::Iota(_), []) => e.push(TermOp::Index(View::dense(node.ty.shape())), dtype),
        (&Op::Unary(op), &[x]) => e.unary(op, x),
        (&Op::Binary(op), &[a, b]) => e.binary(op, a, b),
        (Op::Select, &[condition, a, b]) => e.push(TermOp::Select(condition, a, b), dtype),
        (Op::Cast(_), &[x]) => x,
        (Op::Bitcast(_), &[x]) => e.push(TermOp::Bitcast(x), dtype),
        (&Op::Rows(function), _) => row_function(e, function, arguments),
        (op, _) => unreachable!("{op:?} is not a function of rows"),
    }
}

fn row_function(e: &mut ExprBuilder, function: RowFunction, arguments: &[TermId]) -> TermId {
    let x = arguments[0];
    match function {
        RowFunction::Softmax | RowFunction::LogSoftmax => {
            let top = e.reduce(ReduceOp::Max, x);
            let shifted = e.binary(Sub, x, top);
            let weight = e.unary(UnaryOp::Exp, shifted);
            let total = e.reduce(ReduceOp::Sum, weight);
            if function == RowFunction::Softmax {
                let share = e.reciprocal(total);
                return e.binary(Mul, weight, share);
            }
            let logarithm = e.unary(UnaryOp::Log, total);
            e.binary(Sub, shifted, logarithm)
        }
        RowFunction::RmsNorm(epsilon) => normalised(e, x, arguments[1], epsilon),
        RowFunction::LayerNorm(epsilon) => {
            let centre = mean(e, x);
            let centred = e.binary(Sub, x, centre);
            let scaled = normalised(e, centred, arguments[1], epsilon);
            e.binary(Add, scaled, arguments[2])
        }
        RowFunction::Rope(run) => {
            let partner = e.push(TermOp::RowSwap(run, x), e.expr.terms[x].dtype);
            let (own, other) = (e.binary(Mul, x, arguments[1]), e.binary(Mul, partner, arguments[2]));
            e.binary(Add, own, other)
        }
    }
}

fn mean(e: &mut ExprBuilder, x: TermId) -> TermId {
    let sum = e.reduce(ReduceOp::Sum, x);
    e.with_constant(crate::BinaryOp::Div, sum, e.expr.width() as f64)
}

/// `x * weight` over the root of x's mean square plus epsilon.
fn normalised(e: &mut ExprBuilder, x: TermId, weight: TermId, epsilon: u32) -> TermId {
    let square = e.binary(Mul, x, x);
    let mean = mean(e, square);
    let padded = e.with_constant(Add, mean, f32::from_bits(epsilon).into());
    let root = e.unary(UnaryOp::Sqrt, padded);
    let (scale, weighted) = (e.reciprocal(root), e.binary(Mul, x, weight));
    e.binary(Mul, weighted, scale)
}

/// The first column in which `x` is `wanted` or NaN.
pub(crate) fn first_position(e: &mut ExprBuilder, x: TermId, wanted: TermId) -> TermId {
    let mut found = e.binary(Eq, x, wanted);
    if e.expr.terms[x].dtype.is_float() {
        let (is_number, yes) = (e.binary(Eq, x, x), e.constant(DType::Bool, 1.0));
        let is_nan = e.binary(Xor, is_number, yes);
        found = e.binary(Or, found, is_nan);
    }
    let mut strides = vec![0; e.expr.dims.len()];
    strides[e.expr.dims.len() - 1] = usize::from(e.expr.width() > 1);
    let (column, nowhere) = (
        e.push(TermOp::Index(View { offset: 0, strides: strides.into() }), DType::U32),
        e.constant(DType::U32, f64::MAX),
    );
    let candidate = e.push(TermOp::Select(found, column, nowhere), DType::U32);
    e.reduce(ReduceOp::Min, candidate)
}
