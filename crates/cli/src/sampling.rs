//! The options that say how tokens are drawn.

use std::hash::{BuildHasher, RandomState};

use clap::Args;
use tilewright::Sampling;

#[derive(Args)]
#[command(next_help_heading = "Sampling (by default as the model's makers say, and else greedy)")]
pub struct SamplingOptions {
    /// 0 always takes the most likely token; higher is more varied
    #[arg(long, allow_negative_numbers = true, value_parser = setting(|s| &mut s.temperature))]
    temperature: Option<f32>,
    /// Draw from the K most likely tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the fewest most likely tokens whose probabilities add up to P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    #[arg(value_parser = setting(|s| &mut s.top_p))]
    top_p: Option<f32>,
    /// Draw from the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    #[arg(value_parser = setting(|s| &mut s.min_p))]
    min_p: Option<f32>,
    /// Above 1, makes the tokens of the prompt and the answer less likely
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[arg(value_parser = setting(|s| &mut s.repetition_penalty))]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logit of each token that the answer holds
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[arg(value_parser = setting(|s| &mut s.presence_penalty))]
    presence_penalty: Option<f32>,
    /// Subtract this once for each time that the answer holds the token
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[arg(value_parser = setting(|s| &mut s.frequency_penalty))]
    frequency_penalty: Option<f32>,
    /// Add X to a token's logit, or ban it with -inf; may be given several times
    #[arg(long, value_name = "ID=X", value_parser = bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Repeat a run's draws [default: a new seed each time]
    #[arg(long)]
    seed: Option<u64>,
}

/// Parses a number that the sampler accepts for this field.
fn setting(field: fn(&mut Sampling) -> &mut f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let (mut sampling, value) = (Sampling::default(), text.parse().map_err(|_| "expected a number")?);
        *field(&mut sampling) = value;
        sampling.check(usize::MAX).map(|()| value).map_err(|error| error.to_string())
    }
}

fn bias(text: &str) -> Result<(u32, f32), &'static str> {
    let pair = text.split_once('=').and_then(|(token, bias)| token.parse().ok().zip(bias.parse().ok()));
    pair.filter(|&(_, bias)| bias < f32::INFINITY).ok_or("expected a token's id and a number, such as 17=-2.5")
}

impl SamplingOptions {
    pub fn settings(&self, defaults: &Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            logit_bias: self.logit_bias.clone(),
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
            ..Sampling::default()
        }
    }
}
