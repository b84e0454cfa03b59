//! The arithmetic of [`super::packed`]: a left operand that is rounded to bytes, and its products with quantised weights.

use tilewright_graph::packed::SLAB;
use tilewright_graph::{DType, TermId, UnaryOp};
use tilewright_kernel::{Array, Val, Variable};

use crate::kernels::Frame;
use crate::kernels::loader::{Loader, Row, Team};
use crate::kernels::tiles::packed::Rows;

/// The values that a thread rounds at once.
const RUN: u32 = 8;
/// The words of a rounded slab: its quads, and for each half the sum of its bytes and the scale.
const SLAB_WORDS: u32 = 12;

/// The block's rows of the left operand.
pub struct Left<'f, 'k> {
    f: &'f Frame<'k>,
    rows: Vec<Row<'f, 'k>>,
    term: TermId,
    /// Where they are rounded to. Without it, each thread rounds what it needs.
    shared: Option<Array<'k>>,
    slabs: u32,
    /// What each row's sums are still to be multiplied by, if it has a norm.
    pub scales: Vec<Val<'k>>,
}

/// Values as multiples of a scale.
pub struct Rounded<'k> {
    quads: Vec<Val<'k>>,
    scale: Val<'k>,
    /// The multiples' sum in each half of a slab.
    sums: Vec<Val<'k>>,
}

