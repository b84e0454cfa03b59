//! Matrix products, and the determinant.

use tilewright_tensor::{Keep, Result, Tensor, ensure};

use super::Class::Product;
use super::{Operator, one};
use crate::call::{Call, dims, wide};
use crate::invalid;

/// A determinant takes a few nodes for each row.
const MAX_DETERMINANT: usize = 1024;

pub const OPERATORS: &[Operator] = &[
    one("MatMul", 2, |c| Ok(c[0].matmul(&right(c)?))).is(Product),
    one("Gemm", 2, |c| Ok(gemm(c, &c[0], &right(c)?, c.optional(2)))).is(Product),
    one("com.microsoft.FusedMatMul", 2, |c| Ok(gemm(c, &c[0], &right(c)?, None)))
        .is(Product)
        .refusing(|node| (node.flag("transBatchA") || node.flag("transBatchB")).then_some("transposed batches")),
    one("Einsum", 1, |c| {
        let equation = c.texts("equation").first().ok_or_else(|| invalid!("it has no equation"))?;
        Ok(Tensor::einsum(equation, &c.tensors()))
    }),
    one("GroupedMatMul", 3, grouped),
    one("Det", 1, determinant),
];

/// The right factor. A GPU reads a weight fastest with each column's values side by side; the CPU packs it anyway.
fn right(c: &Call) -> Result<Tensor> {
    if !c.context.is_for_gpu || c.flag("transB") || c[1].rank() != 2 {
        return Ok(c[1].clone());
    }
    Ok(c.weight(&[1], || Ok(c[1].transpose(0, 1)))?.transpose(0, 1))
}

fn turned(c: &Call, x: &Tensor, flag: &str) -> Tensor {
    if c.flag(flag) && x.rank() > 1 { x.transpose(-1, -2) } else { x.clone() }
}

pub fn gemm(c: &Call, a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Tensor {
    let scaled = |x: &Tensor, name| if c.float(name, 1.0) == 1.0 { x.clone() } else { x * c.float(name, 1.0) };
    let product = turned(c, a, "transA").matmul(&turned(c, b, "transB"));
    let (y, dtype) = (scaled(&product, "alpha"), product.dtype());
    bias.filter(|_| c.float("beta", 1.0) != 0.0).map_or(y.clone(), |bias| y + scaled(bias, "beta")).cast(dtype)
}

/// Each row meets every group's matrix and keeps the chosen ones, or gathers its own, whichever moves less.
fn grouped(c: &Call) -> Result<Tensor> {
    let (weights, indices) = (turned(c, &c[1], "transB"), &c[2]);
    let ([groups, ..], [rows, chosen]) = (dims::<3>(&weights)?, dims(indices)?);
    let y = match rows * chosen < groups {
        true => c[0].unsqueeze(1).unsqueeze(1).matmul(&weights.take(indices)).squeeze(2),
        false => c[0].matmul(&weights).transpose(0, 1).gather(1, &indices.unsqueeze(-1)),
    };
    Ok(c.optional(3).map_or(y.clone(), |bias| y + bias.take(indices)))
}

/// Gaussian elimination, with the largest entry of each column as its pivot.
fn determinant(c: &Call) -> Result<Tensor> {
    let (mut rest, shape) = (wide(&c[0]), c[0].shape());
    let square = shape.split_last_chunk().filter(|(_, [rows, columns])| rows == columns);
    let (batch, &[size, _]) = square.ok_or_else(|| invalid!("{:?} does not hold square matrices", c[0]))?;
    ensure!(size <= MAX_DETERMINANT, "it takes matrices of up to {MAX_DETERMINANT} rows, not {size}");
    let mut product = Tensor::ones(rest.dtype(), [batch, &[1, 1]].concat());
    for left in (1..=size).rev() {
        let at = rest.slice(-1, ..1).abs().argmax(Keep(-2));
        let (row, later) = (rest.gather(-2, &at), Tensor::arange(left).slice(0, 1..).unsqueeze(1));
        let (pivot, others) = (row.slice(-1, ..1), later.equals(&at).select(rest.slice(-2, ..1), rest.slice(-2, 1..)));
        product *= at.equals(0).select(&pivot, -&pivot);
        rest = others.slice(-1, 1..) - others.slice(-1, ..1) / pivot.equals(0).select(1, &pivot) * row.slice(-1, 1..);
    }
    Ok(product.reshape(batch).cast(c[0].dtype()))
}
