//! Sizes and types that reach each variant of the general kernels.

use std::collections::HashSet;

use DType::{BF16, F16, F32, I8, I16, I32, I64, U8, U16, U32, U64};
use tilewright_kernel::ir::{Access, Memory, Statement};
use tilewright_tensor::{
    Capabilities, DType, Device, Pairing, Rope, RopeOptions, Sampler, SamplerRow, Sampling, Tensor, plan,
};

use crate::compare::{Group, check, close, random};

pub const GROUPS: &[Group] = &[copies, reductions, long_rows, scans, sorts, scatters, filters];

fn stored(tensor: Tensor) -> Tensor {
    tensor.to(&Device::cpu().unwrap()).unwrap()
}

/// Whole numbers from `-limit` to `limit`, wrapped into the type.
fn whole(dtype: DType, shape: &[usize], limit: f32, seed: u64) -> Tensor {
    stored((random(F32, shape, seed) * limit).cast(I64).cast(dtype))
}

fn copies(_: &Device) -> Vec<Tensor> {
    let (x, y) = (random(F32, &[3, 40, 36], 1), random(BF16, &[37, 2, 83], 2));
    let mut cases =
        vec![x.transpose(1, 2), y.permute([2, 1, 0]), random(F32, &[183, 181], 3) + whole(U8, &[181], 9.0, 4)];
    cases.extend([I8, U16, I64].map(|dtype| whole(dtype, &[24, 40], 9e9, 5).transpose(0, 1)));
    let parts = [x.slice(2, 0..8), x.softmax(-1), x.slice(2, 1..4) * 2.0, x.exp(), x.clone(), x.slice(2, 5..6)];
    cases.extend([Tensor::concat(&parts, 2), Tensor::concat(&[&y, &y], 0), Tensor::stack(&[&x, &x], -1)]);
    let adjacent = Rope::new(36, RopeOptions { pairing: Pairing::Adjacent, ..RopeOptions::default() });
    let halves = Rope::new(36, RopeOptions::default());
    cases.push(adjacent.forward(&halves.forward(&adjacent.forward(&x.slice(1, 0..3), 0), 1), 2));
    cases
}

fn reductions(_: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for shape in [&[3, 700][..], &[700, 3], &[130, 70], &[2, 1500, 9]] {
        let x = random(F32, shape, 1);
        cases.extend([(&x + 1.0).sum(-2), x.softmax(-2), x.argmin(-2), x.log_softmax(-1)]);
    }
    for dtype in [U8, I16, I32, U64, I64] {
        let x = whole(dtype, &[3, 200], 1e12, 2);
        cases.extend([x.max(1), x.argmin(1), (&x >> 20).sum(1), (x.slice(1, 0..6) & 15).prod(1)]);
    }
    cases
}

/// Rows that are cut into parts, some of which hold nothing but minus infinity, or the only NaN.
fn long_rows(_: &Device) -> Vec<Tensor> {
    let (x, column) = (random(F32, &[2, 33_000], 1), Tensor::arange(33_000));
    let (masked, spoilt) = (column.lt(9000).select(f32::NEG_INFINITY, &x), column.equals(20_001).select(f32::NAN, &x));
    let (tall, ties) = (random(F32, &[9001, 4], 2), whole(I64, &[33_001], 50.0, 3));
    let [masked, spoilt] = [masked, spoilt].map(stored);
    let mut cases = vec![(&x + 1.0).sum(..), (&x * 9.0).softmax(1), masked.softmax(1), x.layer_norm(2.0, 1.0, 1e-5)];
    cases.extend([x.argmax(1), spoilt.argmax(1), masked.argmin(1), ties.argmax(0), ties.sum(0), masked.logsumexp(1)]);
    cases.extend([tall.argmax(0), tall.softmax(0), random(F16, &[20_001], 4).rms_norm(1.0, 1e-5)]);
    cases
}

fn scans(_: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for (shape, axis) in [(&[40, 5][..], 1), (&[3, 1000], 1), (&[17_001], 0), (&[2, 70, 11], 1), (&[4200, 4], 0)] {
        cases.extend([(random(F32, shape, 1) + 1.0).cumsum(axis), whole(I64, shape, 1e10, 2).cumsum(axis)]);
    }
    cases.extend([(random(BF16, &[2, 72], 3) * 0.1 + 1.0).cumprod(1), whole(I32, &[9, 4], 9.0, 4).cumprod(0)]);
    cases
}

