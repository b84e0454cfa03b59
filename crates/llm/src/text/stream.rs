//! Turns tokens into text as they come: whole characters only, and nothing of a stop string.

use std::ops::ControlFlow;

use tilewright_tensor::ensure;
use tokenizers::{DecodeOptions, DecodeStream};

use super::{Prompt, Tokenizer, refused};
use crate::Result;

/// The prompt's last tokens decide whether the answer starts with a space.
const LOOK_BACK: usize = 8;

pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    decoder: DecodeStream,
    /// Tokens that have given no text yet.
    pending: Vec<u32>,
    stop: &'a [String],
    text: String,
    /// How much of the text has been handed out. The rest may be the start of a stop string.
    sent: usize,
    is_closed: bool,
}

impl<'a> TextStream<'a> {
    pub fn new(tokenizer: &'a Tokenizer, prompt: &Prompt, stop: &'a [String]) -> Result<Self> {
        ensure!(stop.iter().all(|stop| !stop.is_empty()), "a stop string cannot be empty");
        let before = if prompt.is_continued { &prompt.ids[prompt.ids.len().saturating_sub(LOOK_BACK)..] } else { &[] };
        let decoder = tokenizer.inner.decode_stream(before.to_vec(), DecodeOptions::default());
        Ok(TextStream { tokenizer, decoder, pending: Vec::new(), stop, text: String::new(), sent: 0, is_closed: false })
    }

    /// Takes a token and hands out what text is now certain. Breaks at a stop string, or if `on_text` does.
    pub fn push(&mut self, token: u32, on_text: &mut impl FnMut(&str) -> ControlFlow<()>) -> Result<ControlFlow<()>> {
        self.pending.push(token);
        if let Some(piece) = self.decoder.step(&[token]).map_err(refused)? {
            self.pending.clear();
            self.append(&piece, false, on_text);
        }
        Ok(if self.is_closed { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    /// Hands out what was held back, less a last character that never came whole, and returns all the text.
    pub fn finish(mut self, on_text: &mut impl FnMut(&str) -> ControlFlow<()>) -> Result<String> {
        if !self.is_closed {
            let rest = self.tokenizer.decode(&self.pending)?;
            self.append(rest.trim_end_matches(char::REPLACEMENT_CHARACTER), true, on_text);
        }
        Ok(self.text)
    }

    fn append(&mut self, piece: &str, is_last: bool, on_text: &mut impl FnMut(&str) -> ControlFlow<()>) {
        self.text.push_str(piece);
        if let Some(at) = self.stop.iter().filter_map(|stop| self.text[self.sent..].find(stop)).min() {
            self.text.truncate(self.sent + at);
            self.is_closed = true;
        }
        let unsent = &self.text[self.sent..];
        let may_stop =
            |at: &usize| !is_last && !self.is_closed && self.stop.iter().any(|stop| stop.starts_with(&unsent[*at..]));
        let certain = unsent.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(unsent.len());
        self.is_closed |= certain > 0 && on_text(&unsent[..certain]).is_break();
        self.sent += certain;
    }
}
