//! Sums over quantised weights, which are read as they are held.
//!
//! The left operand is rounded to bytes, a slab at a time: by each task for itself if it has few rows, and else once, in
//! a phase of its own. As in [`super::panels`], a run of its depth then meets each panel, tile after tile.

#[cfg(target_arch = "x86_64")]
mod many;
mod tile;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use tilewright_graph::packed::{PANEL, Packing, SLAB};
use tilewright_graph::{Choice, Matmul};

use self::tile::Slab;
use super::{Blocking, Method, Sums};
use crate::isa::{Isa, dispatch};
use crate::kernels::micro::Out;
use crate::kernels::program::{Program, Tile};
use crate::kernels::{Io, carve, carved, pieces};

const MAX_BLOCK_ROWS: usize = 192;
/// A multiple of the rows in every kernel's tiles.
const TILES: usize = 12;
const STRIP: usize = 256;
/// The depths of a panel that stay in L1 while many rows pass, a multiple of every record's.
const RUN: usize = 768;
/// The values that one task rounds.
const SHARE: usize = 32 << 10;

pub struct Packed {
    a: Program,
    matrices: Vec<Matrix>,
    m: usize,
    /// The rows of each task that rounds the left operand into shared memory, if there are such tasks.
    share: Option<usize>,
    isa: Isa,
}

struct Matrix {
    input: usize,
    choice: Option<Choice>,
    packing: Packing,
}

impl Packed {
    pub fn new(matmul: &Matmul, isa: Isa) -> Self {
        let matrices = matmul
            .branches
            .iter()
            .flat_map(|branch| branch.packed())
            .map(|(input, choice, packing)| Matrix { input, choice, packing });
        let (m, a) = (matmul.m(), Program::tiled(&matmul.a, false, isa));
        let share = (m > Matmul::MAX_FUSED_ROWS).then(|| SHARE.div_ceil(matmul.a.width()));
        Packed { a, matrices: matrices.collect(), m, share, isa }
    }

    fn slabs(&self) -> usize {
        self.a.expr.width() / SLAB
    }

    fn own_words(&self) -> usize {
        if self.share.is_some() { 0 } else { self.m * self.slabs() * size_of::<Slab>() / 4 }
    }

    fn round(&self, rows: Range<usize>, io: &Io, out: &mut [Slab], scratch: &mut [u32]) {
        for tile in self.a.tiles(Tile { rows: rows.clone(), columns: 0..self.a.expr.width() }) {
            let (words, pitch) = self.a.lines(&io.inputs, &tile, scratch);
            dispatch!(self.isa, simd => {
                for (line, row) in tile.rows.clone().enumerate() {
                    let values: &[f32] = cast_slice(&words[line * pitch..][..tile.columns.len()]);
                    let out = &mut out[(row - rows.start) * self.slabs() + tile.columns.start / SLAB..];
                    for (slab, values) in out.iter_mut().zip(values.as_chunks().0) {
                        slab.round(simd, values);
                    }
                }
            });
        }
    }
}

impl Method for Packed {
    fn blocking(&self) -> Blocking {
        let rows = self.m.div_ceil(self.m.div_ceil(MAX_BLOCK_ROWS)).next_multiple_of(TILES);
        Blocking { rows, strip: STRIP, granule: PANEL }
    }

    fn scratch_words(&self) -> usize {
        let words = carved(self.own_words()) + self.a.scratch_words();
        #[cfg(target_arch = "x86_64")]
        let words = words.max(many::Many::SCRATCH_WORDS);
        words
    }

    fn preparations(&self) -> usize {
        self.share.map_or(0, |rows| self.a.expr.rows().div_ceil(rows))
    }

    fn prepare(&self, task: usize, io: &Io, scratch: &mut [u32]) {
        let share = self.share.unwrap_or(0);
        let rows = task * share..self.a.expr.rows().min((task + 1) * share);
        // SAFETY: each row is rounded by one task.
        let out = unsafe { io.shared.get_mut(rows.start * self.slabs(), rows.len() * self.slabs()) };
        self.round(rows, io, out, scratch);
    }

    fn shared_bytes(&self) -> usize {
        self.share.map_or(0, |_| self.a.expr.rows() * self.slabs() * size_of::<Slab>())
    }

    fn sum(
        &self,
        matrix: usize,
        Sums { tile, values, pitch, .. }: Sums,
        is_staged: bool,
        io: &Io,
        mut rest: &mut [u32],
    ) {
        let (Matrix { input, choice, packing }, slabs) = (&self.matrices[matrix], self.slabs());
        let own: &mut [u32] = carve(&mut rest, self.own_words());
        let a: &[Slab] = if self.share.is_some() {
            io.shared.get(tile.rows.start * slabs, tile.rows.len() * slabs)
        } else {
            if !is_staged {
                self.round(tile.rows.clone(), io, cast_slice_mut(own), rest);
            }
            cast_slice(own)
        };
        let chosen =
            choice.map_or(0, |choice| io.inputs[choice.input].get::<u32>(tile.rows.start / self.m, 1)[0] as usize);
        if choice.is_some_and(|choice| chosen >= choice.count) {
            return values.fill(0.0);
        }
        let (layout, most, size) = (packing.layout, tile::max_rows(self.isa.lanes()), packing.panel_bytes());
        let words: &[u8] = io.inputs[*input].get(4 * chosen * packing.words(), 4 * packing.words());
        let records = |column: usize, depths: &Range<usize>| {
            let [start, end] = [depths.start, depths.end].map(|depth| depth / layout.span() * layout.record_bytes());
            &words[column / PANEL * size..][start..end]
        };
        #[cfg(target_arch = "x86_64")]
        if let Some(many) = many::Many::new(self.isa, layout, tile.rows.len()) {
            for depths in pieces(0..packing.depth, many.run()) {
                many.stage((&a[depths.start / SLAB..], slabs), depths.len() / SLAB, rest);
                for column in tile.columns.clone().step_by(many::COLUMNS) {
                    let out = Out { sums: &mut values[column - tile.columns.start..], pitch, adds: depths.start > 0 };
                    many.multiply(
                        (&a[depths.start / SLAB..], slabs),
                        (records(column, &depths), column % PANEL),
                        out,
                        rest,
                    );
                }
            }
            return;
        }
        for depths in pieces(0..packing.depth, if self.m <= most { packing.depth } else { RUN }) {
            for column in tile.columns.clone().step_by(PANEL) {
                let records = records(column, &depths);
                for rows in pieces(0..tile.rows.len(), most) {
                    let sums = &mut values[rows.start * pitch + column - tile.columns.start..];
                    let a = &a[rows.start * slabs + depths.start / SLAB..rows.end * slabs];
                    let job = tile::Job {
                        layout,
                        a,
                        pitch: slabs,
                        rows: rows.len(),
                        records,
                        streams: rows.start == 0,
                        has_dot: self.isa.has_dot(),
                    };
                    dispatch!(self.isa, simd => tile::multiply(simd, &job, Out { sums, pitch, adds: depths.start > 0 }));
                }
            }
        }
    }
}