fn sorts(_: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for shape in [[70, 1], [70, 3], [5, 100], [2, 1024], [2, 4100]] {
        cases.push(whole(I32, &shape, 300.0, 1).argsort(1));
    }
    let (x, highest) = (whole(F32, &[2, 9001], 2000.0, 2), stored(Tensor::full(U32, [2100], u32::MAX)));
    cases.extend([1, 50, 256, 301, 1500].map(|keep| x.top_k(1, keep).1));
    cases.extend([highest.argsort(0), highest.top_k(0, 70).1, whole(I64, &[50, 3], 1e12, 3).sort(0)]);
    cases
}

fn scatters(_: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for (dtype, [outer, n, m, inner], is_shared) in [
        (F32, [2, 9, 5, 3], false),
        (BF16, [2, 9, 300, 8], true),
        (I64, [2, 5, 300, 3], false),
        (U8, [1, 700, 90, 1], false),
        (F32, [1, 2, 9001, 4], true),
    ] {
        let (base, updates) = (whole(dtype, &[outer, n, inner], 99.0, 1), whole(dtype, &[outer, m, inner], 99.0, 2));
        let indices = whole(I32, &[outer, m, if is_shared { 1 } else { inner }], n as f32 * 1.2, 3);
        cases.extend([base.scatter(1, &indices, &updates), base.scatter_add(1, &indices, &updates)]);
    }
    cases
}

fn filters(_: &Device) -> Vec<Tensor> {
    let sampling = Sampling { temperature: 1.0, top_k: 50, ..Sampling::default() };
    let filtered = |width| {
        let mut sampler = Sampler::new(width);
        sampler.set([SamplerRow { sampling: &sampling, prompt: &[], answer: &[], stream: 0 }; 2]).unwrap();
        sampler.filtered(&random(F32, &[2, width], 1))
    };
    [300, 9001].map(filtered).into()
}

fn copies_match_the_reference(device: &Device) {
    check(device, copies, close);
}

fn reductions_match_the_reference(device: &Device) {
    check(device, reductions, close);
}

fn long_rows_match_the_reference(device: &Device) {
    check(device, long_rows, close);
}

fn scans_match_the_reference(device: &Device) {
    check(device, scans, close);
}

fn sorts_match_the_reference(device: &Device) {
    check(device, sorts, close);
}

fn scatters_match_the_reference(device: &Device) {
    check(device, scatters, close);
}

fn filters_match_the_reference(device: &Device) {
    check(device, filters, close);
}

/// The reference holds integers in f64, so all 64 bits are compared with the CPU's instead.
fn wide_integers_match_the_cpu(device: &Device) {
    let edges =
        [0, 1, 31, 32, 33, 63, 64, 0xffff_ffff, 1 << 32, (1 << 62) + (1 << 38) + 1, (1 << 56) + (1 << 32), i64::MAX];
    let mixed = (1..9i64).map(|i| i.wrapping_mul(0x1e37_79b9_7f4a_7c15) >> (5 * i));
    let values: Vec<i64> = edges.into_iter().chain(mixed).flat_map(|value| [value, !value, -value]).collect();
    let floats = [0.5, 3e9, 5e9, 1e18, 2f32.powi(63), 1e19, 2f32.powi(64), f32::INFINITY, f32::NAN];
    let floats = Tensor::from_vec(floats.into_iter().flat_map(|x| [x, -x]).collect(), [18]);
    for dtype in [I64, U64] {
        let cases = || {
            let a = stored(Tensor::from_slice(&values, [values.len()]).cast(dtype));
            let b = a.reshape([values.len(), 1]);
            let mut cases = vec![&a + &b, &a - &b, &a * &b, &a << &b, &a >> &b, &a ^ &b, a.maximum(&b), a.minimum(&b)];
            cases.extend([a.lt(&b), a.equals(&b), a.floor_div(b.equals(0).select(7, &b)), floats.cast(dtype)]);
            cases.extend([I8, U16, I32, U32, DType::Bool].map(|to| a.cast(to)));
            cases.extend([a.cast(F32).bitcast(U32), a.sum(0), a.cumsum(0), (&a | 1).prod(0), a.sort(0)]);
            cases.into_iter().map(|case| case.cast(I64))
        };
        for (index, (got, want)) in cases().zip(cases()).enumerate() {
            device.eval(&[&got]).unwrap();
            assert_eq!(got.to_vec::<i64>().unwrap(), stored(want).to_vec::<i64>().unwrap(), "{dtype} case {index}");
        }
    }
}

crate::on_every_device!(
    copies_match_the_reference,
    reductions_match_the_reference,
    long_rows_match_the_reference,
    scans_match_the_reference,
    sorts_match_the_reference,
    scatters_match_the_reference,
    filters_match_the_reference,
    wide_integers_match_the_cpu,
);

