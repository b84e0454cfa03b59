//! Runs a program's instructions on one tile.

use std::ops::Range;

use bytemuck::cast_slice;
use tilewright_graph::{TermOp, View};

use super::chain::Target;
use super::code::{Action, Code, Instruction};
use super::load::{self, Walk};
use super::machine::Source;
use super::{Program, Sources, Tile, arithmetic};
use crate::kernels::fold;
use crate::memory::Region;

/// A program at work on one tile.
pub struct Run<'p, 'a> {
    pub program: &'p Program,
    pub sources: Sources<'a>,
    pub tile: &'p Tile,
}

/// Where the result goes. Only a chain writes rows that are apart.
pub enum Output<'a> {
    Dense(&'a mut [u32]),
    Rows(Target<'a>),
}

impl<'a> Run<'_, 'a> {
    fn columns(&self, instruction: &Instruction) -> usize {
        if instruction.per_row { 1 } else { self.tile.columns.len() }
    }

    pub fn words(&self, instruction: &Instruction) -> usize {
        self.tile.rows.len() * self.columns(instruction) * instruction.dtype.words()
    }

    fn position(&self, view: &View, row: usize) -> usize {
        view.position(self.program.expr.outer_dims(), row) + self.tile.columns.start * view.column_stride()
    }

    /// An instruction's words and the step between their rows, if they already lie somewhere: in order, or with
    /// `any_pitch` as rows that are evenly spaced.
    #[inline(always)]
    pub fn in_place(&self, instruction: &Instruction, any_pitch: bool) -> Option<(&'a [u32], usize)> {
        let (rows, len, words) = (&self.tile.rows, self.columns(instruction), instruction.dtype.words());
        match &instruction.action {
            Action::Term(TermOp::Load { input, view }) if instruction.dtype.size() >= 4 => {
                let (dims, is_line) = (&self.program.expr.dims, instruction.per_row || view.column_stride() == 1);
                let pitch = match (&dims[..], &view.strides[..]) {
                    _ if rows.len() == 1 && is_line => len,
                    (&[.., width], _) if instruction.is_dense && (any_pitch || len == width) => width,
                    (&[.., size, _], &[.., pitch, _]) if is_line && (any_pitch || pitch == len) => {
                        (rows.start % size + rows.len() <= size).then_some(pitch)?
                    }
                    _ => return None,
                };
                let (first, span) = (self.position(view, rows.start), (rows.len() - 1) * pitch + len);
                Some((self.sources.inputs[*input].get(first * words, span * words), pitch * words))
            }
            Action::Term(TermOp::Product(matrix)) => {
                let (sums, [step, pitch]) = self.sources.products;
                let lines = &sums[matrix * step..][..(rows.len() - 1) * pitch + len];
                (any_pitch || rows.len() == 1 || pitch == len).then_some((lines, pitch))
            }
            _ => None,
        }
    }

    pub fn all(&self, scratch: &mut [u32], mut result: Option<Output>) {
        let (Code { instructions, slots }, size) = (&self.program.code, self.program.slot_words);
        let (scratch, spare) = scratch.split_at_mut(slots * size);
        for (at, instruction) in instructions.iter().enumerate() {
            let result = result.take_if(|_| at + 1 == instructions.len());
            if result.is_none() && self.in_place(instruction, instruction.feeds_chains).is_some() {
                continue;
            }
            let (before, rest) = scratch.split_at_mut(instruction.slot * size);
            let (own, after) = rest.split_at_mut(size);
            let arguments = instruction.arguments.iter().map(|&at| {
                let argument = &instructions[at];
                let (words, pitch) = self.in_place(argument, argument.feeds_chains).unwrap_or_else(|| {
                    let slot = match argument.slot.checked_sub(instruction.slot + 1) {
                        Some(slot) => &after[slot * size..],
                        None => &before[argument.slot * size..],
                    };
                    (&slot[..self.words(argument)], self.columns(argument))
                });
                (words, [pitch, usize::from(!argument.per_row)])
            });
            match (&instruction.action, result.unwrap_or(Output::Dense(own))) {
                (Action::Chain(chain), out) => {
                    let shape = [self.tile.rows.len(), self.tile.columns.len()];
                    let sources = arguments.map(|(words, steps)| Source::new(words, shape, steps));
                    let out = match out {
                        Output::Dense(words) => Target::dense(words, [shape[0], self.columns(instruction)]),
                        Output::Rows(target) => target,
                    };
                    // SAFETY: they have that shape, and a chain takes blocks only of arguments that are not per row.
                    unsafe { chain.run(self.program.isa, sources, shape, spare, out) };
                }
                (_, Output::Dense(out)) => {
                    let mut three: [&[u32]; 3] = [&[]; 3];
                    three.iter_mut().zip(arguments).for_each(|(slot, (words, _))| *slot = words);
                    self.one(instruction, three, spare, &mut out[..self.words(instruction)]);
                }
                (_, Output::Rows(_)) => unreachable!("only a chain writes rows that are apart"),
            }
        }
    }

    #[inline(always)]
    fn one(&self, instruction: &Instruction, arguments: [&[u32]; 3], spare: &mut [u32], out: &mut [u32]) {
        let (isa, dtype, len) = (self.program.isa, instruction.dtype, self.columns(instruction));
        let argument = || &self.program.code.instructions[instruction.arguments[0]];
        let Action::Term(op) = &instruction.action else { return load::spread(isa, dtype, arguments[0], out) };
        match op {
            TermOp::Const(word) => load::spread(isa, dtype, &cast_slice(&[*word])[..dtype.words()], out),
            TermOp::Index(view) => self.walk(view, len, |walk, at| load::positions(isa, walk, &mut out[at])),
            TermOp::Load { input, view } => self.walk(view, len, |walk, at| {
                let out = &mut out[at.start * dtype.words()..at.end * dtype.words()];
                load::elements(isa, self.sources.inputs[*input], dtype, walk, spare, out);
            }),
            TermOp::Gather { input, view, rows, stride, .. } => self.walk(view, len, |walk, at| {
                let indices = if argument().per_row { at.start / len..at.end / len } else { at.clone() };
                let table = load::Table { from: self.sources.inputs[*input], dtype, rows: *rows, stride: *stride };
                let out = &mut out[at.start * dtype.words()..at.end * dtype.words()];
                table.gather(isa, walk, &arguments[0][indices], spare, out);
            }),
            TermOp::Product(matrix) => {
                let (sums, [step, pitch]) = self.sources.products;
                let walk = Walk { start: matrix * step, lines: self.tile.rows.len(), pitch, len, step: 1 };
                load::elements(isa, Region::of(cast_slice(sums)), dtype, walk, spare, out);
            }
            TermOp::RowReduce(op, _) => fold::rows(isa, *op, dtype, arguments[0], out),
            op => arithmetic::apply(isa, op, [argument().dtype, dtype], arguments, out),
        }
    }

    /// Visits the runs of the tile's rows that are evenly spaced in a view, with their elements' places in the tile.
    #[inline(always)]
    fn walk(&self, view: &View, len: usize, mut visit: impl FnMut(Walk, Range<usize>)) {
        let (outer, rows) = (self.program.expr.outer_dims(), &self.tile.rows);
        let (size, pitch) = outer.last().map_or((1, 0), |&size| (size, view.strides[outer.len() - 1]));
        let mut row = rows.start;
        while row < rows.end {
            let lines = if rows.len() == 1 { 1 } else { (size - row % size).min(rows.end - row) };
            let walk = Walk { start: self.position(view, row), lines, pitch, len, step: view.column_stride() };
            visit(walk, (row - rows.start) * len..(row + lines - rows.start) * len);
            row += lines;
        }
    }
}
