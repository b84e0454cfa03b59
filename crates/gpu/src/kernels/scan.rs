//! Running folds. A thread folds a few neighbours, its team scans the threads' totals, and a carry passes from tile
//! to tile. Lines that are cut into parts take two launches: the first leaves each part's total.

use tilewright_graph::{Expr, ReduceOp, Result, Scan, View};
use tilewright_kernel::{Usage, Val};

use super::index::{permuted, permuted_view};
use super::loader::{Loader, Strides};
use super::map::store_width;
use super::number::{Accumulator, Elements, Number};
use super::teams::{ACCESS_COST, Demand, Teams};
use super::{Frame, Recipe, Site, Sizes};

/// The neighbours that a thread takes from each tile.
const RUN: u32 = 8;

struct Layout {
    op: ReduceOp,
    /// With the lines as its rows.
    expr: Expr,
    target: View,
    teams: Teams,
    vector: u32,
}

pub fn build(site: &Site, scan: &Scan) -> Result<Vec<Recipe>> {
    let order: &[usize] = if scan.expr.dims.len() == 3 { &[0, 2, 1] } else { &[0, 1] };
    let (expr, target) = (permuted(&scan.expr, order), permuted_view(&View::dense(&scan.expr.dims), order));
    let vector = if target.column_stride() == 1 { store_width(&expr, Some(&target)) } else { 1 };
    let side = if target.column_stride() == 1 { 8 } else { 32 };
    let teams = Teams::new(site, &expr, Demand { piece: RUN, share: 2, side, extra_cost: 3 * ACCESS_COST, words: 4 });
    let layout = Layout { op: scan.op, expr, target, teams, vector };
    let launch = |name, stores| site.kernel(name, teams.threads(), Sizes::Variable, |f| layout.launch(f, stores));
    (teams.parts > 1).then(|| launch("scan_totals", false)).into_iter().chain([launch("scan", true)]).collect()
}

impl Layout {
    /// Stores the running fold, or else only each part's total.
    fn launch<'k>(&self, f: &Frame<'k>, stores: bool) -> usize {
        let (k, op, teams, dtype) = (f.k, self.op, self.teams, self.expr.dtype());
        let (loader, seat, tile) = (Loader::new(f, &self.expr), teams.seat(f), teams.size * RUN);
        let (width, identity) = (loader.width(), Number::identity(k, op, dtype.computed()));
        let span = f.variable_size(self.expr.width().div_ceil(teams.parts).next_multiple_of(tile as usize));
        let totals = |usage| {
            let array = f.scratch(teams.rows * teams.parts * dtype.words(), usage);
            Elements { array, dtype: dtype.computed() }
        };
        k.wait();
        let (row, carry) = (loader.row(seat.row), Accumulator::new(identity));
        if stores && teams.parts > 1 {
            let is_earlier = seat.member.lt(seat.part);
            let total = totals(Usage::READ).load(seat.row * seat.parts + seat.member, 1, Some(is_earlier))[0];
            carry.set(teams.reduce(op, total.or_else(is_earlier, identity)));
        }
        let out = stores.then(|| (Elements::output(f, 0, dtype), Strides::new(f, &self.target)));
        k.repeat(seat.part * span, (seat.part * span + span).min(width), tile, |start| {
            let columns: Vec<Val<'k>> =
                (0..RUN).step_by(self.vector as usize).map(|i| start + seat.member * RUN + i).collect();
            let mut running: Vec<Number<'k>> = Vec::new();
            for &column in &columns {
                for value in row.numbers(column.min(width - self.vector), self.vector, &[]) {
                    let value = value.or_else(column.lt(width), identity);
                    running.push(running.last().map_or(value, |sum| sum.binary(op.join(), value)));
                }
            }
            let mut total = running[running.len() - 1];
            if let Some((out, target)) = &out {
                let before;
                [before, total] = teams.scan(op, total);
                let before = carry.get().binary(op.join(), before);
                for (&column, sums) in columns.iter().zip(running.chunks(self.vector as usize)) {
                    let values: Vec<_> = sums.iter().map(|&sum| before.binary(op.join(), sum).cast(dtype)).collect();
                    out.store(row.locate(target, column), &values, Some(seat.live & column.lt(width)));
                }
            }
            carry.set(carry.get().binary(op.join(), total));
        });
        if !stores {
            let (total, leads) = (teams.reduce(op, carry.get()), seat.live & seat.member.equals(0));
            totals(Usage::WRITE).store(seat.row * seat.parts + seat.part, &[total], Some(leads));
        }
        teams.blocks()
    }
}
