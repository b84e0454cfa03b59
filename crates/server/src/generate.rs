//! `/v1/chat/completions` and `/v1/completions`: from a request to jobs for the worker.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Map, Value, json};
use tilewright::llm::{self, Extras, Model, Prompt};
use tokio::sync::OwnedSemaphorePermit;

use crate::Options;
use crate::answer::{Answer, Shape};
use crate::error::{Error, Result, require};
use crate::grammar::{Grammar, Grammars, json_rule};
use crate::metrics::Metrics;
use crate::request::{Common, Message, Parameters, Prompts, ResponseFormat};
use crate::routes::{App, Body, aside, named};
use crate::tools::{Style, Tools};
use crate::worker::{Job, Worker};

/// OpenAI's default for a completion. A chat goes on until the context is full.
const COMPLETION_TOKENS: usize = 16;

pub struct Language {
    model: Model,
    pub worker: Worker,
    grammars: Grammars,
    tool_style: Option<Style>,
}

/// A request that has been read and has its places in the queue.
struct Prepared {
    prompts: Vec<Prompt>,
    common: Common,
    grammar: Option<Grammar>,
    tools: Option<Tools>,
    /// How many alternatives come with each token, if log-probabilities are wanted.
    logprobs: Option<usize>,
    places: OwnedSemaphorePermit,
}

pub async fn chat(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    answer(app, body, Shape::Chat).await
}

pub async fn text(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    answer(app, body, Shape::Text).await
}

async fn answer(app: Arc<App>, Body(body): Body, shape: Shape) -> Result<Response> {
    let (arrived, shared, kind) = (Instant::now(), app.clone(), "language model");
    let (jobs, Prepared { prompts, common, tools, logprobs, places, .. }) = aside(move || {
        let mut parameters = Parameters::parse(&body)?;
        let (_, language) = named(&shared.language, kind, parameters.take::<String>("model")?.as_deref())?;
        let prepared = match shape {
            Shape::Chat => language.chat(parameters, &shared)?,
            Shape::Text => language.text(parameters, &shared)?,
        };
        Ok((prepared.jobs(), prepared))
    })
    .await?;
    let ((name, language), count) = (named(&app.language, kind, None)?, jobs.len());
    let updates = language.worker.submit(jobs, arrived).await?;
    let prompt_tokens = prompts.iter().map(|prompt| prompt.ids().len()).sum();
    let finders = (0..count).map(|_| tools.as_ref().map(Tools::finder));
    let model = logprobs.map(|_| language.model.clone());
    let answer = Answer::new(shape, name, finders, prompt_tokens, model, (updates, places));
    if common.is_streamed { Ok(answer.stream(common.streams_usage)) } else { answer.whole().await }
}

impl Language {
    pub fn start(model: Model, options: &Options, metrics: &Arc<Metrics>) -> llm::Result<Language> {
        let worker = Worker::start(&model, options, metrics.clone())?;
        Ok(Language { worker, grammars: Grammars::default(), tool_style: Style::of(model.tokenizer()), model })
    }

    fn common(&self, parameters: &mut Parameters, max_tokens: usize) -> Result<Common> {
        Common::take(parameters, &self.model.decoder().config().sampling, max_tokens)
    }

    fn chat(&self, mut parameters: Parameters, app: &App) -> Result<Prepared> {
        let common = self.common(&mut parameters, usize::MAX)?;
        let messages: Vec<Message> = parameters.need("messages")?;
        require!(!messages.is_empty(), "messages", "`messages` is empty");
        let tools = Tools::take(&mut parameters, self.tool_style)?;
        let schema = parameters.take("response_format")?.and_then(ResponseFormat::schema);
        let (has_logprobs, top) =
            (parameters.take("logprobs")? == Some(true), alternatives(&mut parameters, "top_logprobs")?);
        require!(has_logprobs || top.unwrap_or(0) == 0, "top_logprobs", "`top_logprobs` needs `logprobs` to be true");
        let mut variables: Map<String, Value> = parameters.take("chat_template_kwargs")?.unwrap_or_default();
        parameters.allow("modalities", json!(["text"]));
        parameters.finish()?;

        let places = app.reserve(common.choices)?;
        variables.insert("messages".into(), messages.into_iter().map(Message::for_template).collect::<Result<_>>()?);
        variables.insert("tools".into(), tools.as_ref().map_or(Value::Null, |tools| tools.shown.clone()));
        let prompt = self.model.tokenizer().encode_template(&variables.into()).map_err(Error::refused)?;
        let (lark, param) = match &tools {
            Some(tools) => (tools.grammar(schema.as_ref()), "tools"),
            None => (schema.map(|schema| format!("start: {}", json_rule(&schema))), "response_format"),
        };
        let grammar = lark.map(|lark| self.grammars.compile(&self.model, lark, param)).transpose()?;
        Ok(Prepared {
            prompts: vec![prompt],
            common,
            grammar,
            tools,
            logprobs: has_logprobs.then(|| top.unwrap_or(0)),
            places,
        })
    }

    fn text(&self, mut parameters: Parameters, app: &App) -> Result<Prepared> {
        let common = self.common(&mut parameters, COMPLETION_TOKENS)?;
        let (texts, lists) = match parameters.need("prompt")? {
            Prompts::Texts(texts) => (texts.into_vec(), Vec::new()),
            Prompts::Ids(ids) => (Vec::new(), vec![ids]),
            Prompts::Lists(lists) => (Vec::new(), lists),
        };
        require!(texts.len() + lists.len() > 0, "prompt", "`prompt` is empty");
        let logprobs = alternatives(&mut parameters, "logprobs")?;
        for (name, neutral) in [("echo", json!(false)), ("suffix", json!("")), ("best_of", json!(common.choices))] {
            parameters.allow(name, neutral);
        }
        parameters.finish()?;

        let places = app.reserve((texts.len() + lists.len()) * common.choices)?;
        let encoded = texts.iter().map(|text| self.model.tokenizer().encode(text).map_err(Error::refused));
        let prompts = encoded.chain(lists.into_iter().map(|ids| Ok(Prompt::from_ids(ids)))).collect::<Result<_>>()?;
        Ok(Prepared { prompts, common, grammar: None, tools: None, logprobs, places })
    }
}

fn alternatives(parameters: &mut Parameters, name: &str) -> Result<Option<usize>> {
    let (count, most) = (parameters.take(name)?, Extras::MAX_ALTERNATIVES);
    require!(count.unwrap_or(0) <= most, name, "`{name}` can be at most {most}");
    Ok(count)
}

impl Prepared {
    /// Each prompt's choices, in turn.
    fn jobs(&self) -> Vec<Job> {
        let job = |prompt: &Prompt, choice| Job {
            prompt: prompt.clone(),
            settings: self.common.settings(choice),
            extras: Extras {
                constraint: self.grammar.as_ref().map(Grammar::for_one_answer),
                alternatives: self.logprobs.unwrap_or(0),
            },
        };
        self.prompts.iter().flat_map(|prompt| (0..self.common.choices).map(move |choice| job(prompt, choice))).collect()
    }
}