#[test]
fn a_gpu_refuses_f64_by_name() {
    let sum = (random(F32, &[3], 1).cast(DType::F64) + 1.0).cast(F32);
    let error = crate::simulators()[0].eval(&[&sum]).unwrap_err().to_string();
    assert!(error.contains("f64, which runs on the CPU only"), "{error}");
}

#[test]
fn the_number_of_kernels_levels_off() {
    let mut kernels = HashSet::new();
    let mut count_after = |sizes: std::ops::Range<usize>| {
        for i in sizes {
            let x = Tensor::placeholder(F32, [2 + i * 37 % 500, 2 + i * 101 % 3001]);
            let plan = plan(&[&x.softmax(1), &x.sum(0), &x.transpose(0, 1), &x.cumsum(1)]).unwrap();
            kernels.extend(tilewright_gpu::kernels_of(&plan, Capabilities::cuda(90, 132)).unwrap());
        }
        kernels.len()
    };
    let (early, late) = (count_after(0..150), count_after(150..300));
    assert!(late - early <= early / 3 && late < 150, "{early} kernels for 150 shapes, and {late} for 300");
}

/// An element's value follows from its position, so the device makes its own inputs and counts its own mistakes.
fn the_last_of_very_many_elements_is_reached(device: &Device, shapes: &[[usize; 2]]) {
    let on_device = |tensor: Tensor| device.eval(&[&tensor]).map(|()| tensor).unwrap();
    let total = |tensor: Tensor| on_device(tensor.cast(U64).sum(..)).item::<u64>().unwrap();
    for &[rows, width] in shapes {
        let (count, pattern) = (rows * width, Tensor::arange(rows * width) % 251);
        let x = on_device(pattern.cast(U8));
        let sum = on_device(&x + 1);
        assert_eq!(on_device(sum.slice(0, count - 1..count)).item::<u8>().unwrap(), ((count - 1) % 251 + 1) as u8);
        assert_eq!(total(sum.equals(&pattern + 1)), count as u64);

        let (x, sum_to) = (x.reshape([rows, width]), |n: usize| (n * n.saturating_sub(1) / 2) as u64);
        let want = (count / 251) as u64 * sum_to(251) + sum_to(count % 251);
        assert_eq!([0, 1].map(|axis| total(on_device(x.cast(U32).sum(axis)))), [want; 2]);
        let turned = on_device(x.transpose(0, 1));
        assert_eq!(total(turned.transpose(0, 1).equals(&x)), count as u64);

        let last = |x: &Tensor| on_device(x.slice(0, rows - 1..rows).cast(F32));
        let normed = |x: &Tensor| on_device(x.cast(F32).rms_norm(1.0, 1e-5).cast(BF16));
        let error = (last(&normed(&x)) - last(&x).rms_norm(1.0, 1e-5)).abs().max(..);
        assert!(on_device(error).item::<f32>().unwrap() < 1e-2);
    }
}

const VERY_MANY: [[usize; 2]; 3] = [[1, (1 << 24) + 1], [65_537, 32_772], [32_771, 65_537]];

#[test]
#[ignore = "needs an NVIDIA GPU with 16 GiB"]
fn cuda_reaches_the_last_of_very_many_elements() {
    the_last_of_very_many_elements_is_reached(&Device::cuda(0).unwrap(), &VERY_MANY);
}

#[test]
#[ignore = "needs 12 GiB of memory"]
fn the_cpu_reaches_the_last_of_very_many_elements() {
    the_last_of_very_many_elements_is_reached(&Device::cpu().unwrap(), &VERY_MANY[..2]);
}

#[test]
fn a_plans_inputs_are_loaded_above_the_wait() {
    let (x, gain) = (Tensor::placeholder(F32, [1, 1024]), Tensor::placeholder(BF16, [1024]));
    let normed = || x.rms_norm(&gain, 1e-5);
    for result in [&x * &gain, normed(), normed().linear(&random(BF16, &[64, 1024], 1).into_weight())] {
        let kernel = &tilewright_gpu::kernels_of(&plan(&[&result]).unwrap(), Capabilities::cuda(90, 132)).unwrap()[0];
        let loads = |body: &[Statement]| {
            body.iter().filter(|s| matches!(s, Statement::Load(_, Access { memory: Memory::Buffer(_), .. }))).count()
        };
        let (early, late) = kernel.body.split_at(kernel.body.iter().position(|s| *s == Statement::Wait).unwrap());
        assert!(loads(early) >= 2 && loads(late) == 0, "{kernel}");
    }
}
