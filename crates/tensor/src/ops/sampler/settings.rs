//! What a caller asks of the sampler.

use tilewright_graph::{Result, ensure};

use super::{Sampler, SamplerRow};
use crate::Tensor;

/// One of the things that are done to logits before a token is drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    /// The logit bias, then the repetition penalty, then the presence and frequency penalties.
    Penalties,
    /// See [`Sampling::temperature`].
    Temperature,
    /// See [`Sampling::top_k`].
    TopK,
    /// See [`Sampling::top_p`].
    TopP,
    /// See [`Sampling::min_p`].
    MinP,
}

impl Stage {
    /// Every stage, in the order of `transformers`.
    pub const ALL: [Stage; 5] = [Stage::Penalties, Stage::Temperature, Stage::TopK, Stage::TopP, Stage::MinP];
}

/// How a token is drawn. The default is greedy, with no penalty and no filter.
///
/// A filter always keeps the most likely token, and keeps or drops tokens with equal logits together.
///
/// ```
/// use tilewright_tensor::{Sampling, Tensor};
///
/// let logits = Tensor::from_vec(vec![0.5f32, 3.0, -1.0, 2.5], [4]);
/// assert_eq!(Sampling::default().sample(&logits).to_vec::<u32>()?, [1]);
/// let sampling = Sampling { temperature: 0.8, top_k: 2, seed: 7, ..Sampling::default() };
/// assert!(matches!(sampling.sample(&logits).to_vec::<u32>()?[..], [1 | 3]));
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. 0 takes the highest after the penalties, whatever the filters and the order.
    pub temperature: f32,
    /// Keeps this many of the most likely tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest most likely tokens whose probabilities add up to this; 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this times as likely as the likeliest; 0 keeps all.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt or the answer.
    pub repetition_penalty: f32,
    /// Is subtracted from the logit of each token that the answer holds.
    pub presence_penalty: f32,
    /// Is subtracted once for each time that the answer holds the token.
    pub frequency_penalty: f32,
    /// Tokens and what is added to their logits; minus infinity bans one.
    pub logit_bias: Vec<(u32, f32)>,
    /// With a row's stream, it decides the draw.
    pub seed: u64,
    /// Each stage once.
    pub order: [Stage; 5],
}

impl Default for Sampling {
    fn default() -> Self {
        Sampling {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: 0,
            order: Stage::ALL,
        }
    }
}

impl Sampling {
    /// Draws a u32 token from each row of `logits [..., vocabulary]`, giving `[...]`. Rows are independent and have no
    /// history; [`Sampler`] gives each its own settings and history.
    #[track_caller]
    pub fn sample(&self, logits: &Tensor) -> Tensor {
        let Some((&vocabulary, outer)) = logits.shape().split_last() else {
            return logits.refuse(format!("cannot sample from the scalar {logits:?}"));
        };
        let (rows, mut sampler) = (outer.iter().product(), Sampler::new(vocabulary));
        let row = |stream| SamplerRow { sampling: self, prompt: &[], answer: &[], stream };
        match sampler.set((0..rows as u64).map(row)) {
            Ok(()) => sampler.tokens(&logits.reshape([rows, vocabulary])).reshape(outer),
            Err(error) => logits.refuse(error.to_string()),
        }
    }

    /// Whether every setting is in its range, for logits of this many tokens.
    pub fn check(&self, vocabulary: usize) -> Result<()> {
        for (name, value, low, high) in [
            ("the temperature", self.temperature, 0.0, 1e6),
            ("top-p", self.top_p, 0.0, 1.0),
            ("min-p", self.min_p, 0.0, 1.0),
            ("the repetition penalty", self.repetition_penalty, 1e-6, 1e6),
            ("the presence penalty", self.presence_penalty, -1e6, 1e6),
            ("the frequency penalty", self.frequency_penalty, -1e6, 1e6),
        ] {
            ensure!((low..=high).contains(&value), "{name} must be from {low} to {high}, not {value}");
        }
        for &(token, bias) in &self.logit_bias {
            ensure!((token as usize) < vocabulary, "biased token {token} is outside the vocabulary of {vocabulary}");
            ensure!(bias < f32::INFINITY, "the bias of token {token} must be a number or minus infinity, not {bias}");
        }
        let is_complete = Stage::ALL.iter().all(|stage| self.order.contains(stage));
        ensure!(is_complete, "the sampler's order must name each stage once, not {:?}", self.order);
        Ok(())
    }

    /// Whether the stage can change which token is drawn.
    pub(super) fn uses(&self, stage: Stage) -> bool {
        match stage {
            Stage::Penalties => {
                self.repetition_penalty != 1.0
                    || self.presence_penalty != 0.0
                    || self.frequency_penalty != 0.0
                    || !self.logit_bias.is_empty()
            }
            _ if self.temperature == 0.0 => false,
            Stage::Temperature => true,
            Stage::TopK => self.top_k > 0,
            Stage::TopP => self.top_p < 1.0,
            Stage::MinP => self.min_p > 0.0,
        }
    }

    /// What the logits have been divided by when this stage sees them.
    pub(super) fn temperature_at(&self, stage: Stage) -> f32 {
        let is_after = self.order.iter().take_while(|&&other| other != stage).any(|&other| other == Stage::Temperature);
        if is_after && self.temperature > 0.0 { self.temperature } else { 1.0 }
    }
}
