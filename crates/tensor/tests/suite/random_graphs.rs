//! Random programs give the reference's answer, fused and unfused.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use tilewright_tensor::{DType, Device, Fusion, Keep, Tensor, plan, reference};

use crate::compare::{assert_close, random, values};

/// An operation, and numbers from which its operands and parameters are taken.
type Move = (u8, usize, usize);

/// Plays the moves. Every value stays near 1 in size, so that errors do not grow.
fn build(moves: &[Move]) -> Vec<Tensor> {
    let mut made =
        vec![random(DType::F32, &[4, 6], 1), random(DType::F32, &[2, 2, 6], 2), random(DType::F32, &[12, 12], 3)];
    for &(op, a, b) in moves {
        // Mostly recent values, so that chains form.
        let x = &made[made.len() - 1 - a % made.len().min(4)];
        let (shape, rank) = (x.shape(), x.shape().len());
        let (axis, width) = (b % rank, shape[rank - 1]);
        let like: Vec<_> = made.iter().filter(|other| other.count() == x.count()).collect();
        let y = like[b % like.len()].reshape(shape);
        let kept = [&shape[..axis], &[1], &shape[axis + 1..]].concat();
        made.push(match op {
            0 => (x + y) * 0.5 + 0.25,
            1 => x * y.silu().minimum(1.0) + 0.5,
            2 => (x * x * -0.25).exp(),
            3 => x.transpose(axis as isize, -1),
            4 => (1..=x.count())
                .filter(|size| x.count() % size == 0)
                .nth(b % 5)
                .map_or(x.clone(), |size| x.reshape([size, x.count() / size])),
            5 => x.slice(axis as isize, shape[axis] / 3..shape[axis]),
            6 => x.mean(axis as isize).reshape(kept) + 1.0,
            7 => x - x.max(axis as isize).reshape(kept) * 0.5 + 1.0,
            8 => x.rms_norm(&random(DType::BF16, &[width], 4), 0.1),
            9 | 10 => x.linear(&random(DType::BF16, &[6, width], b as u64).into_weight()) / (width as f32).sqrt(),
            11 => {
                x.linear(&y.reshape([x.count() / width, width])).slice(-1, 0..(x.count() / width).min(8)) / width as f32
                    + 1.0
            }
            12 => x.take(&Tensor::from_vec(vec![0, shape[0] as u32 - 1, 0], [3])),
            13 if x.count() < 200 => Tensor::concat(&[x, &(y * 0.5)], axis as isize),
            14 if x.count() < 200 => x.pad(axis as isize, [a % 3, b % 2], 0.75),
            15 => (x + 1.0).cumsum(axis as isize) / shape[axis],
            16 => x.gather(axis as isize, &Tensor::integers(-(shape[axis] as i32)..shape[axis] as i32, shape, 5)),
            17 => x.softmax(axis as isize) + 0.5,
            18 if rank > 1 && x.count() < 200 => x.matmul(&y.transpose(-1, -2)) / width + 1.0,
            // Only stored values are rounded, since a computed one near a tie may go either way.
            19 => x * (random(DType::F32, shape, 6) + 2.0).cast([DType::BF16, DType::F16, DType::I8][b % 3]) * 0.5,
            20 => x.scatter_add(axis as isize, &Tensor::integers(0..shape[axis] as u32, shape, 7), y * 0.25),
            21 => x.slice_by(axis as isize, .., [-1, 2, -2][a % 3]),
            22 => x.layer_norm(0.5, 1.0, 0.5),
            23 => x.sort(axis as isize),
            24 => x.tanh().logsumexp(Keep(axis as isize)) * 0.5 + y.cos() * 0.25,
            _ if x.count() < 200 && rank < 4 => x.broadcast([&[2], shape].concat()),
            _ => x.maximum(&y),
        });
    }
    vec![made[made.len() - 1].clone(), made[made.len() * 2 / 3].clone()]
}

fn random_graphs_match_the_reference(device: &Device) {
    let cases = if device.name() == "cpu" { 400 } else { 60 };
    let config = ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let moves = prop::collection::vec((0..27u8, 0..8usize, 0..60usize), 1..24);
    let outcome = TestRunner::new(config).run(&moves, |moves| {
        for fusion in [Fusion::On, Fusion::Off] {
            let outputs = build(&moves);
            let outputs: Vec<_> = outputs.iter().collect();
            let (want, what) =
                (reference(&outputs).unwrap(), format!("{device:?}, {fusion:?}:\n{:#}", plan(&outputs).unwrap()));
            device.eval_with(&outputs, fusion).unwrap();
            outputs.iter().zip(want).for_each(|(output, want)| assert_close(&what, &values(output), &want, 2e-5));
        }
        Ok(())
    });
    outcome.unwrap();
}

crate::on_every_device!(random_graphs_match_the_reference);
