//! RoPE's frequencies. They are f32 throughout, as the models were trained: at a late position their last bit shows.

use std::f32::consts::TAU;

use serde_json::Value;
use tilewright_tensor::MAX_POSITION;

use super::{Config, Family};
use crate::keys::{Keys, Outcome, merged};

/// Other frequencies for every token of a sequence that is longer than the model was first trained for.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LongRope {
    /// The longest sequence that does not use them.
    pub after: usize,
    /// Radians per position, for each pair.
    pub frequencies: Vec<f32>,
}

#[derive(Default)]
struct Turning {
    frequencies: Vec<f32>,
    long: Option<LongRope>,
    scale: Option<f32>,
    /// How far the scaling stretches the context.
    reach: usize,
}

/// Reads the layout of `transformers` 4 (`rope_theta`, `rope_scaling`) or 5 (`rope_parameters`).
pub fn apply(json: &Value, config: &mut Config) -> Outcome<()> {
    let stored = &json["rope_parameters"];
    let is_by_layer = stored.get("full_attention").is_some() || stored.get("sliding_attention").is_some();
    let mut outer = Value::Null;
    for key in ["rope_theta", "partial_rotary_factor"] {
        outer[key] = json[key].clone();
    }
    let mut full = merged([&outer, if is_by_layer { &stored["full_attention"] } else { stored }]);
    if json["rope_scaling"].is_object() {
        full["rope_type"] = Value::Null;
        full = merged([&full, &json["rope_scaling"]]);
    }
    if let Some(trained) = json.optional::<usize>(TRAINED)? {
        full[TRAINED] = trained.into();
    }
    let turning = turning(&full, config)?;
    if config.family == Family::Gemma3 || is_by_layer {
        if config.family == Family::Gemma3 {
            outer["rope_theta"] = json["rope_local_base_freq"].clone();
        }
        let own = self::turning(&merged([&outer, &stored["sliding_attention"]]), config)?;
        if own.long.is_some() || own.scale.is_some() {
            return Err("only layers without a window can have `yarn` or `longrope` to themselves".into());
        }
        config.window_frequencies = Some(own.frequencies);
    }
    config.context = config.context.max(turning.reach.min(MAX_POSITION));
    (config.rope_frequencies, config.long_rope) = (turning.frequencies, turning.long);
    config.rope_scale = turning.scale.unwrap_or(1.0);
    Ok(())
}

const TRAINED: &str = "original_max_position_embeddings";

