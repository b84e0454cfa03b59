//! The one matmul: loaders for both operands, an engine that sums their products, and an epilogue.
//!
//! The engine is a fixed function of the shape and the device, so timing never changes the order of a sum.

mod fma;
mod streaming;

use tilewright_graph::{Branch, Expr, Matmul, Result};
use tilewright_kernel::{Array, Val};

use super::loader::Loader;
use super::{Frame, Recipe, Site};

pub const NAMES: &[&str] = &["matmul_streaming", "matmul_fma"];

pub fn build(site: &Site, matmul: &Matmul) -> Result<Vec<Recipe>> {
    if matmul.a.rows() <= streaming::MAX_ROWS {
        Ok(vec![streaming::build(site, matmul)?])
    } else {
        (0..matmul.branches.len()).map(|branch| fma::build(site, matmul, branch)).collect()
    }
}

/// What an engine needs of one branch: its right operands and its output.
struct Parts<'f, 'k> {
    matrices: Vec<Loader<'f, 'k>>,
    epilogue: Loader<'f, 'k>,
    out: Array<'k>,
}

impl<'f, 'k> Parts<'f, 'k> {
    fn new(f: &'f Frame<'k>, index: usize, branch: &'f Branch) -> Self {
        Parts {
            matrices: branch.matrices.iter().map(|matrix| Loader::new(f, matrix)).collect(),
            epilogue: Loader::new(f, &branch.epilogue),
            out: f.output(index, branch.epilogue.dtype()),
        }
    }

    /// Runs the epilogue on each matrix's products for some neighbouring columns, and stores them if `live`.
    fn finish(&self, row: Val<'k>, column: Val<'k>, products: &[Vec<Val<'k>>], live: Val<'k>) {
        let values = self.epilogue.row(row).with_products(column, products[0].len() as u32, products);
        self.out.store(row * self.epilogue.width() + column, &values, Some(live));
    }
}

fn matrices(matmul: &Matmul) -> impl Iterator<Item = &Expr> {
    matmul.branches.iter().flat_map(|branch| &branch.matrices)
}
