//! Turns a graph into one step per computing node. Views cost nothing: they become the strides of loads.

mod images;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::expr::ExprBuilder;
use crate::{
    Attention, Branch, Custom, CustomStep, DType, Expr, Graph, Map, Matmul, Node, NodeId, Op, PagedAttention, Part,
    Pick, Place, PoolShape, Result, Role, Scan, Scatter, Sizes, Sort, Strided, TermId, TermOp, Threshold, Type, Value,
    View, Work, terms,
};

/// A step whose work still names the plan's values directly.
pub(crate) struct Draft {
    pub work: Work,
    pub outputs: Sizes,
}

/// Where a node's elements are.
#[derive(Clone)]
struct Alias {
    value: usize,
    view: View,
}

#[derive(Default)]
struct Lowering<'a> {
    nodes: &'a [Node],
    aliases: Vec<Alias>,
    values: Vec<Value>,
    drafts: Vec<Draft>,
    inputs: usize,
    /// The first result of each routine that has a step.
    calls: FxHashMap<(&'a Custom, &'a [NodeId]), usize>,
    /// The values whose order in memory is worth keeping.
    images: FxHashSet<usize>,
}

pub(crate) fn lower(graph: &Graph) -> Result<(Vec<Value>, Vec<Draft>)> {
    let count = graph.nodes().len();
    let (aliases, values, drafts) =
        (Vec::with_capacity(count), Vec::with_capacity(count * 2 / 3), Vec::with_capacity(count / 3));
    let mut lowering = Lowering { nodes: graph.nodes(), aliases, values, drafts, ..Lowering::default() };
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

impl<'a> Lowering<'a> {
    fn node(&mut self, node: &'a Node) -> Result<Alias> {
        if let Some(alias) = self.image_node(node)? {
            return Ok(alias);
        }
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
            Op::Broadcast(_) => {
                let Alias { value, view } = &self.aliases[operands[0]];
                return Ok(Alias { value: *value, view: view.with_rank(shape.len()) });
            }
            &Op::Slice { axis, start, len, step } => {
                let mut alias = self.aliases[operands[0]].clone();
                alias.view.offset += start * alias.view.strides[axis];
                alias.view.strides[axis] *= if len > 1 { step } else { 0 };
                return Ok(alias);
            }
            Op::Custom(custom, which) => self.call(custom, operands) + which,
            _ => {
                let work = self.work(node)?;
                self.emit(work, &node.ty)
            }
        };
        Ok(Alias { value, view: View::dense(shape) })
    }

    /// The value of a routine's first result, which the others follow.
    fn call(&mut self, custom: &'a Custom, operands: &'a [NodeId]) -> usize {
        *self.calls.entry((custom, operands)).or_insert_with(|| {
            let (first, results) = (self.values.len(), custom.routine().results());
            let strided = |&id: &NodeId| {
                let Alias { value: input, view } = self.aliases[id].clone();
                Strided { input, ty: self.nodes[id].ty.clone(), view }
            };
            let step = CustomStep { custom: custom.clone(), operands: operands.iter().map(strided).collect() };
            self.values.extend(results.iter().map(|ty| Value {
                ty: ty.clone(),
                role: Role::Data,
                place: Place::Arena(0),
            }));
            if results[0].count() > 0 {
                self.drafts.push(Draft { work: Work::Custom(step), outputs: (first..self.values.len()).collect() });
            }
            first
        })
    }

    fn work(&mut self, node: &Node) -> Result<Work> {
        let (nodes, operands) = (self.nodes, &node.operands[..]);
        let dtype = node.ty.dtype();
        let is_empty = |operand: usize| nodes[operands[operand]].ty.count() == 0;
        let mut e = ExprBuilder::new(node.ty.shape());
        e.expr.terms.reserve_exact(match node.op {
            Op::Unary(_) | Op::Binary(_) => operands.len() + 1,
            Op::Rows(_) => 20,
            _ => 0,
        });
        match node.op {
            Op::Reduce(op) if is_empty(0) => e.push(TermOp::Const(op.identity(dtype)), dtype),
            Op::Matmul(_) | Op::WholeMatmul(_) | Op::Gather(_) if is_empty(0) => e.constant(dtype, 0.0),
            // Only those with no results get here.
            Op::Conv(_) | Op::Pool(..) => e.constant(dtype, 0.0),
            Op::Attention(_) if is_empty(1) => e.constant(dtype, 0.0),
            Op::Scatter(_) if is_empty(1) => self.load(&mut e, operands[0]),
            Op::Reduce(op) | Op::ArgReduce(op) => {
                let mut e = ExprBuilder::new(nodes[operands[0]].ty.shape());
                let x = self.load(&mut e, operands[0]);
                let folded = e.reduce(op, x);
                if node.op == Op::ArgReduce(op) {
                    terms::first_position(&mut e, x, folded);
                }
                return Ok(Work::Map(Map { expr: e.finish(dtype), per_row: true }));
            }
            Op::Concat(axis) => {
                let (mut target, mut parts) = (View::dense(node.ty.shape()), Vec::new());
                for &id in operands.iter().filter(|&&id| nodes[id].ty.count() > 0) {
                    let len = nodes[id].ty.shape()[axis];
                    parts.push(Part { expr: self.loaded(id), target: target.clone() });
                    target.offset += len * target.strides[axis];
                }
                return Ok(Work::Assemble(parts));
            }
            Op::Scan(op) => return Ok(Work::Scan(Scan { op, expr: self.lines(operands[0]) })),
            Op::Scatter(join) => {
                let [base, indices, updates] = [0, 1, 2].map(|i| self.lines(operands[i]));
                return Ok(Work::Scatter(Scatter { join, base, indices, updates }));
            }
            Op::ArgSort(keep) => return Ok(Work::Sort(Sort { keys: self.loaded(operands[0]), keep })),
            Op::Threshold => {
                let [keys, weights, targets] = [0, 1, 2].map(|i| self.loaded(operands[i]));
                return Ok(Work::Threshold(Threshold { keys, weights, targets }));
            }
            Op::Matmul(_) | Op::WholeMatmul(_) => {
                let whole = if let Op::WholeMatmul(whole) = node.op { Some(whole) } else { None };
                let tiling = if let Op::Matmul(tiling) = node.op { tiling } else { Default::default() };
                e.expr.terms.reserve_exact(1);
                e.push(TermOp::Product(0), DType::F32);
                let branch =
                    Branch { matrices: vec![self.loaded(operands[1])], layouts: Vec::new(), epilogue: e.finish(dtype) };
                return Ok(Work::Matmul(Matmul { a: self.loaded(operands[0]), branches: vec![branch], tiling, whole }));
            }
            Op::Linear(packing) => {
                let (a, values) =
                    (self.loaded(operands[0]), Vec::from_iter(operands[1..].iter().map(|&id| self.dense(id))));
                return Ok(Work::Matmul(crate::linear::lower(packing, a, &nodes[operands[1]].ty, &values, &node.ty)));
            }
            Op::Attention(scoring) => {
                let ([q, k, v], mask) =
                    ([0, 1, 2].map(|i| self.loaded(operands[i])), operands.get(3).map(|&id| self.loaded(id)));
                return Ok(Work::Attention(Box::new(Attention { q, k, v, mask, scoring, joins_heads: false })));
            }
            Op::PagedAttention(scoring) => {
                let pool = &nodes[operands[3]].ty;
                let tables = nodes[operands[4]].ty.shape();
                return Ok(Work::PagedAttention(Box::new(PagedAttention {
                    q: self.loaded(operands[0]),
                    k: self.converted(operands[1], pool.dtype()),
                    v: self.converted(operands[2], pool.dtype()),
                    pool: self.aliases[operands[3]].value,
                    tables: self.dense(operands[4]),
                    sequences: self.dense(operands[5]),
                    positions: self.dense(operands[6]),
                    pool_shape: PoolShape::of(pool)?,
                    table_shape: [tables[0], tables[1]],
                    scoring,
                    output: dtype,
                })));
            }
            Op::Pick => {
                return Ok(Work::Pick(Pick { scores: self.loaded(operands[0]), logits: self.loaded(operands[1]) }));
            }
            Op::Gather(axis) => self.gather(&mut e, axis, operands[0], operands[1]),
            _ => {
                let arguments: Sizes = operands.iter().map(|&id| self.load(&mut e, id)).collect();
                terms::function(&mut e, node, &arguments)
            }
        };
        Ok(Work::Map(Map { expr: e.finish(dtype), per_row: false }))
    }

    fn gather(&self, e: &mut ExprBuilder, axis: usize, table: NodeId, indices: NodeId) -> TermId {
        let index = self.load(e, indices);
        let Alias { value, mut view } = self.aliases[table].clone();
        let stride = std::mem::take(&mut view.strides[axis]);
        let ty = &self.nodes[table].ty;
        // Capped so that a negative i32, read as u32, is always outside.
        let rows = ty.shape()[axis].min(if self.nodes[indices].ty.dtype() == DType::I32 {
            1 << 31
        } else {
            u32::MAX as usize
        });
        e.push(TermOp::Gather { input: value, view, index, rows, stride }, ty.dtype())
    }

    /// A load of `[outer, n, inner]`, without the last axis if it has size 1.
    fn lines(&self, id: NodeId) -> Expr {
        let ty = &self.nodes[id].ty;
        let mut e = ExprBuilder::new(ty.shape().strip_suffix(&[1]).unwrap_or(ty.shape()));
        self.load(&mut e, id);
        e.finish(ty.dtype())
    }

    fn load(&self, e: &mut ExprBuilder, id: NodeId) -> TermId {
        let Alias { value, view } = &self.aliases[id];
        // One row stands for all. Only `lines` has a view of more axes than the expression.
        let view = view.with_rank(e.expr.dims.len().max(view.strides.len()));
        e.push(TermOp::Load { input: *value, view }, self.nodes[id].ty.dtype())
    }

    fn converted(&self, id: NodeId, dtype: DType) -> Expr {
        let mut e = ExprBuilder::new(self.nodes[id].ty.shape());
        e.expr.terms.reserve_exact(1);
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
            self.drafts.push(Draft { work, outputs: [value].into() });
        }
        value
    }
}
