//! Turns a kernel's graph into statements.
//!
//! A node belongs to the innermost loop that it depends on, so what no round changes is computed before the loop.
//! There it is computed as late as it can be, which leaves the most for fusion. Views and constants are repeated
//! wherever they are read.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use tilewright_graph::{Error, Graph, Node, NodeId, Op, Result, Role, RowFunction, Tiling, Type, ensure};

use super::{Carried, Loop, MAX_TILE, Number, Parameters, Primitive, Program, Statement, Variable};

/// The most nodes in a kernel's graph.
const MAX_NODES: usize = 1 << 14;

/// A loop, by its counter's node, or `None` outside all loops.
type Scope = Option<NodeId>;
/// The arithmetic in a scope that comes just before the statement of this node, or before its [`END`].
type Segment = (Scope, NodeId);
const END: NodeId = NodeId::MAX;

/// Fails unless tiles can have this type.
pub fn check(ty: &Type) -> Result<()> {
    ensure!(ty.shape().iter().all(|size| size.is_power_of_two()), "a tile's sizes are powers of two, unlike {ty}");
    ensure!(ty.count() <= MAX_TILE, "a tile has at most {MAX_TILE} elements, and {ty} has {}", ty.count());
    Ok(())
}

fn primitive(node: &Node) -> Option<&Primitive> {
    if let Op::Custom(custom, _) = &node.op { custom.get() } else { None }
}

/// A loop node's count, its counter and carried tiles, and their first and next values.
fn parts(node: &Node) -> Option<(NodeId, [&[NodeId]; 3])> {
    let Primitive::Loop(types) = primitive(node)? else { return None };
    let (own, rest) = node.operands[1..].split_at(1 + types.len());
    Some((node.operands[0], [own, &rest[..types.len()], &rest[types.len()..]]))
}

fn is_view(op: &Op) -> bool {
    matches!(op, Op::Const(..) | Op::Iota(_) | Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice { .. })
}

impl Parameters {
    fn check(&self, node: &Node) -> Result<()> {
        let rank = |input: usize| self.inputs.get(input).map(|&(_, rank)| rank);
        let is_own = match (primitive(node), &node.op) {
            (Some(Primitive::Number(number, ty)), _) => match *number {
                Number::Position(axis) => self.outputs.iter().any(|tile| axis < tile.shape().len()),
                Number::InputSize(input, axis) => Some(axis) < rank(input),
                Number::OutputSize(output, axis) => Some(axis) < self.outputs.get(output).map(|ty| ty.shape().len()),
                Number::Scalar(index) => self.scalars.get(index) == Some(&ty.dtype()),
            },
            (Some(Primitive::Read(read, ty)), _) => {
                self.inputs.get(read.input) == Some(&(ty.dtype(), node.operands.len()))
            }
            (Some(Primitive::Loop(_)), _) => true,
            (_, Op::Custom(..)) => return Err(Error::Invalid("a kernel cannot launch another".into())),
            (_, Op::Matmul(tiling)) if *tiling == Tiling::default() => true,
            (_, Op::Rows(function)) if !matches!(function, RowFunction::Rope(_)) => true,
            (_, Op::Input(..) | Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) | Op::Bitcast(_)) => true,
            (_, Op::Concat(_) | Op::Reduce(_) | Op::ArgReduce(_) | Op::Scan(_) | Op::Gather(_)) => true,
            (_, op) if is_view(op) => true,
            (_, op) => {
                return Err(Error::Invalid(format!("tiles have no {op:?}: apply it to tensors, outside the kernel")));
            }
        };
        ensure!(is_own, "the kernel uses a parameter of another kernel");
        check(&node.ty)
    }
}

