//! Partial softmaxes. One is a maximum followed by sums whose terms are weighted by `exp(score - maximum)`.

use std::f32::consts::LOG2_E;

use tilewright_kernel::Val;

/// The weight of `score` beside `maximum`.
pub fn weight<'k>(score: Val<'k>, maximum: Val<'k>) -> Val<'k> {
    ((score - maximum) * LOG2_E).exp2()
}

/// Joins two partial softmaxes, whose maxima are finite. The order does not change the bits.
pub fn join<'k>(a: &[Val<'k>], b: &[Val<'k>]) -> Vec<Val<'k>> {
    let maximum = a[0].max(b[0]);
    let (left, right) = (weight(a[0], maximum), weight(b[0], maximum));
    std::iter::once(maximum).chain(a[1..].iter().zip(&b[1..]).map(|(&a, &b)| a * left + b * right)).collect()
}
