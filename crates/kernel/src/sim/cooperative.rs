//! A subgroup's square sums. Products of f16 are added as tensor cores do it, rounding toward zero.

use half::f16;
use tilewright_graph::DType;

use super::block::{Machine, Outcome};
use super::matrix::teams;
use crate::ir::{Cooperative, Square, Value};

/// Stands for a subgroup in the record of races, since any of its threads may make an access.
const SUBGROUP: u64 = 1 << 31;

impl Machine<'_> {
    pub fn cooperative(&mut self, instruction: &Cooperative, active: &[bool]) -> Outcome {
        let side = self.kernel.squares.side as usize;
        for first in teams(active, self.subgroup)? {
            let differs = |value: &Value| self.words(*value)[first..][..self.subgroup].windows(2).any(|w| w[0] != w[1]);
            if instruction.operands().iter().any(differs) {
                return Err("a subgroup's threads disagree on a matrix operand".into());
            }
            match instruction {
                Cooperative::Clear(sum) => _ = self.squares.insert((first, *sum), vec![0.0; side * side]),
                Cooperative::Multiply { dtype, sums, a, b } => {
                    let mut read = |squares: &[Square]| {
                        squares.iter().map(|square| self.square(*dtype, square, first)).collect::<Result<Vec<_>, _>>()
                    };
                    let (a, b) = (read(a)?, read(b)?);
                    for (index, &sum) in sums.iter().enumerate() {
                        let (a, b) = (&a[index / b.len()], &b[index % b.len()]);
                        for (at, sum) in self.sum(first, sum)?.iter_mut().enumerate() {
                            *sum = add_products(*dtype, *sum, &a[at / side * side..][..side], &b[at % side * side..]);
                        }
                    }
                }
                Cooperative::Add { to, from, factor } => {
                    let (factor, from) = (f32::from_bits(self.words(*factor)[first]), self.sum(first, *from)?.clone());
                    self.sum(first, *to)?.iter_mut().zip(from).for_each(|(to, from)| *to += from * factor);
                }
                Cooperative::Store { sum, to } => {
                    for (byte, value) in
                        self.bytes(DType::F32, to, first, true)?.into_iter().zip(self.sum(first, *sum)?.clone())
                    {
                        self.shared[to.at.array].0.memory.lock().write(byte, &value.to_le_bytes());
                    }
                }
            }
        }
        Ok(())
    }

    fn sum(&mut self, first: usize, sum: usize) -> Result<&mut Vec<f32>, String> {
        self.squares.get_mut(&(first, sum)).ok_or_else(|| format!("sum{sum} is used before it is cleared"))
    }

    /// Where each of a square's elements is, row by row.
    fn bytes(&mut self, dtype: DType, square: &Square, first: usize, is_store: bool) -> Result<Vec<usize>, String> {
        let (side, pitch) = (self.kernel.squares.side as usize, 4 * square.pitch as usize);
        let (array, start) = self.address(square.at, first);
        let steps = if square.transposed { [dtype.size(), pitch] } else { [pitch, dtype.size()] };
        let bytes = Vec::from_iter((0..side * side).map(|at| start + at / side * steps[0] + at % side * steps[1]));
        let (binding, races) = &mut self.shared[array];
        let fault = |what| Err(format!("a square at byte {start} of shared{array} {what}"));
        if bytes[bytes.len() - 1] >= binding.bytes || !(start | pitch).is_multiple_of(16) {
            fault("is out of bounds or misaligned")
        } else if bytes.iter().any(|byte| races.touch(byte / 4, SUBGROUP + first as u64, is_store)) {
            fault("races with a thread")
        } else {
            Ok(bytes)
        }
    }

    fn square(&mut self, dtype: DType, square: &Square, first: usize) -> Result<Vec<f32>, String> {
        let (bytes, cells) = (self.bytes(dtype, square, first, false)?, self.shared[square.at.array].0.memory.lock());
        let element = |byte| match *cells.read(byte, dtype.size())? {
            [low, high] => Some(f16::from_le_bytes([low, high]).to_f32()),
            ref bytes => Some(bytemuck::pod_read_unaligned(bytes)),
        };
        bytes.into_iter().map(element).collect::<Option<_>>().ok_or_else(|| "a square reads unwritten memory".into())
    }
}

fn add_products(dtype: DType, sum: f32, a: &[f32], b: &[f32]) -> f32 {
    match dtype {
        DType::F16 => super::matrix::add_toward_zero(sum, a, b),
        _ => a.iter().zip(b).fold(sum, |sum, (a, &b)| a.mul_add(b, sum)),
    }
}
