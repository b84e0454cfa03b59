//! The sampler's graph. Every filter is a cut: a logit for each row, below which tokens are dropped.

use std::mem::offset_of;

use tilewright_graph::DType::{F32, U32};
use tilewright_graph::Op;

use super::{EDIT_WORDS, Edit, HEADER_WORDS, Header, SamplerLayout, Stage, WHOLE};
use crate::ops::random::uniform_rows;
use crate::{Keep, Tensor};

/// Logits on their way through the stages. What is cheap is built anew for each use, so that it fuses into every step
/// that reads it and is never stored.
pub(super) struct Scores {
    logits: Tensor,
    settings: Tensor,
    layout: SamplerLayout,
    /// The logits with the penalties so far.
    edited: Tensor,
    /// Each `[rows, 1]`: an f32 logit, or its u32 sort key.
    cuts: Vec<Tensor>,
}

impl Scores {
    #[track_caller]
    pub fn new(operands: &[Tensor; 2], layout: SamplerLayout) -> Scores {
        let [logits, settings] = operands.clone();
        let mut scores = Scores { edited: logits.clone(), logits, settings, layout, cuts: Vec::new() };
        for stage in layout.stages.into_iter().flatten() {
            match stage {
                Stage::Penalties => (scores.edited, scores.cuts) = (scores.penalised(), Vec::new()),
                Stage::Temperature => {}
                Stage::TopK => {
                    let ones = Tensor::ones(U32, scores.edited.shape());
                    scores.cut_at(&ones, offset_of!(Header, top_k));
                }
                Stage::TopP => {
                    let shares = (scores.kept() * scores.float(offset_of!(Header, sharpness))).softmax(-1);
                    scores.cut_at(&(shares * WHOLE + 0.5).cast(U32), offset_of!(Header, mass));
                }
                Stage::MinP => {
                    let highest = scores.edited.cast(F32).max(Keep(-1));
                    scores.cuts.push(highest - scores.float(offset_of!(Header, margin)));
                }
            }
        }
        scores
    }

    /// Cuts where the weights of the highest logits reach the header's word at this byte.
    #[track_caller]
    fn cut_at(&mut self, weights: &Tensor, target: usize) {
        let keys = self.edited.sort_keys();
        self.cuts.push(Tensor::apply(Op::Threshold, &[&keys, weights, &self.words(target, 1)]));
    }

    /// `[rows, count]` of the header, from this byte.
    #[track_caller]
    fn words(&self, byte: usize, count: usize) -> Tensor {
        self.settings.slice(1, byte / 4..byte / 4 + count)
    }

    #[track_caller]
    fn float(&self, byte: usize) -> Tensor {
        self.words(byte, 1).bitcast(F32)
    }

    /// The edited logits, or minus infinity below a cut. A cut that is NaN drops nothing.
    #[track_caller]
    fn kept(&self) -> Tensor {
        let mut kept = self.edited.cast(F32);
        for cut in &self.cuts {
            let cut = if cut.dtype() == U32 { from_keys(cut) } else { cut.clone() };
            kept = kept.lt(&cut).select(f32::NEG_INFINITY, &kept);
        }
        kept
    }

    #[track_caller]
    fn penalised(&self) -> Tensor {
        let (edits, kept) = (self.layout.edits, self.kept());
        let field = |byte: usize| {
            let start = HEADER_WORDS + byte / 4;
            Tensor::apply(Op::Slice { axis: 1, start, len: edits, step: EDIT_WORDS }, &[&self.settings])
        };
        let float = |byte| field(byte).bitcast(F32);
        let (tokens, repetition) = (field(offset_of!(Edit, token)), float(offset_of!(Edit, repetition)));
        let biased = Tensor::apply(Op::Gather(1), &[&kept, &tokens]) + float(offset_of!(Edit, bias));
        let repeated = biased.lt(0).select(&biased * &repetition, &biased / &repetition);
        let updates = repeated - float(offset_of!(Edit, penalty));
        let lines = |x: &Tensor| x.unsqueeze(-1);
        Tensor::apply(Op::Scatter(None), &[&lines(&kept), &lines(&tokens), &lines(&updates)]).reshape(kept.shape())
    }

    /// What has the drawn token as its highest.
    #[track_caller]
    fn noisy(&self) -> Tensor {
        if !self.layout.stages.contains(&Some(Stage::Temperature)) {
            return self.kept();
        }
        let (temperatures, keys) =
            (self.float(offset_of!(Header, temperature)), self.words(offset_of!(Header, key), 2));
        with_noise(&self.kept(), &temperatures, &keys)
    }

    #[track_caller]
    pub fn tokens(&self) -> Tensor {
        self.noisy().argmax(-1)
    }

    #[track_caller]
    pub fn draws(&self) -> Tensor {
        Tensor::apply(Op::Pick, &[&self.noisy(), &self.logits.cast(F32)])
    }

    #[track_caller]
    pub fn tempered(&self) -> Tensor {
        let (temperatures, kept) = (self.float(offset_of!(Header, temperature)), self.kept());
        temperatures.gt(0).select(&kept / &temperatures, &kept)
    }
}

/// The f32 values that have these [`Tensor::sort_keys`].
#[track_caller]
fn from_keys(keys: &Tensor) -> Tensor {
    const SIGN: u32 = 1 << 31;
    keys.lt(SIGN).select(!keys, keys ^ SIGN).bitcast(F32)
}

/// The highest of logits plus Gumbel noise is distributed as their softmax.
#[track_caller]
fn with_noise(logits: &Tensor, temperatures: &Tensor, keys: &Tensor) -> Tensor {
    logits - temperatures * (-uniform_rows(keys, logits.shape().last().copied().unwrap_or(0)).log()).log()
}

impl Tensor {
    /// Draws an index from each row of these logits, `[rows, n]`, at the row's temperature; 0 takes the highest.
    /// [`crate::Sampling`] adds penalties and filters.
    ///
    /// `temperatures` is `[rows]` and `keys` is u32 `[rows, 2]`, from [`crate::random_key`]. The result is u32
    /// `[rows, 2]`, laid out as [`crate::Draw`]s, so that one small transfer brings back all that a decoder needs.
    #[track_caller]
    pub fn sample(&self, temperatures: &Tensor, keys: &Tensor) -> Tensor {
        let &[rows, _] = self.shape() else {
            return self.refuse(format!("cannot sample from {self:?}: it needs two axes"));
        };
        if (keys.dtype(), keys.shape()) != (U32, &[rows, 2]) {
            return keys.refuse(format!("sampling from {self:?} takes u32 keys [{rows}, 2], not {keys:?}"));
        }
        let logits = self.cast(F32);
        Tensor::apply(Op::Pick, &[&with_noise(&logits, &temperatures.cast(F32).reshape([rows, 1]), keys), &logits])
    }
}
