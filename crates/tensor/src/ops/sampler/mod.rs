//! Draws tokens from logits, on their device and without sorting.
//!
//! The host turns each row's settings and history into a few words of data, so one plan serves all settings that use
//! the same stages. The logits are never divided by the temperature: each stage gets its parameters in their units.

mod settings;
mod stages;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, from_bytes_mut};
use tilewright_graph::{DType, Error, Result, ensure};

pub use self::settings::{Sampling, Stage};
use self::stages::Scores;
use crate::{Tensor, random_key};

/// One row of the result of [`Sampler::draws`] or [`Tensor::sample`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Draw {
    /// The index drawn.
    pub token: u32,
    /// Its log-probability under the logits as they were given, at temperature 1.
    pub log_probability: f32,
}

/// What the sampler knows of one row of logits.
#[derive(Clone, Copy, Debug)]
pub struct SamplerRow<'a> {
    /// Its settings.
    pub sampling: &'a Sampling,
    /// Tokens that only the repetition penalty sees.
    pub prompt: &'a [u32],
    /// The tokens drawn so far, which all penalties see.
    pub answer: &'a [u32],
    /// Which of the seed's independent draws to make, such as the position in the text.
    pub stream: u64,
}

/// All that a sampler's graph depends on. Samplers with equal layouts share a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct SamplerLayout {
    rows: usize,
    /// Those that any row uses, in order. The temperature's place is data, so it always comes last.
    stages: [Option<Stage>; 5],
    /// Room for each row's [`Edit`]s.
    edits: usize,
}

/// The start of a row's data.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    key: [u32; 2],
    temperature: f32,
    top_k: u32,
    /// What the logits are multiplied by for top-p.
    sharpness: f32,
    /// Top-p, in units of 1 / [`WHOLE`].
    mass: u32,
    /// How far below the highest logit min-p cuts.
    margin: f32,
}

/// What the penalties do to one token. Edits follow the header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Edit {
    token: u32,
    bias: f32,
    repetition: f32,
    penalty: f32,
}

const HEADER_WORDS: usize = size_of::<Header>() / 4;
const EDIT_WORDS: usize = size_of::<Edit>() / 4;
/// A probability of 1 in fixed point, which leaves a row's rounding errors room below 2³².
const WHOLE: f32 = (1u32 << 31) as f32;

/// Samples from a batch of logits, each row with its own settings and history.
///
/// ```
/// use tilewright_tensor::{Sampler, SamplerRow, Sampling, Tensor};
///
/// let logits = Tensor::from_vec(vec![1.0f32, 3.0, 2.0], [1, 3]);
/// let sampling = Sampling { repetition_penalty: 2.0, ..Sampling::default() };
/// let mut sampler = Sampler::new(3);
/// sampler.set([SamplerRow { sampling: &sampling, prompt: &[1], answer: &[], stream: 0 }])?;
/// assert_eq!(sampler.tokens(&logits).to_vec::<u32>()?, [2]);
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sampler {
    vocabulary: usize,
    least_edits: usize,
    layout: SamplerLayout,
    data: Vec<u32>,
    /// For each token, one more than its place among the edits of the row at hand; between rows, 0.
    places: Vec<u32>,
}

impl Sampler {
    /// For logits of this many tokens. It has no rows yet.
    pub fn new(vocabulary: usize) -> Sampler {
        Sampler::with_capacity(vocabulary, 64)
    }

    /// The same, with room for this many distinct tokens to be penalised or biased in a row. The layout changes each
    /// time that the room has to double.
    pub fn with_capacity(vocabulary: usize, tokens: usize) -> Sampler {
        let least_edits = tokens.min(vocabulary).max(1);
        Sampler { vocabulary, least_edits, layout: SamplerLayout::default(), data: Vec::new(), places: Vec::new() }
    }

