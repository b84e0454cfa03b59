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
    /// The teams that interleave.
    pub side: u32,
    pub parts: usize,
}

/// What a kernel asks of its teams.
pub struct Demand {
    /// The columns that a thread takes at once, and how many such pieces it should have on a busy device.
    pub piece: u32,
    pub share: usize,
    /// The most teams that may interleave. Stores along rows want few.
    pub side: usize,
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
            transposed_axis(expr).is_some_and(|axis| expr.outer_dims()[axis + 1..].iter().all(|&size| size == 1));
        // Rows side by side: a cache line of them, or a sector where that makes too few blocks.
        let side = if interleaved { (rows / processors).max(8).min(demand.side).min(2 * rows - 1) } else { 1 };
        let side = 1 << side.ilog2();
        let groups = rows.div_ceil(side);

        let room = SHARED_WORDS * (subgroup / side).max(1) / demand.words.max(1);
        let mut most = (site.capabilities.max_threads as usize).min(1 << room.ilog2());
        let is_cut = 2 * groups <= processors && expr.width() * side * (cost(expr) + demand.extra_cost) > MAX_ALONE;
        if is_cut && !interleaved {
            most = most.min(if pieces < 1 << 20 { 256 } else { 512 });
        }
        // A busy device gets small teams, which need fewer exchanges and keep more loads in flight.
        let share = 1 << (rows * pieces / (512 * processors)).clamp(1, demand.share).ilog2();
        let mut size = if most < MIN_THREADS { 1 } else { pieces.div_ceil(share).next_power_of_two().min(most / side) };
        if interleaved {
            size = size.min(1 << (2048 * processors / rows).max(32 / side).ilog2());
        }
        let parts = if is_cut { pieces.div_ceil(size * share).min(size).min(4 * processors / groups) } else { 1 };
        // Starting a block takes the whole device about a nanosecond, so many short rows come in larger blocks.
        let threads =
            (2048 * size / expr.width()).min(rows * size / (4 * processors)).min(most).clamp(MIN_THREADS, 512);
        let count = ((1 << threads.ilog2()) / size).max(side);
        Teams { rows, size: size as u32, count: count as u32, side: side as u32, parts }
    }

    pub fn threads(&self) -> u32 {
        self.size * self.count
    }

    pub fn blocks(&self) -> usize {
        self.rows.div_ceil(self.count as usize) * self.parts
    }

    pub fn seat<'k>(&self, f: &Frame<'k>) -> Seat<'k> {
        let (thread, rows, parts) = (f.k.thread(), f.variable_size(self.rows), Divisor::new(f, self.parts));
        let team = thread / (self.size * self.side) * self.side + thread % self.side;
        let member = thread / self.side % self.size;
        let (group, part) = parts.split(f.k.block());
        let row = if self.count == 1 { group } else { group * self.count + team };
        Seat { row: row.min(rows - 1), live: row.lt(rows), member, part, parts: parts.size }
    }

    /// The fold of a value over the team's earlier members, and over all. The whole block must get here.
    pub fn scan<'k>(&self, op: ReduceOp, value: Number<'k>) -> [Number<'k>; 2] {
        value.scan(op, self.size, self.side)
    }

    pub fn reduce<'k>(&self, op: ReduceOp, value: Number<'k>) -> Number<'k> {
        self.scan(op, value)[1]
    }
}
