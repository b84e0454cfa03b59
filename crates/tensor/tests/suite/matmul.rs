//! Matmuls, on every engine.

use DType::{BF16, F16, F32};
use tilewright_tensor::{DType, Device, Tensor, Tiling};

use crate::compare::{Group, check, close, random};

pub const GROUPS: &[Group] = &[few_rows, many_rows, thin, batched];

fn matmuls(shapes: &[(usize, usize, usize, DType)]) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for &(m, n, k, dtype) in shapes {
        let (x, weight) = (random(F32, &[m, k], 8), |n, seed| random(dtype, &[n, k], seed).into_weight());
        let normed = x.rms_norm(&random(dtype, &[k], 9).into_weight(), 1e-5);
        cases.push((normed.linear(&weight(n, 10)) * 0.05).silu() * normed.linear(&weight(n, 11)));
        cases.push(x.linear(&weight(n, 12)) + random(F32, &[m, n], 13) + random(dtype, &[n], 14));
        cases.push(random(dtype, &[k, m], 15).transpose(0, 1).matmul(&random(dtype, &[k, n], 16)));
    }
    let &(m, n, k, dtype) = &shapes[1];
    let (x, weight) = (random(F32, &[m, k], 8), random(dtype, &[3 * n + 1, k], 9).into_weight());
    let part = |i: usize| x.linear(&weight.slice(0, i * n..(i + 1) * n));
    // Three matrices in one branch, then branches of unequal widths.
    cases.extend([part(0) * part(1) - part(2), x.linear(&weight).max(1) + part(1).max(1) + part(2).max(1)]);
    cases
}

fn few_rows(_: &Device) -> Vec<Tensor> {
    matmuls(&[
        (1, 200, 576, BF16),
        (2, 35, 33, F16),
        (1, 9, 2312, F32),
        (3, 70, 64, F32),
        (8, 40, 136, BF16),
        (1, 4, 4099, BF16),
        (5, 1, 1, F32),
    ])
}

fn many_rows(_: &Device) -> Vec<Tensor> {
    matmuls(&[(9, 40, 64, BF16), (13, 35, 33, F16), (130, 132, 40, F32), (70, 300, 24, BF16), (200, 3, 7, F32)])
}

/// A few dozen rows and their weights, of one 16-bit type.
fn thin(_: &Device) -> Vec<Tensor> {
    let layers = [(BF16, 5, 70, 96), (F16, 37, 19, 32), (BF16, 16, 16, 4160)].map(|(dtype, m, n, k)| {
        let (x, weight) = (random(dtype, &[m, k], 1), |n, seed| random(dtype, &[n, k], seed).into_weight());
        let gated = x.linear(&weight(n, 2)).relu() * x.linear(&weight(n, 3));
        [x.linear(&weight(n, 4)) + random(dtype, &[n], 5), Tensor::concat(&[gated, x.linear(&weight(8, 6))], 1)]
    });
    layers.concat()
}

fn batched(_: &Device) -> Vec<Tensor> {
    let product = |dtype, a: &[usize], b: &[usize]| random(dtype, a, 1).matmul(&random(dtype, b, 2));
    let mixed = |[groups, slices, m, n, k]: [usize; 5]| {
        random(F32, &[slices, m, k], 3).mixed_matmul(&random(BF16, &[groups, n, k], 4), Tiling::default())
    };
    let heads = random(F16, &[2, 70, 3, 16], 5).transpose(1, 2);
    vec![
        product(F32, &[3, 20, 17], &[3, 17, 33]) + random(F32, &[3, 1, 33], 6),
        product(BF16, &[2, 1, 40, 64], &[3, 64, 24]),
        product(F32, &[5, 2, 48], &[5, 48, 9]).exp(),
        product(F32, &[2, 3, 1, 8], &[2, 1, 8, 5]),
        product(F32, &[7], &[2, 7, 3]),
        product(F32, &[2, 4, 7], &[7]),
        product(F32, &[1, 300], &[300, 520]),
        heads.matmul(&heads.transpose(2, 3)),
        random(F32, &[2, 12, 8], 7).matmul(&random(BF16, &[2, 8, 40], 8).into_weight()),
        mixed([2, 6, 13, 40, 3]),
        mixed([2, 4, 70, 136, 72]),
        mixed([1, 2, 1, 5, 30]),
        (product(F32, &[20, 9], &[9, 12]).lt(0.0).cast(DType::I64) - 7) * (1i64 << 40),
    ]
}

fn batched_matmuls_match_the_reference(device: &Device) {
    check(device, batched, close);
}

fn matmuls_of_few_rows_match_the_reference(device: &Device) {
    check(device, few_rows, close);
    check(device, thin, close);
}

fn matmuls_of_many_rows_match_the_reference(device: &Device) {
    check(device, many_rows, close);
}

crate::on_every_device!(
    matmuls_of_few_rows_match_the_reference,
    matmuls_of_many_rows_match_the_reference,
    batched_matmuls_match_the_reference
);
