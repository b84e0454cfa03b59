//! Turns a graph into one step per computing node. Views cost nothing: they become the strides of loads.

use crate::expr::ExprBuilder;
use crate::{
    Attention, BinaryOp, Branch, DType, Expr, Graph, Map, Matmul, Node, NodeId, Op, Pick, Place, PoolShape, ReduceOp,
    Result, Role, TermId, TermOp, Type, UnaryOp, Value, View, Work,
};

/// A step whose work still names the plan's values directly.
pub(crate) struct Draft {
    pub work: Work,
    pub outputs: Vec<usize>,
}

/// Where a node's elements are.
#[derive(Clone)]
struct Alias {
    value: usize,
    view: View,
}

struct Lowering<'a> {
    nodes: &'a [Node],
    aliases: Vec<Alias>,
    values: Vec<Value>,
    drafts: Vec<Draft>,
    inputs: usize,
}

pub(crate) fn lower(graph: &Graph) -> Result<(Vec<Value>, Vec<Draft>)> {
    let mut lowering = Lowering { nodes: graph.nodes(), aliases: vec![], values: vec![], drafts: vec![], inputs: 0 };
    for node in graph.nodes() {
        let alias = lowering.node(node)?;
        lowering.aliases.push(alias);
    }
    for (index, &id) in graph.outputs().iter().enumerate() {
        let mut value = lowering.dense(id);
        if !matches!(lowering.values[value].place, Place::Arena(_)) {
            value = lowering.copy(id);
        }
        lowering.values[value].place = Place::Output(index);
    }
    Ok((lowering.values, lowering.drafts))
}

impl Lowering<'_> {
    fn node(&mut self, node: &Node) -> Result<Alias> {
        let (shape, operands) = (node.ty.shape(), &node.operands[..]);
        let value = match &node.op {
            Op::Input(ty, role) => {
                self.values.push(Value { ty: ty.clone(), role: *role, place: Place::Input(self.inputs) });
                self.inputs += 1;
                self.values.len() - 1
            }
            Op::Reshape(_) => {
                let Alias { value, view } = &self.aliases[operands[0]];
                match view.compose(self.nodes[operands[0]].ty.shape(), &View::dense(shape), shape) {
                    Some(view) => return Ok(Alias { value: *value, view }),
                    None => self.copy(operands[0]),
                }
            }
            Op::Permute(order) => {
                let mut alias = self.aliases[operands[0]].clone();
                alias.view.strides = order.iter().map(|&axis| alias.view.strides[axis]).collect();
                return Ok(alias);
            }
            Op::Broadcast(_) => return Ok(self.aliases[operands[0]].clone()),
            &Op::Slice { axis, start, len } => {
                let mut alias = self.aliases[operands[0]].clone();
                alias.view.offset += start * alias.view.strides[axis];
                alias.view.strides[axis] *= usize::from(len > 1);
                return Ok(alias);
            }
            _ => {
                let work = self.work(node)?;
                self.emit(work, &node.ty)
            }
        };
        Ok(Alias { value, view: View::dense(shape) })
    }

    fn work(&mut self, node: &Node) -> Result<Work> {
        let (nodes, operands) = (self.nodes, &node.operands[..]);
        let dtype = node.ty.dtype();
        let empty = operands.first().is_some_and(|&id| nodes[id].ty.count() == 0);
        let mut e = ExprBuilder::new(node.ty.shape());
        match node.op {
            Op::Reduce(op) if empty => e.float(op.identity()),
            Op::Matmul | Op::Gather if empty => e.push(TermOp::Const(0), dtype),
            Op::Reduce(op) => {
                let mut e = ExprBuilder::new(nodes[operands[0]].ty.shape());
                let x = self.load(&mut e, operands[0]);
                e.push(TermOp::RowReduce(op, x), DType::F32);
                return Ok(Work::Map(Map { expr: e.finish(dtype), per_row: true }));
            }
            Op::Matmul => {
                e.push(TermOp::Product(0), DType::F32);
                let branch = Branch { matrices: vec![self.loaded(operands[1])], epilogue: e.finish(dtype) };
                return Ok(Work::Matmul(Matmul { a: self.loaded(operands[0]), branches: vec![branch] }));
            }
            Op::PagedAttention(scale_bits) => {
                let pool = &nodes[operands[3]].ty;
                let tables = nodes[operands[4]].ty.shape();
                return Ok(Work::Attention(Box::new(Attention {
                    q: self.loaded(operands[0]),
                    k: self.converted(operands[1], pool.dtype()),
                    v: self.converted(operands[2], pool.dtype()),
                    pool: self.aliases[operands[3]].value,
                    tables: self.dense(operands[4]),
                    sequences: self.dense(operands[5]),
                    positions: self.dense(operands[6]),
                    pool_shape: PoolShape::of(pool)?,
                    table_shape: [tables[0], tables[1]],
                    scale_bits,
                    output: dtype,
                })));
            }
            Op::Pick => {
                return Ok(Work::Pick(Pick { scores: self.loaded(operands[0]), logits: self.loaded(operands[1]) }));
            }
            Op::Gather => self.gather(&mut e, operands[0], operands[1]),
            _ => {
                let arguments: Vec<_> = operands.iter().map(|&id| self.load(&mut e, id)).collect();
                row_function(&mut e, node, &arguments)
            }
        };
        Ok(Work::Map(Map { expr: e.finish(dtype), per_row: false }))
    }

    fn gather(&self, e: &mut ExprBuilder, table: NodeId, indices: NodeId) -> TermId {
        let index = self.load(e, indices);
        let Alias { value, mut view } = self.aliases[table].clone();
        let stride = std::mem::take(&mut view.strides[0]);
        let ty = &self.nodes[table].ty;
        // Capped so that a negative i32, read as u32, is always outside.
        let rows = ty.shape()[0].min(1 << 31);
        e.push(TermOp::Gather { input: value, view, index, rows, stride }, ty.dtype())
    }

    fn load(&self, e: &mut ExprBuilder, id: NodeId) -> TermId {
        let Alias { value, view } = self.aliases[id].clone();
        e.push(TermOp::Load { input: value, view }, self.nodes[id].ty.dtype())
    }

    fn converted(&self, id: NodeId, dtype: DType) -> Expr {
        let mut e = ExprBuilder::new(self.nodes[id].ty.shape());
        self.load(&mut e, id);
        e.finish(dtype)
    }

    fn loaded(&self, id: NodeId) -> Expr {
        self.converted(id, self.nodes[id].ty.dtype())
    }

    /// A value that holds exactly the node's elements, in order.
    fn dense(&mut self, id: NodeId) -> usize {
        let (Alias { value, view }, ty) = (&self.aliases[id], &self.nodes[id].ty);
        if *view == View::dense(ty.shape()) && self.values[*value].ty.count() == ty.count() {
            *value
        } else {
            self.copy(id)
        }
    }

    fn copy(&mut self, id: NodeId) -> usize {
        self.emit(Work::Map(Map { expr: self.loaded(id), per_row: false }), &self.nodes[id].ty)
    }

    fn emit(&mut self, work: Work, ty: &Type) -> usize {
        let value = self.values.len();
        self.values.push(Value { ty: ty.clone(), role: Role::Data, place: Place::Arena(0) });
        if ty.count() > 0 {
            self.drafts.push(Draft { work, outputs: vec![value] });
        }
        value
    }
}

