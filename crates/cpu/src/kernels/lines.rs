//! Shares out `[outer, n, inner]` among tasks that each go along the middle axis in order.

use std::ops::Range;

use tilewright_graph::Expr;

use super::program::{Program, STRETCH, Tile};
use super::{part, pieces, tasks_for};
use crate::Isa;

/// Strips are cut no narrower than this to give threads work.
const MIN_STRIP: usize = 64;

/// A *strip* is some of the inner axis at one place on the outer axis.
#[derive(Clone, Copy)]
pub struct Lines {
    pub outer: usize,
    pub n: usize,
    pub inner: usize,
    /// The most columns in a strip.
    width: usize,
    pub tasks: usize,
}

impl Lines {
    /// For an expression over three axes, or over two if `inner` is 1.
    pub fn new(expr: &Expr, threads: usize) -> Lines {
        let tasks = tasks_for(expr, threads);
        Lines::of([expr.dims[0], expr.dims[1], expr.dims.get(2).copied().unwrap_or(1)], tasks, tasks.min(threads))
    }

    /// With at most this many tasks, and at least this many strips if the inner axis allows it.
    pub fn of([outer, n, inner]: [usize; 3], tasks: usize, strips: usize) -> Lines {
        let strips = strips.div_ceil(outer).min(inner / MIN_STRIP).max(inner.div_ceil(STRETCH));
        let width = inner.div_ceil(strips).next_multiple_of(16).min(inner);
        Lines { outer, n, inner, width, tasks: tasks.min(outer * inner.div_ceil(width)) }
    }

    pub fn strips(&self) -> usize {
        self.outer * self.inner.div_ceil(self.width)
    }

    /// A strip's place on the outer axis, and its columns.
    pub fn strip(&self, index: usize) -> (usize, Range<usize>) {
        let per_line = self.inner.div_ceil(self.width);
        let first = index % per_line * self.width;
        (index / per_line, first..self.inner.min(first + self.width))
    }

    /// A program for the tiles of [`Lines::tiles`].
    pub fn program(&self, expr: &Expr, isa: Isa) -> Program {
        Program::with_tile(expr, self.tile(), isa)
    }

    fn tile(&self) -> [usize; 2] {
        let (rows, columns) = if self.inner == 1 { (self.outer, self.n.min(STRETCH)) } else { (self.n, self.width) };
        [(STRETCH / columns).clamp(1, rows), columns]
    }

    /// A task's tiles, in order, each with the place of its first element on the outer and middle axes.
    pub fn tiles(&self, task: usize, mut visit: impl FnMut(&Tile, [usize; 2])) {
        let ([height, stretch], share) = (self.tile(), part(self.strips(), self.tasks, task));
        if self.inner == 1 {
            for rows in pieces(share, height) {
                for columns in pieces(0..self.n, stretch) {
                    visit(&Tile { rows: rows.clone(), columns: columns.clone() }, [rows.start, columns.start]);
                }
            }
            return;
        }
        for (outer, columns) in share.map(|index| self.strip(index)) {
            for rows in pieces(outer * self.n..(outer + 1) * self.n, height) {
                visit(&Tile { rows: rows.clone(), columns: columns.clone() }, [outer, rows.start - outer * self.n]);
            }
        }
    }
}
