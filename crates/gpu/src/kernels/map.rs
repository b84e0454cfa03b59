//! Stores elementwise expressions, whole or as the parts of an output.
//!
//! A thread takes up to 16 bytes of the output at a time, and where odd sizes allow only less, several such pieces.
//! Where a load is transposed, a block takes a patch instead of a stretch, so that reads and writes both fill sectors.

use tilewright_graph::{Expr, Map, Part, Result, View};
use tilewright_kernel::Val;

use super::index::{Divisor, transposed_axis};
use super::loader::{Loader, Strides, vector_width};
use super::number::Elements;
use super::{Frame, Recipe, Site, Sizes, reduce};

const THREADS: u32 = 256;
/// The parts that share a launch.
const MAX_PARTS: usize = 4;
/// A patch's extent along the axis that is dense in the input.
const PATCH_ROWS: u32 = 32;

/// A row, a column, and whether they are this thread's to store.
type Piece<'k> = (Val<'k>, Val<'k>, Val<'k>);

pub fn build(site: &Site, map: &Map) -> Result<Vec<Recipe>> {
    if map.per_row {
        return reduce::build(site, &map.expr, None);
    }
    assemble(site, &[Part { expr: map.expr.clone(), target: View::dense(&map.expr.dims) }])
}

pub fn assemble(site: &Site, parts: &[Part]) -> Result<Vec<Recipe>> {
    let (reducing, plain): (Vec<_>, Vec<_>) = parts.iter().partition(|part| part.expr.reduces());
    let mut recipes = Vec::new();
    for parts in plain.chunks(MAX_PARTS) {
        recipes.push(site.kernel("map", THREADS, Sizes::Variable, |f| {
            if let [part] = parts {
                return store(f, part, f.k.block());
            }
            // Each part takes a range of blocks.
            parts.iter().fold(0, |first, part| {
                let (block, blocks) = (f.k.block() - f.variable_size(first), Shape::of(f.site, part).blocks());
                f.k.when(block.lt(f.variable_size(blocks)), || _ = store(f, part, block));
                first + blocks
            })
        })?);
    }
    for part in reducing {
        recipes.extend(reduce::build(site, &part.expr, Some(&part.target))?);
    }
    Ok(recipes)
}

/// The most columns that a thread can compute and store at once.
pub fn store_width(expr: &Expr, target: Option<&View>) -> u32 {
    let size = match target {
        Some(_) => expr.dtype().size(),
        // Nothing wide is stored, so the loads decide.
        None if transposed_axis(expr).is_some() => 16,
        None => expr.terms.iter().filter(|term| term.op.view().is_some()).map(|t| t.dtype.size()).min().unwrap_or(4),
    };
    let mut vector = vector_width(expr, (16 / size).min(8));
    while target.is_some_and(|view| !view.rows_align_to(vector as usize)) {
        vector /= 2;
    }
    vector
}

/// How a part is spread over blocks.
struct Shape<'a> {
    expr: &'a Expr,
    vector: u32,
    /// Pieces for each thread.
    rounds: u32,
    /// For patches, the axis along which they reach down.
    axis: Option<usize>,
}

impl<'a> Shape<'a> {
    fn of(site: &Site, Part { expr, target }: &'a Part) -> Self {
        let vector = store_width(expr, Some(target));
        let axis = transposed_axis(expr).filter(|&axis| expr.dims[axis] >= 16 && expr.width() >= 16);
        let per_processor = expr.rows() * expr.width() / (vector * site.capabilities.processors) as usize;
        Shape { expr, vector, rounds: if vector < 4 && per_processor >= 1024 { 4 } else { 1 }, axis }
    }

    fn pieces(&self) -> usize {
        self.expr.rows() * self.expr.width() / self.vector as usize
    }

    /// The patches down the axis, and across the row.
    fn patches(&self, axis: usize) -> [usize; 2] {
        let columns = THREADS / PATCH_ROWS * self.vector * self.rounds;
        [self.expr.dims[axis].div_ceil(PATCH_ROWS as usize), self.expr.width().div_ceil(columns as usize)]
    }

    fn blocks(&self) -> usize {
        match self.axis {
            Some(axis) => self.expr.rows() / self.expr.dims[axis] * self.patches(axis).iter().product::<usize>(),
            None => self.pieces().div_ceil((THREADS * self.rounds) as usize),
        }
    }

    fn stretch<'k>(&self, f: &Frame<'k>, block: Val<'k>) -> Vec<Piece<'k>> {
        let (all, width) = (f.variable_size(self.pieces()), Divisor::new(f, self.expr.width()));
        let piece = |round| {
            let piece = (block * self.rounds + round) * THREADS + f.k.thread();
            let start = piece.min(all - 1) * self.vector;
            let (row, column) = if self.expr.rows() == 1 { (f.k.uint(0), start) } else { width.split(start) };
            (row, column, piece.lt(all))
        };
        (0..self.rounds).map(piece).collect()
    }

    fn patch<'k>(&self, f: &Frame<'k>, block: Val<'k>, axis: usize) -> Vec<Piece<'k>> {
        let (thread, height, width) = (f.k.thread(), f.size(self.expr.dims[axis]), f.size(self.expr.width()));
        let [down, across] = self.patches(axis).map(|count| Divisor::new(f, count));
        let between = Divisor::new(f, self.expr.outer_dims()[axis + 1..].iter().product());
        let (block, patch_column) = across.split(block);
        let (block, patch_row) = down.split(block);
        let (before, after) = between.split(block);
        // Thirty-two threads cover 8 rows of 4 pieces, or 4 rows of 8 narrow ones.
        let (lanes, side) = (THREADS / PATCH_ROWS, if self.vector >= 4 { 4 } else { 8 });
        let along = patch_row * PATCH_ROWS + thread / side % PATCH_ROWS;
        let lane = thread / (side * PATCH_ROWS) * side + thread % side;
        let row = (before * height + along.min(height - 1)) * between.size + after;
        let piece = |round| {
            let column = ((patch_column * self.rounds + round) * lanes + lane) * self.vector;
            (row, column.min(width - self.vector), along.lt(height) & column.lt(width))
        };
        (0..self.rounds).map(piece).collect()
    }
}

/// Stores one block's share of a part, and returns the number of blocks.
fn store<'k>(f: &Frame<'k>, part: &Part, block: Val<'k>) -> usize {
    let (shape, loader) = (Shape::of(f.site, part), Loader::new(f, &part.expr));
    let (out, target) = (Elements::output(f, 0, part.expr.dtype()), Strides::new(f, &part.target));
    let pieces = shape.axis.map_or_else(|| shape.stretch(f, block), |axis| shape.patch(f, block, axis));
    f.k.wait();
    // No load can pass a store, so all come first.
    let computed = pieces.into_iter().map(|(row, column, live)| {
        let row = loader.row(row);
        (row.locate(&target, column), row.numbers(column, shape.vector, &[]), live)
    });
    for (at, values, live) in computed.collect::<Vec<_>>() {
        out.store(at, &values, Some(live));
    }
    shape.blocks()
}
