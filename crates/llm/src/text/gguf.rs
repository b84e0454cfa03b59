//! A GGUF file's vocabulary, described as a `tokenizer.json` would describe it.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::keys::{Keys, Outcome};

/// Kinds of token.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// The most bytes in a token that merging can make.
const MAX_PIECE: usize = 256;

/// Tokens that end a turn. Many files name only the one that ends a document.
const ENDS: [&str; 7] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"];

const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct Vocabulary<'a> {
    metadata: &'a Value,
    tokens: Vec<&'a str>,
    kinds: Vec<i32>,
}

type Ids<'a> = HashMap<Cow<'a, str>, usize>;
type Merges<'a> = Vec<(&'a str, &'a str)>;

/// A `tokenizer.json` whose long tables are written from where they lie: as JSON values they would double the time to load.
#[derive(serde::Serialize)]
struct Described<'a> {
    #[serde(flatten)]
    rest: Value,
    model: Tables<'a>,
}

#[derive(serde::Serialize)]
struct Tables<'a> {
    #[serde(flatten)]
    settings: Value,
    vocab: Ids<'a>,
    merges: Merges<'a>,
}

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

impl<'a> Vocabulary<'a> {
    pub fn read(metadata: &'a Value) -> Outcome<Vocabulary<'a>> {
        let tokens: Vec<&str> = metadata.required(&key("tokens"))?;
        let kinds = metadata.optional(&key("token_type"))?.unwrap_or_else(|| vec![NORMAL; tokens.len()]);
        if kinds.len() != tokens.len() {
            return Err(format!("its vocabulary has {} tokens and {} token types", tokens.len(), kinds.len()));
        }
        Ok(Vocabulary { metadata, tokens, kinds })
    }

    /// The id and text of the token that has a role such as `bos`.
    fn role(&self, role: &str) -> Option<(usize, &'a str)> {
        let id = self.metadata[key(&format!("{role}_token_id"))].as_u64()? as usize;
        Some((id, *self.tokens.get(id)?))
    }

    /// What `tokenizer_config.json` would say.
    pub fn settings(&self) -> Value {
        let text = |role| self.role(role).map(|(_, text)| text);
        json!({
            "bos_token": text("bos"), "eos_token": text("eos"), "unk_token": text("unknown"),
            "pad_token": text("padding"), "chat_template": self.metadata["tokenizer.chat_template"],
        })
    }

    pub fn ends(&self) -> Vec<u32> {
        let is_end = |&id: &usize| self.kinds[id] != NORMAL && ENDS.contains(&self.tokens[id]);
        (0..self.tokens.len()).filter(is_end).map(|id| id as u32).collect()
    }

    pub fn tokenizer(&self) -> Outcome<tokenizers::Tokenizer> {
        let (mut json, merges, starts_with_bos) = match self.metadata.required(&key("model"))? {
            "gpt2" => self.of_bytes()?,
            "llama" => self.sentence_piece()?,
            other => return Err(format!("the tokenizer `{other}` is not supported; gpt2 and llama are")),
        };
        let mut vocab = Ids::with_capacity(self.tokens.len());
        for (id, &token) in self.tokens.iter().enumerate() {
            // Every id needs a text of its own.
            let is_own = !token.is_empty() && !vocab.contains_key(token);
            vocab.insert(if is_own { token.into() } else { format!("[unused:{id}]").into() }, id);
        }
        json["added_tokens"] = self.added(&vocab);
        (json["version"], json["model"]["type"]) = ("1.0".into(), "BPE".into());
        json["post_processor"] = self.frame(starts_with_bos)?;
        let built = || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            tokenizers::canonicalize_value(&mut json)?;
            let settings = json.as_object_mut().and_then(|json| json.remove("model")).unwrap_or_default();
            let whole = Described { rest: json, model: Tables { settings, vocab, merges } };
            tokenizers::from_json(&serde_json::to_string(&whole)?)
        };
        built().map_err(|error| format!("its vocabulary is not usable: {error}"))
    }

    /// The tokens that are found in text before it is split.
    fn added(&self, vocab: &Ids) -> Value {
        // Phi-3's marks take the spaces that follow them.
        let strips = self.metadata["general.architecture"] == "phi3" && self.metadata[key("model")] == "llama";
        let added = self.tokens.iter().zip(&self.kinds).enumerate().filter(|&(id, (&token, &kind))| {
            matches!(kind, UNKNOWN | CONTROL | USER_DEFINED) && vocab.get(token).is_some_and(|first| *first == id)
        });
        let described = added.map(|(id, (&token, &kind))| {
            json!({
                "id": id, "content": token, "special": kind != USER_DEFINED || ENDS.contains(&token),
                "single_word": false, "lstrip": false, "normalized": false,
                "rstrip": strips && !["<unk>", "<s>", "<|endoftext|>"].contains(&token),
            })
        });
        described.collect()
    }

