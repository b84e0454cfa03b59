//! From the worker's events to a response, whole or as server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};

use axum::Json;
use axum::response::sse::{Event as Sent, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::{Map, Value, json};
use tilewright::Draw;
use tilewright::llm::{Event, Finish, Model};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::error::{Error, Result};
use crate::routes::now;
use crate::tools::Finder;
use crate::worker::{Update, ended};

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Chat,
    Text,
}

/// A request's answers as they come. Dropping it cancels them, and frees their places.
pub struct Answer {
    shape: Shape,
    /// The id, the time and the model's name.
    head: Value,
    choices: Vec<Choice>,
    unfinished: usize,
    prompt_tokens: usize,
    completion_tokens: usize,
    /// It spells the tokens, if their log-probabilities are wanted.
    model: Option<Model>,
    updates: UnboundedReceiver<Update>,
    _places: OwnedSemaphorePermit,
}

struct Choice {
    finder: Option<Finder>,
    has_begun: bool,
    /// The characters of its tokens so far.
    offset: usize,
}

/// A part of one choice, or all of it.
#[derive(Default)]
struct Piece {
    text: String,
    tokens: Vec<Token>,
    calls: Vec<Value>,
    finish_reason: Option<&'static str>,
}

struct Token {
    drawn: Draw,
    alternatives: Vec<Draw>,
    offset: usize,
}

impl Answer {
    /// There is a finder, or none, for each choice.
    pub fn new(
        shape: Shape,
        name: &str,
        finders: impl Iterator<Item = Option<Finder>>,
        prompt_tokens: usize,
        model: Option<Model>,
        (updates, _places): (UnboundedReceiver<Update>, OwnedSemaphorePermit),
    ) -> Answer {
        let id = format!(
            "{}-{:016x}",
            if shape == Shape::Chat { "chatcmpl" } else { "cmpl" },
            RandomState::new().hash_one(())
        );
        let choices = Vec::from_iter(finders.map(|finder| Choice { finder, has_begun: false, offset: 0 }));
        let head = json!({ "id": id, "object": "text_completion", "created": now(), "model": name });
        Answer {
            shape,
            head,
            unfinished: choices.len(),
            choices,
            prompt_tokens,
            completion_tokens: 0,
            model,
            updates,
            _places,
        }
    }

    pub async fn whole(mut self) -> Result<Response> {
        let mut wholes = Vec::from_iter(self.choices.iter().map(|_| Piece::default()));
        while self.unfinished > 0 {
            let (index, Piece { text, tokens, calls, finish_reason }) = self.next().await?;
            let whole = &mut wholes[index];
            whole.text += &text;
            whole.tokens.extend(tokens);
            (whole.calls, whole.finish_reason) = (calls, finish_reason);
        }
        let choices = wholes.into_iter().enumerate().map(|(index, whole)| self.choice(index, whole, false)).collect();
        Ok(Json(self.body("chat.completion", choices, Some(self.usage()))).into_response())
    }

    pub fn stream(self, has_usage: bool) -> Response {
        enum State {
            Answering(Box<Answer>),
            Closing,
            Closed,
        }
        let chunks = stream::unfold(State::Answering(Box::new(self)), move |state| async move {
            let (data, state) = match state {
                State::Answering(mut answer) if answer.unfinished > 0 => match answer.chunk(has_usage).await {
                    Ok(chunk) => (chunk.to_string(), State::Answering(answer)),
                    Err(error) => (error.body().to_string(), State::Closing),
                },
                State::Answering(answer) if has_usage => {
                    (answer.body("chat.completion.chunk", Vec::new(), Some(answer.usage())).to_string(), State::Closing)
                }
                State::Answering(_) | State::Closing => ("[DONE]".into(), State::Closed),
                State::Closed => return None,
            };
            Some((Ok::<_, Infallible>(Sent::default().data(data)), state))
        });
        Sse::new(chunks).keep_alive(KeepAlive::default()).into_response()
    }

    async fn chunk(&mut self, has_usage: bool) -> Result<Value> {
        let (index, piece) = self.next().await?;
        let choice = self.choice(index, piece, true);
        Ok(self.body("chat.completion.chunk", vec![choice], has_usage.then_some(Value::Null)))
    }

