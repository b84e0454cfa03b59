//! Turns tokens into text as they come: whole characters only, and nothing of a stop string.

use tilewright_tensor::ensure;
use tokenizers::{DecodeOptions, DecodeStream};

use super::{Prompt, Tokenizer, refused};
use crate::Result;

/// The prompt's last tokens decide whether the answer starts with a space.
const LOOK_BACK: usize = 8;

pub struct TextStream {
    decoder: DecodeStream,
    /// Tokens that have given no text yet.
    pending: Vec<u32>,
    stop: Vec<String>,
    text: String,
    /// How much of the text has been handed out. The rest may be the start of a stop string.
    sent: usize,
    /// Whether a stop string has come.
    pub is_stopped: bool,
}

impl TextStream {
    pub fn new(tokenizer: &Tokenizer, prompt: &Prompt, stop: &[String]) -> Result<Self> {
        ensure!(stop.iter().all(|stop| !stop.is_empty()), "a stop string cannot be empty");
        let before = if prompt.is_continued { &prompt.ids[prompt.ids.len().saturating_sub(LOOK_BACK)..] } else { &[] };
        let decoder = tokenizer.inner.decode_stream(before.to_vec(), DecodeOptions::default());
        Ok(TextStream {
            decoder,
            pending: Vec::new(),
            stop: stop.into(),
            text: String::new(),
            sent: 0,
            is_stopped: false,
        })
    }

    /// Takes a token and hands out what text is now certain.
    pub fn push(&mut self, token: u32) -> Result<&str> {
        self.pending.push(token);
        let Some(piece) = self.decoder.step(&[token]).map_err(refused)? else { return Ok("") };
        self.pending.clear();
        Ok(self.append(&piece, false))
    }

    /// Hands out what was held back, less a last character that never came whole.
    pub fn flush(&mut self, tokenizer: &Tokenizer) -> Result<&str> {
        let rest = tokenizer.decode(&std::mem::take(&mut self.pending))?;
        Ok(self.append(rest.trim_end_matches(char::REPLACEMENT_CHARACTER), true))
    }

    /// All that has been handed out.
    pub fn text(&self) -> &str {
        &self.text[..self.sent]
    }

    fn append(&mut self, piece: &str, is_last: bool) -> &str {
        self.text.push_str(piece);
        if let Some(at) = self.stop.iter().filter_map(|stop| self.text[self.sent..].find(stop)).min() {
            self.text.truncate(self.sent + at);
            self.is_stopped = true;
        }
        let unsent = &self.text[self.sent..];
        let may_stop =
            |at: &usize| !is_last && !self.is_stopped && self.stop.iter().any(|stop| stop.starts_with(&unsent[*at..]));
        let certain = unsent.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(unsent.len());
        self.sent += certain;
        &unsent[..certain]
    }
}
