//! Quantised weights, which stay packed on every device.
//!
//! A packed tensor is an f32 tensor whose recipe decodes its words, so every operation takes it. Products, lookups and
//! selections of rows go to the words instead, and the floats are then never made.

mod create;
mod decode;
mod panels;

use std::sync::Arc;

use tilewright_graph::packed::{Format, PANEL, Packing};
use tilewright_graph::{DType, Op, Result, Type, ensure};

use self::panels::Panels;
use crate::Tensor;
use crate::tensor::{Node, Recipe, Source};

pub(crate) struct Packed {
    format: Format,
    pub packing: Packing,
    /// A weight of `[matrices, words]`.
    pub words: Tensor,
}

impl Tensor {
    /// The format of a quantised weight; `None` for any other tensor.
    pub fn format(&self) -> Option<Format> {
        self.packed().map(|packed| packed.format)
    }

    /// A quantised weight's values as an ordinary f32 tensor, whose products are exact. Any other tensor is unchanged.
    #[doc(alias = "dequantize")]
    #[track_caller]
    pub fn unpack(&self) -> Tensor {
        self.packed().map_or_else(|| self.clone(), |packed| packed.all().reshape(self.shape()))
    }

    /// These rows, in this order, of each matrix. A quantised weight stays packed.
    #[track_caller]
    pub fn take_rows(&self, rows: &[usize]) -> Tensor {
        let is_inside = |axis: &usize| rows.iter().all(|&row| row < self.shape()[*axis].min(u32::MAX as usize));
        let Some(axis) = self.axis(-2).filter(is_inside) else {
            return self.refuse(format!("{self:?} has no row {}", rows.iter().max().unwrap_or(&0)));
        };
        let Some(&Packed { format, packing, ref words }) = self.packed().filter(|_| !rows.is_empty()) else {
            return self.take_axis(-2, &Tensor::from(Vec::from_iter(rows.iter().map(|&row| row as u32))));
        };
        let (words, chosen, size) = (words.clone(), rows.to_vec(), packing.panel_bytes());
        Tensor::pack(format, &self.shape_with(axis, rows.len()), move |panels| {
            let source = words.to_bytes()?;
            panels.fill(0..panels.count(), |rows, panel| {
                let matrix = &source[rows.start / chosen.len() * packing.panels() * size..];
                for (to, &from) in chosen[rows.start % chosen.len()..][..rows.len()].iter().enumerate() {
                    packing.layout.copy_row((&matrix[from / PANEL * size..][..size], from % PANEL), (panel, to));
                }
                Ok(())
            })
        })
    }

    pub(crate) fn packed(&self) -> Option<&Packed> {
        self.node.as_ref().ok()?.packed.as_deref()
    }

    /// The quantised matrix that this is the transpose of, if any.
    pub(crate) fn transposed_packed(&self) -> Option<Tensor> {
        let node = self.node().ok().filter(|node| node.recipe == Some(Recipe::Op(Op::Permute([1, 0].into()))))?;
        let Source::Pending(operands) = &*node.source.lock() else { return None };
        operands
            .first()
            .map(|(node, role)| Tensor { node: Ok(node.clone()), role: *role })
            .filter(|w| w.packed().is_some())
    }

    /// A packed tensor whose panels `make` fills when a device first needs them.
    #[track_caller]
    fn pack(format: Format, shape: &[usize], make: impl Fn(&mut Panels) -> Result<()> + Send + 'static) -> Tensor {
        Tensor::attempt(|| {
            let (ty, packing) = packing_of(format, shape)?;
            let words = panels::deferred(packing, ty.count() / (packing.rows * packing.depth), Box::new(make))?;
            Packed { format, packing, words }.into_tensor(ty)
        })
    }
}

impl Packed {
    /// A tensor of this type, packed in the same way, whose words are a meta tensor.
    pub fn to_meta(&self, ty: Type) -> Result<Tensor> {
        Packed { words: self.words.to_meta(), ..*self }.into_tensor(ty)
    }

    fn into_tensor(self, ty: Type) -> Result<Tensor> {
        let (recipe, source) = (Some(Recipe::Op(Op::Reshape(ty.shape().into()))), Source::pending(&[&self.all()])?);
        let mut node = Node::new(ty, recipe, source);
        node.packed = Some(Box::new(self));
        Ok(Tensor { node: Ok(Arc::new(node)), role: tilewright_graph::Role::Data })
    }
}

fn packing_of(format: Format, shape: &[usize]) -> Result<(Type, Packing)> {
    let (ty, layout) = (Type::new(DType::F32, shape)?, format.layout()?);
    let &[rows, depth] = shape.last_chunk().unwrap_or(&[0, 0]);
    let fits = ty.count() > 0 && depth > 0 && depth.is_multiple_of(layout.span());
    ensure!(fits, "{format} takes matrices whose rows are whole blocks of {} values, not {shape:?}", layout.span());
    Ok((ty, Packing::new(layout, rows, depth)?))
}