/// The terms of an op whose operands all have the result's shape.
fn row_function(e: &mut ExprBuilder, node: &Node, arguments: &[TermId]) -> TermId {
    use BinaryOp::{Add, Div, Mul};
    let dtype = node.ty.dtype();
    match (&node.op, arguments) {
        (&Op::Const(_, word), []) => e.push(TermOp::Const(word), dtype),
        (Op::Iota(_), []) => e.push(TermOp::Index(View::dense(node.ty.shape())), dtype),
        (&Op::Unary(op), &[x]) => e.push(TermOp::Unary(op, x), DType::F32),
        (&Op::Binary(op), &[a, b]) => e.push(TermOp::Binary(op, a, b), dtype.computed()),
        (Op::Select, &[condition, a, b]) => e.push(TermOp::Select(condition, a, b), dtype),
        (Op::Cast(_), &[x]) => x,
        (&Op::RmsNorm(epsilon), &[x, weight]) => {
            let square = e.float_op(Mul, x, x);
            let sum = e.push(TermOp::RowReduce(ReduceOp::Sum, square), DType::F32);
            let share = e.float(1.0 / e.expr.width() as f32);
            let mean = e.float_op(Mul, sum, share);
            let epsilon = e.float(f32::from_bits(epsilon));
            let padded = e.float_op(Add, mean, epsilon);
            let root = e.push(TermOp::Unary(UnaryOp::Sqrt, padded), DType::F32);
            let one = e.float(1.0);
            let scale = e.float_op(Div, one, root);
            let weighted = e.float_op(Mul, x, weight);
            e.float_op(Mul, weighted, scale)
        }
        (Op::Rope, &[x, cos, sin]) => {
            let partner = e.push(TermOp::RowSwap(x), DType::F32);
            let (own, other) = (e.float_op(Mul, x, cos), e.float_op(Mul, partner, sin));
            e.float_op(Add, own, other)
        }
        (op, _) => unreachable!("{op:?} is not a function of rows"),
    }
}
