//! Answers the lines of a file side by side, and prints them in the file's order.

use std::collections::VecDeque;
use std::io::Write;

use serde_json::{Value, json};
use tilewright::llm::{Completion, Model, Prompt, Session, Ticket};

use super::{Arguments, Report};
use crate::lines::Line;
use crate::{Result, note, write_json};

/// The most lines that wait for an earlier one to be printed.
const BACKLOG: usize = 4096;

struct Entry {
    id: Value,
    state: State,
}

enum State {
    Running(Ticket, Prompt),
    Done(Completion, Prompt),
    Failed(String),
}

#[derive(serde::Serialize)]
struct Row<'a> {
    id: &'a Value,
    #[serde(flatten)]
    report: Report<'a>,
}

pub fn run(
    model: &Model,
    arguments: &Arguments,
    mut lines: impl Iterator<Item = Result<Line>>,
    out: &mut impl Write,
) -> Result<()> {
    let mut session = model.session(arguments.batch.get(), arguments.answer.settings(model).context)?;
    // What ended the reading, once something has. The lines before it are still answered.
    let (mut entries, mut end, mut total, mut failed) = (VecDeque::new(), None, 0, 0);
    while end.is_none() || !entries.is_empty() {
        while end.is_none() && session.pending() < arguments.batch.get() && entries.len() < BACKLOG {
            match lines.next().transpose() {
                Ok(Some(Line { id, fields })) => {
                    let state = fields
                        .map_err(Into::into)
                        .and_then(|fields| submit(model, arguments, &mut session, fields.into()));
                    entries
                        .push_back(Entry { id, state: state.unwrap_or_else(|error| State::Failed(error.to_string())) });
                }
                other => end = Some(other.map(drop)),
            }
        }
        for (ticket, event) in session.step() {
            let Some(outcome) = event.map(|event| event.completion).transpose() else { continue };
            for Entry { state, .. } in &mut entries {
                if let State::Running(own, prompt) = state
                    && *own == ticket
                {
                    *state = outcome.map_or_else(
                        |error| State::Failed(error.to_string()),
                        |done| State::Done(done, prompt.clone()),
                    );
                    break;
                }
            }
        }
        while let Some(Entry { id, state }) = entries.pop_front_if(|entry| !matches!(entry.state, State::Running(..))) {
            if let State::Done(completion, prompt) = &state {
                let report = Report { completion, prompt_ids: prompt.ids(), device: model.device().name() };
                write_json(out, &Row { id: &id, report })?;
            } else if let State::Failed(error) = state {
                note(&format!("error: id {id}: {error}"));
                write_json(out, &json!({ "id": id, "error": error }))?;
                failed += 1;
            }
            total += 1;
        }
    }
    end.unwrap_or(Ok(()))?;
    if failed == 0 { Ok(()) } else { Err(format!("{failed} of {total} lines failed").into()) }
}

fn submit(model: &Model, arguments: &Arguments, session: &mut Session, fields: Value) -> Result<State> {
    let prompt = match (&fields["prompt"], &fields["messages"]) {
        (Value::String(text), Value::Null) => arguments.encode(model.tokenizer(), text)?,
        (Value::Null, Value::Array(_)) if arguments.raw => return Err("`messages` cannot go with --raw".into()),
        (Value::Null, Value::Array(messages)) => {
            let has_own = messages.first().is_some_and(|first| first["role"] == "system");
            let system = arguments.answer.system.iter().filter(|_| !has_own);
            let system = system.map(|text| json!({ "role": "system", "content": text }));
            let messages = Vec::from_iter(system.chain(messages.iter().cloned()));
            if !messages.iter().all(|message| message["role"].is_string()) {
                return Err("each message needs a `role`".into());
            }
            model.tokenizer().encode_template(&json!({ "messages": messages, "tools": fields["tools"] }))?
        }
        _ => return Err("a line needs either the text `prompt` or the list `messages`".into()),
    };
    // Without --seed, each line gets a new one.
    Ok(State::Running(session.submit(&prompt, &arguments.answer.settings(model))?, prompt))
}
