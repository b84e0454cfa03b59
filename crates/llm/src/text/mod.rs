//! Between text and tokens.

mod gguf;
mod json;
mod stream;
mod template;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;

use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions};

use self::gguf::Vocabulary;
pub(crate) use self::stream::TextStream;
use self::template::Template;
use crate::files::Files;
use crate::{Error, Result, files};

/// One of these marks where text is cut before it is tokenized. Unicode keeps these noncharacters for such uses.
const CUTS: RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Message {
        Message { role: "system".into(), content: content.into() }
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Message {
        Message { role: "user".into(), content: content.into() }
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Message {
        Message { role: "assistant".into(), content: content.into() }
    }
}

/// Tokens to continue.
#[derive(Clone, Debug)]
pub struct Prompt {
    ids: Vec<u32>,
    /// The answer carries on the prompt's text, so a space that starts it is kept.
    is_continued: bool,
}

impl Prompt {
    /// These tokens, as they are.
    pub fn from_ids(ids: Vec<u32>) -> Prompt {
        Prompt { ids, is_continued: true }
    }

    /// Its tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }
}

/// A model's own tokenizer and chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<Template>,
    ends: Vec<u32>,
}

fn refused(error: tokenizers::Error) -> Error {
    Error::Text(format!("the tokenizer failed: {error}"))
}

/// Byte-level vocabularies spell a byte as itself if it prints, and the others as the characters from 256 on.
fn spelled_byte(letter: char) -> Option<u8> {
    let prints = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(prints),
        Err(_) => (0..=255).filter(|byte| !prints(byte)).nth(letter as usize - 256),
    }
}

impl Tokenizer {
    /// Reads them from a model folder or a GGUF file.
    pub fn load(model: &Path) -> Result<Tokenizer> {
        Tokenizer::of(&Files::open(model)?)
    }

    pub(crate) fn of(files: &Files) -> Result<Tokenizer> {
        match files {
            Files::Folder(folder) => {
                let inner = files::read_tokenizer(folder)?.ok_or_else(|| files::missing(folder, files::TOKENIZER))?;
                let settings: Value = files::read_json(&folder.join(files::TOKENIZER_CONFIG))?.unwrap_or_default();
                let end = template::token_text(&settings["eos_token"]).and_then(|text| inner.token_to_id(text));
                Ok(Tokenizer { template: Template::load(folder, &settings)?, inner, ends: Vec::from_iter(end) })
            }
            Files::Gguf(file) => {
                let vocabulary = Vocabulary::read(&file.metadata).map_err(|cause| file.error(cause))?;
                Ok(Tokenizer {
                    inner: vocabulary.tokenizer().map_err(|cause| file.error(cause))?,
                    template: Template::within(file.path.clone(), &vocabulary.settings()),
                    ends: vocabulary.ends(),
                })
            }
        }
    }

    /// Whether the model has a chat template.
    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// Text to be continued as it is. Special tokens may be spelled out in it.
    pub fn encode(&self, text: &str) -> Result<Prompt> {
        Ok(Prompt::from_ids(self.ids(text, EncodeOptions::default())?))
    }

    /// The same, but a special token that is spelled out stays text.
    pub fn encode_plain(&self, text: &str) -> Result<Prompt> {
        Ok(Prompt::from_ids(self.ids(text, EncodeOptions::default().with_encode_special_tokens(true))?))
    }

    /// A conversation, laid out by the chat template for the model to answer. A special token spelled out in a
    /// message stays text, so a message cannot pose as another turn.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Prompt> {
        self.encode_template(&json!({ "messages": messages }))
    }

    /// The same for any of the template's variables, as one object: `messages` of any shape, `tools`,
    /// `add_generation_prompt`, or the model's own, such as `enable_thinking`.
    pub fn encode_template(&self, variables: &Value) -> Result<Prompt> {
        let all = variables.to_string();
        let cut = CUTS.into_iter().find(|&cut| !all.contains(cut));
        let cut = cut.ok_or(Error::Text("the conversation holds every one of Unicode's noncharacters".into()))?;
        let text = self.render_template(&self.cut_within(variables, cut)?)?;
        let (mut pieces, bare) = (text.split(cut), EncodeOptions::no_specials);
        let mut ids = self.ids(pieces.next().unwrap_or_default(), bare())?;
        // SentencePiece puts a space before a text, so later pieces follow a newline, whose tokens are then dropped.
        let lead = self.ids("\n", bare())?;
        for piece in pieces {
            match self.ids(&format!("\n{piece}"), bare())?.strip_prefix(&lead[..]) {
                Some(rest) => ids.extend(rest),
                None => ids.extend(self.ids(piece, bare())?),
            }
        }
        Ok(Prompt { ids, is_continued: false })
    }

    /// The text that the chat template makes of an object of variables.
    pub fn render_template(&self, variables: &Value) -> Result<String> {
        self.template.as_ref().ok_or(Error::Text("the model has no chat template".into()))?.render(variables)
    }

    /// The text of tokens, without special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, &DecodeOptions::default()).map_err(refused)
    }

    /// The bytes that a token adds in the middle of a text, which may be part of a character. A special token has none.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        // A text's first token may lose its space, and its second does not.
        let [once, twice] = [&[id][..], &[id, id]].map(|ids| self.decode(ids).unwrap_or_default());
        if !once.contains(char::REPLACEMENT_CHARACTER) {
            return twice.strip_prefix(&once).unwrap_or(&once).into();
        }
        let name = self.token_name(id).unwrap_or_default();
        let byte = name.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
        byte.map(|byte| vec![byte]).or_else(|| name.chars().map(spelled_byte).collect()).unwrap_or(once.into())
    }

    /// A token as its vocabulary spells it.
    pub fn token_name(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    pub(crate) fn ends(&self) -> &[u32] {
        &self.ends
    }

    fn ids(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let encodings =
            self.inner.encode(text, &options.without_padding().without_truncation()).wait().map_err(refused)?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    fn cut_within(&self, value: &Value, cut: char) -> Result<Value> {
        match value {
            Value::String(text) => self.cut_specials(text, cut).map(Value::from),
            Value::Array(items) => items.iter().map(|item| self.cut_within(item, cut)).collect(),
            Value::Object(entries) => entries
                .iter()
                .map(|(key, item)| Ok((self.cut_specials(key, cut)?, self.cut_within(item, cut)?)))
                .collect(),
            other => Ok(other.clone()),
        }
    }

    /// The text with a cut after the first character of each special token in it.
    fn cut_specials(&self, text: &str, cut: char) -> Result<String> {
        let mut text = text.to_owned();
        for id in BTreeSet::from_iter(self.ids(&text, EncodeOptions::no_specials())?) {
            let is_special = self.inner.decode_tokens(&[id], &DecodeOptions::default()).is_empty();
            if let Some(spelling) = self.inner.id_to_token(id).filter(|_| is_special) {
                let (first, rest) = spelling.split_at(spelling.ceil_char_boundary(1));
                text = text.replace(&spelling, &format!("{first}{cut}{rest}"));
            }
        }
        Ok(text)
    }
}
