//! Products of tiles: by warpgroups where the copy engine brings the right operand, else by warps where the operands
//! have 16 bits, else by plain multiply-adds.

use rustc_hash::FxHashMap;
use tilewright_graph::DType;
use tilewright_kernel::ir::{Left, Matrix};
use tilewright_kernel::{Array, Val, Variable};

use super::Lowering;
use super::choices::Reason;
use super::flat::{Id, Kind, Product};
use super::layout::Layout;
use crate::kernels::number::Number;
use crate::kernels::tiles::fragment::values;
use crate::kernels::tiles::ring::GROUP;
use crate::kernels::tiles::staged::{self, Padded};

/// An operand, where its engine reads it.
pub enum Prepared<'k> {
    /// The index of its stream.
    Streamed(usize),
    /// By sixteen rows, then by sixteen depths.
    Fragments(Vec<[Val<'k>; 4]>),
    Padded(Padded<'k>),
    /// Rows of f32 with a gap of one after each.
    Floats(Array<'k>),
}

/// A matrix's layout with its registers in the order that tensor cores number them, sixteen rows after sixteen.
fn numbered(layout: &Layout, columns: u32) -> Layout {
    let first = [1, 8 * columns];
    let registers = first.iter().chain(layout.registers.iter().filter(|step| !first.contains(step))).copied().collect();
    Layout { registers, ..layout.clone() }
}

fn packed<'k>(dtype: DType, floats: &[Val<'k>]) -> Vec<Val<'k>> {
    floats.chunks(2).map(|pair| pair[0].pack(dtype, pair[1])).collect()
}

