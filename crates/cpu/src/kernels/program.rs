//! Runs a fused expression one term at a time, over a stretch of a row short enough to stay in L1.

use std::ops::Range;

use bytemuck::cast_slice;
use fearless_simd::dispatch;
use tilewright_graph::{DType, Expr, TermId, TermOp, cast};

use super::{carved, rows};
use crate::Isa;
use crate::memory::Region;

/// The columns computed at once, unless terms need the whole row.
const STRETCH: usize = 512;

pub struct Program {
    pub expr: Expr,
    /// The most columns that one call computes.
    pub stretch: usize,
    isa: Isa,
    terms: Vec<Placement>,
    slots: usize,
}

#[derive(Clone, Copy)]
struct Placement {
    /// Its place in the scratch, or `None` for words that are read where they are.
    slot: Option<usize>,
    /// It is computed for one column only.
    is_uniform: bool,
    /// A term that is not uniform reads it, so that one value is then repeated.
    is_spread: bool,
}

/// A matmul's sums for one stretch: matrix `i`'s start at `i * pitch`.
#[derive(Clone, Copy, Default)]
pub struct Products<'a> {
    pub sums: &'a [u32],
    pub pitch: usize,
}

impl Program {
    pub fn new(expr: &Expr, isa: Isa) -> Program {
        let uniform = expr.uniform_terms();
        let (mut last_use, mut spread) = (vec![usize::MAX; uniform.len()], vec![false; uniform.len()]);
        spread[expr.result()] = true;
        for (id, term) in expr.terms.iter().enumerate() {
            for argument in term.op.arguments() {
                last_use[argument] = id;
                spread[argument] |= !uniform[id] || matches!(term.op, TermOp::RowReduce(..));
            }
        }
        let (mut terms, mut free, mut slots) = (Vec::<Placement>::new(), Vec::new(), 0);
        for (id, term) in expr.terms.iter().enumerate() {
            let is_in_place = match &term.op {
                TermOp::Load { view, .. } => view.column_stride() == 1 && term.dtype.size() == 4,
                op => matches!(op, TermOp::Product(_)),
            };
            let slot = (!is_in_place).then(|| free.pop().unwrap_or(slots));
            slots = slots.max(slot.map_or(0, |slot| slot + 1));
            terms.push(Placement { slot, is_uniform: uniform[id], is_spread: uniform[id] && spread[id] });
            free.extend((0..id).filter(|&earlier| last_use[earlier] == id).filter_map(|earlier| terms[earlier].slot));
        }
        let stretch = if expr.is_row_wise() { expr.width() } else { expr.width().min(STRETCH) };
        Program { expr: expr.clone(), stretch, isa, terms, slots }
    }

    pub fn scratch_words(&self) -> usize {
        self.slots * carved(self.stretch)
    }

    /// The result's words for at most `stretch` columns of a row.
    pub fn run<'a>(
        &self,
        inputs: &'a [Region],
        row: usize,
        columns: Range<usize>,
        scratch: &'a mut [u32],
    ) -> &'a [u32] {
        self.run_with(inputs, Products::default(), row, columns, scratch)
    }

    pub fn run_with<'a>(
        &self,
        inputs: &'a [Region],
        products: Products<'a>,
        row: usize,
        columns: Range<usize>,
        scratch: &'a mut [u32],
    ) -> &'a [u32] {
        let (pitch, len) = (carved(self.stretch), columns.len());
        let mut in_place: [&[u32]; Expr::MAX_TERMS] = [&[]; Expr::MAX_TERMS];
        for (id, (term, placement)) in self.expr.terms.iter().zip(&self.terms).enumerate() {
            let view = term.op.view();
            let start = view
                .map_or(0, |view| view.position(self.expr.outer_dims(), row) + columns.start * view.column_stride());
            let Some(slot) = placement.slot else {
                in_place[id] = match term.op {
                    TermOp::Load { input, .. } => inputs[input].get(start, len),
                    TermOp::Product(matrix) => &products.sums[matrix * products.pitch..][..len],
                    _ => unreachable!("only loads and products are read in place"),
                };
                continue;
            };
            let (before, rest) = scratch.split_at_mut(slot * pitch);
            let (out, after) = rest.split_at_mut(pitch);
            let argument = |id: TermId| match self.terms[id].slot {
                None => in_place[id],
                Some(other) if other < slot => &before[other * pitch..][..len],
                Some(other) => &after[(other - slot - 1) * pitch..][..len],
            };
            let mut arguments: [&[u32]; 3] = [&[]; 3];
            arguments.iter_mut().zip(term.op.arguments()).for_each(|(words, id)| *words = argument(id));
            dispatch!(self.isa.0, _simd => {
                self.term(id, inputs, start, arguments, &mut out[..if placement.is_uniform { 1 } else { len }]);
                if placement.is_spread {
                    let word = out[0];
                    out[..len].fill(word);
                }
            });
        }
        let result = self.expr.result();
        self.terms[result].slot.map_or(in_place[result], |slot| &scratch[slot * pitch..][..len])
    }

    #[inline(always)]
    fn term(&self, id: TermId, inputs: &[Region], start: usize, [a, b, c]: [&[u32]; 3], out: &mut [u32]) {
        let (term, dtype_of) = (&self.expr.terms[id], |id: TermId| self.expr.terms[id].dtype);
        let step = term.op.view().map_or(0, |view| view.column_stride());
        match term.op {
            TermOp::Const(word) => out.fill(word as u32),
            TermOp::Index(_) => out.iter_mut().enumerate().for_each(|(i, out)| *out = (start + i * step) as u32),
            TermOp::Load { input, .. } => load(inputs[input], term.dtype, start, step, out),
            TermOp::Gather { input, index, rows, stride, .. } => {
                let run = if self.terms[index].is_uniform { out.len() } else { 1 };
                for (i, out) in out.chunks_mut(run).enumerate() {
                    match a[i] as usize {
                        row if row < rows => {
                            load(inputs[input], term.dtype, start + i * step + row * stride, step, out)
                        }
                        _ => out.fill(0),
                    }
                }
            }
            TermOp::Unary(op, _) => op.apply(term.dtype, out, a),
            TermOp::Binary(op, left, _) => op.apply(dtype_of(left), out, a, b),
            TermOp::Select(..) => {
                for (((out, &condition), &then), &otherwise) in out.iter_mut().zip(a).zip(b).zip(c) {
                    *out = if condition != 0 { then } else { otherwise };
                }
            }
            TermOp::Cast(from) => cast(dtype_of(from), term.dtype, out, a),
            TermOp::RowReduce(op, _) => out[0] = rows::reduce(op, cast_slice(a)).to_bits(),
            TermOp::Bitcast(_) => out.copy_from_slice(a),
            TermOp::RowSwap(..) => {
                let half = a.len() / 2;
                out[..half].copy_from_slice(&a[half..]);
                out[half..].copy_from_slice(&a[..half]);
            }
            TermOp::Product(_) => unreachable!("products are read in place"),
        }
    }
}

#[inline(always)]
fn load(from: Region, dtype: DType, start: usize, step: usize, out: &mut [u32]) {
    let size = dtype.size();
    if step == 1 {
        return dtype.decode(from.get(start * size, out.len() * size), out);
    }
    if size == 4 {
        let words: &[u32] = from.get(start, (out.len() - 1) * step + 1);
        return out.iter_mut().enumerate().for_each(|(i, out)| *out = words[i * step]);
    }
    for (i, out) in out.chunks_mut(1).enumerate() {
        dtype.decode(from.get((start + i * step) * size, size), out);
    }
}
