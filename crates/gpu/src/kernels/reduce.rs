//! Stores an expression that reduces rows.
//!
//! A team keeps its row in registers between passes, if it fits. Where rows are cut into parts, a launch leaves each
//! part's reductions in scratch and every block of the next joins them. A softmax's sum and an argmax's position do not
//! wait a launch for their maximum: they use the part's own, and are corrected when they are joined.

use tilewright_graph::{BinaryOp, Expr, ReduceOp, Result, TermId, TermOp, UnaryOp, View};
use tilewright_kernel::{Usage, Val};

use super::loader::{Loader, Row, Strides, reductions};
use super::map::store_width;
use super::number::{Elements, Number};
use super::teams::{ACCESS_COST, Demand, Seat, Teams};
use super::{Frame, Recipe, Site, Sizes};

/// The numbers of rounds that are unrolled. They are few, so that many widths share a kernel.
const ROUNDS: [usize; 6] = [1, 2, 3, 4, 6, 8];

struct Reduction {
    id: TermId,
    op: ReduceOp,
    argument: TermId,
    /// The launch that computes it, and its first word in a part's record.
    stage: usize,
    word: u32,
    /// The earlier reduction whose partial result it is computed against.
    base: Option<usize>,
}

struct Layout<'a> {
    expr: &'a Expr,
    target: Option<&'a View>,
    teams: Teams,
    vector: u32,
    /// Rounds in each turn of the loop over a long row.
    depth: usize,
    reductions: Vec<Reduction>,
    /// The words in a part's record.
    words: usize,
}

/// Stores every column where `target` says, or without one a value per row.
pub fn build(site: &Site, expr: &Expr, target: Option<&View>) -> Result<Vec<Recipe>> {
    let vector = store_width(expr, target);
    let words = reductions(expr).map(|(id, ..)| expr.terms[id].dtype.words()).sum();
    let (depth, extra_cost) = (if vector >= 4 { 4 } else { 8 }, target.map_or(0, |_| ACCESS_COST));
    let side = target.map_or(32, |_| if vector < 4 && expr.width() <= 256 { 4 } else { 8 });
    let teams = Teams::new(site, expr, Demand { piece: vector, share: depth, side, extra_cost, words });
    let layout = Layout { expr, target, teams, vector, depth, reductions: staged(expr, teams.parts > 1), words };
    if teams.parts == 1 {
        return Ok(vec![site.kernel("reduce", teams.threads(), Sizes::Variable, |f| layout.launch(f, 0, true))?]);
    }
    let last = layout.reductions.iter().map(|reduction| reduction.stage + 1).max().unwrap_or(0);
    let launch = |stage| {
        let name = if stage == last { "reduce_join" } else { "reduce_parts" };
        site.kernel(name, teams.threads(), Sizes::Variable, |f| layout.launch(f, stage, stage == last))
    };
    (0..=last).map(launch).collect()
}

fn staged(expr: &Expr, is_cut: bool) -> Vec<Reduction> {
    // For each term, the first launch that can compute it.
    let (mut ready, mut all, mut word) = (Vec::<usize>::new(), Vec::<Reduction>::new(), 0);
    for (id, term) in expr.terms.iter().enumerate() {
        let mut stage = term.op.arguments().map(|argument| ready[argument]).max().unwrap_or(0);
        if let TermOp::RowReduce(op, argument) = term.op {
            let base = all.iter().position(|earlier| is_correctable(expr, op, argument, earlier));
            stage = base.map_or(stage, |base| all[base].stage);
            all.push(Reduction { id, op, argument, stage, word, base });
            (stage, word) = (stage + usize::from(is_cut), word + term.dtype.words() as u32);
        }
        ready.push(stage);
    }
    all
}

/// Whether this is the sum of `exp(x - base)` for a maximum, or the first position at which x is an extreme or NaN.
fn is_correctable(expr: &Expr, op: ReduceOp, argument: TermId, base: &Reduction) -> bool {
    use BinaryOp::{Eq, Or, Sub, Xor};
    let (x, term) = (base.argument, |id: TermId| &expr.terms[id].op);
    let is_nan = |id| match *term(id) {
        TermOp::Binary(Xor, a, b) => *term(a) == TermOp::Binary(Eq, x, x) && *term(b) == TermOp::Const(1),
        _ => false,
    };
    let is_extreme = |id| *term(id) == TermOp::Binary(Eq, x, base.id);
    match (op, base.op, term(argument)) {
        (ReduceOp::Sum, ReduceOp::Max, &TermOp::Unary(UnaryOp::Exp, a)) => *term(a) == TermOp::Binary(Sub, x, base.id),
        (ReduceOp::Min, ReduceOp::Max | ReduceOp::Min, &TermOp::Select(found, column, nowhere)) => {
            let is_found =
                is_extreme(found) || matches!(*term(found), TermOp::Binary(Or, a, b) if is_extreme(a) && is_nan(b));
            is_found && matches!(term(column), TermOp::Index(_)) && *term(nowhere) == TermOp::Const(u32::MAX.into())
        }
        _ => false,
    }
}

/// A part's result against its `own` base, as it would have been against the `whole` row's.
fn corrected<'k>(op: ReduceOp, partial: Val<'k>, own: Number<'k>, whole: Number<'k>) -> Val<'k> {
    if op == ReduceOp::Sum {
        // A part that holds only minus infinity has summed NaN.
        let (own, whole) = (own.word(), whole.word());
        own.equals(f32::NEG_INFINITY).select(1.0, partial) * (own - whole).unary(UnaryOp::Exp)
    } else {
        let equals = |other| own.binary(BinaryOp::Eq, other).word();
        (equals(whole) | !equals(own)).select(partial, u32::MAX)
    }
}

