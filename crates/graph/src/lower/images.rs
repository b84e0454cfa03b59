//! Lowers convolution and pooling, and keeps what is computed from their results in the same order in memory.
//!
//! They give channels-last images, which front ends see through a permutation. Elementwise ops, gathers, joins and
//! copies of such a view store their results in its order, so a network transposes only at its ends.

use super::{Alias, Lowering};
use crate::expr::ExprBuilder;
use crate::{
    BinaryOp, DType, Expr, Fold, Map, Node, NodeId, Op, Part, Result, Sizes, Slide, Sliding, TermOp, Type, View, Work,
};

impl Lowering<'_> {
    /// Lowers a node that makes an image or can keep one's order.
    pub(super) fn image_node(&mut self, node: &Node) -> Result<Option<Alias>> {
        let shape = node.ty.shape();
        let order = match &node.op {
            _ if node.ty.count() == 0 => return Ok(None),
            Op::Conv(slides) | Op::Pool(_, slides) => {
                let work = Work::Sliding(Box::new(self.sliding(node, slides)));
                return Ok(Some(self.emit_image(work, &node.ty, &Vec::from_iter(0..shape.len()))));
            }
            Op::Reshape(_) => return Ok(self.reshaped_image(node.operands[0], shape)),
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) | Op::Bitcast(_) | Op::Concat(_) => {
                // The operand that repeats least has the most to say.
                let repeats = |id: &NodeId| self.aliases[*id].view.strides.iter().filter(|&&step| step == 0).count();
                let images = node.operands.iter().copied().filter(|&id| self.is_image(id));
                images.min_by_key(repeats).map(|id| storage_order(&self.aliases[id].view))
            }
            Op::Gather(_) if self.is_image(node.operands[0]) => {
                Some(storage_order(&self.aliases[node.operands[0]].view))
            }
            _ => None,
        };
        let Some(order) = order else { return Ok(None) };
        let mut work = self.work(node)?;
        work.exprs_mut().into_iter().for_each(|expr| permute(expr, &order));
        if let (Work::Assemble(parts), &Op::Concat(axis)) = (&mut work, &node.op) {
            let axis = order.iter().position(|&known| known == axis).expect("an order has every axis");
            *parts = side_by_side(std::mem::take(parts), axis, &permuted(shape, &order));
        }
        Ok(Some(self.emit_image(work, &node.ty, &order)))
    }

    fn is_image(&self, id: NodeId) -> bool {
        let ty = &self.nodes[id].ty;
        self.images.contains(&self.aliases[id].value) && ty.count() > 0 && !ty.shape().is_empty()
    }

    /// Emits work that stores its result with the axes in this order.
    fn emit_image(&mut self, work: Work, ty: &Type, order: &[usize]) -> Alias {
        let (value, mut view) = (self.emit(work, ty), View::dense(ty.shape()));
        let stored = View::dense(&permuted(ty.shape(), order));
        order.iter().zip(stored.strides).for_each(|(&axis, stride)| view.strides[axis] = stride);
        self.images.insert(value);
        Alias { value, view }
    }

    /// Where a reshape needs a copy and leaves the innermost axis whole, that axis stays innermost.
    fn reshaped_image(&mut self, id: NodeId, shape: &[usize]) -> Option<Alias> {
        let (ty, dense) = (&self.nodes[id].ty, View::dense(shape));
        if !self.is_image(id) || self.aliases[id].view.compose(ty.shape(), &dense, shape).is_some() {
            return None;
        }
        let inner = self.aliases[id].view.strides.iter().position(|&stride| stride == 1)?;
        let order = Vec::from_iter((0..ty.shape().len()).filter(|&axis| axis != inner).chain([inner]));
        let mut copied = View::dense(&permuted(ty.shape(), &order));
        copied.strides[inner..].rotate_right(1);
        let (view, mut expr) = (copied.compose(ty.shape(), &dense, shape)?, self.loaded(id));
        permute(&mut expr, &order);
        Some(Alias { view, ..self.emit_image(Work::Map(Map { expr, per_row: false }), ty, &order) })
    }

    fn sliding(&self, node: &Node, slides: &[Slide]) -> Sliding {
        let (image, shape) = (self.loaded(node.operands[0]), node.ty.shape());
        let (mut dims, mut target) = (shape.to_vec(), View::dense(shape));
        let mut bias = node.operands.get(2).map(|&id| self.loaded(id));
        let fold = match (&node.op, node.operands.get(1).map(|&id| self.loaded(id))) {
            (_, Some(mut weights)) if weights.dims[..2] == [image.width(), 1] && image.width() > 1 => {
                permute(&mut weights, &[2, 0]);
                bias.iter_mut().for_each(|bias| permute(bias, &[1, 0]));
                Fold::Weighted(weights)
            }
            (_, Some(weights)) => {
                let [groups, n] = [weights.dims[0], weights.dims[1]];
                dims = [&[groups], &shape[..shape.len() - 1], &[n]].concat();
                target.strides.insert(0, if groups > 1 { n } else { 0 });
                target.strides[shape.len()] = usize::from(n > 1);
                Fold::Matrix(weights)
            }
            (&Op::Pool(op, _), None) => Fold::Plain(op),
            (op, None) => unreachable!("{op:?} has weights"),
        };
        let mut e = ExprBuilder::new(&dims);
        let product = e.push(TermOp::Product(0), DType::F32);
        if let Some((bias, (input, view))) = bias.as_ref().and_then(|bias| Some((bias, bias.as_load()?))) {
            let mut strides = vec![0; dims.len()];
            (strides[0], strides[dims.len() - 1]) = (view.strides[0], view.strides[1]);
            let bias = e.push(TermOp::Load { input, view: View { strides: strides.into(), ..*view } }, bias.dtype());
            e.binary(BinaryOp::Add, product, bias);
        }
        Sliding { image, slides: slides.to_vec(), fold, epilogue: e.finish(node.ty.dtype()), target }
    }
}

