//! Random kernels of one tile, against the same operations on whole tensors. All values are small integers, so every
//! device must give exactly the same.

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tilewright_tensor::DType::{self, BF16, F16, F32, I32, I64, U32};
use tilewright_tensor::tile::{Input, Kernel, Output, Partition, fold, mma};
use tilewright_tensor::{Device, Keep, Tensor};

use crate::compare::random;

crate::on_every_device!(random_kernels_agree_with_tensors);

#[derive(Clone)]
struct Writer {
    rng: TestRng,
    /// Inside a kernel, the rounds of each loop.
    rounds: Option<Tensor>,
    depth: usize,
}

const ROUNDS: u32 = 3;

impl Writer {
    fn below(&mut self, end: usize) -> usize {
        self.rng.next_u32() as usize % end
    }

    fn chain(&mut self, mut pool: Vec<Tensor>, steps: usize) -> Tensor {
        for _ in 0..steps {
            let (x, y) = (pool[pool.len() - 1].clone(), pool[self.below(pool.len())].clone());
            // Small enough that bf16 holds it.
            pool.push(((self.step(&x, &y, &pool).cast(I32) & 7) - 3).cast(x.dtype()));
        }
        pool.remove(pool.len() - 1)
    }

    fn step(&mut self, x: &Tensor, y: &Tensor, pool: &[Tensor]) -> Tensor {
        let (axis, shape) = (self.below(2), [x.shape()[0], x.shape()[1]]);
        let (len, axis, wide) =
            (shape[axis], axis as isize, x.cast(if x.dtype().is_float() { F32 } else { x.dtype() }));
        let square = |len: usize, index: Tensor| ((index.reshape([len, 1]) * Tensor::arange(len)) & 3).cast(x.dtype());
        match self.below(13) {
            0 => x.lt(y).select(x * y, y - x),
            1 => wide.sum(Keep(axis)) + y,
            2 => x.max(Keep(axis)) + y.min(Keep(1 - axis)) + x.argmax(Keep(axis)).cast(x.dtype()),
            3 => wide.cumsum(axis) + y,
            4 => x.transpose(0, 1).reshape(shape) + y,
            5 => x.flip(axis) + y,
            6 if len > 1 => Tensor::concat(&[y.slice_by(axis, 1.., 2), x.slice(axis, ..len as isize / 2)], axis),
            7 if len > 4 => x.slice(axis, 3..3 + len as isize / 2).repeat(axis, 2) + y,
            8 => x.gather(axis, &(y.cast(I32) + 1).cast(U32)) + y.gt(0).transpose(0, 1).reshape(shape).cast(x.dtype()),
            9 if x.dtype().is_float() => mma(x, &square(shape[1], Tensor::arange(shape[1])), y),
            10 if x.dtype().is_float() => mma(&mma(x, &y.transpose(0, 1), 0).clamp(-9, 9).cast(x.dtype()), x, 0),
            11 | 12 if self.depth < 2 => self.repeated(x, y, pool),
            _ => wide.sum(..) + y,
        }
    }

    fn repeated(&mut self, x: &Tensor, y: &Tensor, pool: &[Tensor]) -> Tensor {
        let inner = Writer {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &[self.below(256) as u8; 32]),
            depth: self.depth + 1,
            ..self.clone()
        };
        // The two tiles change places in each round.
        let body = |round: Tensor, [a, b]: [Tensor; 2]| {
            [inner.clone().chain([pool, &[b + round.cast(x.dtype())]].concat(), 2), a]
        };
        let first = [x.clone(), y.clone()];
        let [a, b] = match &self.rounds {
            Some(rounds) => fold(rounds, first, body),
            None => (0..ROUNDS).fold(first, |tiles, round| body(Tensor::full(U32, [], round), tiles)),
        };
        a + b
    }
}

fn case(seed: u8) -> (Tensor, Tensor) {
    let mut writer = Writer { rng: TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]), rounds: None, depth: 0 };
    let dtype: DType = [F32, BF16, BF16, F16, I32, I64][writer.below(6)];
    let tile = [[1, 8], [4, 2], [2, 32], [16, 16], [32, 16], [16, 32], [32, 1]][writer.below(7)];
    let shape = tile.map(|len| len - writer.below(2) * (len / 4));
    let [x, y] = [1, 2].map(|more| (random(F32, &shape, u64::from(seed) + more) * 3.0).round().cast(dtype));
    let y = if writer.below(2) == 0 { y } else { y.reshape([shape[1], shape[0]]).transpose(0, 1) };
    let padded = |x: &Tensor| x.pad(0, [0, tile[0] - shape[0]], 0).pad(1, [0, tile[1] - shape[1]], 0);
    let want = writer.clone().chain(vec![padded(&x), padded(&y)], 5).at((..shape[0] as isize, ..shape[1] as isize));
    let kernel = Kernel::new(move |z: Output, x: Input, y: Input, rounds: Tensor| {
        let tiles = vec![x.load_like(&z), y.load_like(&z)];
        z.store(Writer { rounds: Some(rounds), ..writer.clone() }.chain(tiles, 5))
    });
    (kernel.call(Partition::like(&x, tile), (&x, &y, ROUNDS)), want)
}

fn random_kernels_agree_with_tensors(device: &Device) {
    super::check_to(device, (0..60).map(case).collect(), |_| 0.0);
}
