//! What finds a kernel's trace, or a launch's plan, again.

use std::any::TypeId;
use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;
use tilewright_graph::Result;

use super::Partition;
use super::arguments::{Value, tensors};
use crate::Tensor;

/// A function and what a call says of its arguments. It borrows them, so a lookup copies nothing.
pub struct Key<'a> {
    pub function: (TypeId, u64),
    pub outputs: &'a [Partition],
    pub values: &'a [Value<'a>],
    /// Whether it has all that a plan depends on, and not only what a trace does.
    pub is_sized: bool,
}

/// A key, as a cache keeps it.
pub struct Kept((TypeId, u64), Vec<usize>);

impl Key<'_> {
    /// The function's type fixes how many outputs and arguments there are, and which are tensors.
    #[inline(always)]
    fn words(&self, mut emit: impl FnMut(usize)) {
        let mut list = |head: usize, words: &[usize], is_shown: bool| {
            emit(head << 16 | words.len());
            words.iter().filter(|_| is_shown).for_each(|&word| emit(word));
        };
        for value in self.values {
            match *value {
                Value::Tensor(x) => list((x.dtype() as usize) << 8 | x.role as usize, x.shape(), self.is_sized),
                Value::Scalar(dtype, word) => list(dtype as usize, &[word as usize], self.is_sized),
                Value::Const(word) => list(0, &[word], true),
            }
        }
        for output in self.outputs {
            list(output.dtype as usize, &output.shape, self.is_sized);
            list(0, &output.tile, true);
        }
    }

    /// Fails if an argument holds an error.
    #[inline(always)]
    pub fn hash(&self) -> Result<u64> {
        tensors(self.values).filter(|tensor| tensor.node.is_err()).try_for_each(Tensor::check)?;
        let mut hasher = FxHasher::default();
        self.function.hash(&mut hasher);
        self.words(|word| hasher.write_usize(word));
        Ok(hasher.finish())
    }

    #[inline(always)]
    pub fn is(&self, Kept(function, words): &Kept) -> bool {
        let (mut rest, mut is_same) = (words.iter(), *function == self.function);
        self.words(|word| is_same &= rest.next() == Some(&word));
        is_same && rest.next().is_none()
    }

    pub fn keep(&self) -> Kept {
        let mut words = Vec::new();
        self.words(|word| words.push(word));
        Kept(self.function, words)
    }
}