impl<'f, 'k> Left<'f, 'k> {
    /// Shared memory for this many slabs, if they fit in `bytes` and the threads that share one can shuffle.
    pub fn room(f: &Frame<'k>, slabs: u32, bytes: u32) -> Option<Array<'k>> {
        let fits = f.k.capabilities().subgroup >= SLAB as u32 / RUN && slabs <= bytes / (4 * SLAB_WORDS);
        fits.then(|| f.k.shared(DType::U32, slabs * SLAB_WORDS))
    }

    /// The whole block gets here, and passes a barrier before it reads a slab.
    pub fn new(
        f: &'f Frame<'k>,
        a: &'f Loader<'f, 'k>,
        indices: Vec<Val<'k>>,
        shared: Option<Array<'k>>,
        slabs: u32,
    ) -> Self {
        let (k, (term, factor)) = (f.k, a.split_row_factor());
        let (team, rows) =
            (Team { size: k.threads(), member: k.thread(), vector: RUN }, || indices.iter().map(|&row| a.row(row)));
        let own = rows().map(|row| if factor.is_some() { row } else { row.reduced(team) });
        let left = Left { f, rows: own.collect(), term, shared, slabs, scales: Vec::new() };
        left.stage(a, team);
        let scales = factor
            .into_iter()
            .flat_map(|factor| rows().map(move |row| row.reduced(team).term_at(factor, k.uint(0), 1)[0]));
        Left { scales: scales.collect(), ..left }
    }

    /// Rounds the values of this thread, which shares a slab with those that shuffles by `masks` reach. One that is not
    /// finite makes the scale so.
    fn round(&self, values: &[Val<'k>], masks: &[u32]) -> Rounded<'k> {
        /// Adding this leaves a float no bits for a fraction.
        const WHOLE: f32 = (3 << 22) as f32;
        /// Its reciprocal is finite.
        const LEAST: f32 = 1e-36;
        let k = self.f.k;
        let own = values.iter().fold(k.float(LEAST), |largest, value| largest.max(value.unary(UnaryOp::Abs)));
        let largest = masks.iter().fold(own, |largest, &mask| largest.max(largest.shuffle(mask)));
        let inverse = k.float(127.0) / largest;
        let quads = values.chunks(4).map(|values| {
            let [a, b, c, d] = [0, 1, 2, 3].map(|i| values[i].mul_add(inverse, k.float(WHOLE)).bitcast(DType::U32));
            a.pick_bytes(b, 0x40).pick_bytes(c.pick_bytes(d, 0x40), 0x5410)
        });
        let quads = Vec::from_iter(quads);
        let sums = quads.chunks(4).map(|quads| {
            let own =
                quads.iter().fold(k.constant(DType::I32, 0), |sum, &quad| k.uint(0x0101_0101).dot_bytes(quad, sum));
            masks.iter().take(1).fold(own, |sum, &mask| sum + sum.shuffle(mask))
        });
        Rounded { sums: sums.collect(), quads, scale: largest * (1.0 / 127.0) }
    }

    fn stage(&self, a: &Loader<'_, 'k>, team: Team<'k>) {
        let Some(shared) = self.shared else { return };
        a.sweep(team, |depth, live| {
            let (slab, run) = (depth / SLAB as u32, depth % SLAB as u32 / RUN);
            for (index, row) in (0u32..).zip(&self.rows) {
                let Rounded { quads, scale, sums } = self.round(&row.term_at(self.term, depth, RUN), &[1, 2]);
                let at = (slab + index * self.slabs) * SLAB_WORDS;
                shared.store(at + run * 2, &quads, Some(live));
                // Two threads have each half's sum, and all four the scale.
                let word = (run % 2).equals(0).select(sums[0].bitcast(DType::U32), scale.bitcast(DType::U32));
                shared.store(at + run + 8, &[word], Some(live));
            }
        });
    }

    pub fn slab(&self, row: usize, slab: Val<'k>) -> Rounded<'k> {
        let Some(shared) = self.shared else {
            let runs = (0..SLAB as u32).step_by(RUN as usize).map(|first| slab * SLAB as u32 + first);
            return self
                .round(&Vec::from_iter(runs.flat_map(|depth| self.rows[row].term_at(self.term, depth, RUN))), &[]);
        };
        let at = (slab + row as u32 * self.slabs) * SLAB_WORDS;
        let words = Vec::from_iter([0, 4, 8].into_iter().flat_map(|more| shared.load(at + more, 4, None)));
        let sums = [8, 10].map(|i| words[i].bitcast(DType::I32)).into();
        Rounded { quads: words[..8].into(), scale: words[9].bitcast(DType::F32), sums }
    }
}

/// Adds a slab's products with each of the thread's columns to its sum.
pub fn add_products<'k>(rows: &Rows<'k>, fetched: &[Val<'k>], x: &Rounded<'k>, sums: &[Variable<'k>]) {
    let (k, parts) = (x.scale.builder(), rows.parts());
    let (integer, add) = (|value: u32| k.constant(DType::I32, value), |a: Val<'k>, b: Val<'k>| a + b);
    let totals = if parts == 1 { vec![x.sums[0] + x.sums[1]] } else { x.sums.clone() };
    for (column, sum) in sums.iter().enumerate() {
        let dots = (0..parts).map(|part| {
            // For quads as they are, and for those that are raised by four bits.
            let mut dots = [totals[part] * integer(rows.offset().wrapping_neg()), integer(0)];
            for (quad, &bytes) in x.quads.iter().enumerate().skip(8 / parts * part).take(8 / parts) {
                let (codes, raised) = rows.raised_quad(fetched, column, quad);
                dots[raised as usize / 4] = codes.dot_bytes(bytes, dots[raised as usize / 4]);
            }
            dots[0] + (dots[1] >> integer(4))
        });
        let terms = [dots.collect(), totals.clone()].into_iter().take(rows.layout.factors()).enumerate().map(
            |(which, integers)| {
                let (factor, multiples) = rows.factor(fetched, column, which);
                let weighted =
                    multiples.and_then(|multiples| integers.iter().zip(multiples).map(|(&a, b)| a * b).reduce(add));
                (factor, weighted.unwrap_or(integers[0]).cast(DType::F32))
            },
        );
        let total = terms.fold(None, |total, (factor, term)| {
            Some(total.map_or_else(|| factor * term, |total| factor.mul_add(term, total)))
        });
        total.into_iter().for_each(|total| sum.set(total.mul_add(x.scale, sum.get())));
    }
}
