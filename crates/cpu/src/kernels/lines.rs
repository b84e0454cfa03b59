//! Shares out `[outer, n, inner]` among tasks that each go along the middle axis in order.

use std::ops::Range;

use tilewright_graph::Expr;

use super::program::{Program, STRETCH, Tile};
use super::{part, tasks_for};
use crate::Isa;

/// Strips are cut no narrower than this to give threads work.
const MIN_STRIP: usize = 64;

/// A *strip* is some of the inner axis at one place on the outer axis.
pub struct Lines {
    pub outer: usize,
    pub n: usize,
    pub inner: usize,
    /// The most columns in a strip.
    pub strip: usize,
    pub tasks: usize,
}

impl Lines {
    /// For an expression over three axes, or over two if `inner` is 1.
    pub fn new(expr: &Expr, threads: usize) -> Lines {
        let (outer, n, inner) = (expr.dims[0], expr.dims[1], expr.dims.get(2).copied().unwrap_or(1));
        let tasks = tasks_for(expr, threads);
        let strips = tasks.min(threads).div_ceil(outer).min(inner / MIN_STRIP).max(inner.div_ceil(STRETCH));
        let strip = inner.div_ceil(strips).next_multiple_of(16).min(inner);
        Lines { outer, n, inner, strip, tasks: tasks.min(outer * inner.div_ceil(strip)) }
    }

    /// A program for the tiles of [`Lines::tiles`].
    pub fn program(&self, expr: &Expr, isa: Isa) -> Program {
        Program::with_tile(expr, self.tile(), isa)
    }

    fn tile(&self) -> [usize; 2] {
        let (rows, columns) = if self.inner == 1 { (self.outer, self.n.min(STRETCH)) } else { (self.n, self.strip) };
        [(STRETCH / columns).clamp(1, rows), columns]
    }

    /// A task's tiles, in order, each with the place of its first element on the outer and middle axes.
    pub fn tiles(&self, task: usize, mut visit: impl FnMut(&Tile, [usize; 2])) {
        let ([height, stretch], strips) = (self.tile(), self.inner.div_ceil(self.strip));
        let share = part(self.outer * strips, self.tasks, task);
        if self.inner == 1 {
            for rows in super::pieces(share, height) {
                for columns in super::pieces(0..self.n, stretch) {
                    visit(&Tile { rows: rows.clone(), columns: columns.clone() }, [rows.start, columns.start]);
                }
            }
            return;
        }
        for (outer, first) in share.map(|index| (index / strips, index % strips * self.strip)) {
            let columns: Range<usize> = first..self.inner.min(first + self.strip);
            for rows in super::pieces(outer * self.n..(outer + 1) * self.n, height) {
                visit(&Tile { rows: rows.clone(), columns: columns.clone() }, [outer, rows.start - outer * self.n]);
            }
        }
    }
}
