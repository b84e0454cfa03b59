//! The sampler, against its definition written plainly with a sort.

use std::io::Write;
use std::process::{Command, Stdio};

use bytemuck::cast_slice;
use tilewright_tensor::{DType, Device, Draw, Sampler, SamplerRow, Sampling, Stage, Tensor};

use crate::compare::{assert_close, floats, random, values};

const PROMPT: &[u32] = &[0, 3, 3, 7];
const ANSWER: &[u32] = &[1, 4, 1, 1, 3];
const BANNED: f64 = f64::NEG_INFINITY;

fn row(sampling: &Sampling, stream: usize) -> SamplerRow<'_> {
    SamplerRow { sampling, prompt: PROMPT, answer: ANSWER, stream: stream as u64 }
}

fn sampler<'a>(vocabulary: usize, rows: impl Iterator<Item = &'a Sampling> + Clone) -> Sampler {
    let mut sampler = Sampler::new(vocabulary);
    sampler.set(rows.enumerate().map(|(stream, sampling)| row(sampling, stream))).unwrap();
    sampler
}

fn softmax(logits: &[f64]) -> Vec<f64> {
    let top = logits.iter().copied().fold(BANNED, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - top).exp()).sum();
    logits.iter().map(|logit| (logit - top).exp() / total).collect()
}

/// The logits after every stage.
fn exact(s: &Sampling, logits: &[f64]) -> Vec<f64> {
    let mut x = logits.to_vec();
    for stage in s.order.into_iter().filter(|&stage| s.temperature > 0.0 || stage == Stage::Penalties) {
        let mut sorted = x.clone();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let (shares, mut total) = (softmax(&sorted), 0.0);
        let last = match stage {
            Stage::Penalties => {
                s.logit_bias.iter().for_each(|&(token, bias)| x[token as usize] += f64::from(bias));
                for (token, x) in (0..).zip(&mut x) {
                    let count = ANSWER.iter().filter(|&&other| other == token).count() as f64;
                    if count > 0.0 || PROMPT.contains(&token) {
                        *x *= f64::from(s.repetition_penalty).powi(if *x < 0.0 { 1 } else { -1 });
                    }
                    *x -= count.min(1.0) * f64::from(s.presence_penalty) + count * f64::from(s.frequency_penalty);
                }
                None
            }
            Stage::Temperature => {
                x.iter_mut().for_each(|x| *x /= f64::from(s.temperature));
                None
            }
            Stage::TopK => s.top_k.checked_sub(1),
            Stage::TopP => shares.iter().position(|share| {
                total += share;
                s.top_p < 1.0 && total >= s.top_p.into()
            }),
            Stage::MinP => shares.iter().rposition(|&share| share >= shares[0] * f64::from(s.min_p)),
        };
        if let Some(&cut) = last.and_then(|last| sorted.get(last)) {
            x.iter_mut().filter(|x| **x < cut).for_each(|x| *x = BANNED);
        }
    }
    x
}

/// Each stage alone, at its edges, and all together; all in the default order but for the temperature's place.
fn settings() -> Vec<Sampling> {
    let warm = Sampling { temperature: 0.8, seed: 3, ..Sampling::default() };
    let penalised = Sampling {
        repetition_penalty: 1.3,
        presence_penalty: 0.4,
        frequency_penalty: -0.2,
        logit_bias: vec![(2, 1.5), (3, -0.5), (5, f32::NEG_INFINITY), (2, 0.25)],
        ..warm.clone()
    };
    let all = Sampling { top_k: 6, top_p: 0.9, min_p: 0.1, ..penalised.clone() };
    let temperature_last = [Stage::Penalties, Stage::TopK, Stage::TopP, Stage::MinP, Stage::Temperature];
    let temperature_first = [Stage::Temperature, Stage::Penalties, Stage::TopK, Stage::TopP, Stage::MinP];
    let mut settings = vec![
        Sampling { temperature: 2.5, order: temperature_last, ..all.clone() },
        Sampling { temperature: 2.5, order: temperature_first, ..all.clone() },
        Sampling { temperature: 0.0, ..all.clone() },
        Sampling { repetition_penalty: 1.7, ..warm.clone() },
        penalised,
        all,
    ];
    settings.extend([1, 4, usize::MAX].map(|top_k| Sampling { top_k, ..warm.clone() }));
    settings.extend([0.0, 0.7].map(|top_p| Sampling { top_p, ..warm.clone() }));
    settings.extend([0.2, 1.0].map(|min_p| Sampling { min_p, ..warm.clone() }));
    settings.into_iter().chain([warm]).collect()
}

