//! Finds the instructions that can run as chains.

use tilewright_graph::DType::{BF16, F32, I8, I16, I32, U8, U16, U32};
use tilewright_graph::{BinaryOp, ReduceOp, TermOp, UnaryOp};

use super::chain::Chain;
use super::code::{Action, Instruction};
use super::machine::{Function, Op, Operand};

/// Turns the last of each group of instructions, whose other values nothing else reads, into a chain. Those others are
/// then dead. `folds` says that rows are long enough to be taken one at a time, and `by_row` that they fill a vector.
pub fn link(instructions: &mut [Instruction], folds: bool, by_row: bool) {
    let mut readers = vec![Vec::new(); instructions.len()];
    let mut groups: Vec<Option<usize>> = vec![None; instructions.len()];
    for at in (0..instructions.len()).rev() {
        if readers[at].is_empty() && at + 1 < instructions.len() {
            continue;
        }
        if folds && fold(&instructions[at]).is_some() {
            groups[at] = Some(at);
        } else if step(instructions, at).is_some() {
            let first: Option<usize> = readers[at].first().and_then(|&reader: &usize| groups[reader]);
            groups[at] = first.filter(|_| readers[at].iter().all(|&reader| groups[reader] == first)).or(Some(at));
        }
        instructions[at].arguments.iter().for_each(|&argument| readers[argument].push(at));
    }
    for last in (0..instructions.len()).rev().filter(|&at| groups[at] == Some(at)) {
        let members: Vec<usize> = (0..=last).filter(|&at| groups[at] == Some(last)).collect();
        if members.len() == 1 && fold(&instructions[last]).is_some() {
            continue;
        }
        let (chain, arguments) = assemble(instructions, &members, by_row);
        (instructions[last].action, instructions[last].arguments) = (Action::Chain(chain), arguments);
    }
}

fn fold(instruction: &Instruction) -> Option<ReduceOp> {
    match (&instruction.action, instruction.dtype) {
        (&Action::Term(TermOp::RowReduce(op @ (ReduceOp::Sum | ReduceOp::Max), _)), F32) => Some(op),
        _ => None,
    }
}

/// The step that computes an instruction from its first argument, and its operand if that is no other argument.
fn step(instructions: &[Instruction], at: usize) -> Option<(Op, u32)> {
    let Instruction { action: Action::Term(op), per_row: false, dtype, arguments, .. } = &instructions[at] else {
        return None;
    };
    let from = instructions[*arguments.first()?].dtype.computed();
    if dtype.words().max(from.words()) > 1 {
        return None;
    }
    let op = match (op, from) {
        (TermOp::Unary(UnaryOp::Neg, _), _) => return Some((Op::Xor, 1 << 31)),
        (TermOp::Unary(UnaryOp::Abs, _), _) => return Some((Op::And, !0 >> 1)),
        (TermOp::Bitcast(_), _) => return Some((Op::Or, 0)),
        (TermOp::Unary(UnaryOp::Sqrt, _), _) => Op::Sqrt,
        (TermOp::Unary(UnaryOp::Exp | UnaryOp::QuickExp, _), _) => Op::Function(Function::Exp),
        (TermOp::Unary(UnaryOp::Log, _), _) => Op::Function(Function::Log),
        (TermOp::Unary(UnaryOp::Tanh, _), _) => Op::Function(Function::Tanh),
        (TermOp::Unary(UnaryOp::Erf, _), _) => Op::Function(Function::Erf),
        (TermOp::Unary(UnaryOp::Silu, _), _) => Op::Function(Function::Silu),
        (TermOp::Unary(UnaryOp::Gelu, _), _) => Op::Function(Function::Gelu),
        (TermOp::Unary(UnaryOp::Round, _), _) => Op::Round,
        (TermOp::Unary(UnaryOp::Floor, _), _) => Op::Floor,
        (TermOp::Cast(_), U32) if *dtype == F32 && instructions[arguments[0]].dtype == U32 => Op::ToFloat,
        (TermOp::Cast(_), U32 | I32) if *dtype == F32 => Op::SignedToFloat,
        (TermOp::Cast(_), F32) => match dtype {
            BF16 => Op::RoundToBf16,
            U8 => Op::Saturate(0, u8::MAX.into()),
            I8 => Op::Saturate(i8::MIN.into(), i8::MAX as u16),
            U16 => Op::Saturate(0, u16::MAX),
            I16 => Op::Saturate(i16::MIN, i16::MAX as u16),
            _ => return None,
        },
        (TermOp::Select(..), _) => Op::Select(Operand::Word(0)),
        (TermOp::Binary(op, ..), _) => match (op, from, &instructions[arguments[1]].action) {
            (BinaryOp::Add, F32, _) => Op::Add,
            (BinaryOp::Sub, F32, _) => Op::Sub,
            (BinaryOp::Mul, F32, _) => Op::Mul,
            (BinaryOp::Div, F32, _) => Op::Div,
            (BinaryOp::Max, F32, _) => Op::Max,
            (BinaryOp::Min, F32, _) => Op::Min,
            (BinaryOp::Lt, F32, _) => Op::Lt,
            (BinaryOp::Eq, F32, _) => Op::Eq,
            (BinaryOp::Add, ..) => Op::WordAdd,
            (BinaryOp::Mul, ..) => Op::WordMul,
            (BinaryOp::And, ..) => Op::And,
            (BinaryOp::Or, ..) => Op::Or,
            (BinaryOp::Xor, ..) => Op::Xor,
            (BinaryOp::Shl, _, Action::Term(TermOp::Const(bits))) => Op::Shl(*bits as u32 % 32),
            (BinaryOp::Shr, U32, Action::Term(TermOp::Const(bits))) => Op::Shr(*bits as u32 % 32),
            _ => return None,
        },
        _ => return None,
    };
    Some((op, 0))
}

