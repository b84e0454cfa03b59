//! Attention, dense and paged.

use DType::{BF16, F16, F32};
use tilewright_tensor::{Attention, DType, Device, Pages, Tensor};

use crate::compare::{Group, check, close, floats, keeps_denormals, random, rotation, words};

pub const GROUPS: &[Group] = &[dense, paged];

/// Two sequences with scattered pages are filled in turn, then decoded together and alone.
fn paged(device: &Device) -> Vec<Tensor> {
    let mut cases = Vec::new();
    for (dtype, heads, kv_heads, dim, page, long, window, soft_cap) in [
        (F32, 4, 2, 16, 4, 150, None, None),
        (BF16, 3, 1, 64, 16, 70, None, None),
        (F16, 2, 2, 20, 5, 21, None, None),
        (F32, 1, 1, 256, 16, 9, None, None),
        (F32, 2, 1, 16, 16, 150, Some(67), Some(1.5)),
        (BF16, 2, 2, 16, 4, 9, Some(1), None),
        (BF16, 8, 2, 64, 576, 40, None, None),
        (F16, 10, 1, 96, 528, 37, None, Some(2.0)),
        (BF16, 2, 1, 128, 16, 50, Some(19), None),
    ] {
        let options = Attention { scale: Some(0.4), window, soft_cap, ..Attention::causal() };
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
            let [k, v] = [1, 2].map(|more| head(kv_heads, seed + more));
            // Queries of the cache's own type take another path.
            let q = if seed == 20 && dim == 96 { q.cast(dtype) } else { q };
            cases.push(q.paged_attention_with(&k, &v, &pool, &pages, &options));
        }
    }
    cases
}

fn dense(device: &Device) -> Vec<Tensor> {
    let (plain, causal) = (Attention::default(), Attention::causal());
    let padding = |keys: usize| floats(&[4.5, -1.0]).reshape([2, 1, 1, 1]).lt(&Tensor::arange(keys));
    let mut cases = Vec::new();
    for (dtype, [batch, heads, kv_heads, queries, keys, dim, value_dim], options) in [
        (F32, [1, 2, 2, 70, 70, 32, 32], causal.clone()),
        (F32, [2, 4, 2, 3, 150, 20, 7], plain.clone()),
        (F32, [1, 1, 1, 9, 5, 1, 3], Attention { scale: Some(-2.0), ..causal.clone() }),
        (F32, [2, 2, 1, 12, 12, 16, 16], Attention { mask: Some(padding(12)), ..causal.clone() }),
        (F32, [1, 2, 2, 1, 300, 128, 128], Attention { window: Some(200), ..causal.clone() }),
        (F32, [1, 1, 1, 40, 40, 260, 260], Attention { window: Some(3), ..plain.clone() }),
        (BF16, [1, 2, 1, 200, 260, 128, 128], causal.clone()),
        (BF16, [1, 1, 1, 300, 300, 64, 64], Attention { window: Some(70), soft_cap: Some(2.0), ..causal.clone() }),
        (F16, [2, 1, 1, 130, 33, 40, 40], Attention { mask: Some(random(F16, &[130, 33], 9)), ..plain.clone() }),
        (F16, [2, 6, 2, 1, 77, 64, 64], Attention { mask: Some(padding(77)), ..plain.clone() }),
        (F32, [1, 1, 1, 2, 0, 4, 4], plain.clone()),
        (BF16, [1, 8, 2, 1, 1100, 64, 64], Attention { window: Some(600), scale: Some(1.5), ..causal.clone() }),
        (F16, [1, 1, 1, 9, 700, 20, 20], Attention { mask: Some(random(F32, &[700], 9)), ..causal.clone() }),
        (F32, [1, 6, 1, 1, 900, 24, 24], causal.clone()),
        (F32, [2, 2, 1, 70, 90, 24, 18], Attention { mask: Some(padding(90)), ..causal.clone() }),
        (F32, [2, 4, 2, 146, 170, 8, 8], Attention { mask: Some(padding(170)), window: Some(90), ..causal.clone() }),
        (F32, [1, 8, 8, 130, 70, 8, 8], Attention { mask: Some(Tensor::arange(70).lt(66)), ..plain.clone() }),
        (F32, [1, 1, 1, 100, 50, 128, 128], causal.clone()),
        (BF16, [1, 3, 1, 50, 70, 36, 7], Attention { window: Some(20), ..plain.clone() }),
        (BF16, [1, 1, 1, 150, 80, 200, 256], causal.clone()),
        (F16, [1, 2, 2, 140, 400, 64, 128], Attention { window: Some(150), ..causal.clone() }),
    ] {
        // Heads are views, as they are after a projection.
        let draw = |heads, len, dim, seed| random(dtype, &[batch, len, heads, dim], seed).transpose(1, 2);
        let q = (draw(heads, queries, dim, 1) * 4.0).to(&Device::cpu().unwrap()).unwrap();
        let mixed = q.attention(&draw(kv_heads, keys, dim, 2), &draw(kv_heads, keys, value_dim, 3), &options);
        // A projection takes each query's heads side by side, and attention then stores them so.
        cases.push(if keys % 20 == 10 { mixed.transpose(1, 2) } else { mixed });
    }
    // Keys that are stored transposed, and values that planes cannot hold.
    for dtype in [F32, BF16] {
        let (q, k) = (random(dtype, &[1, 1, 72, 16], 4), random(dtype, &[1, 1, 16, 72], 5).transpose(2, 3));
        cases.push(q.attention(&k, &k, &plain));
        cases.push(q.slice(2, 0..2).attention(&k, &k, &plain));
    }
    let q = random(F32, &[1, 1, 72, 16], 4);
    let small = if keeps_denormals(device) { 1e-37 } else { 1e-30 };
    let [tiny, infinite] = [&q * small, Tensor::arange(16).equals(3).select(f64::INFINITY, &q)]
        .map(|v| v.to(&Device::cpu().unwrap()).unwrap());
    cases.extend([q.attention(&q, &tiny, &causal) * (1.0 / small), q.attention(&q, &infinite, &causal)]);
    cases
}

fn dense_attention_matches_the_reference(device: &Device) {
    check(device, dense, close);
}

fn paged_attention_matches_the_reference(device: &Device) {
    check(device, paged, close);
}

crate::on_every_device!(dense_attention_matches_the_reference, paged_attention_matches_the_reference);