/// A view's axes from the outermost in memory to the innermost. One that it does not walk follows its neighbour, or
/// else goes outside, so that the innermost stays so.
fn storage_order(view: &View) -> Vec<usize> {
    let key = |axis: usize| match view.strides[axis..].iter().find(|&&stride| stride > 0) {
        _ if axis == 0 && view.strides[0] == 0 => usize::MAX,
        next => *next.unwrap_or(&2),
    };
    let mut order = Vec::from_iter(0..view.strides.len());
    order.sort_by_key(|&axis| std::cmp::Reverse(key(axis)));
    order
}

fn permuted(sizes: &[usize], order: &[usize]) -> Sizes {
    order.iter().map(|&axis| sizes[axis]).collect()
}

fn permute(expr: &mut Expr, order: &[usize]) {
    expr.dims = permuted(&expr.dims, order);
    for view in expr.terms.iter_mut().filter_map(|term| term.op.view_mut()) {
        view.strides = permuted(&view.strides, order);
    }
}

/// Lays the parts along an axis of a dense `shape`. Neighbours that were cut from one value become one part again.
fn side_by_side(parts: Vec<Part>, axis: usize, shape: &[usize]) -> Vec<Part> {
    let (mut target, mut placed) = (View::dense(shape), Vec::<Part>::new());
    for Part { expr, .. } in parts {
        let len = expr.dims[axis];
        let continues = |last: &&mut Part| {
            last.expr.as_load().zip(expr.as_load()).is_some_and(|((known, view), (input, next))| {
                let end = view.offset + last.expr.dims[axis] * view.strides[axis];
                (known, &view.strides, end) == (input, &next.strides, next.offset)
            })
        };
        match placed.last_mut().filter(continues) {
            Some(last) => last.expr.dims[axis] += len,
            None => placed.push(Part { expr, target: target.clone() }),
        }
        target.offset += len * target.strides[axis];
    }
    placed
}