fn turning(rope: &Value, config: &Config) -> Outcome<Turning> {
    let theta = rope.positive("rope_theta")?.unwrap_or(10_000.0);
    let share = rope.optional::<f64>("partial_rotary_factor")?.unwrap_or(1.0);
    let dims = (config.head_dim as f64 * share) as usize;
    if !(2..=config.head_dim).contains(&dims) || !dims.is_multiple_of(2) {
        return Err(format!("{dims} of a head's {} values cannot turn in pairs", config.head_dim));
    } else if theta < 1.0 || rope.positive("factor")?.is_some_and(|factor| factor < 1.0) {
        return Err("`rope_theta` and the RoPE factor must be at least 1".into());
    }
    let periods: Vec<f32> = (0..dims).step_by(2).map(|i| theta.powf(i as f32 / dims as f32)).collect();
    let base = periods.iter().map(|period| 1.0 / period);
    let plain = |frequencies| Turning { frequencies, ..Turning::default() };
    let turning = match rope.optional("rope_type")?.or(rope.optional("type")?).unwrap_or("default") {
        "default" => plain(base.collect()),
        "linear" => {
            let factor = need(rope, "factor")?;
            plain(base.map(|frequency| frequency / factor).collect())
        }
        "llama3" => {
            let (factor, trained) = (need(rope, "factor")?, need(rope, TRAINED)?);
            let (low, high) = (need(rope, "low_freq_factor")?, need(rope, "high_freq_factor")?);
            // Pairs that turn few times over the trained length are slowed by the factor; fast ones are kept.
            let blend = |frequency: f32| {
                let kept = ((trained / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            plain(base.map(blend).collect())
        }
        // Phi-3's first configs call LongRoPE by these names.
        "su" | "yarn" if config.family == Family::Phi3 => long_rope(rope, &periods, config)?,
        "longrope" => long_rope(rope, &periods, config)?,
        "yarn" => yarn(rope, &periods, theta, config)?,
        other => {
            return Err(format!("the RoPE scaling `{other}` is not supported; linear, llama3, yarn and longrope are"));
        }
    };
    let mut all = turning.frequencies.iter().chain(turning.long.iter().flat_map(|long| &long.frequencies));
    let is_sane = all.all(|frequency| (0.0..=TAU).contains(frequency)) && turning.scale.is_none_or(f32::is_finite);
    if is_sane { Ok(turning) } else { Err("the RoPE scaling's numbers are out of range".into()) }
}

fn need(rope: &Value, key: &str) -> Outcome<f32> {
    rope.positive(key)?.ok_or_else(|| format!("the RoPE scaling lacks `{key}`"))
}

/// The length that the model was first trained for, and the factor by which that is stretched.
fn stretch(rope: &Value, config: &Config) -> Outcome<(usize, f64)> {
    let trained = rope.size(TRAINED, usize::MAX)?.unwrap_or(config.context);
    Ok((trained, rope.optional("factor")?.unwrap_or(config.context as f64 / trained as f64)))
}

fn yarn(rope: &Value, periods: &[f32], theta: f32, config: &Config) -> Outcome<Turning> {
    let (trained, factor) = stretch(rope, config)?;
    let number = |key| Ok::<_, String>(rope.optional::<f64>(key)?.filter(|&value| value != 0.0));
    // The pair, as a fraction, that turns this many times over the trained length.
    let pair = |turns: f64| {
        periods.len() as f64 * (trained as f64 / (turns * std::f64::consts::TAU)).ln() / f64::from(theta).ln()
    };
    let (mut low, mut high) = (pair(number("beta_fast")?.unwrap_or(32.0)), pair(number("beta_slow")?.unwrap_or(1.0)));
    if rope.optional("truncate")? != Some(false) {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min(2.0 * periods.len() as f64 - 1.0));
    let span = if high == low { 1e-3 } else { (high - low) as f32 };
    let blend = |(index, period): (usize, &f32)| {
        let kept = 1.0 - ((index as f32 - low as f32) / span).clamp(0.0, 1.0);
        1.0 / (factor as f32 * period) * (1.0 - kept) + 1.0 / period * kept
    };
    let sharpen = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
    let scale = match (number("mscale")?, number("mscale_all_dim")?) {
        (Some(turned), Some(all)) => sharpen(turned) / sharpen(all),
        _ => sharpen(1.0),
    };
    Ok(Turning {
        frequencies: periods.iter().enumerate().map(blend).collect(),
        long: None,
        scale: Some(rope.positive("attention_factor")?.unwrap_or(scale as f32)),
        reach: (trained as f64 * factor) as usize,
    })
}

fn long_rope(rope: &Value, periods: &[f32], config: &Config) -> Outcome<Turning> {
    let slowed = |key: &str| {
        let factors: Vec<f32> = rope.optional(key)?.ok_or_else(|| format!("the RoPE scaling lacks `{key}`"))?;
        if factors.len() != periods.len() {
            return Err(format!("`{key}` has {} entries for {} pairs", factors.len(), periods.len()));
        }
        Ok(Vec::from_iter(periods.iter().zip(factors).map(|(period, factor)| 1.0 / (factor * period))))
    };
    let ((after, factor), short, long) = (stretch(rope, config)?, slowed("short_factor")?, slowed("long_factor")?);
    let scale = if factor > 1.0 { (1.0 + factor.ln() / (after as f64).ln()).sqrt() } else { 1.0 };
    Ok(Turning {
        long: (long != short).then_some(LongRope { after, frequencies: long }),
        frequencies: short,
        scale: Some(rope.positive("attention_factor")?.unwrap_or(scale as f32)),
        reach: 0,
    })
}
