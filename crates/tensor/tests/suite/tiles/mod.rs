//! Users' kernels, against the tensor operations that they stand for.

mod mistakes;
mod random;

use tilewright_kernel::MatrixUnit;
use tilewright_tensor::DType::{self, BF16, Bool, F16, F32, I32, I64, U8, U32};
use tilewright_tensor::tile::{Const, Form, Input, Kernel, Output, Partition, examples, fold, listing, mma, quick_exp};
use tilewright_tensor::{Attention, Device, Error, Keep, Tensor, compile, plan, reference};

use crate::compare::{Group, assert_close, random, tolerance, values};

crate::on_every_device!(
    elementwise_kernels_mask_ragged_edges,
    rows_are_reduced,
    products_take_any_layout,
    attention_is_causal,
    the_quick_exponential_keeps_its_bound,
    loads_take_computed_indices,
    a_kernel_is_a_node_of_the_graph,
);

/// Kernels for the emitters' tests.
pub const GROUPS: &[Group] = &[|_| {
    let large = [attention([1, 8, 64], BF16, [64, 32]), attention([1, 8, 16], F16, [16, 16])];
    [elementwise(), rows(), indexed(), products(true), large.into()].concat().into_iter().map(|pair| pair.0).collect()
}];

/// A kernel's result, and the same by tensor operations.
type Pair = (Tensor, Tensor);

/// GPUs without tensor cores have too little shared memory for large products, and say so.
fn is_too_large(device: &Device, error: &Error) -> bool {
    device.capabilities().is_some_and(|gpu| gpu.matrix == MatrixUnit::Absent)
        && error.to_string().contains("shared memory")
}

fn check(device: &Device, pairs: Vec<Pair>) {
    check_to(device, pairs, tolerance);
}

fn check_to(device: &Device, pairs: Vec<Pair>, tolerance: fn(DType) -> f64) {
    let (count, mut refused) = (pairs.len(), 0);
    for (index, (got, want)) in pairs.into_iter().enumerate() {
        let (what, tolerance) = (format!("case {index}, {got:?} on {device:?}"), tolerance(want.dtype()));
        assert_eq!((got.dtype(), got.shape()), (want.dtype(), want.shape()), "{what}");
        let want = values(&want);
        if device.name() == "cpu" {
            assert_close(&format!("the reference of {what}"), &reference(&[&got]).unwrap()[0], &want, tolerance);
        }
        match device.eval(&[&got]) {
            Err(error) if is_too_large(device, &error) => refused += 1,
            result => {
                result.unwrap_or_else(|error| panic!("{what}: {error}"));
                assert_close(&what, &values(&got), &want, tolerance);
            }
        }
    }
    assert!(refused <= count * 2 / 3, "{device:?} refused {refused} of {count}");
}

fn integers(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    (random(F32, shape, seed) * 50.0).floor().cast(I32).cast(dtype).to(&Device::cpu().unwrap()).unwrap()
}

fn elementwise() -> Vec<Pair> {
    let add = |x: Tensor, y: Tensor, tile: &[usize]| {
        (Kernel::new(examples::add).call(Partition::like(&x, tile), (&x, &y)), x + y)
    };
    let mut pairs = Vec::new();
    for (dtype, shape, tile) in [
        (F32, &[5000][..], &[1024][..]),
        (F32, &[1001], &[256]),
        (BF16, &[24, 72], &[16, 32]),
        (F16, &[3, 5, 7], &[2, 4, 4]),
        (U8, &[40, 16], &[64]),
        (I64, &[9, 6], &[4, 4]),
        (I32, &[], &[]),
        (F32, &[0, 3], &[4]),
    ] {
        pairs.push(add(integers(dtype, shape, 1), integers(dtype, shape, 2), tile));
    }
    let x = random(F32, &[40, 48], 3);
    pairs.push(add(x.transpose(0, 1), random(F32, &[48, 40], 4), &[32, 32]));
    pairs.push(add(x.slice_by(1, 1.., 2), random(F32, &[24], 5).broadcast([40, 24]), &[8, 16]));
    pairs.push(add(x.clone(), random(F32, &[48], 5), &[8, 16]));
    pairs.push(add(x.clone(), x.clone(), &[1, 64]));

    let transpose =
        Kernel::new(|y: Output, x: Input| y.store(x.load((y.position(1), y.position(0)), [32, 32]).transpose(0, 1)));
    pairs.push((transpose.call(Partition::new(F32, [48, 40], [32, 32]), (&x,)), x.transpose(0, 1)));
    let above = Kernel::new(|y: Output, x: Input, limit: Tensor, shift: Tensor| {
        y.store(x.load_like(&y).gt(limit) & (y.indices(0).cast(I32) + shift).lt(y.size(1)))
    });
    let want = x.gt(0.25) & Tensor::arange(40).reshape([40, 1]).lt(28);
    pairs.push((above.call(Partition::new(Bool, [40, 48], [4, 16]), (&x, 0.25f32, 20)), want));
    let constants = Kernel::new(|y: Output, is_negative: bool| y.store(if is_negative { -0.0 } else { f32::INFINITY }));
    for (is_negative, want) in [(true, f32::NEG_INFINITY), (false, 0.0)] {
        let y = constants.call(Partition::new(F32, [3], [2]), (Const(is_negative),));
        pairs.push((1.0 / y, Tensor::full(F32, [3], want)));
    }
    pairs
}

