//! Programs that between them reach every kernel and every variant of it.

use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use tilewright_tensor::{DType, Device, Tensor, random_key, reference};

use crate::catalogue::Inputs;
use crate::compare::{
    Group, assert_close, assert_each_close, check, close, floats, random, rotation, tolerance, values, words,
};

const FLOATS: [DType; 3] = [F32, BF16, F16];
const SPECIAL: [f32; 12] =
    [0.0, -0.0, 1.0, -2.5, 1.0 / 3.0, 80.0, -200.0, 7e4, 3e9, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];

pub const GROUPS: &[Group] = &[elementwise, views, rows, draws, catalogue];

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
    let on_gpus = || DType::ALL.into_iter().filter(|&dtype| dtype != F64);
    for from in on_gpus() {
        // The reference rounds inputs beyond 2⁵³.
        let source = if from.words() == 2 { x.clamp(-1e15, 1e15) } else { x.clone() };
        let source = source.cast(from).to(&Device::cpu().unwrap()).unwrap();
        cases.extend(on_gpus().map(|to| source.cast(to)));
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

/// Every op in a wide and in a narrow type, for the compilers that check our kernels.
fn catalogue(_: &Device) -> Vec<Tensor> {
    [F32, I8].into_iter().flat_map(|dtype| Inputs::new(dtype).cases()).map(|case| case.1).collect()
}

fn check_catalogue(device: &Device, dtypes: &[DType]) {
    for &dtype in dtypes.iter().filter(|&&dtype| dtype != F64 || device.name() == "cpu") {
        let mut cases = Inputs::new(dtype).cases();
        // Values beyond 2⁵³ are compared rounded, so their low halves are compared too.
        let wide = cases.iter().filter(|(_, case)| matches!(case.dtype(), U64 | I64));
        cases.extend(wide.map(|(expression, case)| (*expression, case.cast(U32))).collect::<Vec<_>>());
        let wanted = reference(&Vec::from_iter(cases.iter().map(|case| &case.1))).unwrap();
        for ((expression, case), want) in cases.into_iter().zip(wanted) {
            let what = format!("{expression} of {dtype} on {device:?}");
            device.eval(&[&case]).unwrap_or_else(|error| panic!("{what}: {error}"));
            assert_each_close(&what, case.dtype(), &values(&case), &want, expression.starts_with('~'));
        }
    }
}

fn every_op_matches_the_reference_on_floats(device: &Device) {
    check_catalogue(device, &[F32, F16, BF16, F64]);
}

fn every_op_matches_the_reference_on_integers(device: &Device) {
    check_catalogue(device, &[Bool, U8, I8, U16, I16, U32, I32, U64, I64]);
}

fn on(device: &Device, tensor: Tensor) -> Vec<f64> {
    values(&tensor.to(device).unwrap())
}

fn indices_outside_read_zero_and_write_nothing(device: &Device) {
    let x = floats(&[1.0, 2.0, 3.0]);
    for indices in [
        Tensor::from([-4, 3, i32::MIN, i32::MAX, -2]),
        Tensor::from([-4, 1 << 32, i64::MIN, -(1 << 32), -2]),
        Tensor::from([3, 1 << 32, u64::MAX, (1 << 40) + 1, 1]),
        Tensor::from([-4i8, 3, -128, 127, 1]),
    ] {
        assert_eq!(on(device, x.take(&indices)), [0.0, 0.0, 0.0, 0.0, 2.0]);
        assert_eq!(on(device, x.scatter_add(0, &indices, 10)), [1.0, 12.0, 3.0]);
        assert_eq!(on(device, indices.one_hot(U8, 3).sum(0)), [0.0, 1.0, 0.0]);
    }
}

fn a_thousand_computed_parts_stack(device: &Device) {
    let x = Tensor::arange(3300).reshape([1100, 3]).to(device).unwrap();
    let parts = Vec::from_iter((0..1100).map(|row| x.at(row) + 1));
    assert_eq!(on(device, Tensor::stack(&parts, 0)), Vec::from_iter((1..=3300).map(f64::from)));
}

fn layer_norm_keeps_small_differences_of_large_values(device: &Device) {
    let got = on(device, floats(&[40000.0, 40001.0, 40002.0, 40003.0]).layer_norm(1, 0, 0.0));
    assert_close("layer norm", &got, &[-3.0, -1.0, 1.0, 3.0].map(|x| x / 5f64.sqrt()), tolerance(F32));
    assert_eq!(on(device, Tensor::full(F16, [64], 300).layer_norm(1, 2, 1e-5)), [2.0; 64]);
}

fn argmax_takes_the_first_of_equals_and_nan_before_all(device: &Device) {
    for (len, dtype) in [(3, F32), (5000, F32), (5000, F16)] {
        let rows = Tensor::from([[f32::NEG_INFINITY; 3], [2.0, 7.0, 7.0], [1.0, f32::NAN, 9.0]]);
        let rows = rows.pad_edge(1, [0, len - 3]).cast(dtype).to(device).unwrap();
        assert_eq!(on(device, rows.argmax(-1)), [0.0, 1.0, 1.0]);
        assert_eq!(on(device, (-rows).transpose(0, 1).argmin(0)), [0.0, 1.0, 1.0]);
    }
}

fn tanh_and_gelu_saturate(device: &Device) {
    assert_eq!(on(device, floats(&[-100.0, 100.0]).tanh()), [-1.0, 1.0]);
    let x = floats(&[-20.0, 20.0, -1e30, 1e30]);
    for result in [x.gelu_tanh(), x.gelu(), (&x * 10).softplus() / 10] {
        assert_close("an activation", &on(device, result.at(..2)), &[0.0, 20.0], 0.0);
        assert_close("an activation", &on(device, result.at(2..)), &[0.0, 1e30], tolerance(F32));
    }
}

fn numbers_reach_kernels_exactly(device: &Device) {
    let (big, zero) = ((1i64 << 62) + 1, Tensor::from([0i64]));
    assert_eq!((&zero - big).to(device).unwrap().to_vec::<i64>().unwrap(), [-big]);
    assert_eq!(Tensor::full(U64, [1], u64::MAX - 1).to(device).unwrap().to_vec::<u64>().unwrap(), [u64::MAX - 1]);
    assert_eq!(Tensor::range(I64, big, big + 2, 1).to(device).unwrap().to_vec::<i64>().unwrap(), [big, big + 1]);
    for value in [1.0 / 3.0, f32::NEG_INFINITY, -0.0, 1e-42] {
        let chosen = floats(&[1.0]).select(value, floats(&[2.0])).bitcast(U32);
        assert_eq!(on(device, chosen), [f64::from(value.to_bits())]);
    }
}

fn half_types_give_and_take_their_bits(device: &Device) {
    let bits: Vec<u16> = (0..=u16::MAX).step_by(31).chain([0x8000, 0x7c00, 0xfc00, 0x3ff, 0x400, 0x7f80]).collect();
    let f16s = bits.iter().map(|&bits| tilewright_tensor::f16::from_bits(bits));
    let bf16s = bits.iter().map(|&bits| tilewright_tensor::bf16::from_bits(bits));
    for floats in [Tensor::from(Vec::from_iter(f16s)), Tensor::from(Vec::from_iter(bf16s))] {
        let (bits, dtype) = (Tensor::from(bits.clone()), floats.dtype());
        assert_close("from bits", &on(device, bits.bitcast(I16).bitcast(dtype)), &values(&floats), 0.0);
        assert_eq!(on(device, (floats.bitcast(U16).equals(bits) | floats.is_nan()).all(..)), [1.0]);
        assert_eq!(on(device, floats.bitcast(I16).bitcast(dtype).is_nan()), values(&floats.is_nan()));
    }
}

fn random_streams_are_the_same_everywhere(device: &Device) {
    let draws = || {
        [
            Tensor::uniform([301], 1),
            Tensor::normal([7, 43], 2),
            Tensor::integers(-5i8..100, [301], 3),
            Tensor::integers(i64::MIN / 3..i64::MAX, [301], 4) % 1_000_003,
            Tensor::normal([50, 9], 5).categorical(-1, 6),
        ]
    };
    for (here, there) in draws().into_iter().zip(draws()) {
        assert_eq!(on(device, here), on(&Device::cpu().unwrap(), there));
    }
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
    every_op_matches_the_reference_on_floats,
    every_op_matches_the_reference_on_integers,
    indices_outside_read_zero_and_write_nothing,
    a_thousand_computed_parts_stack,
    layer_norm_keeps_small_differences_of_large_values,
    argmax_takes_the_first_of_equals_and_nan_before_all,
    tanh_and_gelu_saturate,
    numbers_reach_kernels_exactly,
    half_types_give_and_take_their_bits,
    random_streams_are_the_same_everywhere,
    elementwise_ops_match_the_reference,
    views_match_the_reference,
    row_ops_match_the_reference,
    draws_match_the_reference,
);
