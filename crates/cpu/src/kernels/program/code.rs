//! An expression's terms as instructions, each with a slot of the scratch for its values.

use tilewright_graph::{DType, Expr, TermOp, View};

pub struct Code {
    /// The last one gives the result.
    pub instructions: Vec<Instruction>,
    pub slots: usize,
}

pub struct Instruction {
    /// What it computes, or `None` to repeat each row's one value along the row.
    pub op: Option<TermOp>,
    pub dtype: DType,
    /// Earlier instructions.
    pub arguments: Vec<usize>,
    /// It has one value for each row.
    pub per_row: bool,
    /// Its view walks the whole space in order.
    pub is_dense: bool,
    pub slot: usize,
}

impl Code {
    pub fn new(expr: &Expr, per_row: bool) -> Code {
        let mut code = Code { instructions: Vec::new(), slots: 0 };
        let dense = View::dense(&expr.dims).strides;
        // Each term's instruction.
        let mut ids: Vec<usize> = Vec::new();
        for (id, (term, is_uniform)) in expr.terms.iter().zip(expr.uniform_terms()).enumerate() {
            let mut arguments: Vec<_> = term.op.arguments().map(|id| ids[id]).collect();
            let is_widening = matches!(term.op, TermOp::Cast(from) if expr.terms[from].dtype.computed() == term.dtype);
            if is_widening && id != expr.result() {
                ids.push(arguments[0]);
                continue;
            }
            if matches!(term.op, TermOp::RowReduce(..)) || !is_uniform && !matches!(term.op, TermOp::Gather { .. }) {
                arguments.iter_mut().for_each(|at| *at = code.spread(*at));
            }
            let (op, is_dense) = (Some(term.op.clone()), term.op.view().is_some_and(|view| view.strides == dense));
            ids.push(code.instructions.len());
            code.instructions.push(Instruction {
                op,
                dtype: term.dtype,
                arguments,
                per_row: is_uniform,
                is_dense,
                slot: 0,
            });
        }
        if !per_row {
            code.spread(code.instructions.len() - 1);
        }
        code.assign_slots();
        code
    }

    pub fn result(&self) -> &Instruction {
        &self.instructions[self.instructions.len() - 1]
    }

    /// An instruction that has the values of the one at `at` in every column.
    fn spread(&mut self, at: usize) -> usize {
        let Instruction { per_row: true, dtype, ref op, .. } = self.instructions[at] else { return at };
        let (op, arguments) = if let Some(TermOp::Const(_)) = op { (op.clone(), Vec::new()) } else { (None, vec![at]) };
        let is_same = |other: &Instruction| (&other.op, &other.arguments, other.dtype) == (&op, &arguments, dtype);
        self.instructions.iter().position(|other| !other.per_row && is_same(other)).unwrap_or_else(|| {
            self.instructions.push(Instruction { op, dtype, arguments, per_row: false, is_dense: false, slot: 0 });
            self.instructions.len() - 1
        })
    }

    /// Drops the instructions that nothing reads, and gives the others slots, reusing those that are done with.
    fn assign_slots(&mut self) {
        let count = self.instructions.len();
        let mut last_use = vec![None; count];
        last_use[count - 1] = Some(count);
        for (at, instruction) in self.instructions.iter().enumerate().rev() {
            if last_use[at].is_some() {
                instruction.arguments.iter().for_each(|&argument| _ = last_use[argument].get_or_insert(at));
            }
        }
        let (mut renumbered, mut free) = (vec![0; count], Vec::new());
        for (at, mut instruction) in std::mem::take(&mut self.instructions).into_iter().enumerate() {
            if last_use[at].is_none() {
                continue;
            }
            instruction.slot = free.pop().unwrap_or(self.slots);
            self.slots = self.slots.max(instruction.slot + 1);
            instruction.arguments.iter_mut().for_each(|argument| *argument = renumbered[*argument]);
            renumbered[at] = self.instructions.len();
            self.instructions.push(instruction);
            let done = (0..at).filter(|&earlier| last_use[earlier] == Some(at));
            free.extend(done.map(|earlier| self.instructions[renumbered[earlier]].slot));
        }
    }
}