fn elementwise_kernels_mask_ragged_edges(device: &Device) {
    check(device, elementwise());
}

fn rows() -> Vec<Pair> {
    let mut pairs = Vec::new();
    for (dtype, shape) in [(F32, &[3, 1000][..]), (BF16, &[2, 3, 77]), (F32, &[2, 5000]), (F16, &[5, 1])] {
        let (x, residual) = (random(dtype, shape, 1), random(dtype, shape, 2));
        pairs.push((Kernel::new(examples::softmax).call(Partition::rows(&x), (&x,)), x.softmax(-1)));
        let (weight, both) = (random(dtype, &shape[shape.len() - 1..], 3), [Partition::rows(&x), Partition::rows(&x)]);
        let [sum, normed] = Kernel::new(examples::add_rms_norm).call(both, (&x, &residual, &weight, 1e-5f32));
        pairs.extend([(sum, &x + &residual), (normed, (&x + &residual).rms_norm(&weight, 1e-5))]);
    }
    // A CPU's threads share so large a tile.
    let long = random(F32, &[1, 40_001], 3);
    pairs.push((Kernel::new(examples::softmax).call(Partition::rows(&long), (&long,)), long.softmax(-1)));
    let x = random(F32, &[37, 20], 4);
    pairs.push((Kernel::new(examples::softmax).call(Partition::like(&x, [16, 32]), (&x,)), x.softmax(-1)));

    // Rows of any length, a piece at a time, into outputs that have fewer axes than their input.
    let statistics = Kernel::new(|[total, best]: [Output; 2], x: Input| {
        let first = [Tensor::zeros(F32, [4, 8]), Tensor::full(F32, [4], f32::NEG_INFINITY), Tensor::zeros(U32, [4])];
        let [sums, _, at] = fold(x.tiles(1, 8), first, |round, [sums, top, at]| {
            let [piece, padded] = [x, x.padded(f32::NEG_INFINITY)].map(|x| x.load((total.position(0), &round), [4, 8]));
            let here = round * 8 + padded.argmax(1);
            [sums + piece, padded.max(1).maximum(&top), padded.max(1).gt(top).select(here, at)]
        });
        total.store(sums.sum(1));
        best.store(at);
    });
    for x in [x.clone(), x.transpose(0, 1)] {
        let outputs = [F32, U32].map(|dtype| Partition::new(dtype, &x.shape()[..1], [4]));
        pairs.extend(statistics.call(outputs, (&x,)).into_iter().zip([x.sum(1), x.argmax(1)]));
    }
    let running = Kernel::new(|y: Output, x: Input| y.store(x.load_like(&y).cumsum(0).log_softmax(0)));
    let x = random(F32, &[16, 9], 5);
    pairs.push((running.call(Partition::like(&x, [16, 4]), (&x,)), x.cumsum(0).log_softmax(0)));
    pairs
}

fn rows_are_reduced(device: &Device) {
    check(device, rows());
}

