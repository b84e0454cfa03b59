//! Texts to vectors.

mod config;

use std::path::Path;

use tilewright_hub::{Hub, files};
use tilewright_onnx::{Model, Options};
use tilewright_tensor::{DType, Device, Keep, Tensor, ensure};
use tokenizers::{EncodeOptions, Override, Tokenizer, TruncationParams};

use self::config::Config;
pub use self::config::Pooling;
use crate::files::{Files, fixed};
use crate::{Error, Result};

/// The most tokens in a batch, its padding included, unless one text has more.
const BATCH_TOKENS: usize = 4096;
const INPUTS: [&str; 4] = ["input_ids", "attention_mask", "token_type_ids", "position_ids"];
/// The names that exporters give to the tokens' vectors, and to the text's.
const TOKEN_OUTPUTS: [&str; 2] = ["last_hidden_state", "token_embeddings"];
const POOLED_OUTPUT: &str = "sentence_embedding";

/// What to do otherwise than the model's own files say.
#[derive(Clone, Debug, Default)]
pub struct EmbedOptions {
    /// How the model runs.
    pub model: Options,
    /// How tokens are pooled.
    pub pooling: Option<Pooling>,
    /// Whether vectors are scaled to length 1.
    pub normalize: Option<bool>,
    /// The most tokens of a text that are read, special ones included.
    pub max_tokens: Option<usize>,
}

/// One text's vector.
#[derive(Clone, Debug, PartialEq)]
pub struct Embedding {
    /// Its values.
    pub vector: Vec<f32>,
    /// The tokens that went into it, special ones included.
    pub tokens: usize,
    /// Whether the text had more, which were left out.
    pub truncated: bool,
}

/// A text encoder with its tokenizer and its pooling. Threads can share one.
pub struct Embedder {
    model: Model,
    tokenizer: Tokenizer,
    device: Device,
    config: Config,
    output: usize,
    /// There is none if the model pools by itself.
    pooling: Option<Pooling>,
    assumes_pooling: bool,
}

impl Embedder {
    /// Opens an ONNX file, a folder, or a repository or file on the hub, which has `tokenizer.json` too.
    pub fn load(hub: &Hub, model: impl AsRef<Path>, device: &Device, options: EmbedOptions) -> Result<Embedder> {
        let source = Files::open(hub, model.as_ref())?;
        let mut config = Config::read(hub, &source, options.pooling.is_some())?;
        let folder = source.path(files::TOKENIZER)?.and_then(|path| path.parent().map(Path::to_owned));
        let tokenizer = folder.map(|folder| files::read_tokenizer(&folder)).transpose()?.flatten();
        let tokenizer = tokenizer.ok_or_else(|| Error::file(&model, "there is no tokenizer.json beside the model"))?;
        let model = source.model(device, options.model)?;

        let inputs: Vec<_> = model.inputs().iter().map(|input| &*input.name).collect();
        let is_encoder = inputs.contains(&INPUTS[0]) && inputs.iter().all(|name| INPUTS.contains(name));
        ensure!(
            is_encoder,
            "the model takes {inputs:?}, but a text encoder takes {} and at most {:?}",
            INPUTS[0],
            &INPUTS[1..]
        );
        let outputs: Vec<_> = model.outputs().iter().map(|output| &*output.name).collect();
        let pooled = outputs.iter().position(|&name| name == POOLED_OUTPUT).filter(|_| options.pooling.is_none());
        let unnamed = (outputs.len() == 1 && outputs[0] != "logits").then_some(0);
        let output = pooled.or(outputs.iter().position(|name| TOKEN_OUTPUTS.contains(name))).or(unnamed);
        let output = output
            .ok_or_else(|| Error::invalid(format!("the model gives {outputs:?}, but no {}", TOKEN_OUTPUTS[0])))?;
        if let (Some(module), None) = (&config.other_module, pooled) {
            return Err(Error::invalid(format!(
                "the model has a {module} module, so it must be exported whole, with the output {POOLED_OUTPUT}"
            )));
        }

        let most = model.inputs().iter().find_map(|input| fixed(input, 1)).or(config.positions).unwrap_or(usize::MAX);
        config.max_tokens = options.max_tokens.unwrap_or(config.max_tokens.min(most));
        ensure!(config.max_tokens <= most, "the model reads at most {most} tokens, not {}", config.max_tokens);
        let is_unsaid = pooled.is_none() && config.pooling.is_none();
        config.normalize = options.normalize.unwrap_or(config.normalize || is_unsaid);
        let pooling = pooled.is_none().then(|| options.pooling.or(config.pooling).unwrap_or(Pooling::Mean));
        let assumes_pooling = is_unsaid && options.pooling.is_none();
        let embedder = Embedder { model, tokenizer, device: device.clone(), config, output, pooling, assumes_pooling };
        let special = embedder.encode("", None)?.len();
        ensure!(
            embedder.max_tokens() > special,
            "{} tokens leave no room for a text beside the {special} special ones",
            embedder.max_tokens()
        );
        Ok(embedder)
    }

    /// The most tokens of a text that are read.
    pub fn max_tokens(&self) -> usize {
        self.config.max_tokens
    }

    /// Whether neither the model's files nor the options say how to pool, so that it takes the mean.
    pub fn assumes_pooling(&self) -> bool {
        self.assumes_pooling
    }

