//! Chat templates, with the settings and functions that `transformers` gives them.

use std::path::{Path, PathBuf};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use crate::keys::merged;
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
    /// A folder's template, from its own file or else from the tokenizer's `settings`.
    pub fn load(folder: &Path, settings: &Value) -> Result<Option<Template>> {
        let path = folder.join(files::CHAT_TEMPLATE);
        Ok(match files::read_text(&path)? {
            Some(source) => Some(Template::new(path, &source, settings)),
            None => Template::within(folder.join(files::TOKENIZER_CONFIG), settings),
        })
    }

    /// The template in the tokenizer's `settings`, which came from that file.
    pub fn within(path: PathBuf, settings: &Value) -> Option<Template> {
        let named =
            settings["chat_template"].as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
        let source = named.map_or(&settings["chat_template"], |named| &named["template"]).as_str()?;
        Some(Template::new(path, source, settings))
    }

    fn new(path: PathBuf, source: &str, settings: &Value) -> Template {
        let tokens = settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
        let variables = tokens.filter_map(|(name, token)| Some((name.clone(), token_text(token)?.into()))).collect();
        // Jinja reads every kind of line ending as a newline.
        Template { path, source: without_generation(&source.replace("\r\n", "\n")), variables }
    }

    /// The text for these variables. Unless they say otherwise, it ends where the assistant speaks.
    pub fn render(&self, given: &Value) -> Result<String> {
        let defaults = json!({ "add_generation_prompt": true, "tools": null, "documents": null });
        let variables = merged([&self.variables.clone().into(), &defaults, given]);
        let rendered = environment().and_then(|environment| environment.render_str(&self.source, Serde(variables)));
        rendered.map_err(|error| Error::file(&self.path, format!("the chat template failed: {error}")))
    }
}

/// `{% generation %}` marks the assistant's words for training. It renders as a scope does, so it becomes one.
fn without_generation(source: &str) -> String {
    let pieces = source.split_inclusive("{%").enumerate().map(|(index, piece)| {
        let tag = piece.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        if matches!(tag, Some("generation" | "endgeneration")) {
            piece.replacen("generation", "with", 1)
        } else {
            piece.into()
        }
    });
    pieces.collect()
}

fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", super::json::tojson);
    // Templates ask this of `tools`, and in Python none is not iterable.
    environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", move |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|error| failure(error.to_string()))
    });
    Ok(environment)
}
