//! Programs that between them reach every kernel and every variant of it.

use DType::{BF16, Bool, F16, F32, I32, U32};
use tilewright_tensor::{DType, Device, Pages, Rotation, Tensor, random_key, reference};

use crate::compare::{assert_close, floats, random, tolerance, values, words};

const FLOATS: [DType; 3] = [F32, BF16, F16];
const SPECIAL: [f32; 12] =
    [0.0, -0.0, 1.0, -2.5, 1.0 / 3.0, 80.0, -200.0, 7e4, 3e9, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];

/// Each group's tensors are evaluated one after the other.
pub const GROUPS: [fn(&Device) -> Vec<Tensor>; 7] = [elementwise, views, rows, few_rows, many_rows, attention, draws];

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

fn rotation(positions: &Tensor, dim: usize) -> Rotation {
    Rotation::new(positions, &(0..dim / 2).map(|i| 0.5f32.powi(i as i32 % 12)).collect::<Vec<_>>())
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

/// Two sequences with scattered pages are filled in turn, then decoded together and alone.
fn attention(device: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for (dtype, heads, kv_heads, dim, page, long) in
        [(F32, 4, 2, 16, 4, 150), (BF16, 3, 1, 64, 16, 70), (F16, 2, 2, 20, 5, 21), (F32, 1, 1, 256, 16, 9)]
    {
        let per_sequence = usize::div_ceil(long + 2, page);
        let pool = device.state(dtype, [2 * per_sequence, 2, kv_heads, page, dim]).unwrap();
        let tables = words(
            &(0..2 * per_sequence as u32)
                .map(|i| (i % per_sequence as u32) * 2 + i / per_sequence as u32)
                .rev()
                .collect::<Vec<_>>(),
            &[2, per_sequence],
        );
        let long = long as u32;
        let prompts = (0..long).map(|p| (0, p)).chain([(9, 0), (1, 0), (1, 1), (1, 9999)]).collect();
        for (seed, tokens) in
            (20..).step_by(3).zip([prompts, vec![(1, 2), (0, long)], vec![(0, long + 1)], vec![(1, 3)], vec![(7, 0)]])
        {
            let (sequences, positions): (Vec<u32>, Vec<u32>) = tokens.into_iter().unzip();
            let count = sequences.len();
            let pages = Pages {
                tables: tables.clone(),
                sequences: words(&sequences, &[count]),
                positions: words(&positions, &[count]),
            };
            let head = |heads, seed| random(F32, &[count, heads, dim], seed) * 2.0;
            let q = head(heads, seed).rms_norm(&random(F32, &[dim], 1), 1e-6).rope(&rotation(&pages.positions, dim));
            // Keys are exact in f32, so that the reference rounds them to the pool's type in the same way.
            cases.push(q.paged_attention(&head(kv_heads, seed + 1), &head(kv_heads, seed + 2), &pool, &pages, 0.4));
        }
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

fn check(device: &Device, group: fn(&Device) -> Vec<Tensor>, compare: fn(&str, DType, &[f64], &[f64])) {
    let cases = group(device);
    for (index, case) in cases.iter().enumerate() {
        let what = format!("case {index}, {case:?} on {device:?}");
        let want = reference(&[case]).unwrap_or_else(|error| panic!("{what}: {error}")).remove(0);
        device.eval(&[case]).unwrap_or_else(|error| panic!("{what}: {error}"));
        compare(&what, case.dtype(), &values(case), &want);
    }
}

fn close(what: &str, dtype: DType, got: &[f64], want: &[f64]) {
    assert_close(what, got, want, tolerance(dtype));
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

fn matmuls_of_few_rows_match_the_reference(device: &Device) {
    check(device, few_rows, close);
}

fn matmuls_of_many_rows_match_the_reference(device: &Device) {
    check(device, many_rows, close);
}

fn attention_matches_the_reference(device: &Device) {
    check(device, attention, close);
}

fn draws_match_the_reference(device: &Device) {
    check(device, draws, |what, _, got, want| {
        for (got, want) in got.chunks(2).zip(want.chunks(2)) {
            assert_eq!(got[0], want[0], "{what}");
            assert_close(what, &[F32.value(got[1] as u32)], &[F32.value(want[1] as u32)], tolerance(F32));
        }
    });
}

crate::on_every_device!(
    elementwise_ops_match_the_reference,
    views_match_the_reference,
    row_ops_match_the_reference,
    matmuls_of_few_rows_match_the_reference,
    matmuls_of_many_rows_match_the_reference,
    attention_matches_the_reference,
    draws_match_the_reference,
);