    /// Replaces its rows. While the layout stays the same, this allocates nothing. Rows must agree on the order of the
    /// stages other than the temperature.
    pub fn set<'a>(&mut self, rows: impl IntoIterator<Item = SamplerRow<'a>, IntoIter: Clone>) -> Result<()> {
        let rows = rows.into_iter();
        let layout = self.lay_out(rows.clone())?;
        let words = layout.rows * layout.width();
        self.data.clear();
        self.data.try_reserve(words).map_err(|_| exhausted(words))?;
        self.data.resize(words, 0);
        self.layout = layout;
        for (row, data) in rows.zip(self.data.chunks_mut(layout.width())) {
            let (header, edits) = data.split_at_mut(HEADER_WORDS);
            *from_bytes_mut(cast_slice_mut(header)) = Header::of(&row);
            write_edits(&row, cast_slice_mut(edits), &mut self.places);
        }
        Ok(())
    }

    fn lay_out<'a>(&mut self, rows: impl Iterator<Item = SamplerRow<'a>> + Clone) -> Result<SamplerLayout> {
        let (vocabulary, mut layout) = (self.vocabulary, SamplerLayout::default());
        let order_of =
            |row: SamplerRow<'a>| row.sampling.order.into_iter().filter(|&stage| stage != Stage::Temperature);
        ensure!((1..=i32::MAX as usize).contains(&vocabulary), "cannot sample from a vocabulary of {vocabulary}");
        // Refuses an absurd number of rows before walking through them.
        let least_words = rows.size_hint().0.saturating_mul(HEADER_WORDS);
        self.data.try_reserve(least_words.saturating_sub(self.data.len())).map_err(|_| exhausted(least_words))?;
        let Some(first) = rows.clone().next() else { return Ok(layout) };
        for row in rows.clone() {
            row.sampling.check(vocabulary)?;
            ensure!(order_of(row).eq(order_of(first)), "the rows of one batch must order the sampler's stages alike");
            layout.rows += 1;
            if row.sampling.uses(Stage::Penalties) {
                let edits = self.count_edits(&row)?.next_power_of_two();
                layout.edits = layout.edits.max(edits.clamp(self.least_edits, vocabulary));
            }
        }
        let stages = order_of(first).chain([Stage::Temperature]);
        let used = stages.filter(|&stage| rows.clone().any(|row| row.sampling.uses(stage)));
        layout.stages.iter_mut().zip(used).for_each(|(slot, stage)| *slot = Some(stage));
        Ok(layout)
    }

    fn count_edits(&mut self, row: &SamplerRow) -> Result<usize> {
        let vocabulary = self.vocabulary;
        let largest = row.edited().max().unwrap_or(0);
        ensure!((largest as usize) < vocabulary, "token {largest} is outside the vocabulary of {vocabulary}");
        if self.places.is_empty() {
            self.places = bytemuck::try_zeroed_vec(vocabulary).map_err(|()| exhausted(vocabulary))?;
        }
        let distinct =
            row.edited().filter(|&token| std::mem::replace(&mut self.places[token as usize], 1) == 0).count();
        row.edited().for_each(|token| self.places[token as usize] = 0);
        Ok(distinct)
    }

    /// Draws from `logits [rows, vocabulary]`, giving u32 `[rows]`.
    #[track_caller]
    pub fn tokens(&self, logits: &Tensor) -> Tensor {
        if self.layout.stages[0].is_none() {
            // Plainly greedy, so there are no settings to send.
            return Tensor::composite([&self.checked(logits)], (), |[logits], ()| logits.argmax(-1));
        }
        Tensor::composite([&self.checked(logits), &self.tensor()], self.layout, |x, layout| {
            Scores::new(x, layout).tokens()
        })
    }

    /// The same draws with their log-probabilities: u32 `[rows, 2]`, laid out as [`Draw`]s.
    #[track_caller]
    pub fn draws(&self, logits: &Tensor) -> Tensor {
        self.draws_from(logits, &self.tensor())
    }

    /// The f32 logits whose softmax is drawn from: minus infinity where a filter drops a token. A greedy row has only
    /// its penalties applied.
    #[track_caller]
    pub fn filtered(&self, logits: &Tensor) -> Tensor {
        Tensor::composite([&self.checked(logits), &self.tensor()], self.layout, |x, layout| {
            Scores::new(x, layout).tempered()
        })
    }

    /// What its graph depends on.
    pub fn layout(&self) -> SamplerLayout {
        self.layout
    }

    /// An input for a [`crate::Program`] that stands for [`Sampler::bytes`] whenever the layout is as it is now.
    pub fn placeholder(&self) -> Tensor {
        Tensor::placeholder(DType::U32, [self.layout.rows, self.layout.width()])
    }

    /// [`Sampler::draws`], with the settings read from a [`Sampler::placeholder`].
    #[track_caller]
    pub fn draws_from(&self, logits: &Tensor, settings: &Tensor) -> Tensor {
        if (settings.dtype(), settings.shape()) != (DType::U32, &[self.layout.rows, self.layout.width()]) {
            return settings.refuse(format!("{settings:?} is not this sampler's placeholder"));
        }
        Tensor::composite([&self.checked(logits), settings], self.layout, |x, layout| Scores::new(x, layout).draws())
    }

    /// Its rows' settings and histories, as data.
    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.data)
    }

    fn tensor(&self) -> Tensor {
        Tensor::from_vec(self.data.clone(), [self.layout.rows, self.layout.width()])
    }

    #[track_caller]
    fn checked(&self, logits: &Tensor) -> Tensor {
        let (rows, vocabulary) = (self.layout.rows, self.vocabulary);
        if logits.shape() != [rows, vocabulary] || !logits.dtype().is_float() {
            return logits.refuse(format!("the sampler is set for floats [{rows}, {vocabulary}], not {logits:?}"));
        }
        logits.clone()
    }
}

