//! Between text and tokens.

mod stream;
mod template;

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;
use tokenizers::{DecodeOptions, EncodeOptions, Override};

pub(crate) use self::stream::TextStream;
use self::template::Template;
use crate::{Error, Result, files};

/// Marks where text is cut before it is tokenized. It is a noncharacter, which Unicode keeps for such uses.
const CUT: char = '\u{fdd0}';

/// One turn of a conversation.
#[derive(Clone, Debug, serde::Serialize)]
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
}

/// Tokens to continue.
#[derive(Clone, Debug)]
pub struct Prompt {
    ids: Vec<u32>,
    /// The answer carries on the prompt's text, so a space that starts it is kept.
    is_continued: bool,
}

impl Prompt {
    /// Its tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }
}

/// A model's own tokenizer and chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<Template>,
    end: Option<u32>,
}

fn refused(error: tokenizers::Error) -> Error {
    Error::Text(format!("the tokenizer failed: {error}"))
}

impl Tokenizer {
    /// Reads them from a model folder.
    pub fn load(folder: &Path) -> Result<Tokenizer> {
        let inner = files::read_tokenizer(folder)?.ok_or_else(|| files::missing(folder, files::TOKENIZER))?;
        let settings: Value = files::read_json(&folder.join(files::TOKENIZER_CONFIG))?.unwrap_or_default();
        let end = template::token_text(&settings["eos_token"]).and_then(|text| inner.token_to_id(text));
        Ok(Tokenizer { template: Template::load(folder, &settings)?, inner, end })
    }

    /// Whether the model has a chat template.
    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// Text to be continued as it is. Special tokens may be spelled out in it.
    pub fn encode(&self, text: &str) -> Result<Prompt> {
        Ok(Prompt { ids: self.ids(text, true)?, is_continued: true })
    }

    /// A conversation, laid out by the chat template for the model to answer. A special token spelled out in a
    /// message stays text, so a message cannot pose as another turn.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Prompt> {
        let template = self.template.as_ref().ok_or(Error::Text("the model has no chat template".into()))?;
        let defused = messages
            .iter()
            .map(|message| Ok(Message { content: self.cut_specials(&message.content)?, role: message.role.clone() }));
        let mut ids = Vec::new();
        for piece in template.render(&defused.collect::<Result<Vec<_>>>()?)?.split(CUT) {
            ids.append(&mut self.ids(piece, false)?);
        }
        Ok(Prompt { ids, is_continued: false })
    }

    /// The text of tokens, without special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, &DecodeOptions::default()).map_err(refused)
    }

    pub(crate) fn is_end(&self, id: u32) -> bool {
        self.end == Some(id)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let mut options = EncodeOptions::default();
        (options.add_special_tokens, options.padding, options.truncation) =
            (add_special_tokens, Override::Off, Override::Off);
        let encodings = self.inner.encode(text, &options).wait().map_err(refused)?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// The text with a cut after the first character of each special token in it.
    fn cut_specials(&self, text: &str) -> Result<String> {
        let mut text = text.to_owned();
        for id in BTreeSet::from_iter(self.ids(&text, false)?) {
            let is_special = self.inner.decode_tokens(&[id], &DecodeOptions::default()).is_empty();
            if let Some(spelling) = self.inner.id_to_token(id).filter(|_| is_special) {
                let (first, rest) = spelling.split_at(spelling.ceil_char_boundary(1));
                text = text.replace(&spelling, &format!("{first}{CUT}{rest}"));
            }
        }
        Ok(text)
    }
}
