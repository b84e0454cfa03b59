//! An expression's terms as instructions, each with a slot of the scratch for its values.

use tilewright_graph::{BinaryOp, DType, Expr, TermOp, View};

use super::chain::{Chain, MIN_ROW};
use super::link::link;
use crate::Isa;

pub struct Code {
    /// The last one gives the result.
    pub instructions: Vec<Instruction>,
    pub slots: usize,
}

#[derive(PartialEq)]
pub enum Action {
    Term(TermOp),
    /// Repeats each row's one value along the row.
    Spread,
    Chain(Chain),
}

pub struct Instruction {
    pub action: Action,
    pub dtype: DType,
    /// Earlier instructions.
    pub arguments: Vec<usize>,
    /// It has one value for each row.
    pub per_row: bool,
    /// Its view walks the whole space in order.
    pub is_dense: bool,
    /// Only chains read it, and they take rows at any distance from each other.
    pub feeds_chains: bool,
    pub slot: usize,
}

impl Instruction {
    fn new(action: Action, dtype: DType, arguments: Vec<usize>) -> Instruction {
        Instruction { action, dtype, arguments, per_row: false, is_dense: false, feeds_chains: false, slot: 0 }
    }
}

impl Code {
    /// `per_row` leaves the result with one value for each row. Tiles have at most `height` rows.
    pub fn new(expr: &Expr, per_row: bool, height: usize, isa: Isa) -> Code {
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
            if matches!(term.op, TermOp::RowReduce(..)) {
                ids.iter_mut().for_each(|at| *at = code.centred_anew(*at));
            }
            let is_dense = term.op.view().is_some_and(|view| view.strides == dense);
            let instruction = Instruction::new(Action::Term(term.op.clone()), term.dtype, arguments);
            ids.push(code.instructions.len());
            code.instructions.push(Instruction { per_row: is_uniform, is_dense, ..instruction });
        }
        if !per_row {
            code.spread(code.instructions.len() - 1);
        }
        let folds = height == 1 || expr.width() >= MIN_ROW;
        let by_row = folds || expr.width() >= isa.lanes() && height >= 16;
        if Chain::runs_on(isa.lanes()) {
            link(&mut code.instructions, folds, by_row);
        }
        code.assign_slots(by_row);
        code
    }

    /// The instructions that fill a whole tile of the scratch.
    pub fn stored(&self) -> usize {
        let is_stored = |it: &&Instruction| {
            !it.per_row
                && (it.dtype.size() < 4 || !matches!(it.action, Action::Term(TermOp::Load { .. } | TermOp::Product(_))))
        };
        self.instructions[..self.instructions.len() - 1].iter().filter(is_stored).count()
    }

    /// The scratch that chains need.
    pub fn chain_words(&self) -> usize {
        let words = |it: &Instruction| {
            if let Action::Chain(chain) = &it.action { chain.scratch_words(it.arguments.len()) } else { 0 }
        };
        self.instructions.iter().map(words).max().unwrap_or(0)
    }

    pub fn result(&self) -> &Instruction {
        &self.instructions[self.instructions.len() - 1]
    }

    /// A copy of the instruction at `at` if it takes a row's one value from a load, and else that instruction. Chains on
    /// both sides of a fold then each subtract, which costs less than a pass that stores the difference.
    fn centred_anew(&mut self, at: usize) -> usize {
        let Instruction { action: Action::Term(op @ TermOp::Binary(BinaryOp::Sub, ..)), dtype, arguments, .. } =
            &self.instructions[at]
        else {
            return at;
        };
        let [from, less] = [0, 1].map(|which| &self.instructions[arguments[which]].action);
        if !matches!((from, less), (Action::Term(TermOp::Load { .. }), Action::Spread)) {
            return at;
        }
        self.instructions.push(Instruction::new(Action::Term(op.clone()), *dtype, arguments.clone()));
        self.instructions.len() - 1
    }

    /// An instruction that has the values of the one at `at` in every column.
    fn spread(&mut self, at: usize) -> usize {
        let Instruction { per_row: true, dtype, ref action, .. } = self.instructions[at] else { return at };
        let (action, arguments) = match *action {
            Action::Term(TermOp::Const(word)) => (Action::Term(TermOp::Const(word)), Vec::new()),
            _ => (Action::Spread, vec![at]),
        };
        let is_same =
            |other: &Instruction| (&other.action, &other.arguments, other.dtype) == (&action, &arguments, dtype);
        self.instructions.iter().position(|other| !other.per_row && is_same(other)).unwrap_or_else(|| {
            self.instructions.push(Instruction::new(action, dtype, arguments));
            self.instructions.len() - 1
        })
    }

    /// Drops the instructions that nothing reads, and gives the others slots, reusing those that are done with.
    fn assign_slots(&mut self, by_row: bool) {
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
            for argument in &mut instruction.arguments {
                *argument = renumbered[*argument];
                self.instructions[*argument].feeds_chains &= matches!(instruction.action, Action::Chain(_));
            }
            instruction.feeds_chains = by_row && at + 1 < count;
            renumbered[at] = self.instructions.len();
            self.instructions.push(instruction);
            let done = (0..at).filter(|&earlier| last_use[earlier] == Some(at));
            free.extend(done.map(|earlier| self.instructions[renumbered[earlier]].slot));
        }
    }
}
