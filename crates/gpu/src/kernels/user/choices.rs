//! What is decided before any code is made: the block's size, each product's engine, and each tile's layout.

use tilewright_graph::View;
use tilewright_kernel::MatrixUnit;
use tilewright_kernel::ir::TileMap;

use super::arrays::Class;
use super::flat::{Flat, Id, Kind, Product, Space};
use super::layout::{Layout, steps};
use crate::kernels::Site;
use crate::kernels::tiles::ring::GROUP;

/// Why a tile has its layout. Where operands differ, the one that costs most to change decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Memory,
    Held,
    Fragments,
}

/// A product's operand that is a tile of an input, as it lies there.
#[derive(Clone)]
pub struct Plain {
    pub read: Id,
    pub input: usize,
    pub rows: u32,
    /// The input's axes: along lines, across them, and the others.
    pub order: Vec<usize>,
    pub is_transposed: bool,
}

pub struct Choices<'a> {
    flat: &'a Flat,
    classes: &'a [Class],
    matrix: MatrixUnit,
    pub block: u32,
    layouts: Vec<Option<(Reason, Layout)>>,
}

impl<'a> Choices<'a> {
    pub fn new(site: &Site, flat: &'a Flat, classes: &'a [Class]) -> Self {
        let products = || flat.products().map(|(_, it)| it);
        let largest = flat.tiles.iter().filter(|tile| tile.is_live).map(|tile| tile.count).max().unwrap_or(1);
        let wanted = match products().map(|it| it.batch * it.m * it.n).max() {
            Some(sums) if products().all(|it| it.narrow.is_none()) => (sums / 16).clamp(sums.min(GROUP), 2 * GROUP),
            Some(sums) if sums >= 128 * 128 && products().all(|it| it.m >= 128) => 2 * GROUP,
            Some(_) => GROUP,
            None => (largest / 16).max(largest.min(GROUP)),
        };
        let (block, matrix) = (site.block_of(wanted as usize), site.capabilities.matrix);
        let mut choices = Choices { flat, classes, matrix, block, layouts: vec![None; flat.tiles.len()] };
        // A carried tile takes the layout that its next value has without it.
        choices.propagate();
        for tile in Flat::loops(&flat.body).into_iter().flat_map(|it| &it.carried) {
            let (reason, layout) =
                choices.best([tile.next, tile.first]).unwrap_or((Reason::Held, choices.home(tile.next)));
            [tile.inside, tile.last]
                .into_iter()
                .for_each(|id| choices.layouts[id] = Some((reason.max(Reason::Held), layout.clone())));
        }
        choices.propagate();
        choices
    }

    /// The layout in which a tile is held, or is cheapest to have.
    pub fn home(&self, id: Id) -> Layout {
        self.layouts[id].as_ref().map_or_else(|| self.plain(self.flat.tiles[id].count), |(_, layout)| layout.clone())
    }

    pub fn reason(&self, id: Id) -> Option<Reason> {
        self.layouts[id].as_ref().map(|(reason, _)| *reason)
    }

    fn plain(&self, count: u32) -> Layout {
        Layout::in_runs(count, self.block, [1, count, 4])
    }

    fn best(&self, ids: impl IntoIterator<Item = Id>) -> Option<(Reason, Layout)> {
        ids.into_iter()
            .filter_map(|id| self.layouts[id].as_ref())
            .min_by_key(|(reason, _)| std::cmp::Reverse(*reason))
            .cloned()
    }

    fn propagate(&mut self) {
        for (id, tile) in self.flat.tiles.iter().enumerate() {
            let (count, operands) = (tile.count, &tile.operands);
            let layout = |threads: Vec<u32>| Layout::new(count, self.block, threads);
            self.layouts[id] = match &tile.kind {
                Kind::Carried => continue,
                Kind::Read(read, shape) if !read.is_indexed => {
                    Some((Reason::Memory, Layout::in_runs(count, self.block, self.classes[read.input].runs(shape))))
                }
                Kind::View(Space { dims, view }) => self.best([operands[0]]).and_then(|(reason, source)| {
                    let moved = Layout::new(count, 1, []).through(dims, view);
                    let back = |step: &u32| moved.registers.iter().position(|to| to == step).map_or(0, |bit| 1 << bit);
                    let is_one_to_one = moved.is_bitwise() && !moved.registers.contains(&0);
                    is_one_to_one.then(|| (reason, layout(source.threads.iter().map(back).collect())))
                }),
                Kind::Gather(..) => self.best([operands[1]]),
                Kind::Reduce(_, width) => {
                    let threads = self.home(operands[0]).threads.iter().map(|step| step / width).collect();
                    Some((self.reason(operands[0]).max(Some(Reason::Held)).unwrap_or(Reason::Held), layout(threads)))
                }
                // A thread has neighbours along the scanned axis, and threads that follow it have the rest.
                &Kind::Scan(_, [n, inner]) => {
                    let own = (n * inner / self.block).clamp(1, n);
                    let threads = steps(1, inner).chain(steps(inner * own, inner * n)).chain(steps(inner * n, count));
                    Some((Reason::Held, layout(threads.collect())))
                }
                Kind::Concat(_) => Some((Reason::Held, self.plain(count))),
                Kind::Product(Product { n, narrow: None, .. }) => {
                    let near = (*n).min(16);
                    Some((
                        Reason::Held,
                        layout(steps(1, near).chain(steps(*n, count)).chain(steps(near, *n)).collect()),
                    ))
                }
                Kind::Product(it) => Some((Reason::Fragments, self.fragments([it.m, it.n], self.warps(id, it)))),
                _ => self.best(operands.iter().copied()),
            };
        }
    }