fn reversed() -> Sampling {
    let order = [Stage::MinP, Stage::TopP, Stage::TopK, Stage::Temperature, Stage::Penalties];
    Sampling { order, ..settings().remove(5) }
}

fn filters_keep_exactly_their_tokens(device: &Device) {
    let wide = if device.name() == "sim" { 700 } else { 33_001 };
    // bf16 has many ties.
    for (dtype, vocabulary) in [(DType::F32, 9), (DType::F32, wide), (DType::BF16, 300)] {
        for rows in [settings(), vec![reversed()]] {
            let logits = (random(DType::F32, &[rows.len(), vocabulary], 5) * 9.0).cast(dtype).to(device).unwrap();
            let got = values(&sampler(vocabulary, rows.iter()).filtered(&logits).to(device).unwrap());
            for ((sampling, got), logits) in
                rows.iter().zip(got.chunks(vocabulary)).zip(values(&logits).chunks(vocabulary))
            {
                assert_close(
                    &format!("{sampling:?} of {vocabulary} on {device:?}"),
                    got,
                    &exact(sampling, logits),
                    1e-6,
                );
            }
        }
    }
}

fn draws_have_the_exact_distribution(device: &Device) {
    let logits = floats(&[0.3, 1.0, -1.0, 2.0, 0.5, 1.4, 0.9, -0.2, 1.0]);
    let (each, plain) = (if device.name() == "sim" { 40 } else { 10_000 }, softmax(&values(&logits)));
    // The batches' settings are tested together, which also gives the simulator's few draws some power.
    let (mut chi_square, mut freedom) = (0.0, 0.0);
    for rows in [settings(), vec![reversed()]] {
        let sampler = sampler(9, rows.iter().flat_map(|sampling| std::iter::repeat_n(sampling, each)));
        let drawn =
            sampler.draws(&logits.broadcast([rows.len() * each, 9])).to(device).unwrap().to_vec::<u32>().unwrap();
        for (sampling, draws) in rows.iter().zip(cast_slice::<_, Draw>(&drawn).chunks(each)) {
            let sharpness = if sampling.temperature == 0.0 { 1e9 } else { 1.0 };
            let shares = softmax(&Vec::from_iter(exact(sampling, &values(&logits)).iter().map(|x| x * sharpness)));
            for draw in draws {
                assert!(shares[draw.token as usize] > 0.0, "{sampling:?} drew {draw:?}");
                assert!((f64::from(draw.log_probability) - plain[draw.token as usize].ln()).abs() < 1e-5, "{draw:?}");
            }
            for (token, share) in (0..).zip(shares).filter(|&(_, share)| share > 0.0) {
                let (seen, expected) = (draws.iter().filter(|draw| draw.token == token).count(), share * each as f64);
                (chi_square, freedom) = (chi_square + (seen as f64 - expected).powi(2) / expected, freedom + 1.0);
            }
            freedom -= 1.0;
        }
    }
    // One in a thousand fair samples is above this, by the approximation of Wilson and Hilferty.
    let spread: f64 = 2.0 / (9.0 * freedom);
    assert!(chi_square < freedom * (1.0 - spread + 3.09 * spread.sqrt()).powi(3), "{chi_square} with {freedom}");
}

fn a_row_draws_the_same_alone_in_a_batch_and_on_the_cpu(device: &Device) {
    let (rows, logits) = (settings(), random(DType::F32, &[1, 200], 2));
    let together = sampler(200, rows.iter()).tokens(&logits.broadcast([rows.len(), 200]));
    for (stream, want) in together.to(&Device::cpu().unwrap()).unwrap().to_vec::<u32>().unwrap().into_iter().enumerate()
    {
        let mut alone = Sampler::new(200);
        alone.set([row(&rows[stream], stream)]).unwrap();
        assert_eq!(alone.tokens(&logits).to(device).unwrap().to_vec::<u32>().unwrap(), [want], "{:?}", rows[stream]);
    }
}

fn extreme_logits_and_temperatures_draw_the_highest(device: &Device) {
    let low = f32::NEG_INFINITY;
    let logits = Tensor::from([[low, -3e38, low], [1.0, f32::NAN, 9.0], [0.0, f32::INFINITY, 3e38], [-1.0, 50.0, 0.0]]);
    for temperature in [0.0, 1e-45, 1e-30, 1.0] {
        let sampling = Sampling { temperature, top_k: 2, top_p: 0.9, min_p: 0.1, ..Sampling::default() };
        assert_eq!(sampling.sample(&logits).to(device).unwrap().to_vec::<u32>().unwrap(), [1; 4], "{temperature}");
    }
}