    /// The next piece that is not empty, and its choice.
    async fn next(&mut self) -> Result<(usize, Piece)> {
        loop {
            let (index, event) = self.updates.recv().await.ok_or_else(ended)?;
            let Event { token, text, completion, alternatives, .. } = event.map_err(Error::internal)?;
            let (choice, mut piece) = (&mut self.choices[index], Piece::default());
            self.completion_tokens += usize::from(token.is_some());
            if let (Some(drawn), Some(model)) = (token, &self.model)
                && !model.end_tokens().contains(&drawn.token)
            {
                piece.tokens.push(Token { drawn, alternatives, offset: choice.offset });
                choice.offset += text.chars().count();
            }
            piece.text = choice.finder.as_mut().map(|finder| finder.push(&text)).unwrap_or(text);
            if let Some(completion) = completion {
                let (rest, calls) = choice.finder.as_mut().map(Finder::finish).unwrap_or_default();
                piece.finish_reason = Some(match completion.finish_reason {
                    Finish::Length => "length",
                    Finish::Stop if calls.is_empty() => "stop",
                    Finish::Stop => "tool_calls",
                });
                (piece.text, piece.calls) = (piece.text + &rest, calls);
                self.unfinished -= 1;
            }
            if !piece.text.is_empty() || !piece.tokens.is_empty() || piece.finish_reason.is_some() {
                return Ok((index, piece));
            }
        }
    }

    fn body(&self, chat_object: &str, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut body = self.head.clone();
        if self.shape == Shape::Chat {
            body["object"] = chat_object.into();
        }
        body["choices"] = choices.into();
        usage.into_iter().for_each(|usage| body["usage"] = usage);
        body
    }

    fn usage(&self) -> Value {
        let (prompt, completion) = (self.prompt_tokens, self.completion_tokens);
        json!({ "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion })
    }

    fn choice(
        &mut self,
        index: usize,
        Piece { text, tokens, mut calls, finish_reason }: Piece,
        is_delta: bool,
    ) -> Value {
        let logprobs = self.model.as_ref().map(|model| logprobs(self.shape, model, &tokens));
        let mut choice = json!({ "index": index, "logprobs": logprobs, "finish_reason": finish_reason });
        if self.shape == Shape::Text {
            choice["text"] = text.into();
            return choice;
        }
        let mut message = json!({ "content": (!text.is_empty() || calls.is_empty()).then_some(text) });
        if !std::mem::replace(&mut self.choices[index].has_begun, true) {
            message["role"] = "assistant".into();
        }
        if !is_delta {
            calls.iter_mut().filter_map(Value::as_object_mut).for_each(|call| _ = call.shift_remove("index"));
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        choice[if is_delta { "delta" } else { "message" }] = message;
        choice
    }
}

fn logprobs(shape: Shape, model: &Model, tokens: &[Token]) -> Value {
    let bytes = |draw: &Draw| model.tokenizer().token_bytes(draw.token);
    let text = |draw: &Draw| match bytes(draw) {
        bytes if bytes.is_empty() => model.tokenizer().token_name(draw.token).unwrap_or_default(),
        bytes => String::from_utf8(bytes).unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii())),
    };
    if shape == Shape::Chat {
        let entry = |draw: &Draw| json!({ "token": text(draw), "logprob": draw.log_probability, "bytes": bytes(draw) });
        let with_top = |token: &Token| {
            let mut drawn = entry(&token.drawn);
            drawn["top_logprobs"] = token.alternatives.iter().map(entry).collect();
            drawn
        };
        return json!({ "content": Vec::from_iter(tokens.iter().map(with_top)) });
    }
    let top = |token: &Token| {
        let all = token.alternatives.iter().chain([&token.drawn]);
        Map::from_iter(all.map(|draw| (text(draw), draw.log_probability.into())))
    };
    json!({
        "tokens": Vec::from_iter(tokens.iter().map(|token| text(&token.drawn))),
        "token_logprobs": Vec::from_iter(tokens.iter().map(|token| token.drawn.log_probability)),
        "top_logprobs": Vec::from_iter(tokens.iter().map(top)),
        "text_offset": Vec::from_iter(tokens.iter().map(|token| token.offset)),
    })
}