    /// Each text's vector, in order. Texts of about the same length run together.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Embedding>> {
        let mut texts: Vec<_> = texts.iter().map(|text| self.tokenize(text.as_ref())).collect::<Result<_>>()?;
        let mut order = Vec::from_iter(0..texts.len());
        order.sort_by_key(|&index| std::cmp::Reverse(texts[index].0.len()));
        let mut rest = &order[..];
        while let Some(&longest) = rest.first() {
            let length = self.padded(texts[longest].0.len());
            let alike = rest
                .iter()
                .take(BATCH_TOKENS / length)
                .take_while(|&&index| self.padded(texts[index].0.len()) == length);
            // Powers of two, so that few shapes ever come up.
            let rows = self.fixed(0).unwrap_or(1 << alike.count().max(1).ilog2());
            let (batch, later) = rest.split_at(rows.clamp(1, rest.len()));
            let vectors = self.run(&Vec::from_iter(batch.iter().map(|&index| &texts[index].0[..])), [rows, length])?;
            for (&index, vector) in batch.iter().zip(vectors.chunks((vectors.len() / rows).max(1))) {
                ensure!(
                    vector.iter().all(|value| value.is_finite()),
                    "the vector of text {index} is not finite: the weights are damaged, or overflow this precision"
                );
                texts[index].1.vector = vector.into();
            }
            rest = later;
        }
        Ok(texts.into_iter().map(|(_, embedding)| embedding).collect())
    }

    fn fixed(&self, axis: usize) -> Option<usize> {
        self.model.inputs().iter().find_map(|input| fixed(input, axis))
    }

    fn has_mask(&self) -> bool {
        self.model.inputs().iter().any(|input| input.name == INPUTS[1])
    }

    /// Rounds a length up to a multiple of 8, or by at most a quarter, if the model can ignore padding.
    fn padded(&self, length: usize) -> usize {
        let step = if self.has_mask() { (1 << length.ilog2() >> 2).max(8) } else { 1 };
        self.fixed(1).unwrap_or(length.next_multiple_of(step).min(self.max_tokens()))
    }

    /// A text's tokens, and its embedding as yet without a vector.
    fn tokenize(&self, text: &str) -> Result<(Vec<u32>, Embedding)> {
        let text = format!("{}{text}", self.config.prompt);
        let text = if self.config.lowercase { text.to_lowercase() } else { text };
        let ids = self.encode(&text, Some(self.max_tokens().saturating_add(1)))?;
        let truncated = ids.len() > self.max_tokens();
        let ids = if truncated { self.encode(&text, Some(self.max_tokens()))? } else { ids };
        ensure!(!ids.is_empty(), "a text has no tokens");
        let embedding = Embedding { vector: Vec::new(), tokens: ids.len(), truncated };
        Ok((ids, embedding))
    }

    /// A special token that is spelled out in the text stays text.
    fn encode(&self, text: &str, most: Option<usize>) -> Result<Vec<u32>> {
        let truncation = most.map_or(Override::Off, |most| Override::With(TruncationParams::new(most)));
        let mut options = EncodeOptions::default();
        (options.encode_special_tokens, options.padding, options.truncation) = (true, Override::Off, truncation);
        let encodings = self.tokenizer.encode(text, &options).wait();
        let encodings = encodings.map_err(|error| Error::invalid(format!("the tokenizer failed: {error}")))?;
        Ok(encodings.iter().take(1).flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// The vectors of one batch, whose last text is repeated up to `rows`.
    fn run(&self, texts: &[&[u32]], [rows, length]: [usize; 2]) -> Result<Vec<f32>> {
        let is_padded = texts.iter().any(|text| text.len() < length);
        ensure!(self.has_mask() || !is_padded, "the model takes exactly {length} tokens, and no {}", INPUTS[1]);
        let grid = |cell: &dyn Fn(&[u32], usize) -> i64| {
            Vec::from_iter((0..rows * length).map(|at| cell(texts[(at / length).min(texts.len() - 1)], at % length)))
        };
        let inputs = self.model.inputs().iter().map(|input| {
            let values = match &*input.name {
                "input_ids" => grid(&|text, at| text.get(at).map_or(0, |&id| id.into())),
                "attention_mask" => grid(&|text, at| (at < text.len()).into()),
                "position_ids" => grid(&|_, at| at as i64),
                _ => grid(&|_, _| 0),
            };
            Tensor::from_vec(values, [rows, length]).cast(input.dtype.unwrap_or(DType::I64))
        });
        let output = self.model.run(&Vec::from_iter(inputs))?.swap_remove(self.output).cast(DType::F32);
        let (leading, found) = (if self.pooling.is_some() { vec![rows, length] } else { vec![rows] }, output.shape());
        let fits = found.split_last().is_some_and(|(_, found)| found == leading);
        ensure!(
            fits,
            "for {rows} texts of {length} tokens the model gives {found:?}, which is not a vector for each of {leading:?}"
        );
        let lengths = Vec::from_iter((0..rows).map(|row| texts[row.min(texts.len() - 1)].len() as u32));
        let pooled = self
            .pooling
            .map_or(output.clone(), |pooling| pool(&output, &Tensor::from_vec(lengths, [rows, 1, 1]), pooling));
        let vectors =
            if self.config.normalize { &pooled / pooled.square().sum(Keep(1)).sqrt().maximum(1e-12) } else { pooled };
        Ok(vectors.to(&self.device)?.to_vec()?)
    }
}

/// `tokens` is [texts, positions, width], and `lengths` [texts, 1, 1].
fn pool(tokens: &Tensor, lengths: &Tensor, pooling: Pooling) -> Tensor {
    let positions = Tensor::arange(tokens.shape()[1]).unsqueeze(1);
    match pooling {
        Pooling::Mean => positions.lt(lengths).select(tokens, 0.0).sum(1) / lengths.squeeze(1),
        Pooling::Cls => tokens.at((.., 0)),
        Pooling::Last => (positions + 1).equals(lengths).select(tokens, 0.0).sum(1),
        Pooling::Max => positions.lt(lengths).select(tokens, f32::NEG_INFINITY).max(1),
    }
}
