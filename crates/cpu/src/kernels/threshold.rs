//! Finds each row's threshold by bisection, without a sort.
//!
//! A round sums the weights of the keys from the middle of their range up, which says on which side the threshold is.
//! Keys on the other side are squeezed out, so a row takes at most 32 rounds, and most of them are short.

use fearless_simd::prelude::*;
use tilewright_graph::Threshold;

use super::program::{Program, Tile};
use super::{Io, Kernel, carve, carved, part, tasks_for};
use crate::isa::{Isa, dispatch};
use crate::pool::Scratch;

/// Room past a row for a whole vector.
const MARGIN: usize = 16;

pub struct ThresholdKernel {
    keys: Program,
    weights: Program,
    targets: Program,
    tasks: usize,
    isa: Isa,
}

impl ThresholdKernel {
    pub fn new(work: &Threshold, isa: Isa, threads: usize) -> Self {
        let [keys, weights, targets] = [&work.keys, &work.weights, &work.targets].map(|expr| Program::new(expr, isa));
        let tasks = tasks_for(&work.keys, threads).min(work.keys.rows());
        ThresholdKernel { keys, weights, targets, tasks, isa }
    }
}

/// The threshold of the first `count` keys. Both slices have the margin, and are overwritten.
#[inline(always)]
fn search<S: Simd>(simd: S, keys: &mut [u32], weights: &mut [u32], mut count: usize, mut target: u32) -> u32 {
    let (lanes, load) =
        (S::u32s::LEN, |words: &[u32], at: usize| S::u32s::from_slice(simd, &words[at..][..S::u32s::LEN]));
    let (mut low, mut high) = (0, u32::MAX);
    while low < high {
        let middle = high - (high - low) / 2;
        let (mut above, mut count_above, mut most) = (0u32, 0u32, 0);
        for (&key, &weight) in keys[..count].iter().zip(&weights[..count]) {
            above = above.wrapping_add(if key >= middle { weight } else { 0 });
            count_above += u32::from(key >= middle);
            most = most.max(key);
        }
        let is_above = above >= target;
        (low, high) = if is_above { (middle, high.min(most)) } else { (low, (middle - 1).min(most).max(low)) };
        // Keys that are too few to be worth a pass stay, and the weights of those above are counted again.
        if 2 * if is_above { count_above as usize } else { count - count_above as usize } > count {
            continue;
        }
        let passed =
            keys[..count].iter().zip(&weights[..count]).map(|(&key, &weight)| if key > high { weight } else { 0 });
        target = target.wrapping_sub(passed.fold(0, u32::wrapping_add));
        weights[count..][..lanes].fill(0);
        let mut kept = 0;
        for at in (0..count).step_by(lanes) {
            let (key, weight) = (load(keys, at), load(weights, at));
            let stays = key.simd_ge(low) & key.simd_le(high) & weight.simd_gt(0);
            key.compress(stays).store_slice(&mut keys[kept..][..lanes]);
            weight.compress(stays).store_slice(&mut weights[kept..][..lanes]);
            kept += stays.to_bitmask().count_ones() as usize;
        }
        count = kept;
    }
    low
}

impl Kernel for ThresholdKernel {
    fn phases(&self) -> Vec<usize> {
        vec![self.tasks]
    }

    fn scratch_words(&self) -> usize {
        let programs = [&self.keys, &self.weights, &self.targets].map(Program::scratch_words);
        2 * carved(self.keys.expr.width() + MARGIN) + programs.into_iter().fold(0, usize::max)
    }

    fn run(&self, _: usize, task: usize, io: &Io, scratch: &mut Scratch) {
        let (mut rest, width) = (scratch.block.as_mut(), self.keys.expr.width());
        let [keys, weights]: [&mut [u32]; 2] = [(); 2].map(|()| carve(&mut rest, width + MARGIN));
        for row in part(self.keys.expr.rows(), self.tasks, task) {
            for tile in self.keys.tiles(Tile::row(row, 0..width)) {
                self.keys.run_into(&io.inputs, &tile, rest, &mut keys[tile.columns.start..]);
                self.weights.run_into(&io.inputs, &tile, rest, &mut weights[tile.columns.start..]);
            }
            let target = self.targets.run(&io.inputs, &Tile::row(row, 0..1), rest)[0];
            let threshold = match target {
                0 => u32::MAX,
                _ => dispatch!(self.isa, simd => search(simd, keys, weights, width, target)),
            };
            // SAFETY: each row belongs to one task.
            unsafe { io.outputs[0].get_mut(row, 1)[0] = threshold };
        }
    }
}
