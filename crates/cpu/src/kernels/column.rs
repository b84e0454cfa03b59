//! A block of rows times one panel, tile after tile.
//!
//! The panel is taken in pieces that stay in L1. While the tiles go through one piece, each asks for its share of the
//! next, a cache line at a time: a burst of requests would stall the multiply-adds behind it.

use std::ops::Range;

use fearless_simd::prelude::*;
use tilewright_graph::DType;

use super::micro::{Bf16, CHUNK, F16, F32, Format, Integers, Out, READ_AHEAD, max_rows, multiply};
use super::pieces;
use super::streams::Streams;
use crate::isa::{Isa, dispatch};
use crate::memory::prefetch;

/// It also keeps sums of whole numbers within an i32.
const PIECE_BYTES: usize = 16 << 10;

/// A left operand in the micro-kernel's layout.
#[derive(Clone, Copy)]
pub struct Staged<'a> {
    pub values: &'a [f32],
    pub rows: usize,
    /// The padded depth of each row.
    pub depth: usize,
}

/// Some depths of a panel.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub words: &'a [u32],
    pub dtype: DType,
    pub first_depth: usize,
    /// How many of its columns count.
    pub columns: usize,
    /// The words from its start to that of the one that is multiplied next.
    pub to_next: usize,
}

/// The tiles of a block: each one's first row, and its padded height.
#[inline(always)]
pub fn tiles(rows: usize, lanes: usize) -> impl Iterator<Item = (usize, usize)> {
    let padded = |rows| [1, 2, 4, 6, 8].into_iter().find(|&tile| tile >= rows).unwrap_or(12);
    pieces(0..rows, max_rows(lanes)).map(move |tile| (tile.start, padded(tile.len())))
}

/// `later` is what the epilogue will touch for these sums.
pub fn column(isa: Isa, a: Staged, panel: Panel, out: Out, later: &Streams) {
    dispatch!(isa, simd => match panel.dtype {
        DType::BF16 => formatted::<_, Bf16>(simd, a, panel, out, later),
        DType::I16 if crate::isa::lanes(simd) >= 8 => formatted::<_, Integers<2>>(simd, a, panel, out, later),
        DType::I8 if crate::isa::lanes(simd) >= 8 => formatted::<_, Integers<4>>(simd, a, panel, out, later),
        DType::F16 => formatted::<_, F16>(simd, a, panel, out, later),
        _ => formatted::<_, F32>(simd, a, panel, out, later),
    })
}

/// Tiles of one height, and a piece of a panel.
struct Pass<'a> {
    a: Staged<'a>,
    rows: Range<usize>,
    piece: &'a [u32],
    first_depth: usize,
    /// The byte from the piece's start that is asked for next, and the step after each pair of depths.
    ahead: usize,
    step: usize,
    later: Option<&'a Streams<'a>>,
}

#[inline(always)]
fn formatted<S: Simd, F: Format>(simd: S, a: Staged, panel: Panel, mut out: Out, later: &Streams) {
    let (lanes, most) = (S::f32s::LEN, max_rows(S::f32s::LEN));
    let (chunk_words, count) = (CHUNK / F::PER_WORD * 2 * lanes, a.rows.div_ceil(most));
    let (chunks, pair_bytes) = (panel.words.len() / chunk_words, 4 * chunk_words * F::PER_WORD.max(2) / CHUNK);
    let each = if count == 1 && !F::IS_WHOLE {
        chunks
    } else {
        chunks.div_ceil((4 * panel.words.len()).div_ceil(PIECE_BYTES))
    };
    let whole = a.rows / most * most;
    for range in pieces(0..chunks, each) {
        let (start, is_last) = (range.start * chunk_words, range.end == chunks);
        let piece = &panel.words[start..range.end * chunk_words];
        let ahead = if count == 1 { READ_AHEAD } else { 4 * if is_last { panel.to_next - start } else { piece.len() } };
        let (first_depth, step) = (panel.first_depth + range.start * CHUNK, pair_bytes.div_ceil(count));
        let mut pass = Pass { a, rows: 0..whole, piece, first_depth, ahead, step, later: is_last.then_some(later) };
        for (rows, height) in [(0..whole, most)]
            .into_iter()
            .chain(tiles(a.rows - whole, lanes).map(|(_, height)| (whole..a.rows, height)))
        {
            pass.rows = rows;
            let is_tall = const { max_rows(S::f32s::LEN) > 6 };
            match height {
                _ if pass.rows.is_empty() => {}
                1 => sized::<S, F, 1, 2>(simd, &mut pass, &mut out),
                2 => sized::<S, F, 2, 2>(simd, &mut pass, &mut out),
                4 => sized::<S, F, 4, 2>(simd, &mut pass, &mut out),
                8 if is_tall => sized::<S, F, 8, 2>(simd, &mut pass, &mut out),
                12 if is_tall && F::PER_WORD == 1 && panel.columns <= lanes => {
                    sized::<S, F, 12, 1>(simd, &mut pass, &mut out)
                }
                12 if is_tall => sized::<S, F, 12, 2>(simd, &mut pass, &mut out),
                _ => sized::<S, F, 6, 2>(simd, &mut pass, &mut out),
            }
        }
        out.adds = true;
    }
}

/// A function of its own, so that it has all the registers. The sums of a vector that is not stored are never computed.
#[inline(never)]
fn sized<S: Simd, F: Format, const ROWS: usize, const VECTORS: usize>(simd: S, pass: &mut Pass, out: &mut Out) {
    simd.vectorize(
        #[inline(always)]
        || {
            let Pass { a, piece, first_depth, mut ahead, step, .. } = *pass;
            let lanes = S::f32s::LEN;
            let adds = out.adds;
            for first in pass.rows.clone().step_by(ROWS) {
                if let Some(later) = pass.later {
                    later.expect(first..first + ROWS, 0..VECTORS * lanes);
                }
                let sums = multiply::<S, F, ROWS, false>(
                    simd,
                    &a.values[first * a.depth + first_depth * ROWS..],
                    ROWS * CHUNK,
                    piece,
                    #[inline(always)]
                    || {
                        prefetch(piece, ahead, 16 * lanes / F::PER_WORD.min(2));
                        ahead += step;
                    },
                );
                let rows = &mut out.sums[first * out.pitch..][..(ROWS - 1) * out.pitch + VECTORS * lanes];
                for (row, sums) in sums.iter().enumerate() {
                    for (i, &sum) in sums[..VECTORS].iter().enumerate() {
                        let sum = if F::IS_WHOLE { sum.bitcast::<S::i32s>().to_float() } else { sum };
                        let at = row * out.pitch + i * lanes;
                        // SAFETY: `rows` reaches to the end of the last row's last vector.
                        let slot = unsafe { rows.get_unchecked_mut(at..at + lanes) };
                        if adds { sum + S::f32s::from_slice(simd, slot) } else { sum }.store_slice(slot);
                    }
                }
            }
            pass.ahead = ahead;
        },
    )
}
