//! Tool calls: how a model writes them, the grammar that makes it, and finding them in its text.

use std::fmt::Write;
use std::hash::{BuildHasher, RandomState};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tilewright::llm::Tokenizer;

use crate::error::{Error, Result, require};
use crate::grammar::json_rule;
use crate::request::{Parameters, any_object};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const MAX_TOOLS: usize = 128;

/// How a model writes a call: as a JSON object of a name and arguments, perhaps between tags.
#[derive(Clone, Copy)]
pub struct Style {
    is_tagged: bool,
    /// What the arguments are called.
    key: &'static str,
}

impl Style {
    /// What the chat template makes of a past call; `None` if it shows no tools, or has another way to write calls.
    pub fn of(tokenizer: &Tokenizer) -> Option<Style> {
        let call =
            json!({ "id": "012345678", "type": "function", "function": { "name": "probe", "arguments": { "x": 1 } } });
        let function = json!({ "name": "probe", "description": "what a probe does", "parameters": { "type": "object", "properties": {} } });
        let text = tokenizer.render_template(&json!({
            "messages": [{ "role": "user", "content": "?" }, { "role": "assistant", "content": "", "tool_calls": [call] }],
            "tools": [{ "type": "function", "function": function }],
            "add_generation_prompt": false,
        }));
        let text = text.ok().filter(|text| text.contains("what a probe does"))?.replace([' ', '\n'], "");
        ["arguments", "parameters"].into_iter().find_map(|key| {
            let at = text.find(&format!(r#"{{"name":"probe","{key}":{{"x":1}}"#))?;
            Some(Style { is_tagged: text[..at].ends_with(OPEN), key })
        })
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Tool {
    Function { function: Function },
}

#[derive(Deserialize)]
struct Function {
    name: String,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected none, auto, required, or one function")]
enum ToolChoice {
    Mode(Mode),
    Named(Tool),
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Mode {
    None,
    Auto,
    Required,
}

/// The tools that an answer may call.
pub struct Tools {
    /// All that were given, for the template.
    pub shown: Value,
    functions: Vec<Function>,
    is_required: bool,
    is_parallel: bool,
    style: Style,
}

impl Tools {
    /// `None` if there are none, or none may be called.
    pub fn take(parameters: &mut Parameters, style: Option<Style>) -> Result<Option<Tools>> {
        let shown = Value::Array(parameters.take("tools")?.unwrap_or_default());
        let is_parallel = parameters.take("parallel_tool_calls")?.unwrap_or(true);
        let tools = Vec::<Tool>::deserialize(&shown)
            .map_err(|error| Error::invalid("tools", format!("a tool is not valid: {error}")))?;
        require!(tools.len() <= MAX_TOOLS, "tools", "there can be {MAX_TOOLS} tools, not {}", tools.len());
        let mut functions = Vec::from_iter(tools.into_iter().map(|Tool::Function { function }| function));
        let mode = match parameters.take("tool_choice")? {
            Some(ToolChoice::Named(Tool::Function { function })) => {
                functions.retain(|known| known.name == function.name);
                return Tools::new(shown, functions, true, false, style).map(Some);
            }
            Some(ToolChoice::Mode(mode)) => mode,
            None => Mode::Auto,
        };
        let is_wanted = mode == Mode::Required || mode == Mode::Auto && !functions.is_empty();
        is_wanted.then(|| Tools::new(shown, functions, mode == Mode::Required, is_parallel, style)).transpose()
    }

    fn new(
        shown: Value,
        functions: Vec<Function>,
        is_required: bool,
        is_parallel: bool,
        style: Option<Style>,
    ) -> Result<Tools> {
        require!(!functions.is_empty(), "tool_choice", "`tool_choice` asks for a tool that is not among `tools`");
        let unable =
            || Error::invalid("tools", "the model's chat template has no tools, or does not write their calls as JSON");
        Ok(Tools { shown, functions, is_required, is_parallel, style: style.ok_or_else(unable)? })
    }

    /// The Lark grammar of an answer, if it needs one. An answer that is not a call follows `schema`, if there is one.
    pub fn grammar(&self, schema: Option<&Map<String, Value>>) -> Option<String> {
        let is_strict = self.functions.iter().any(|function| function.strict == Some(true));
        let Style { is_tagged, key } = self.style;
        let more = if is_tagged && self.is_parallel { r#"("\n" call)*"# } else { "" };
        let mut lark = match schema {
            _ if self.is_required => format!("start: call {more}\n"),
            Some(schema) => format!("start: call {more} | answer\nanswer: {}\n", json_rule(schema)),
            None if !is_strict => return None,
            None if is_tagged => {
                format!("start: TEXT | lead rest {more}\nlead[lazy]: TEXT \"{OPEN}\"\nTEXT: /(.|\\n)*/\n")
            }
            None => "start: call | /\\s*[^{\\[\\s](.|\\n)*/\n".into(),
        };
        lark += &match is_tagged {
            true => format!("call: \"{OPEN}\" rest\nrest: \"\\n\" object \"\\n{CLOSE}\"\n"),
            false => "call: object\n".into(),
        };
        let mut objects = Vec::new();
        for (index, Function { name, parameters, .. }) in self.functions.iter().enumerate() {
            // A JSON string is a Lark literal too.
            objects
                .push(format!("{} arguments{index} \"}}\"", json!(format!(r#"{{"name": {}, "{key}": "#, json!(name)))));
            let mut schema = any_object();
            schema.extend(
                parameters.clone().unwrap_or_else(|| Map::from_iter([("additionalProperties".into(), false.into())])),
            );
            _ = writeln!(lark, "arguments{index}: {}", json_rule(&schema));
        }
        Some(format!("{lark}object: {}\n", objects.join(" | ")))
    }

    pub fn finder(&self) -> Finder {
        let names = self.functions.iter().map(|function| function.name.clone()).collect();
        Finder {
            names,
            most: if self.is_parallel { usize::MAX } else { 1 },
            held: String::new(),
            has_begun: false,
            is_in_call: false,
        }
    }
}

/// Lets an answer's text through as it comes, until what may be a call begins.
pub struct Finder {
    names: Vec<String>,
    most: usize,
    held: String,
    /// Some text has gone through.
    has_begun: bool,
    is_in_call: bool,
}

#[derive(Deserialize)]
struct Call {
    name: String,
    #[serde(alias = "parameters")]
    arguments: Map<String, Value>,
}

impl Finder {
    /// Takes more text, and returns what is now sure to be content.
    pub fn push(&mut self, text: &str) -> String {
        self.held += text;
        self.is_in_call |= !self.has_begun && self.held.trim_start().starts_with(['{', '[']);
        if self.is_in_call {
            return String::new();
        }
        let tag = self.held.find(OPEN);
        let start_of_tag = || self.held.rfind('<').filter(|&at| OPEN.starts_with(&self.held[at..]));
        let sure = self.held[..tag.or_else(start_of_tag).unwrap_or(self.held.len())].trim_end().len();
        (self.is_in_call, self.has_begun) = (tag.is_some(), self.has_begun || sure > 0);
        self.held.drain(..sure).collect()
    }

    /// The rest of the content, and the calls. What is not a list of calls to known tools stays content.
    pub fn finish(&mut self) -> (String, Vec<Value>) {
        let held = std::mem::take(&mut self.held);
        let Some(calls) = self.calls(&held) else { return (held, Vec::new()) };
        let shaped = |(index, Call { name, arguments })| {
            // Some templates insist on nine letters or digits.
            let id = format!("{:09x}", RandomState::new().hash_one(index) >> 28);
            let function = json!({ "name": name, "arguments": Value::Object(arguments).to_string() });
            json!({ "index": index, "id": id, "type": "function", "function": function })
        };
        (String::new(), calls.into_iter().take(self.most).enumerate().map(shaped).collect())
    }

    fn calls(&self, mut text: &str) -> Option<Vec<Call>> {
        let mut calls = Vec::new();
        loop {
            text = text.trim_start_matches(|letter: char| letter.is_whitespace() || "[,;]".contains(letter));
            if let Some(rest) = text.strip_prefix(OPEN).or_else(|| text.strip_prefix(CLOSE)) {
                text = rest;
            } else if text.is_empty() {
                return (!calls.is_empty()).then_some(calls);
            } else {
                let mut values = serde_json::Deserializer::from_str(text).into_iter::<Call>();
                calls.push(values.next()?.ok().filter(|call| self.names.contains(&call.name))?);
                text = &text[values.byte_offset()..];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_found_however_the_text_is_cut() {
        let call = r#"{"name": "f", "arguments": {"tag": "</tool_call>é"}}"#;
        let plain =
            ["a <b> <tool_ c ", r#"{"name": "unknown", "arguments": {}}"#, "[1] is a note", "<tool_call>{\"name\": "];
        let cases = [
            (format!("Let me see.\n{OPEN}\n{call}\n{CLOSE}\n{OPEN}{call}{CLOSE}"), "Let me see.", 2),
            (format!(" {}", call.replace("arguments", "parameters")), "", 1),
            (format!("[{call}, {call}]"), "", 2),
        ];
        for (text, content, count) in cases.into_iter().chain(plain.map(|text| (text.into(), text, 0))) {
            for size in 1..20 {
                let mut finder = Finder {
                    names: vec!["f".into()],
                    most: 9,
                    held: String::new(),
                    has_begun: false,
                    is_in_call: false,
                };
                let pieces = Vec::from_iter(text.chars());
                let sent = String::from_iter(pieces.chunks(size).map(|piece| finder.push(&String::from_iter(piece))));
                let (rest, calls) = finder.finish();
                assert_eq!((&*(sent + &rest), calls.len()), (content, count), "{text} in pieces of {size}");
                assert!(calls.iter().all(|call| call["function"]["arguments"] == r#"{"tag":"</tool_call>é"}"#));
            }
        }
    }
}
