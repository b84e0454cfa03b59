//! Answers that must follow a grammar, through `llguidance`.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value, json};
use tilewright::llm::{self, Constraint, Model};

use crate::error::{Error, Result};

/// A model's vocabulary as a trie, which is built for the first request that needs it.
#[derive(Default)]
pub struct Grammars(OnceLock<Result<ParserFactory, String>>);

/// A grammar, and how far one answer has come in it.
pub struct Grammar(Matcher);

/// A Lark rule's body for JSON that follows a schema. Its spacing is fixed, or a model could pad it for ever.
pub fn json_rule(schema: &Map<String, Value>) -> String {
    let mut schema = schema.clone();
    let spacing = json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " });
    schema.insert("x-guidance".into(), spacing);
    format!("%json {}", Value::Object(schema))
}

impl Grammars {
    /// Compiles a Lark grammar, and blames a fault in it on the parameter.
    pub fn compile(&self, model: &Model, lark: String, param: &str) -> Result<Grammar> {
        let factory = self.0.get_or_init(|| factory(model)).as_ref().map_err(|cause| Error::invalid(param, cause))?;
        let refuse =
            |cause: String| Error::invalid(param, format!("the schema cannot be enforced: {}", first_line(&cause)));
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
        matcher.compute_mask_or_eos().map_err(|error| refuse(error.to_string()))?;
        Ok(Grammar(matcher))
    }
}

/// The rest quotes the grammar and the answer.
fn first_line(message: &str) -> &str {
    message.lines().next().unwrap_or_default()
}

fn factory(model: &Model) -> Result<ParserFactory, String> {
    let (ends, size) = (model.end_tokens(), model.decoder().config().vocabulary as u32);
    let first_end = *ends.first().ok_or("the model has no end token, so it cannot follow a schema")?;
    let spell = |id| match model.tokenizer().token_bytes(id) {
        // The marker is no byte of UTF-8, so a grammar's text never matches such a token.
        bytes if bytes.is_empty() || ends.contains(&id) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat()
        }
        bytes => bytes,
    };
    let trie = TokTrie::from(&TokRxInfo::new(size, first_end), &Vec::from_iter((0..size).map(spell)));
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
    factory.quiet();
    Ok(factory)
}

impl Grammar {
    pub fn for_one_answer(&self) -> Box<dyn Constraint> {
        Box::new(Grammar(self.0.deep_clone()))
    }
}

fn failed(cause: impl ToString) -> llm::Error {
    llm::Error::Text(format!("the answer cannot follow its schema: {}", first_line(&cause.to_string())))
}

impl Constraint for Grammar {
    fn allowed(&mut self) -> llm::Result<Vec<u32>> {
        Ok(self.0.compute_mask_or_eos().map_err(failed)?.as_slice().into())
    }

    fn accept(&mut self, token: u32) -> llm::Result<()> {
        self.0.consume_token(token).map_err(failed)
    }
}