fn products(is_small: bool) -> Vec<Pair> {
    let cases = [
        (F32, [33, 50, 21], [16, 32, 8]),
        (BF16, [40, 24, 104], [32, 16, 16]),
        (F16, [7, 9, 5], [4, 2, 8]),
        (BF16, [72, 24, 392], [64, 16, 64]),
        (BF16, [136, 136, 136], [128, 128, 64]),
        (F16, [72, 72, 136], [64, 64, 128]),
        (BF16, [130, 67, 41], [128, 64, 32]),
        (BF16, [8, 8, 0], [64, 64, 64]),
    ];
    let mut pairs = Vec::new();
    for (dtype, [m, n, k], [rows, columns, depth]) in cases.into_iter().take(if is_small { 3 } else { 99 }) {
        for layout in if rows * columns > 64 * 64 { 1..3 } else { 0..4 } {
            let stored = |is_transposed: bool, shape: [usize; 2], seed| match is_transposed {
                true => random(dtype, &[shape[1], shape[0]], seed).transpose(0, 1),
                false => random(dtype, &shape, seed),
            };
            let (a, b) = (stored(layout & 1 == 1, [m, k], 1), stored(layout & 2 == 2, [k, n], 2));
            let c = Kernel::new(examples::matmul)
                .call(Partition::new(F32, [m, n], [rows, columns]), (&a, &b, Const(depth)));
            pairs.push((c, a.cast(F32).matmul(&b.cast(F32))));
        }
    }
    let batched = Kernel::new(|c: Output, a: Input, b: Input| c.store(mma(&a.load_like(&c), &b.load_like(&c), 1)));
    let (a, b) = (random(F32, &[5, 8, 8], 3), random(F32, &[5, 8, 8], 4));
    pairs.push((batched.call(Partition::like(&a, [2, 8, 8]), (&a, &b)), a.matmul(&b) + 1));
    pairs
}

/// Loops inside loops, whose tiles the copy engine brings ahead of time, or cannot since a round finds the next.
fn nested_products() -> Vec<Pair> {
    let (a, b) = (random(BF16, &[2, 64, 192], 1), random(BF16, &[2, 192, 64], 2));
    let kernel = Kernel::new(|c: Output, a: Input, b: Input, is_chained: bool| {
        c.store(fold(a.size(0), Tensor::zeros(F32, [64, 64]), |batch, sums| {
            let [sums, _] = fold(a.tiles(2, 64), [sums, Tensor::zeros(U32, [])], |round, [sums, next]| {
                let k = if is_chained { &next } else { &round };
                [mma(&a.load((&batch, 0, k), [64, 64]), &b.load((&batch, k, 0), [64, 64]), sums), &next + 1]
            });
            sums
        }))
    });
    let call = |is_chained| kernel.call(Partition::new(F32, [64, 64], [64, 64]), (&a, &b, Const(is_chained)));
    [false, true].map(|is_chained| (call(is_chained), a.cast(F32).matmul(&b.cast(F32)).sum(0))).into()
}

fn products_take_any_layout(device: &Device) {
    check(device, [products(false), nested_products()].concat());
}

fn attention([heads, length, dim]: [usize; 3], dtype: DType, [queries, keys]: [usize; 2]) -> Pair {
    let [q, k, v] = [1, 2, 3].map(|seed| random(dtype, &[heads, length, dim], seed));
    let (output, scale) = (Partition::like(&q, [queries, dim.next_power_of_two()]), (dim as f32).sqrt().recip());
    let got = Kernel::new(examples::attention).call(output, (&q, &k, &v, scale, Const(keys)));
    (got, q.unsqueeze(0).attention(&k.unsqueeze(0), &v.unsqueeze(0), &Attention::causal()).squeeze(0))
}

fn attention_is_causal(device: &Device) {
    let cases = [
        ([2, 37, 12], F32, [16, 8]),
        ([2, 70, 16], F16, [32, 16]),
        ([1, 150, 64], BF16, [64, 32]),
        ([1, 140, 128], BF16, [128, 128]),
    ];
    check(device, cases.map(|(shape, dtype, tile)| attention(shape, dtype, tile)).into());
}

fn the_quick_exponential_keeps_its_bound(device: &Device) {
    let x = Tensor::concat(&[random(F32, &[2000], 1) * 87.0, Tensor::from([f32::NEG_INFINITY, 100.0, f32::NAN])], 0);
    let kernel = Kernel::new(|y: Output, x: Input| y.store(quick_exp(&x.load_like(&y))));
    let x = x.to(device).unwrap();
    let got = values(&kernel.launch(device, Partition::like(&x, [512]), (&x,)).unwrap());
    for (x, got) in values(&x).into_iter().zip(&got).take(2000) {
        assert!((got / x.exp() - 1.0).abs() <= (3.0 + x.abs()) * 1e-7, "{got} for {x} on {device:?}");
    }
    assert!(got[2000..2002] == [0.0, f64::INFINITY] && got[2002].is_nan());
}

#[test]
fn the_guide_shows_the_kernels_that_are_tested_and_timed() {
    let (guide, source) =
        (include_str!("../../../../../docs/kernels.md"), include_str!("../../../src/tile/examples.rs"));
    let functions: Vec<_> = source.split("\npub ").skip(1).filter_map(|rest| Some(rest.split_once("\n}")?.0)).collect();
    assert_eq!(functions.len(), 5);
    functions.iter().for_each(|function| assert!(guide.contains(function), "{function}"));
}

