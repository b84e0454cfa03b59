//! The bodies of requests. A parameter that is not known is refused, since it might have changed the answer.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tilewright::llm::{Sampling, Settings};
use tilewright::random_key;

use crate::error::{Error, Result, require};

/// Parameters that only concern OpenAI's accounting and storage.
const IGNORED: [&str; 7] =
    ["user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"];
const MAX_CHOICES: usize = 128;
/// The most stop strings, and the most bytes in one.
const MAX_STOPS: (usize, usize) = (64, 1024);
const MAX_BIASES: usize = 1024;

/// A body's parameters, which are taken out one by one. Null stands for a missing one.
pub struct Parameters(Map<String, Value>);

impl Parameters {
    pub fn parse(body: &[u8]) -> Result<Parameters> {
        let malformed = |error| Error::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {error}"));
        let mut all: Map<String, Value> = serde_json::from_slice(body).map_err(malformed)?;
        all.retain(|name, value| !value.is_null() && !IGNORED.contains(&name.as_str()));
        Ok(Parameters(all))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let typed = self.0.shift_remove(name).map(serde_path_to_error::deserialize).transpose();
        typed.map_err(|error| {
            Error::invalid(name, format!("`{name}` is not valid: {error:.300}", error = error.to_string()))
        })
    }

    pub fn need<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| Error::invalid(name, format!("`{name}` is missing")))
    }

    /// Accepts a parameter that is not supported, if it has the value that changes nothing.
    pub fn allow(&mut self, name: &str, neutral: Value) {
        if self.0.get(name) == Some(&neutral) {
            self.0.shift_remove(name);
        }
    }

    /// Refuses whatever has not been taken.
    pub fn finish(self) -> Result<()> {
        let refuse =
            |name: &String| Error::invalid(name, format!("`{name}` is not supported")).code("unsupported_parameter");
        self.0.keys().next().map(refuse).map_or(Ok(()), Err)
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Texts {
    One(String),
    Many(Vec<String>),
}

impl Texts {
    pub fn into_vec(self) -> Vec<String> {
        match self {
            Texts::One(text) => vec![text],
            Texts::Many(texts) => texts,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
pub enum Prompts {
    Texts(Texts),
    Ids(Vec<u32>),
    Lists(Vec<Vec<u32>>),
}

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// What chats and completions have in common.
pub struct Common {
    settings: Settings,
    pub choices: usize,
    pub is_streamed: bool,
    pub streams_usage: bool,
}

impl Common {
    pub fn take(parameters: &mut Parameters, model: &Sampling, max_tokens: usize) -> Result<Common> {
        let biases = parameters.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default();
        require!(biases.len() <= MAX_BIASES, "logit_bias", "at most {MAX_BIASES} tokens can be biased");
        let seed = parameters.take::<i128>("seed")?.map_or_else(|| RandomState::new().hash_one(()), |seed| seed as u64);
        let top_k = parameters.take::<i64>("top_k")?.map_or(model.top_k, |count| count.try_into().unwrap_or(0));
        let mut number = |name, default| parameters.take(name).map(|value| value.unwrap_or(default));
        let sampling = Sampling {
            temperature: number("temperature", if model.temperature > 0.0 { model.temperature } else { 1.0 })?,
            top_p: number("top_p", model.top_p)?,
            min_p: number("min_p", model.min_p)?,
            repetition_penalty: number("repetition_penalty", model.repetition_penalty)?,
            presence_penalty: number("presence_penalty", 0.0)?,
            frequency_penalty: number("frequency_penalty", 0.0)?,
            logit_bias: biases.into_iter().collect(),
            top_k,
            seed,
            ..Sampling::default()
        };
        let (stop, (count, bytes)) = (parameters.take("stop")?.map(Texts::into_vec).unwrap_or_default(), MAX_STOPS);
        let fit = stop.len() <= count && stop.iter().all(|stop| (1..=bytes).contains(&stop.len()));
        require!(fit, "stop", "there can be {count} stop strings, of 1 to {bytes} bytes each");
        let choices = parameters.take("n")?.unwrap_or(1);
        require!((1..=MAX_CHOICES).contains(&choices), "n", "`n` must be from 1 to {MAX_CHOICES}, not {choices}");
        let limits = [parameters.take("max_completion_tokens")?, parameters.take("max_tokens")?];
        let max_tokens = limits.into_iter().flatten().min().unwrap_or(max_tokens);
        Ok(Common {
            settings: Settings { max_tokens, context: None, sampling, stop },
            is_streamed: parameters.take("stream")?.unwrap_or(false),
            streams_usage: parameters.take::<StreamOptions>("stream_options")?.unwrap_or_default().include_usage
                == Some(true),
            choices,
        })
    }

    /// The first choice draws as the command line does with that seed, and the others independently.
    pub fn settings(&self, choice: usize) -> Settings {
        let mut settings = self.settings.clone();
        if choice > 0 {
            let [high, low] = random_key(settings.sampling.seed, choice as u64);
            settings.sampling.seed = u64::from(high) << 32 | u64::from(low);
        }
        settings
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
pub struct NamedSchema {
    schema: Option<Map<String, Value>>,
}

impl ResponseFormat {
    pub fn schema(self) -> Option<Map<String, Value>> {
        match self {
            ResponseFormat::Text => None,
            ResponseFormat::JsonObject => Some(any_object()),
            ResponseFormat::JsonSchema { json_schema } => Some(json_schema.schema.unwrap_or_default()),
        }
    }
}

pub fn any_object() -> Map<String, Value> {
    Map::from_iter([("type".into(), "object".into())])
}

#[derive(Deserialize)]
pub struct Message {
    role: Role,
    content: Option<Content>,
    name: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
    reasoning_content: Option<String>,
    /// Not supported, but clients send back the null that they were given.
    function_call: Option<Value>,
    audio: Option<Value>,
}

#[derive(Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of text parts; images, audio and files are not supported")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Part {
    Text { text: String },
    Refusal { refusal: String },
}

#[derive(Deserialize)]
struct PastCall {
    id: String,
    function: PastFunction,
}

#[derive(Deserialize)]
struct PastFunction {
    name: String,
    arguments: String,
}

impl Message {
    /// As chat templates want it: the content is one string, and a call's arguments are an object.
    pub fn for_template(self) -> Result<Value> {
        let is_plain = self.function_call.is_none() && self.audio.is_none();
        require!(is_plain, "messages", "a message's `function_call` and `audio` are not supported");
        let calls = self.tool_calls.unwrap_or_default();
        let content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                let texts = parts.into_iter().map(|(Part::Text { text } | Part::Refusal { refusal: text })| text);
                Vec::from_iter(texts).join("\n")
            }
            None if matches!(self.role, Role::Assistant) => String::new(),
            None => return Err(Error::invalid("messages", "a message has no content")),
        };
        let mut message = json!({ "role": self.role, "content": content });
        let extras =
            [("name", self.name), ("tool_call_id", self.tool_call_id), ("reasoning_content", self.reasoning_content)];
        extras.into_iter().for_each(|(key, text)| text.into_iter().for_each(|text| message[key] = text.into()));
        let call = |PastCall { id, function: PastFunction { name, arguments } }| {
            let arguments = serde_json::from_str(&arguments).unwrap_or(Value::String(arguments));
            json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
        };
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(call).collect();
        }
        Ok(message)
    }
}
