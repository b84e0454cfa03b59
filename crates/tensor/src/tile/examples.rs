//! The guide's kernels, to read, run and time.

use super::{Input, Output, fold, mma, quick_exp};
use crate::DType::F32;
use crate::{Keep, Tensor};

/// `x + y`, for any element type and tile.
pub fn add(z: Output, x: Input, y: Input) {
    z.store(x.load_like(&z) + y.load_like(&z));
}

/// The softmax of each row, where a tile holds whole rows.
pub fn softmax(y: Output, x: Input) {
    let rows = x.padded(f32::NEG_INFINITY).load_like(&y).cast(F32);
    let weights = (&rows - rows.max(Keep(-1))).exp();
    y.store(&weights * (1.0 / weights.sum(Keep(-1))));
}

/// `x + residual` and its RMSNorm, where a tile holds whole rows.
pub fn add_rms_norm([sum, normed]: [Output; 2], x: Input, residual: Input, weight: Input, epsilon: Tensor) {
    let rows = x.load_like(&sum) + residual.load_like(&sum);
    let mean = rows.cast(F32).square().sum(Keep(-1)) / x.size(-1).cast(F32);
    normed.store(&rows * (mean + epsilon).rsqrt() * weight.load_like(&sum));
    sum.store(rows);
}

/// `[m, k]` by `[k, n]`, this deep at a time.
pub fn matmul(c: Output, a: Input, b: Input, depth: usize) {
    let &[rows, columns] = c.tile() else { return };
    let sums = fold(a.tiles(1, depth), Tensor::zeros(F32, [rows, columns]), |k, sums| {
        let left = a.load((c.position(0), &k), [rows, depth]);
        let right = b.load((&k, c.position(1)), [depth, columns]);
        mma(&left, &right, sums)
    });
    c.store(sums);
}

/// Causal attention over `[heads, length, dim]`, this many keys at a time, where a tile holds whole rows.
pub fn attention(out: Output, q: Input, k: Input, v: Input, scale: Tensor, keys: usize) {
    let &[1, queries, dim] = out.tile() else { return };
    let (head, block) = (out.position(0), out.position(1));
    let q = q.load((&head, &block, 0), [queries, dim]);
    let rounds = ((block + 1) * queries + (keys - 1)).floor_div(keys);
    let highest = Tensor::full(F32, [queries, 1], f32::NEG_INFINITY);
    let first = [highest, Tensor::zeros(F32, [queries, 1]), Tensor::zeros(F32, [queries, dim])];
    let [_, total, sums] = fold(rounds, first, |round, [highest, total, sums]| {
        let [k, v] = [k, v].map(|input| input.load((&head, &round, 0), [keys, dim]));
        let is_seen = (round * keys + Tensor::arange(keys)).le(out.indices(1));
        let scores = is_seen.select(mma(&q, &k.transpose(0, 1), 0) * &scale, f32::NEG_INFINITY);
        let top = scores.max(Keep(1)).maximum(&highest);
        let (weights, decay) = (quick_exp(&(scores - &top)), quick_exp(&(highest - &top)));
        [top, total * &decay + weights.sum(Keep(1)), mma(&weights.cast(v.dtype()), &v, sums * decay)]
    });
    out.store(sums * (1.0 / total));
}