impl<'k> Lowering<'_, 'k> {
    /// Prepares those operands of these products that no loop further in changes.
    pub fn prepare(&mut self, products: &[Id]) {
        let mut stores: Vec<Box<dyn FnOnce() + 'k>> = Vec::new();
        for serves @ (id, which) in products.iter().flat_map(|&id| [(id, 0), (id, 1)]) {
            let (tile, k) = (&self.flat.tiles[id], self.f.k);
            let (Kind::Product(it), true) = (&tile.kind, tile.is_live) else { continue };
            let (operand, rows) = (tile.operands[which], [it.m, it.n][which]);
            if self.flat.tiles[operand].depth > self.depth || self.prepared.contains_key(&serves) {
                continue;
            }
            let is_in_registers =
                self.choices.reason(operand) == Some(Reason::Fragments) || self.choices.mapped(id)[1].is_some();
            let prepared = match (self.await_stream(serves), it.narrow) {
                (Some(stream), _) => Prepared::Streamed(stream),
                (_, Some(dtype)) if which == 0 && is_in_registers => {
                    let layout = self.choices.fragments([rows, it.k], [self.choices.warps(id, it)[0], 1]);
                    Prepared::Fragments(
                        packed(dtype, &self.words(operand, &numbered(&layout, it.k))).as_chunks().0.into(),
                    )
                }
                (_, Some(dtype)) => {
                    let home = self.choices.home(operand);
                    let is_transposed = self.choices.reason(operand) == Some(Reason::Memory) && home.threads[0] >= it.k;
                    let [unit, len] = if is_transposed { [it.k, rows] } else { [1, it.k] };
                    let dims = [rows as usize, it.k as usize];
                    let layout = Layout::in_whole_runs(rows * it.k, self.choices.block, [unit, len, 8]);
                    let (layout, padded) = (layout.as_runs(unit, 8).0, Padded::new(k, [rows, it.k], is_transposed, 1));
                    let (words, is_owner) = (packed(dtype, &self.words(operand, &layout)), layout.is_owner(k));
                    let axes = if is_transposed { [1, 0] } else { [0, 1] };
                    let [lines, along] = axes.map(|axis| layout.along(&dims, axis).positions(k));
                    stores.push(Box::new(move || {
                        for (i, words) in (0..).step_by(8).zip(words.chunks(4)) {
                            padded.store(0, [lines[i], along[i]], words, is_owner);
                        }
                    }));
                    Prepared::Padded(padded)
                }
                (_, None) => {
                    let (layout, lines) = (self.choices.home(operand), it.batch * rows);
                    let (array, floats) = (k.shared(DType::F32, lines * (it.k + 1)), self.words(operand, &layout));
                    let positions =
                        layout.strided(&[lines as usize, it.k as usize], &[it.k as usize + 1, 1]).positions(k);
                    stores.push(Box::new(move || {
                        positions
                            .iter()
                            .zip(floats)
                            .for_each(|(&at, x)| array.store(at, &[x], Some(layout.is_owner(k))));
                    }));
                    Prepared::Floats(array)
                }
            };
            self.prepared.insert(serves, prepared);
        }
        if !stores.is_empty() {
            // Every load is under way before the wait for the round before to end.
            if self.depth > 0 {
                self.f.k.barrier();
            }
            stores.into_iter().for_each(|store| store());
            self.f.k.barrier();
        }
    }

    /// A product's values in its layout.
    pub fn product(&mut self, id: Id, it: &Product) -> Vec<Number<'k>> {
        let (k, home) = (self.f.k, self.choices.home(id));
        let layout = if it.narrow.is_some() { numbered(&home, it.n) } else { home.clone() };
        let first = self.flat.tiles[id].operands.get(2).map(|&first| self.words(first, &layout));
        let zeros = || self.f.zeros(1 << layout.registers.len());
        let sums = first.map_or_else(zeros, |first| first.into_iter().map(|sum| k.variable(sum)).collect());
        self.prepare(&[id]);
        match (&self.prepared[&(id, 0)], &self.prepared[&(id, 1)], it.narrow) {
            (Prepared::Floats(a), Prepared::Floats(b), _) => self.by_threads(it, [*a, *b], &layout, &sums),
            (a, Prepared::Padded(b), Some(dtype)) => {
                self.by_warps(it, dtype, (a, b), self.choices.warps(id, it), &sums)
            }
            (a, &Prepared::Streamed(b), Some(dtype)) => self.by_groups(it, dtype, (a, b), &sums),
            _ => unreachable!("a product's operands are prepared for one engine"),
        }
        layout.pick(&values(&sums), &home).into_iter().map(Number::Word).collect()
    }

    fn by_threads(&self, it: &Product, operands: [Array<'k>; 2], layout: &Layout, sums: &[Variable<'k>]) {
        let (k, dims, pitch) = (self.f.k, [it.batch, it.m, it.n].map(|size| size as usize), it.k as usize + 1);
        let lines =
            [[dims[1] * pitch, pitch, 0], [dims[2] * pitch, 0, pitch]].map(|strides| layout.strided(&dims, &strides));
        let (starts, lines, step) =
            (lines.each_ref().map(|it| it.start(k)), lines.map(|it| it.elements()), it.k.min(4));
        k.repeat(0, it.k, step, |depth| {
            let (mut loaded, mut totals) = (FxHashMap::default(), values(sums));
            for (more, i) in (0..step).flat_map(|more| (0..sums.len()).map(move |i| (more, i))) {
                let [a, b] = [0, 1].map(|which| {
                    let at = lines[which][i] + more;
                    *loaded.entry((which, at)).or_insert_with(|| operands[which].get(starts[which] + depth + at))
                });
                totals[i] = a.mul_add(b, totals[i]);
            }
            sums.iter().zip(totals).for_each(|(sum, total)| sum.set(total));
        });
    }

    fn by_warps(
        &self,
        it: &Product,
        dtype: DType,
        (a, b): (&Prepared<'k>, &Padded<'k>),
        [down, across]: [u32; 2],
        sums: &[Variable<'k>],
    ) {
        let (warp, width) = (self.f.k.thread() / 32, it.n / across);
        let (row, column) = (warp % down * 16, warp / down % across * width);
        for depth in (0..it.k).step_by(16) {
            let b: Vec<_> = (0..width).step_by(16).map(|more| b.fragments(column + more, depth)).collect();
            for (i, sums) in (0u32..).zip(sums.chunks(width as usize / 2)) {
                let a = match a {
                    Prepared::Fragments(words) => vec![words[((i * it.k + depth) / 16) as usize]],
                    Prepared::Padded(a) => a.fragments(row + 16 * down * i, depth),
                    _ => unreachable!("warps read fragments"),
                };
                sums.chunks(8).zip(&b).for_each(|(sums, b)| staged::multiply(self.f, dtype, sums, &a, b));
            }
        }
    }

    fn by_groups(&self, it: &Product, dtype: DType, (a, b): (&Prepared<'k>, usize), sums: &[Variable<'k>]) {
        let k = self.f.k;
        let tile = |stream: usize, group: Val<'k>, depth| {
            let stream = &self.streams[stream];
            stream.panels.at(stream.stage.as_ref().expect("it was waited for"), 0, group, depth)
        };
        k.matrix(Matrix::GroupFence);
        for (i, sums) in (0u32..).zip(sums.chunks(it.n as usize / 2)) {
            for depth in (0..it.k).step_by(16) {
                let left = match a {
                    Prepared::Fragments(words) => Left::fragment(words[((i * it.k + depth) / 16) as usize]),
                    Prepared::Streamed(a) => Left::Tile(tile(*a, k.thread() / GROUP + i * k.threads() / GROUP, depth)),
                    _ => unreachable!("warpgroups read registers and streams"),
                };
                k.group_multiply(dtype, sums, left, tile(b, k.uint(0), depth), self.f.always());
            }
        }
        k.matrix(Matrix::GroupCommit);
        k.matrix(Matrix::GroupWait(0));
    }
}