    /// Puts the first and the last token around a text, where the file asks for them.
    fn frame(&self, starts_with_bos: bool) -> Outcome<Value> {
        let (mut single, mut specials) = (vec![json!({ "Sequence": { "id": "A", "type_id": 0 } })], Map::new());
        for (role, default, at) in [("eos", false, 1), ("bos", starts_with_bos, 0)] {
            let is_added = self.metadata.optional(&key(&format!("add_{role}_token")))?.unwrap_or(default);
            if let Some((id, text)) = self.role(role).filter(|_| is_added) {
                single.insert(at, json!({ "SpecialToken": { "id": text, "type_id": 0 } }));
                specials.insert(text.into(), json!({ "id": text, "ids": [id], "tokens": [text] }));
            }
        }
        let pair = [&single[..], &[json!({ "Sequence": { "id": "B", "type_id": 1 } })]].concat();
        Ok(json!({ "type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": specials }))
    }

    /// BPE over bytes, its merges, and whether texts start with the first token unless the file says otherwise.
    fn of_bytes(&self) -> Outcome<(Value, Merges<'a>, bool)> {
        let bytes = |splits| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits });
        let by = |regex: String| {
            vec![
                json!({ "type": "Split", "pattern": { "Regex": regex }, "behavior": "Isolated", "invert": false }),
                bytes(false),
            ]
        };
        let words = |digits| {
            by(format!(
                r"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
            ))
        };
        // These also split where the case changes.
        let cased_words = |ending: &str, digits| {
            let (lead, upper, lower) =
                (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
            let word = format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}");
            by(format!(r"{word}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"))
        };
        // Llama 3 and its kin take a word that is in the vocabulary whole, whatever merging would give.
        let (splitters, is_like_llama3) = match self.metadata.optional(&key("pre"))?.unwrap_or("default") {
            "gpt-2" | "phi-2" | "mpt" | "olmo" => (vec![bytes(true)], false),
            "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" => {
                (vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)], false)
            }
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" => (words("{1,3}"), true),
            "dbrx" | "smaug-bpe" => (words("{1,3}"), false),
            "qwen2" | "deepseek-r1-qwen" | "stablelm2" => (words(""), false),
            "tekken" | "pixtral" => (cased_words("", ""), true),
            "gpt-4o" => (cased_words(&format!("{CONTRACTION}?"), "{1,3}"), false),
            "default" if self.metadata["general.architecture"] == "gpt2" => (vec![bytes(true)], false),
            "default" => {
                return Err("it does not say how text is split (`tokenizer.ggml.pre`); convert it again".into());
            }
            other => return Err(format!("the pre-tokenizer `{other}` is not supported")),
        };
        let merges = self.metadata.required::<Vec<&str>>(&key("merges"))?.into_iter().map(|merge| {
            let (left, right) =
                merge.split_once(' ').ok_or_else(|| format!("the merge `{merge:.80}` is not a pair"))?;
            Ok((left, right))
        });
        let json = json!({
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": splitters },
            "decoder": bytes(true),
            "model": { "ignore_merges": is_like_llama3 },
        });
        Ok((json, merges.collect::<Outcome<_>>()?, is_like_llama3))
    }

    /// SentencePiece joins the neighbours that make the token with the best score, which is BPE with a merge for every
    /// way to cut every token.
    fn sentence_piece(&self) -> Outcome<(Value, Merges<'a>, bool)> {
        let scores: Vec<Option<f32>> = self.metadata.required(&key("scores"))?;
        let score = |id: usize| scores.get(id).copied().flatten().unwrap_or(f32::MIN);
        let mut pieces = Vec::from_iter((0..self.tokens.len()).filter(|&id| self.kinds[id] == NORMAL));
        let ids: HashMap<&str, usize> = pieces.iter().map(|&id| (self.tokens[id], id)).collect();
        // Of equal scores the leftmost pair goes first, so a run of spaces grows from its left end.
        pieces.sort_by(|&a, &b| score(b).total_cmp(&score(a)).then(self.tokens[b].len().cmp(&self.tokens[a].len())));
        let tokens = pieces.iter().map(|&id| self.tokens[id]).filter(|token| token.len() <= MAX_PIECE);
        let cuts = tokens.flat_map(|token| token.char_indices().rev().map(move |(at, _)| token.split_at(at)));
        let merges = Vec::from_iter(cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)));

        let replace = |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if self.metadata.optional(&key("add_space_prefix"))? != Some(false) {
            normalizers.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        let json = json!({
            "normalizer": { "type": "Sequence", "normalizers": normalizers },
            "decoder": { "type": "Sequence", "decoders": decoders },
            "model": {
                "byte_fallback": true, "fuse_unk": true,
                "unk_token": self.role("unknown").map(|(_, text)| text),
            },
        });
        Ok((json, merges, true))
    }
}