#[test]
fn hopper_multiplies_the_guides_tiles_by_warpgroups() {
    let (a, b) = (Tensor::placeholder(BF16, [512, 512]), Tensor::placeholder(BF16, [512, 512]));
    let product = Kernel::new(examples::matmul).call(Partition::like(&a, [128, 256]), (&a, &b, Const(64)));
    for kernel in [product, attention([1, 8, 128], BF16, [128, 64]).0] {
        let [hopper, ampere] = [90, 80].map(|sm| listing(&[&kernel], Form::Ptx(sm)).unwrap());
        assert!(hopper.contains("wgmma.mma_async") && !hopper.contains("st.shared"));
        assert!(ampere.contains("mma.sync.aligned.m16n8k16") && ampere.contains("cp.async.cg"));
    }
}

fn indexed() -> Vec<Pair> {
    let table = random(BF16, &[11, 24], 1);
    let (ids, inside) = (Tensor::from([3i64, -1, 10, 0, 11, 1 << 32, 7]), Tensor::from([3u32, 0, 10, 0, 0, 0, 7]));
    let want = (ids.ge(0) & ids.lt(11)).unsqueeze(1).select(table.take(&inside), 5.0);
    let by_tile = Kernel::new(|y: Output, table: Input, ids: Input| {
        y.store(table.padded(5).load((ids.load((y.position(0),), [1]), y.position(1)), [16]))
    });
    let by_element = Kernel::new(|y: Output, table: Input, ids: Input| {
        y.store(table.padded(5).gather((ids.gather((y.indices(0),)), y.indices(1))))
    });
    // A stencil, whose first index wraps below zero and comes back.
    let before = Kernel::new(|y: Output, x: Input| y.store(x.gather((y.indices(0), y.indices(1) - 3 + 2))));
    let reversed = Kernel::new(|y: Output, x: Input| y.store(x.load_like(&y).flip(0) - x.load_like(&y).max(Keep(0))));
    let x = random(F32, &[8, 5], 2);
    vec![
        (by_tile.call(Partition::new(BF16, [7, 24], [16]), (&table, &ids)), want.clone()),
        (by_element.call(Partition::new(BF16, [7, 24], [4, 16]), (&table, &ids)), want),
        (before.call(Partition::like(&table, [4, 8]), (&table,)), table.slice(1, ..23).pad(1, [1, 0], 0)),
        (reversed.call(Partition::like(&x, [8, 2]), (&x,)), x.flip(0) - x.max(Keep(0))),
    ]
}

fn loads_take_computed_indices(device: &Device) {
    check(device, indexed());
}

fn a_kernel_is_a_node_of_the_graph(device: &Device) {
    let weight = random(F32, &[20], 1).into_weight();
    let both = |x: &Tensor, y: &Tensor| {
        Kernel::new(examples::add_rms_norm).call([Partition::rows(x), Partition::rows(x)], (x, y, &weight, 1e-5f32))
    };
    let layer = compile(|x: &Tensor| {
        let [sum, normed] = both(&x.exp(), &x.slice(0, 1..2).broadcast(x.shape()));
        (sum * normed).sum(0)
    });
    for seed in 2..5 {
        let x = random(F32, &[3, 20], seed);
        let sum = x.exp() + x.slice(0, 1..2);
        let want = values(&(&sum * sum.rms_norm(&weight, 1e-5)).sum(0));
        assert_close("compiled", &values(&layer.call_on(device, &x).unwrap()), &want, 2e-6);
    }

    // Both outputs come from one step, and either can be had without the other.
    let x = random(F32, &[3, 20], 5);
    let [sum, normed] = both(&x, &x);
    assert_eq!(plan(&[&sum, &normed]).unwrap().to_string(), "tile_add_rms_norm on [1, 1] tiles\n");
    check(device, vec![(normed, (&x + &x).rms_norm(&weight, 1e-5)), (sum, &x + &x)]);

    for y in [x.clone(), random(F32, &[20, 3], 6).transpose(0, 1), random(F32, &[3, 20], 7)] {
        let z = Kernel::new(examples::add).launch(device, Partition::like(&x, [16]), (&x, &y)).unwrap();
        assert_eq!(z.device().as_ref(), Some(device));
        assert_close("launched", &values(&z), &values(&(&x + &y)), 1e-7);
    }
}