impl Layout<'_> {
    fn launch<'k>(&self, f: &Frame<'k>, stage: usize, is_last: bool) -> usize {
        let only_joins = stage > 0 && is_last && self.target.is_none();
        let teams = Teams { parts: if only_joins { 1 } else { self.teams.parts }, ..self.teams };
        let (k, loader, seat) = (f.k, Loader::new(f, self.expr), teams.seat(f));
        let leads = seat.live & seat.member.equals(0);
        let records = (self.teams.parts > 1).then(|| {
            let len = teams.rows * self.teams.parts * self.words;
            f.scratch(len, if is_last { Usage::READ } else { Usage::WRITE })
        });
        let parts = f.size(self.teams.parts);
        let record = |part: Val<'k>| (seat.row * parts + part) * self.words as u32;
        let walk = Walk::new(self, f, &loader, &seat);
        k.wait();
        let mut row = loader.row(seat.row);
        if let Some(records) = records.filter(|_| stage > 0) {
            if walk.is_unrolled {
                walk.each(|column, _| row.preload(column, self.vector));
            }
            let (mine, is_part) = (record(seat.member.min(parts - 1)), seat.member.lt(parts));
            self.join(&mut row, stage, is_part, |word| records.get(mine + word));
        }
        for reduction in self.reductions.iter().filter(|reduction| reduction.stage == stage) {
            let partial = row.partial(reduction.op, reduction.argument, self.vector, |visit| walk.each(visit));
            let value = teams.reduce(reduction.op, partial);
            row.set_reduction(reduction.id, value);
            for (records, (word, value)) in records.iter().cycle().zip((reduction.word..).zip(value.words())) {
                records.store(record(seat.part) + word, &[value], Some(leads));
            }
        }
        if is_last {
            let out = Elements::output(f, 0, self.expr.dtype());
            match self.target.map(|view| Strides::new(f, view)) {
                None => out.store(seat.row, &row.numbers(k.uint(0), 1, &[]), Some(leads)),
                Some(target) => walk.in_turns(|rounds| {
                    // No load can pass a store, so all come first.
                    let values: Vec<_> = rounds.iter().map(|round| row.numbers(round.0, self.vector, &[])).collect();
                    for (&(column, live), values) in rounds.iter().zip(values) {
                        out.store(row.locate(&target, column), &values, Some(seat.live & live));
                    }
                }),
            }
        }
        teams.blocks()
    }

    /// Joins what earlier launches left, given the words of this member's part.
    fn join<'k>(&self, row: &mut Row<'_, 'k>, stage: usize, is_part: Val<'k>, read: impl Fn(u32) -> Val<'k>) {
        let earlier = || self.reductions.iter().enumerate().filter(|(_, reduction)| reduction.stage < stage);
        let (mut own, mut whole) = (vec![None; self.reductions.len()], vec![None; self.reductions.len()]);
        for (index, reduction) in earlier() {
            let dtype = self.expr.terms[reduction.id].dtype;
            let words: Vec<_> = (reduction.word..).take(dtype.words()).map(&read).collect();
            own[index] = Some(Number::of(dtype, &words));
        }
        for (index, &Reduction { id, op, base, .. }) in earlier() {
            let mut partial = own[index].expect("it has been read");
            if let Some((own, whole)) = base.and_then(|base| own[base].zip(whole[base])) {
                partial = Number::Word(corrected(op, partial.word(), own, whole));
            }
            let identity = Number::identity(is_part.builder(), op, partial.dtype());
            row.set_reduction(id, *whole[index].insert(self.teams.reduce(op, partial.or_else(is_part, identity))));
        }
    }
}

/// The columns that one thread visits. Past the end of the row it gets the last ones again, not live.
struct Walk<'k> {
    first: Val<'k>,
    step: Val<'k>,
    width: Val<'k>,
    vector: u32,
    rounds: u32,
    is_unrolled: bool,
}

impl<'k> Walk<'k> {
    fn new(layout: &Layout, f: &Frame<'k>, loader: &Loader<'_, 'k>, seat: &Seat<'k>) -> Self {
        let (Teams { size, parts, .. }, vector) = (layout.teams, layout.vector);
        let needed = layout.expr.width().div_ceil(parts * (size * vector) as usize);
        let unrolled = ROUNDS.into_iter().find(|&rounds| rounds >= needed && rounds * vector as usize <= 32);
        Walk {
            first: (seat.part * size + seat.member) * vector,
            step: f.size(parts) * (size * vector),
            width: loader.width(),
            vector,
            rounds: unrolled.unwrap_or(layout.depth) as u32,
            is_unrolled: unrolled.is_some(),
        }
    }

    /// Visits several rounds at a time, each as its first column and whether it is live.
    fn in_turns(&self, mut visit: impl FnMut(&[(Val<'k>, Val<'k>)])) {
        let mut turn = |start: Val<'k>| {
            let columns = (0..self.rounds).map(|round| start + self.step * round);
            visit(&columns.map(|at| (at.min(self.width - self.vector), at.lt(self.width))).collect::<Vec<_>>());
        };
        if self.is_unrolled {
            turn(self.first);
        } else {
            self.first.builder().repeat(self.first, self.width, self.step * self.rounds, turn);
        }
    }

    fn each(&self, mut visit: impl FnMut(Val<'k>, Val<'k>)) {
        self.in_turns(|rounds| rounds.iter().for_each(|&(column, live)| visit(column, live)));
    }
}
