//! Index arithmetic that kernels share.

use tilewright_graph::{BinaryOp, DType, Expr, TermOp, View};
use tilewright_kernel::Val;

use super::Frame;

/// A size that is divided by. Where it is an argument, so is its reciprocal: a GPU has no integer divider.
#[derive(Clone, Copy)]
pub struct Divisor<'k> {
    pub size: Val<'k>,
    /// Granlund and Montgomery's multiplier and shift.
    reciprocal: Option<[Val<'k>; 2]>,
}

impl<'k> Divisor<'k> {
    pub fn new(f: &Frame<'k>, divisor: usize) -> Self {
        let size = f.size(divisor);
        let reciprocal = size.as_constant().is_none().then(|| {
            let (divisor, power) = (divisor as u128, (divisor as u128).next_power_of_two());
            let multiplier = ((power - divisor) << 32) / divisor + 1;
            [multiplier as u32, power.ilog2() - 1].map(|word| f.k.argument(DType::U32, word))
        });
        Divisor { size, reciprocal }
    }

    /// One that is compiled in.
    pub fn fixed(f: &Frame<'k>, divisor: usize) -> Self {
        Divisor { size: f.k.uint(divisor as u32), reciprocal: None }
    }

    /// The quotient and the remainder.
    pub fn split(self, index: Val<'k>) -> (Val<'k>, Val<'k>) {
        let Some([multiplier, shift]) = self.reciprocal else { return (index / self.size, index % self.size) };
        let high = index.binary(BinaryOp::MulHigh, multiplier);
        let quotient = (((index - high) >> 1) + high) >> shift;
        (quotient, index - quotient * self.size)
    }
}

/// The view with its axes in another order. An axis past the last is a new one, of size 1.
pub fn permuted_view(view: &View, order: &[usize]) -> View {
    View { strides: order.iter().map(|&axis| view.strides.get(axis).copied().unwrap_or(0)).collect(), ..*view }
}

/// The same for an elementwise expression. An axis that is left out stays at its start.
pub fn permuted(expr: &Expr, order: &[usize]) -> Expr {
    let mut result = expr.clone();
    result.dims = order.iter().map(|&axis| expr.dims.get(axis).copied().unwrap_or(1)).collect();
    for term in &mut result.terms {
        if let TermOp::Index(view) | TermOp::Load { view, .. } | TermOp::Gather { view, .. } = &mut term.op {
            *view = permuted_view(view, order);
        }
    }
    result
}

/// An outer axis along which some load finds neighbours in memory, where along its rows it does not.
pub fn transposed_axis(expr: &Expr) -> Option<usize> {
    let loads = expr.terms.iter().filter(|term| !matches!(term.op, TermOp::Index(_))).filter_map(|term| term.op.view());
    loads.filter(|view| view.column_stride() > 1).find_map(|view| view.strides.iter().rposition(|&stride| stride == 1))
}