fn exhausted(words: usize) -> Error {
    Error::OutOfMemory { device: "cpu".into(), requested: words.saturating_mul(4), free: None }
}

impl SamplerLayout {
    fn width(&self) -> usize {
        HEADER_WORDS + self.edits * EDIT_WORDS
    }
}

impl SamplerRow<'_> {
    /// The prompt, if the repetition penalty is on.
    fn penalised_prompt(&self) -> &[u32] {
        if self.sampling.repetition_penalty == 1.0 { &[] } else { self.prompt }
    }

    /// The tokens that the penalties change, with repeats.
    fn edited(&self) -> impl Iterator<Item = u32> {
        let biased = self.sampling.logit_bias.iter().map(|(token, _)| token);
        biased.chain(self.penalised_prompt()).chain(self.answer).copied()
    }
}

impl Header {
    /// A stage that the row does not use gets values that keep every token.
    fn of(&SamplerRow { sampling, stream, .. }: &SamplerRow) -> Header {
        let if_used = |stage, value: u32| if sampling.uses(stage) { value.max(1) } else { u32::MAX };
        let min_p = if sampling.uses(Stage::MinP) { sampling.min_p } else { 0.0 };
        Header {
            key: random_key(sampling.seed, stream),
            temperature: sampling.temperature,
            top_k: if_used(Stage::TopK, sampling.top_k.try_into().unwrap_or(u32::MAX)),
            sharpness: sampling.temperature_at(Stage::TopP).recip(),
            mass: if_used(Stage::TopP, (sampling.top_p * WHOLE).ceil() as u32),
            margin: -min_p.ln() * sampling.temperature_at(Stage::MinP),
        }
    }
}

/// Fills `edits` with one for each token that the row's penalties change, and then with some that change nothing.
fn write_edits(row: &SamplerRow, edits: &mut [Edit], places: &mut [u32]) {
    let (sampling, mut count) = (row.sampling, 0);
    edits.fill(Edit { token: u32::MAX, bias: 0.0, repetition: 1.0, penalty: 0.0 });
    if !sampling.uses(Stage::Penalties) {
        return;
    }
    for token in row.edited() {
        if places[token as usize] == 0 {
            edits[count].token = token;
            count += 1;
            places[token as usize] = count as u32;
        }
    }
    let (place, unit) = (|token: u32| places[token as usize] as usize - 1, sampling.temperature_at(Stage::Penalties));
    for &(token, bias) in &sampling.logit_bias {
        edits[place(token)].bias += bias * unit;
    }
    for &token in row.penalised_prompt().iter().chain(row.answer) {
        edits[place(token)].repetition = sampling.repetition_penalty;
    }
    // The penalty first counts the token.
    row.answer.iter().for_each(|&token| edits[place(token)].penalty += 1.0);
    for edit in &mut edits[..count] {
        if edit.penalty > 0.0 {
            edit.penalty = (sampling.presence_penalty + edit.penalty * sampling.frequency_penalty) * unit;
        }
        places[edit.token as usize] = 0;
    }
}