/// The step that gives the same result with its two arguments exchanged.
fn reversed(op: Op) -> Option<Op> {
    match op {
        Op::Sub => Some(Op::SubFrom),
        Op::Div => Some(Op::DivInto),
        Op::Add | Op::Mul | Op::Eq | Op::WordAdd | Op::WordMul | Op::And | Op::Or | Op::Xor => Some(op),
        _ => None,
    }
}

/// The chain for a group, and the instructions that are its arguments.
fn assemble(instructions: &[Instruction], members: &[usize], by_row: bool) -> (Chain, Vec<usize>) {
    // Each member's step, and what it reads: first the accumulator's value, unless the member before left it there.
    let mut plan = Vec::new();
    for (position, &at) in members.iter().enumerate() {
        let (mut step, mut reads) = (step(instructions, at), instructions[at].arguments.clone());
        let held = position.checked_sub(1).map(|before| members[before]);
        if let (Some((op @ Op::Mul, _)), &[first, second]) = (&mut step, &reads[..])
            && first == second
        {
            *op = Op::Square;
            reads.pop();
        }
        if let (Some((op, _)), &[_, second]) = (&mut step, &reads[..])
            && let Some(other) = reversed(*op).filter(|_| Some(second) == held)
        {
            *op = other;
            reads.reverse();
        }
        plan.push((at, step, Some(reads.remove(0)).filter(|&first| Some(first) != held), reads));
    }
    let is_read = |at: &usize| plan.iter().any(|(_, _, load, reads)| *load == Some(*at) || reads.contains(at));
    let (kept, mut arguments): (Vec<usize>, Vec<usize>) =
        (members.iter().copied().filter(is_read).collect(), Vec::new());
    let mut operand = |at: usize| {
        let mut index = |at: usize| {
            kept.len()
                + arguments.iter().position(|&known| known == at).unwrap_or_else(|| {
                    arguments.push(at);
                    arguments.len() - 1
                })
        };
        match (kept.iter().position(|&member| member == at), &instructions[at].action) {
            (Some(temporary), _) => Operand::Block(temporary as u32),
            (_, Action::Term(TermOp::Const(word))) => Operand::Word(*word as u32),
            (_, Action::Spread) if by_row => Operand::PerRow(index(instructions[at].arguments[0]) as u32),
            _ => Operand::Block(index(at) as u32),
        }
    };
    let mut steps = Vec::new();
    for (at, step, load, reads) in &plan {
        steps.extend(load.map(|first| (Op::Load, operand(first))));
        steps.extend(step.map(|(op, word)| match reads[..] {
            [then, otherwise] => (Op::Select(operand(otherwise)), operand(then)),
            [other] => (op, operand(other)),
            _ => (op, Operand::Word(word)),
        }));
        steps.extend(
            kept.iter().position(|member| member == at).map(|index| (Op::Keep(index as u32), Operand::Word(0))),
        );
    }
    // Every kind of sigmoid has these two steps.
    steps.dedup_by(|step, (before, _)| {
        let is_joined = *before == Op::Function(Function::Exp) && *step == (Op::Add, Operand::Word(1f32.to_bits()));
        is_joined.then(|| *before = Op::Function(Function::OnePlusExp)).is_some()
    });
    (Chain { steps, temporaries: kept.len(), fold: fold(&instructions[members[members.len() - 1]]) }, arguments)
}
