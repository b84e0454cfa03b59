//! How reductions and scans spread rows over threads.
//!
//! A *team* of threads serves a row, and a block holds one or more teams. Where neighbours in memory are rows and not
//! columns, teams interleave, so that neighbouring threads still read neighbouring elements. Rows that are too few to
//! fill the device are cut into *parts*, a block each, whose results one team can join with one load a member.

use tilewright_graph::{BinaryOp, Expr, ReduceOp, TermOp, UnaryOp};
use tilewright_kernel::Val;

use super::index::{Divisor, transposed_axis};
use super::number::Number;
use super::{Frame, Site};

const MIN_THREADS: usize = 128;
/// The words of shared memory that teams' first exchanges may fill; later ones are a sixteenth of them.
const SHARED_WORDS: usize = 3584;
/// The [`cost`] up to which one block is faster than one more launch: about 2.5 µs of a multiprocessor.
const MAX_ALONE: usize = 1 << 19;
/// What moving an element costs, at the rate at which one multiprocessor reaches memory.
pub const ACCESS_COST: usize = 8;

#[derive(Clone, Copy)]
pub struct Teams {
    pub rows: usize,
    /// Threads in a team, and teams in a block.
    pub size: u32,
    pub count: u32,
    pub interleaved: bool,
    pub parts: usize,
}

/// What a kernel asks of its teams.
pub struct Demand {
    /// The columns that a thread takes at once, and how many such pieces it should have on a busy device.
    pub piece: u32,
    pub share: usize,
    /// The [`cost`] of each element, beyond its expression's.
    pub extra_cost: usize,
    /// The words that a thread exchanges with its team, in all.
    pub words: usize,
}

/// One thread's place among the teams.
pub struct Seat<'k> {
    /// Teams past the last row get that row again, with `live` false.
    pub row: Val<'k>,
    pub live: Val<'k>,
    pub member: Val<'k>,
    pub part: Val<'k>,
    pub parts: Val<'k>,
}

/// Roughly the instructions that each element takes.
fn cost(expr: &Expr) -> usize {
    let each = expr.terms.iter().zip(expr.uniform_terms()).map(|(term, uniform)| match term.op {
        TermOp::RowReduce(..) => 1,
        _ if uniform => 0,
        TermOp::Load { .. } | TermOp::Gather { .. } => ACCESS_COST,
        TermOp::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Floor | UnaryOp::Round, _) => 1,
        TermOp::Unary(..) | TermOp::Binary(BinaryOp::Div, ..) => 20,
        _ => 1,
    });
    each.sum()
}

impl Teams {
    pub fn new(site: &Site, expr: &Expr, demand: Demand) -> Self {
        let (processors, subgroup) = (site.capabilities.processors as usize, site.capabilities.subgroup as usize);
        let (rows, pieces) = (expr.rows(), expr.width().div_ceil(demand.piece as usize));
        let interleaved =
            transposed_axis(expr).is_some_and(|axis| expr.outer_dims()[axis + 1..].iter().all(|&n| n == 1));
        // Rows side by side: a cache line of them, or a sector where that makes too few blocks.
        let side = if interleaved { (rows / processors).clamp(8, 32).min(2 * rows - 1) } else { 1 };
        let side = 1 << side.ilog2();
        let groups = rows.div_ceil(side);

        let mut most = site.capabilities.max_threads as usize;
        most = most.min(1 << (SHARED_WORDS * (subgroup / side).max(1) / demand.words.max(1)).ilog2());
        let is_cut = 2 * groups <= processors && expr.width() * side * (cost(expr) + demand.extra_cost) > MAX_ALONE;
        if is_cut && !interleaved {
            most = most.min(if pieces < 1 << 20 { 256 } else { 512 });
        } else if interleaved && groups >= 4 * processors {
            most = most.min(256);
        }
        // A busy device gets small teams, which need fewer exchanges and keep more loads in flight.
        let share = 1 << (rows * pieces / (512 * processors)).clamp(1, demand.share).ilog2();
        let size = if most < MIN_THREADS { 1 } else { pieces.div_ceil(share).next_power_of_two().min(most / side) };
        let parts = if is_cut { pieces.div_ceil(size * share).min(size).min(4 * processors / groups) } else { 1 };
        Teams { rows, size: size as u32, count: (MIN_THREADS / size).max(side) as u32, interleaved, parts }
    }

    pub fn threads(&self) -> u32 {
        self.size * self.count
    }

    pub fn blocks(&self) -> usize {
        self.rows.div_ceil(self.count as usize) * self.parts
    }

    pub fn seat<'k>(&self, f: &Frame<'k>) -> Seat<'k> {
        let (thread, rows, parts) = (f.k.thread(), f.variable_size(self.rows), Divisor::new(f, self.parts));
        let (team, member) = if self.interleaved {
            (thread % self.count, thread / self.count)
        } else {
            (thread / self.size, thread % self.size)
        };
        let (group, part) = parts.split(f.k.block());
        let row = if self.count == 1 { group } else { group * self.count + team };
        Seat { row: row.min(rows - 1), live: row.lt(rows), member, part, parts: parts.size }
    }

    /// The fold of a value over the team's earlier members, and over all. The whole block must get here.
    pub fn scan<'k>(&self, op: ReduceOp, value: Number<'k>) -> [Number<'k>; 2] {
        value.scan(op, self.size, if self.interleaved { self.count } else { 1 })
    }

    pub fn reduce<'k>(&self, op: ReduceOp, value: Number<'k>) -> Number<'k> {
        self.scan(op, value)[1]
    }
}
