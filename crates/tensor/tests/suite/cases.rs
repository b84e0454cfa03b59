//! Programs that between them reach every kernel and every variant of it.

use DType::{BF16, Bool, F16, F32, I32, U32};
use tilewright_tensor::{DType, Device, Tensor, random_key};

use crate::compare::{Group, assert_close, check, close, floats, random, rotation, tolerance, words};

const FLOATS: [DType; 3] = [F32, BF16, F16];
const SPECIAL: [f32; 12] =
    [0.0, -0.0, 1.0, -2.5, 1.0 / 3.0, 80.0, -200.0, 7e4, 3e9, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];

pub const GROUPS: &[Group] = &[elementwise, views, rows, draws];

fn elementwise(_: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for (dtype, shape) in [(F32, &[3, 7][..]), (F32, &[2, 1032]), (BF16, &[5, 8]), (F16, &[33]), (BF16, &[])] {
        let (a, b) = (random(dtype, shape, 1), random(dtype, shape, 2));
        cases.push((&a * &b + 1.5).sqrt() / (&b - 3.0).exp() - (-&a).silu());
        cases.push(a.lt(&b).select(&a.maximum(&b), &(a.minimum(&b) + 2.0).log()));
    }
    // One by one, so that no large value hides the error of a small one.
    let (x, y) = (floats(&SPECIAL), floats(&SPECIAL).reshape([SPECIAL.len(), 1]));
    for result in [x.exp(), x.log(), x.sqrt(), x.silu()] {
        cases.extend((0..SPECIAL.len()).map(|i| result.slice(0, i..i + 1)));
    }
    cases.extend([&x / &y, x.maximum(&y), x.minimum(&y), x.lt(&y), x.equals(&y)]);
    for from in [F32, BF16, F16, I32, U32, Bool] {
        let source = x.cast(from).to(&Device::cpu().unwrap()).unwrap();
        cases.extend(
            [F32, BF16, F16, I32, U32, Bool].map(|to| source.slice(0, 0..11 + usize::from(to == F16)).cast(to)),
        );
    }
    let (i, u) =
        (Tensor::from_vec(vec![i32::MIN, -7, 0, 5, i32::MAX], [5]), words(&[0, 1, 33, 1 << 31, u32::MAX], &[5, 1]));
    cases.extend([
        &i * 3 - 1,
        -&i,
        i.maximum(&-&i),
        i.lt(&(&i * 2)),
        (&u << Tensor::arange(40)) ^ (&u >> 33) | (&u & 6),
    ]);
    cases.extend([
        u.cast(Bool) ^ i.cast(Bool),
        u.cast(Bool).select(&i.cast(Bool), &i.equals(&u)),
        Tensor::uniform([3, 50], 7),
    ]);
    cases
}

fn views(_: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for dtype in FLOATS {
        let x = random(dtype, &[4, 6, 8], 3);
        let indices = Tensor::from_vec(vec![3, -1, 0, 4, 3, i32::MIN], [2, 3]);
        cases.extend([
            x.permute([2, 0, 1]),
            x.transpose(0, 1).reshape([24, 8]) * 2.0,
            x.slice(2, 1..5).slice(0, 1..3) + x.slice(-1, 7..8).slice(0, 0..1),
        ]);
        cases.extend([
            x.take(&indices),
            x.permute([2, 0, 1]).take(&indices).exp(),
            x.reshape([192]).take(&(Tensor::arange(40) * 5)),
        ]);
    }
    let (empty, x) = (random(F32, &[2, 0], 1), random(F32, &[2, 3], 1));
    cases.extend([
        empty.exp(),
        empty.sum(1),
        empty.max(1),
        empty.matmul(&random(F32, &[0, 3], 1)),
        empty.transpose(0, 1).take(&Tensor::arange(2)),
    ]);
    cases.extend([x.slice(1, 1..1), x.reshape([6]), (&x + 1.0).broadcast([4, 2, 3])]);
    cases
}

fn rows(_: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for (dtype, rows, width) in
        [(F32, 1, 1), (F32, 37, 5), (F32, 3, 576), (BF16, 9, 64), (F16, 2, 130), (F32, 2, 9001), (F32, 600, 48)]
    {
        let x = random(dtype, &[rows, width], 4);
        let weights = (&x - x.max(-1).reshape([rows, 1])).exp();
        cases.extend([(&x + 1.0).sum(0), (&x * &x).mean(-1).sqrt(), &weights / weights.sum(1).reshape([rows, 1])]);
        cases.push(x.rms_norm(&random(BF16, &[width], 5), 1e-5));
    }
    cases.push(floats(&[1.0, f32::NAN, 3.0, f32::NEG_INFINITY, -5.0, -4.0]).reshape([2, 3]).max(1));
    for dim in [2, 6, 64] {
        let (x, rotation) = (random(F32, &[4, 3, dim], 6), rotation(&words(&[0, 257, 16001, 2_000_000], &[4]), dim));
        cases.push(x.rms_norm(&random(F32, &[dim], 7), 1e-6).rope(&rotation).rope(&rotation));
    }
    cases
}

fn draws(_: &Device) -> Vec<Tensor> {
    let sample = |logits: Tensor, temperature: f32| {
        let rows = logits.shape()[0];
        let keys: Vec<u32> = (0..rows as u64).flat_map(|row| random_key(3, row)).collect();
        logits.sample(&floats(&vec![temperature; rows]), &words(&keys, &[rows, 2]))
    };
    let mut cases = vec![
        sample(random(F32, &[3, 1], 1), 1.0),
        sample(random(BF16, &[2, 9001], 2) * 9.0, 0.0),
        sample(random(F32, &[5, 1024], 3), 0.7),
    ];
    for len in [3, 5000] {
        let row = |start: [f32; 3]| start.into_iter().chain(std::iter::repeat(start[0])).take(len);
        let rows = row([f32::NEG_INFINITY; 3])
            .chain(row([2.0, 7.0, 7.0]))
            .chain(row([1.0, f32::NAN, 9.0]))
            .chain(row([f32::NEG_INFINITY, 0.5, 1.0]));
        cases.push(sample(Tensor::from_vec(rows.collect(), [4, len]), 0.0));
    }
    cases
}

fn elementwise_ops_match_the_reference(device: &Device) {
    check(device, elementwise, close);
}

fn views_match_the_reference(device: &Device) {
    check(device, views, close);
}

fn row_ops_match_the_reference(device: &Device) {
    check(device, rows, close);
}

fn draws_match_the_reference(device: &Device) {
    check(device, draws, |what, _, got, want| {
        for (got, want) in got.chunks(2).zip(want.chunks(2)) {
            assert_eq!(got[0], want[0], "{what}");
            assert_close(what, &[F32.value(got[1] as u64)], &[F32.value(want[1] as u64)], tolerance(F32));
        }
    });
}

crate::on_every_device!(
    elementwise_ops_match_the_reference,
    views_match_the_reference,
    row_ops_match_the_reference,
    draws_match_the_reference,
);