    /// The warps down a product's rows and across its columns. Any others repeat their work.
    pub fn warps(&self, id: Id, Product { m, n, .. }: &Product) -> [u32; 2] {
        let (warps, keeps_rows) = (self.block / 32, self.flat.products().count() > 1 || self.mapped(id)[1].is_some());
        // Whole rows suit what reduces them or multiplies them again. Alone, square shares load fewest fragments.
        let square = 1 << (warps * m / n).max(1).ilog2().div_ceil(2);
        let down = if keeps_rows { warps } else { square }.min(warps).min(m / 16);
        [down, (warps / down).min(n / 16)]
    }

    /// A matrix as tensor cores hold it. Warps take sixteen rows in turn, and equal shares of the columns.
    pub fn fragments(&self, [rows, columns]: [u32; 2], [down, across]: [u32; 2]) -> Layout {
        let lanes = [2, 4].into_iter().chain(steps(columns, 8 * columns));
        let warps = steps(16 * columns, 16 * columns * down).chain(steps(columns / across, columns));
        Layout::new(rows * columns, self.block, lanes.chain(warps))
    }

    /// The operands of a product that the copy engine brings. With the second, warpgroups multiply.
    pub fn mapped(&self, id: Id) -> [Option<Plain>; 2] {
        let tile = &self.flat.tiles[id];
        let Kind::Product(it @ Product { narrow: Some(_), .. }) = tile.kind else { return [None, None] };
        let fits = self.matrix == MatrixUnit::Warpgroup && self.block >= GROUP && it.m >= self.block / 2 && it.n <= 256;
        let is_mapped = |plain: &Plain| {
            let [len, lines] = if plain.is_transposed { [plain.rows, it.k] } else { [it.k, plain.rows] };
            self.classes[plain.input].is_mapped && len >= TileMap::LINE && lines <= 256
        };
        let [a, b] = self.plain_operands(id).map(|plain| plain.filter(|plain| fits && is_mapped(plain)));
        [a.filter(|_| b.is_some()), b]
    }

    /// The operands of any other product that threads can copy in earlier rounds of its loop.
    pub fn fetched(&self, id: Id) -> [Option<Plain>; 2] {
        let (depth, serves) =
            (self.flat.tiles[id].depth, self.matrix >= MatrixUnit::Warp && self.mapped(id)[1].is_none());
        let is_fetched = |plain: &Plain| {
            let read = &self.flat.tiles[plain.read];
            serves && depth > 0 && read.depth == depth && read.is_foreseen && self.classes[plain.input].run == 8
        };
        self.plain_operands(id).map(|plain| plain.filter(is_fetched))
    }

    fn plain_operands(&self, id: Id) -> [Option<Plain>; 2] {
        let tile = &self.flat.tiles[id];
        let Kind::Product(it) = &tile.kind else { return [None, None] };
        [self.operand(tile.operands[0], it.m, it), self.operand(tile.operands[1], it.n, it)]
    }

    fn operand(&self, mut id: Id, rows: u32, product: &Product) -> Option<Plain> {
        let (whole, depth) = (Layout::new(rows * product.k, 1, []), product.k as usize);
        let mut layout = whole.clone();
        while let Kind::View(Space { dims, view }) = &self.flat.tiles[id].kind {
            (layout, id) =
                (Some(layout.through(dims, view)).filter(Layout::is_bitwise)?, self.flat.tiles[id].operands[0]);
        }
        let Kind::Read(read, shape) = &self.flat.tiles[id].kind else { return None };
        let (long, mut order): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|&axis| shape[axis] > 1);
        let swapped = whole.through(&[rows as usize, depth], &View { offset: 0, strides: [1, rows as usize].into() });
        let [row_axis, depth_axis] = match long[..] {
            [first, second] if layout == whole => [first, second],
            [first, second] if layout == swapped => [second, first],
            _ => return None,
        };
        let contiguous = self.classes[read.input].contiguous;
        let is_transposed = contiguous == Some(row_axis);
        order.splice(..0, if is_transposed { [row_axis, depth_axis] } else { [depth_axis, row_axis] });
        let is_plain = !read.is_indexed && read.fill == 0 && Some(self.flat.tiles[id].dtype) == product.narrow;
        let is_shaped = [shape[row_axis], shape[depth_axis]] == [rows as usize, depth] && contiguous == Some(order[0]);
        (is_plain && is_shaped).then_some(Plain { read: id, input: read.input, rows, order, is_transposed })
    }
}
