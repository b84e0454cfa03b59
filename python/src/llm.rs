//! A language model, for `tilewright.LanguageModel` to wrap. Python takes the steps, so Ctrl-C works between them.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tilewright::llm::{Completion, Config, Finish, Model, Prompt, Session, Settings, Storage, Ticket};

use crate::device::{self, PyDevice, Where};
use crate::error::OrRaise;

#[pyclass(module = "tilewright._native", frozen)]
pub struct Language(Model);

#[derive(FromPyObject)]
enum Given {
    Text(String),
    Ids(Vec<u32>),
    /// A chat template's variables, as JSON.
    Chat {
        variables: String,
    },
}

#[pymethods]
impl Language {
    #[new]
    fn new(
        py: Python,
        model: PathBuf,
        device: Where,
        precision: Option<&str>,
        quant: Option<&str>,
        offline: bool,
    ) -> PyResult<Self> {
        let quant = quant.map(str::parse).transpose().or_raise()?;
        let storage = Storage { precision: precision.map(device::dtype).transpose()?, quant };
        let load = || Model::load_with(&device::hub(offline).resolve_if(&model, Config::read)?, &device.0, storage);
        py.detach(load).or_raise().map(Language)
    }

    fn device(&self) -> PyDevice {
        PyDevice(self.0.device().clone())
    }

    fn has_template(&self) -> bool {
        self.0.tokenizer().has_template()
    }

    fn encode(&self, py: Python, prompt: Given) -> PyResult<Vec<u32>> {
        py.detach(|| self.prompt(prompt)).map(|prompt| prompt.ids().into())
    }

    fn decode(&self, ids: Vec<u32>) -> PyResult<String> {
        self.0.tokenizer().decode(&ids).or_raise()
    }

    fn score(&self, py: Python, text: Given) -> PyResult<Vec<f32>> {
        py.detach(|| self.0.score(self.prompt(text)?.ids()).or_raise())
    }

    fn start(&self, py: Python, prompts: Vec<Given>, batch: usize, given: &Bound<PyDict>) -> PyResult<Generation> {
        let settings = self.settings(given)?;
        py.detach(|| {
            let prompts = prompts.into_iter().map(|prompt| self.prompt(prompt)).collect::<PyResult<Vec<_>>>()?;
            let mut session = self.0.session(batch.min(prompts.len().max(1)), settings.context).or_raise()?;
            let tickets = prompts
                .iter()
                .zip(0..)
                .map(|(prompt, index)| Ok((session.submit(prompt, &settings).or_raise()?, index)));
            Ok(Generation { indices: tickets.collect::<PyResult<_>>()?, session: Mutex::new(session) })
        })
    }
}

impl Language {
    fn prompt(&self, given: Given) -> PyResult<Prompt> {
        match given {
            Given::Text(text) => self.0.tokenizer().encode(&text).or_raise(),
            Given::Ids(ids) => Ok(Prompt::from_ids(ids)),
            Given::Chat { variables } => {
                let variables =
                    serde_json::from_str(&variables).map_err(|error| PyValueError::new_err(error.to_string()))?;
                self.0.tokenizer().encode_template(&variables).map_err(|error| PyValueError::new_err(error.to_string()))
            }
        }
    }

    fn settings(&self, given: &Bound<PyDict>) -> PyResult<Settings> {
        let mut settings = self.0.settings();
        settings.sampling.seed = RandomState::new().hash_one(());
        for (name, value) in given.iter().filter(|(_, value)| !value.is_none()) {
            let sampling = &mut settings.sampling;
            match &*name.extract::<String>()? {
                "max_tokens" => settings.max_tokens = value.extract()?,
                "context" => settings.context = value.extract()?,
                "stop" => settings.stop = value.extract().map(|one| vec![one]).or_else(|_| value.extract())?,
                "temperature" => sampling.temperature = value.extract()?,
                "top_k" => sampling.top_k = value.extract()?,
                "top_p" => sampling.top_p = value.extract()?,
                "min_p" => sampling.min_p = value.extract()?,
                "repetition_penalty" => sampling.repetition_penalty = value.extract()?,
                "presence_penalty" => sampling.presence_penalty = value.extract()?,
                "frequency_penalty" => sampling.frequency_penalty = value.extract()?,
                "logit_bias" => sampling.logit_bias = value.extract::<HashMap<_, _>>()?.into_iter().collect(),
                "seed" => sampling.seed = value.extract()?,
                other => return Err(PyTypeError::new_err(format!("`{other}` is not a setting"))),
            }
        }
        settings.sampling.check(self.0.decoder().config().vocabulary).or_raise().map(|()| settings)
    }
}

/// Answers under way.
#[pyclass(module = "tilewright._native", frozen)]
pub struct Generation {
    session: Mutex<Session>,
    indices: HashMap<Ticket, usize>,
}

/// A prompt's index, its new text, and at its end the text, the tokens, their log-probabilities and the reason.
type Update = (usize, String, Option<(String, Vec<u32>, Vec<f32>, &'static str)>);

#[pymethods]
impl Generation {
    /// What one step adds; `None` once every answer has ended.
    fn step(&self, py: Python) -> PyResult<Option<Vec<Update>>> {
        let whole = |Completion { text, token_ids, logprobs, finish_reason }| {
            (text, token_ids, logprobs, if finish_reason == Finish::Stop { "stop" } else { "length" })
        };
        py.detach(|| {
            let mut session = self.session.lock().unwrap_or_else(PoisonError::into_inner);
            let events = (!session.is_idle()).then(|| session.step().into_iter());
            let update = |(ticket, event): (Ticket, tilewright::llm::Result<tilewright::llm::Event>)| {
                event.or_raise().map(|event| (self.indices[&ticket], event.text, event.completion.map(whole)))
            };
            events.map(|events| events.map(update).collect()).transpose()
        })
    }
}
