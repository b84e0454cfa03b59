use std::fmt;

use smallvec::SmallVec;

use crate::{Op, Result, Role, Sizes, Type, ensure};

/// A node's index in its graph.
pub type NodeId = usize;

/// One operation and the type of its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Earlier nodes.
    pub operands: Sizes,
    /// The result's type.
    pub ty: Type,
}

/// A tensor program without its data. Equal graphs share a plan.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    nodes: Vec<Node>,
    outputs: Vec<NodeId>,
}

impl Graph {
    /// An empty one with room for this many nodes.
    pub fn with_capacity(nodes: usize) -> Graph {
        Graph { nodes: Vec::with_capacity(nodes), outputs: Vec::new() }
    }

    /// Adds a node, after checking its operands.
    pub fn push(&mut self, op: Op, operands: Sizes) -> Result<NodeId> {
        ensure!(operands.iter().all(|&id| id < self.nodes.len()), "an operand of {op:?} is not in the graph");
        let ty = op.infer(&operands.iter().map(|&id| &self.nodes[id].ty).collect::<SmallVec<_, 4>>())?;
        Ok(self.push_checked(Node { op, operands, ty }))
    }

    /// Adds a node whose type [`Op::infer`] has given for the types of these operands.
    #[inline]
    pub fn push_checked(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Names the results, and checks that no update of state can race with another use of it.
    pub fn finish(&mut self, outputs: Vec<NodeId>) -> Result<()> {
        ensure!(outputs.iter().all(|&id| id < self.nodes.len()), "an output is not in the graph");
        let mut uses = vec![0usize; self.nodes.len()];
        for &id in self.nodes.iter().flat_map(|node| &node.operands).chain(&outputs) {
            uses[id] += 1;
        }
        for node in self.nodes.iter().filter(|node| matches!(node.op, Op::PagedAttention(_))) {
            let pool = node.operands[3];
            ensure!(
                matches!(self.nodes[pool].op, Op::Input(_, Role::State)),
                "attention's pool must be a state tensor"
            );
            ensure!(uses[pool] == 1, "a pool that attention updates cannot be used again in the same evaluation");
        }
        self.outputs = outputs;
        Ok(())
    }

    /// Every node, operands first.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The results.
    pub fn outputs(&self) -> &[NodeId] {
        &self.outputs
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (id, node) in self.nodes.iter().enumerate() {
            match &node.op {
                Op::Input(_, role) => writeln!(f, "n{id}: {} = {role:?}", node.ty)?,
                op => writeln!(f, "n{id}: {} = {op:?} {:?}", node.ty, node.operands)?,
            }
        }
        write!(f, "return {:?}", self.outputs)
    }
}
