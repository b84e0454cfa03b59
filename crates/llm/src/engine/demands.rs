//! What a draw can need besides its sampling: a mask of the tokens allowed, and the likeliest alternatives.

use tilewright_tensor::{DType, Draw, Tensor};

use super::Engine;
use super::batch::reset;
use crate::Extras;

const BITS: usize = u32::BITS as usize;

/// For one draw.
pub struct Demands {
    /// See [`crate::Constraint::allowed`].
    pub allowed: Option<Vec<u32>>,
    pub wants_alternatives: bool,
}

/// What a program does for all its rows, because some row demands it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Additions {
    pub has_masks: bool,
    pub has_alternatives: bool,
}

impl Engine {
    pub(super) fn set_demands(&mut self, demands: &[&Demands], rows: usize) -> Additions {
        let vocabulary = self.decoder.config().vocabulary;
        let has_masks = demands.iter().any(|demand| demand.allowed.is_some());
        let has_alternatives = demands.iter().any(|demand| demand.wants_alternatives);
        reset(&mut self.masks, if has_masks { rows * vocabulary.div_ceil(BITS) } else { 0 }, u32::MAX);
        for (mask, demand) in self.masks.chunks_mut(vocabulary.div_ceil(BITS)).zip(demands) {
            if let Some(allowed) = &demand.allowed {
                mask.iter_mut().enumerate().for_each(|(at, word)| *word = allowed.get(at).copied().unwrap_or(0));
            }
        }
        self.alternatives = if has_alternatives { Extras::MAX_ALTERNATIVES.min(vocabulary) } else { 0 };
        Additions { has_masks, has_alternatives }
    }

    /// The likeliest tokens of a row of the last step, if any row wanted them.
    pub(crate) fn alternatives(&self, row: usize) -> &[Draw] {
        let rows = self.draws.len() / (1 + self.alternatives);
        &self.draws[rows + row * self.alternatives..][..self.alternatives]
    }
}

fn sizes(logits: &Tensor) -> [usize; 2] {
    logits.shape().try_into().unwrap_or_default()
}

/// The input that holds the masks for these logits.
pub fn masks_for(logits: &Tensor) -> Tensor {
    let [rows, vocabulary] = sizes(logits);
    Tensor::placeholder(DType::U32, [rows, vocabulary.div_ceil(BITS), 1])
}

pub fn masked(logits: &Tensor, masks: &Tensor) -> Tensor {
    let bits = ((masks >> Tensor::arange(BITS)) & 1u32).flatten(1, 2).slice(1, 0..sizes(logits)[1]);
    bits.equals(0).select(f32::NEG_INFINITY, logits)
}

/// Each row's likeliest tokens, as [`Draw`]s.
pub fn likeliest(logits: &Tensor) -> Tensor {
    let count = Extras::MAX_ALTERNATIVES.min(sizes(logits)[1]);
    let (values, tokens) = logits.cast(DType::F32).log_softmax(1).top_k(1, count);
    Tensor::stack(&[tokens, values.bitcast(DType::U32)], 2).flatten(0, 1)
}