impl Program {
    /// The program whose graph gives each output's tile.
    pub fn new(name: &'static str, parameters: Parameters, graph: &Graph) -> Result<Program> {
        let nodes = graph.nodes();
        ensure!(nodes.len() <= MAX_NODES, "a kernel has at most {MAX_NODES} operations; repeat them with `fold`");
        let mut scheduler = Scheduler { nodes, ..Scheduler::default() };
        scheduler.find_scopes(graph.outputs())?;
        nodes.iter().try_for_each(|node| parameters.check(node))?;
        scheduler.place(graph.outputs());
        let (body, stored) = scheduler.body(None, graph.outputs())?;
        let variables = scheduler.types;
        let fingerprint = FxBuildHasher.hash_one((name, &parameters, &variables, &body, &stored));
        Ok(Program { fingerprint, name, parameters, variables, body, stored })
    }
}

#[derive(Default)]
struct Scheduler<'a> {
    nodes: &'a [Node],
    /// For each loop, the first of its result nodes, which stands for all.
    leads: FxHashMap<NodeId, NodeId>,
    scopes: Vec<Scope>,
    /// The segments that read each node, and the nodes that each computes, last first.
    readers: Vec<BTreeSet<Segment>>,
    segments: BTreeMap<Segment, Vec<NodeId>>,
    variables: FxHashMap<NodeId, Variable>,
    types: Vec<Type>,
}

