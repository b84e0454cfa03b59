//! Stores an expression. Threads take up to 16 bytes of the output at a time; rows that are reduced get a team.

use tilewright_graph::{Map, Result};

use super::loader::{Loader, Team, vector_width};
use super::{Recipe, Site, Sizes};

const THREADS: usize = 256;

pub fn build(site: &Site, map: &Map) -> Result<Recipe> {
    let expr = &map.expr;
    let vector = vector_width(expr, (16 / expr.dtype().size()).min(8));
    let (rows, pieces) = (expr.rows(), expr.width() / vector as usize);
    if !expr.reduces() {
        return site.kernel("map", site.block_of(THREADS), Sizes::Variable, |f| {
            let (k, loader, out) = (f.k, Loader::new(f, expr), f.output(0, expr.dtype()));
            let (piece, all) = (k.block() * k.threads() + k.thread(), f.variable_size(rows * pieces));
            let start = piece.min(all - 1) * vector;
            let (row, column) =
                if rows == 1 { (k.uint(0), start) } else { (start / loader.width(), start % loader.width()) };
            k.wait();
            out.store(start, &loader.row(row).at(column, vector), Some(piece.lt(all)));
            (rows * pieces).div_ceil(k.threads() as usize)
        });
    }

    // Many rows fill the device with small teams, which need fewer barriers.
    let share = if rows >= 4 * site.capabilities.processors as usize { 4 } else { 1 };
    let size = pieces.div_ceil(share).next_power_of_two().min(site.capabilities.max_threads as usize);
    site.kernel("reduce", site.block_of(size.max(128)), Sizes::Variable, |f| {
        let (k, loader, out) = (f.k, Loader::new(f, expr), f.output(0, expr.dtype()));
        let team = Team { size: size as u32, member: k.thread() % size as u32, vector };
        let (teams, all) = (k.threads() / team.size, f.variable_size(rows));
        let index = k.block() * teams + k.thread() / team.size;
        k.wait();
        let row = loader.row(index.min(all - 1)).reduced(team);
        if map.per_row {
            out.store(index, &row.at(k.uint(0), 1), Some(index.lt(all) & team.member.equals(0)));
        } else {
            loader.sweep(team, |column, live| {
                out.store(index * loader.width() + column, &row.at(column, vector), Some(index.lt(all) & live));
            });
        }
        rows.div_ceil(teams as usize)
    })
}