fn new_settings_make_no_new_plan(device: &Device) {
    let logits = random(DType::F32, &[2, 1, 50], 1);
    let draw = |i: usize| {
        let x = i as f32 / 10.0;
        let sampling =
            Sampling { temperature: x, top_k: 9 + i, top_p: 1.0 - x / 9.0, seed: i as u64, ..settings().remove(5) };
        let tokens = sampling.sample(&logits).to(device).unwrap();
        assert_eq!(tokens.shape(), [2, 1]);
        (device.plans_cached(), device.kernels_compiled())
    };
    let first = draw(1);
    assert!((2..6).all(|i| draw(i) == first));
}

crate::on_every_device!(
    filters_keep_exactly_their_tokens,
    draws_have_the_exact_distribution,
    a_row_draws_the_same_alone_in_a_batch_and_on_the_cpu,
    extreme_logits_and_temperatures_draw_the_highest,
    new_settings_make_no_new_plan,
);

#[test]
fn bad_settings_are_errors_that_name_the_cause() {
    let (logits, default) = (floats(&[0.0; 4]), Sampling::default);
    let errors = [
        (Sampling { temperature: f32::NAN, ..default() }.sample(&logits), "temperature must be from 0"),
        (Sampling { top_p: 1.5, ..default() }.sample(&logits), "top-p must be from 0 to 1, not 1.5"),
        (Sampling { repetition_penalty: 0.0, ..default() }.sample(&logits), "repetition penalty"),
        (Sampling { logit_bias: vec![(4, 1.0)], ..default() }.sample(&logits), "token 4 is outside"),
        (Sampling { logit_bias: vec![(0, f32::NAN)], ..default() }.sample(&logits), "bias of token 0"),
        (Sampling { order: [Stage::TopK; 5], ..default() }.sample(&logits), "each stage once"),
        (default().sample(&floats(&[])), "vocabulary of 0"),
        (default().sample(&logits.sum(0)), "scalar"),
        (default().sample(&logits.cast(DType::I32)), "set for floats"),
        (default().sample(&logits.broadcast([1 << 45, 4])), "out of memory"),
        (sampler(8, settings().iter()).tokens(&logits), "set for floats [14, 8], not Tensor(f32[4])"),
    ];
    for (tensor, want) in errors {
        let error = tensor.check().unwrap_err().to_string();
        assert!(error.contains(want) && error.contains("sampling.rs"), "{error}");
    }
    let refusal = |vocabulary, rows: &[Sampling]| {
        Sampler::new(vocabulary).set(rows.iter().map(|sampling| row(sampling, 0))).unwrap_err().to_string()
    };
    assert!(refusal(7, &settings()).contains("token 7 is outside"));
    assert!(refusal(8, &[default(), reversed()]).contains("order the sampler's stages alike"));
    assert_eq!(default().sample(&logits.broadcast([0, 4])).to_vec::<u32>().unwrap().len(), 0);
}

#[test]
#[ignore = "needs Python with transformers"]
fn kept_sets_match_transformers() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../checks/sampler.py");
    let mut python = Command::new("python3").arg(script).stdin(Stdio::piped()).spawn().unwrap();
    let mut input = python.stdin.take().unwrap();
    for case in 0..108 {
        let sampling = Sampling {
            temperature: [0.5, 1.0, 1.7][case % 3],
            top_k: [0, 5, 200][case / 3 % 3],
            top_p: [1.0, 0.5, 0.9][case / 9 % 3],
            min_p: [0.0, 0.05][case / 27 % 2],
            repetition_penalty: [1.0, 1.4][case / 54],
            logit_bias: vec![(9, 2.5)],
            ..Sampling::default()
        };
        let logits = (Tensor::normal([1, 2000], case as u64) * 3.0).to(&Device::cpu().unwrap()).unwrap();
        let Sampling { temperature, top_k, top_p, min_p, repetition_penalty, .. } = sampling;
        let history = [PROMPT, ANSWER].concat();
        let filtered =
            values(&sampler(2000, [&sampling].into_iter()).filtered(&logits).to(&Device::cpu().unwrap()).unwrap());
        let settings = format!("{temperature:?}, {top_k}, {top_p:?}, {min_p:?}, {repetition_penalty:?}, [[[9], 2.5]]");
        let line = format!("[[{settings}], {history:?}, {:?}, {filtered:?}]", values(&logits));
        writeln!(input, "{}", line.replace("inf", "Infinity")).unwrap();
    }
    drop(input);
    assert!(python.wait().unwrap().success());
}