impl Scheduler<'_> {
    fn find_scopes(&mut self, outputs: &[NodeId]) -> Result<()> {
        // For each node, the loops whose rounds it depends on.
        let mut loops = vec![BTreeSet::new(); self.nodes.len()];
        for (id, (_, [own, ..])) in self.nodes.iter().enumerate().filter_map(|(id, node)| Some((id, parts(node)?))) {
            self.leads.entry(own[0]).or_insert(id);
            own.iter().for_each(|&input| _ = loops[input].insert(own[0]));
        }
        for (id, node) in self.nodes.iter().enumerate() {
            ensure!(
                !matches!(node.op, Op::Input(..)) || !loops[id].is_empty(),
                "the kernel uses {}, which is a tensor from outside it or a tile from inside a `fold`; pass a tensor as \
                 an argument, and return a tile from the loop's body",
                node.ty
            );
            let own = parts(node).map(|(_, [own, ..])| own[0]);
            let inherited = node.operands.iter().flat_map(|&operand| &loops[operand]).copied();
            let inherited = Vec::from_iter(inherited.filter(|&counter| Some(counter) != own));
            loops[id].extend(inherited);
            // An inner loop ends before those around it.
            self.scopes.push(loops[id].iter().copied().min_by_key(|counter| self.leads[counter]));
        }
        let has_escaped = outputs.iter().any(|&id| self.scopes[id].is_some());
        ensure!(!has_escaped, "a tile from inside a `fold` is used after it; return it from the loop's body");
        Ok(())
    }

    /// Whether the node begins a statement of its own.
    fn is_statement(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        parts(node).map_or(primitive(node).is_some(), |(_, [own, ..])| self.leads[&own[0]] == id)
    }

    fn place(&mut self, outputs: &[NodeId]) {
        let mut readers = vec![BTreeSet::new(); self.nodes.len()];
        let read = |readers: &mut [BTreeSet<Segment>], ids: &[NodeId], segment: Segment| {
            ids.iter().for_each(|&id| _ = readers[id].insert(segment));
        };
        read(&mut readers, outputs, (None, END));
        for (id, node) in self.nodes.iter().enumerate().rev() {
            let scope = self.scopes[id];
            if let Some((count, [own, first, next])) = parts(node).filter(|_| self.is_statement(id)) {
                read(&mut readers, &[&[count], first].concat(), (scope, id));
                read(&mut readers, next, (Some(own[0]), END));
            } else if self.is_statement(id) {
                read(&mut readers, &node.operands, (scope, id));
            } else if !matches!(node.op, Op::Input(..) | Op::Custom(..)) {
                let lifted = |&(mut segment): &Segment| {
                    while let Some(inner) = segment.0.filter(|_| segment.0 != scope) {
                        segment = (self.scopes[self.leads[&inner]], self.leads[&inner]);
                    }
                    segment
                };
                let own = readers[id].iter();
                let places =
                    if is_view(&node.op) { own.copied().collect() } else { Vec::from_iter(own.map(lifted).min()) };
                for segment in places {
                    self.segments.entry(segment).or_default().push(id);
                    read(&mut readers, &node.operands, segment);
                }
            }
        }
        self.readers = readers;
    }

    fn variable(&mut self, id: NodeId) -> Variable {
        self.types.push(self.nodes[id].ty.clone());
        self.types.len() - 1
    }

    /// Gives the node a variable that later statements find it in.
    fn define(&mut self, id: NodeId) -> Variable {
        let variable = self.variable(id);
        self.variables.insert(id, variable);
        variable
    }

    /// A scope's statements, and the new variables in which they leave these nodes.
    fn body(&mut self, scope: Scope, results: &[NodeId]) -> Result<(Vec<Statement>, Vec<Variable>)> {
        let (nodes, mut body) = (self.nodes, Vec::new());
        for (id, node) in nodes.iter().enumerate() {
            if self.scopes[id] != scope {
                continue;
            }
            match (primitive(node), parts(node)) {
                (Some(&Primitive::Number(number, _)), _) => body.push(Statement::Number(self.define(id), number)),
                (Some(&Primitive::Read(read, _)), _) => {
                    let indices = self.segment((scope, id), &node.operands, &mut body)?;
                    body.push(Statement::Read(self.define(id), read, indices));
                }
                (_, Some((count, [own, first, next]))) if self.is_statement(id) => {
                    let before = self.segment((scope, id), &[&[count], first].concat(), &mut body)?;
                    let variables: Vec<_> = own.iter().map(|&id| self.define(id)).collect();
                    for (result, other) in nodes.iter().enumerate().skip(id) {
                        if let (Op::Custom(_, which), true) = (&other.op, other.operands == node.operands) {
                            self.variables.insert(result, variables[1 + which]);
                        }
                    }
                    let (inner, next) = self.body(Some(own[0]), next)?;
                    let carried =
                        |i: usize| Carried { variable: variables[i + 1], first: before[i + 1], next: next[i] };
                    let carried = (0..next.len()).map(carried).collect();
                    body.push(Statement::Loop(Loop { count: before[0], counter: variables[0], carried, body: inner }));
                }
                _ => {}
            }
        }
        let results = self.segment((scope, END), results, &mut body)?;
        Ok((body, results))
    }

    /// Adds a segment's statement, if it needs one, and returns the variables that hold the wanted nodes.
    fn segment(&mut self, segment: Segment, wanted: &[NodeId], body: &mut Vec<Statement>) -> Result<Vec<Variable>> {
        let (nodes, members) = (self.nodes, self.segments.remove(&segment).unwrap_or_default());
        let (mut graph, mut arguments, mut local) = (Graph::default(), Vec::new(), FxHashMap::default());
        let is_copied = |id: &NodeId| segment.1 == END || members.contains(id);
        let operands =
            members.iter().flat_map(|&id| &nodes[id].operands).chain(wanted.iter().filter(|id| is_copied(id)));
        for &id in BTreeSet::from_iter(operands).into_iter().filter(|id| !members.contains(id)) {
            local.insert(id, graph.push(Op::Input(nodes[id].ty.clone(), Role::Data), Vec::new().into())?);
            arguments.push(self.variables[&id]);
        }
        let (mut outputs, mut results) = (Vec::new(), Vec::new());
        for &id in members.iter().rev() {
            let operands = nodes[id].operands.iter().map(|operand| local[operand]).collect();
            local.insert(id, graph.push(nodes[id].op.clone(), operands)?);
            if !is_view(&nodes[id].op) && self.readers[id].iter().any(|&reader| reader != segment) {
                outputs.push(local[&id]);
                results.push(self.define(id));
            }
        }
        let mut holders = Vec::new();
        for id in wanted {
            if is_copied(id) {
                outputs.push(local[id]);
                results.push(self.variable(*id));
            }
            holders.push(if is_copied(id) { results[results.len() - 1] } else { self.variables[id] });
        }
        if !results.is_empty() {
            graph.finish(outputs)?;
            body.push(Statement::Compute { results, graph, arguments });
        }
        Ok(holders)
    }
}
