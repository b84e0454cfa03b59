//! Matmuls and attention of random sizes, types and layouts give the reference's answer.

use DType::{BF16, F16, F32};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};
use tilewright_tensor::{Attention, DType, Device, Engine, Tensor, Tiling, reference};

use crate::compare::{assert_close, random, tolerance, values};

/// A view of shape `[batch..., rows, columns]`: plain, transposed, cut from a larger tensor, or partly repeated.
fn laid_out(dtype: DType, shape: &[usize], layout: usize, seed: u64) -> Tensor {
    let (rank, columns) = (shape.len(), shape[shape.len() - 1]);
    let resized = |axis: usize, size| random(dtype, &[&shape[..axis], &[size], &shape[axis + 1..]].concat(), seed);
    match layout {
        0 => random(dtype, &[&shape[..rank - 2], &[columns, shape[rank - 2]]].concat(), seed).transpose(-1, -2),
        1 => resized(rank - 1, columns + 3).slice(-1, 3..),
        2 => resized(rank - 1, (columns + 8).next_multiple_of(8)).slice(-1, 8..8 + columns),
        3 => resized(rank - 1, 2 * columns).slice_by(-1, .., 2),
        4..=6 => resized([0, rank - 2, rank - 1][layout - 4], 1).broadcast(shape),
        _ => random(dtype, shape, seed),
    }
}

fn size(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![1..10usize, 1..=most, (1..=most / 8).prop_map(|eights| 8 * eights)]
}

fn run<S: Strategy>(device: &Device, cases: u32, roundings: f64, inputs: S, build: impl Fn(S::Value) -> Tensor) {
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        let result = build(input);
        let want = reference(&[&result]).unwrap().remove(0);
        match device.eval(&[&result]) {
            Ok(()) => {
                assert_close(&format!("{device:?}"), &values(&result), &want, roundings * tolerance(result.dtype()))
            }
            Err(error) => prop_assert!(
                ["it offers", "the CPU has no"].iter().any(|why| error.to_string().contains(why)),
                "{error}"
            ),
        }
        Ok(())
    });
    outcome.unwrap();
}

fn random_matmuls_match_the_reference(device: &Device) {
    let engines =
        select(vec![None, None, Some(Engine::Fma), Some(Engine::Mma), Some(Engine::Wgmma), Some(Engine::Streaming)]);
    let types = select(vec![(F32, F32), (F32, BF16), (BF16, F32), (BF16, BF16), (F16, F16), (F16, BF16)]);
    let inputs = (1..4usize, size(140), size(140), size(200), types, [0..10usize, 0..10usize], engines);
    run(device, 30, 1.0, inputs, |(batch, m, n, k, (a, b), layouts, engine)| {
        let tiling = Tiling { engine: engine.filter(|_| device.name() != "cpu"), tile: None };
        // The offset keeps a lone result from being all cancellation.
        laid_out(a, &[batch, m, k], layouts[0], 1).matmul_with(&laid_out(b, &[batch, k, n], layouts[1], 2), tiling) + 4
    });
}

fn random_attention_matches_the_reference(device: &Device) {
    let sizes = (1..3usize, 1..3usize, 1..4usize, size(100), size(300), size(72), size(72));
    let options = (
        any::<bool>(),
        prop::option::weighted(0.3, 1..200usize),
        prop::option::weighted(0.2, 1f32..5.0),
        prop::bool::weighted(0.3),
    );
    let inputs = (sizes, select(vec![F32, BF16]), [0..16usize, 0..16usize, 0..16usize], options);
    // Tensor cores take the weights rounded to the type, and the result is rounded again.
    run(
        device,
        12,
        2.0,
        inputs,
        |(
            (batch, kv_heads, group, queries, keys, dim, value_dim),
            dtype,
            layouts,
            (causal, window, soft_cap, is_masked),
        )| {
            let mask = is_masked.then(|| random(F32, &[batch, 1, queries, keys], 4).lt(0.0));
            let q = laid_out(dtype, &[batch, kv_heads * group, queries, dim], layouts[0], 1);
            let [k, v] = [(dim, 1), (value_dim, 2)]
                .map(|(dim, i)| laid_out(dtype, &[batch, kv_heads, keys, dim], layouts[i], 1 + i as u64));
            q.attention(&k, &v, &Attention { scale: None, causal, window, soft_cap, mask })
        },
    );
}

crate::on_every_device!(random_matmuls_match_the_reference, random_attention_matches_the_reference);
