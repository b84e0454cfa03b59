//! All about [`Op::Linear`](crate::Op::Linear): products with matrices that are quantised, or chosen, or both.
//!
//! It becomes an ordinary matmul step. A chosen matrix is a gather, and a quantised one loads only its first word.

use crate::expr::ExprBuilder;
use crate::packed::{PANEL, Packing};
use crate::{Branch, DType, Error, Expr, Matmul, Result, Term, TermOp, Tiling, Type, View};

/// Which of some matrices each of a matmul's batch takes.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    /// The step's input that has a u32 for each of the batch.
    pub input: usize,
    /// The number of matrices. A choice that is not below it means zeros.
    pub count: usize,
}

impl Branch {
    /// Each quantised matrix's input, choice and packing.
    pub fn packed(&self) -> impl Iterator<Item = (usize, Option<Choice>, Packing)> {
        self.matrices.iter().zip(&self.layouts).map(|(matrix, &layout)| {
            let packing = Packing { layout, rows: self.epilogue.width(), depth: matrix.width() };
            match matrix.terms[..] {
                [Term { op: TermOp::Load { input, .. }, .. }] => (input, None, packing),
                [
                    Term { op: TermOp::Load { input: choices, .. }, .. },
                    Term { op: TermOp::Gather { input, rows, .. }, .. },
                ] => (input, Some(Choice { input: choices, count: rows }), packing),
                _ => unreachable!("nothing is fused into a right operand"),
            }
        })
    }
}

impl Matmul {
    /// Whether its right operands are quantised. Either all are, or none is.
    pub fn is_packed(&self) -> bool {
        !self.branches[0].layouts.is_empty()
    }
}

pub(crate) fn infer(packing: Option<Packing>, operands: &[&Type]) -> Result<Type> {
    let misfit = || {
        Error::Invalid(format!(
            "cannot multiply {}",
            Vec::from_iter(operands.iter().map(|ty| ty.to_string())).join(" and ")
        ))
    };
    let [a, b, choices @ ..] = operands else { return Err(misfit()) };
    let (n, k, dtype) = match (packing, b.shape()) {
        (Some(packing), &[_, words]) if words == packing.words() && b.dtype() == DType::U32 => {
            (packing.rows, packing.depth, DType::F32)
        }
        (None, &[_, n, k]) if b.dtype().computed() == DType::F32 => (n, k, a.dtype().promote(b.dtype())),
        _ => return Err(misfit()),
    };
    let fits = match (a.shape(), choices) {
        (&[_, depth], []) => depth == k && b.shape()[0] == 1 && packing.is_some(),
        (&[rows, 1, depth], [choices]) => depth == k && choices.shape() == [rows] && choices.dtype() == DType::U32,
        _ => false,
    };
    if !fits || b.count() == 0 || a.dtype().computed() != DType::F32 {
        return Err(misfit());
    }
    Type::new(dtype, [&a.shape()[..a.shape().len() - 1], &[n]].concat())
}

/// The step for a left operand and the dense values that hold the other operands, of which `b` is the first's type.
pub(crate) fn lower(packing: Option<Packing>, a: Expr, b: &Type, values: &[usize], result: &Type) -> Matmul {
    let (rank, n) = (a.dims.len(), result.shape()[a.dims.len() - 1]);
    let mut matrix = ExprBuilder::new(&[&a.dims[..rank - 2], &[n, a.width()]].concat());
    let view = View { offset: 0, strides: vec![0; rank].into() };
    if let Some(&choices) = values.get(1) {
        let index = matrix.push(TermOp::Load { input: choices, view: View::dense(&[a.dims[0], 1, 1]) }, DType::U32);
        let (view, rows) = (if packing.is_some() { view } else { View::dense(&[1, n, a.width()]) }, b.shape()[0]);
        matrix.push(TermOp::Gather { input: values[0], view, index, rows, stride: b.count() / rows }, b.dtype());
    } else {
        matrix.push(TermOp::Load { input: values[0], view }, b.dtype());
    }
    let mut epilogue = ExprBuilder::new(result.shape());
    epilogue.push(TermOp::Product(0), DType::F32);
    let layouts = packing.iter().map(|packing| packing.layout).collect();
    let branch = Branch { matrices: vec![matrix.expr], layouts, epilogue: epilogue.finish(result.dtype()) };
    Matmul { a, branches: vec![branch], tiling: Tiling::default(), whole: None }
}

/// The reference's result.
pub(crate) fn evaluate(packing: Option<Packing>, x: &[&[f64]], types: &[&Type], n: usize) -> Vec<f64> {
    let (count, depth) = (types[1].shape()[0], types[0].shape()[types[0].shape().len() - 1]);
    let all = packing.map(|packing| {
        let words = Vec::from_iter(x[1].iter().map(|&word| word as u32));
        let panels = Vec::from_iter(bytemuck::cast_slice::<_, u8>(&words).chunks(packing.panel_bytes()));
        let rows =
            panels.chunks(packing.panels()).flat_map(|matrix| (0..n).map(|row| (matrix[row / PANEL], row % PANEL)));
        Vec::from_iter(
            rows.flat_map(|(panel, row)| (0..depth).map(move |at| f64::from(packing.layout.value(panel, row, at)))),
        )
    });
    let (b, zeros) = (all.as_deref().unwrap_or(x[1]), vec![0.0; n * depth]);
    let products = x[0].chunks(depth).enumerate().flat_map(|(row, a)| {
        let chosen = x.get(2).map_or(0, |choices| choices[row] as usize);
        let matrix = if chosen < count { &b[chosen * n * depth..][..n * depth] } else { &zeros };
        matrix.chunks(depth).map(move |b| a.iter().zip(b).map(|(a, b)| a * b).sum())
    });
    products.collect()
}
