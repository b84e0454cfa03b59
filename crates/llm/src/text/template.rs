//! Chat templates, with the settings and functions that `transformers` gives them.

use std::path::{Path, PathBuf};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use super::Message;
use crate::{Error, Result, files};

/// The most instructions that one rendering may run.
const FUEL: u64 = 10_000_000;

pub struct Template {
    path: PathBuf,
    source: String,
    /// `bos_token` and the like.
    variables: Map<String, Value>,
}

/// A token in `tokenizer_config.json`: its text, or an object that holds it.
pub fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

impl Template {
    /// The folder's template, from its own file or else from the tokenizer's `settings`.
    pub fn load(folder: &Path, settings: &Value) -> Result<Option<Template>> {
        let named =
            settings["chat_template"].as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
        let inline = named.map_or(&settings["chat_template"], |named| &named["template"]).as_str();
        let (name, source) = match (files::read_text(&folder.join(files::CHAT_TEMPLATE))?, inline) {
            (Some(source), _) => (files::CHAT_TEMPLATE, source),
            (None, Some(source)) => (files::TOKENIZER_CONFIG, source.to_owned()),
            (None, None) => return Ok(None),
        };
        let tokens = settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
        let variables = tokens.filter_map(|(name, token)| Some((name.clone(), token_text(token)?.into()))).collect();
        // Jinja reads every kind of line ending as a newline.
        Ok(Some(Template { path: folder.join(name), source: source.replace("\r\n", "\n"), variables }))
    }

    /// The conversation as text, ending where the assistant speaks.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), serde_json::json!(messages));
        variables.insert("add_generation_prompt".into(), true.into());
        variables.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        let rendered = environment().and_then(|environment| environment.render_str(&self.source, Serde(variables)));
        rendered.map_err(|error| Error::file(&self.path, format!("the chat template failed: {error}")))
    }
}

fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| failure(error.to_string()))
    });
    Ok(environment)
}
