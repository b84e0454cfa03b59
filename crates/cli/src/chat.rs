//! `chat`: a conversation in the terminal.

use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tilewright::llm::{Chat, Completion, Error, Reply};

use crate::language::{AnswerOptions, ModelOptions, print_answer};
use crate::{Options, Result, note, write_json};

/// The exit code of a program that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

static IS_ANSWERING: AtomicBool = AtomicBool::new(false);

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    answer: AnswerOptions,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    completion: &'a Completion,
    prompt_tokens: usize,
    reused_tokens: usize,
    dropped_turns: usize,
}

pub fn run(arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    let model = arguments.model.load(options)?;
    let mut chat = model.chat(arguments.answer.system.as_deref(), arguments.answer.settings(&model))?;
    let (canceller, is_terminal) = (chat.canceller(), std::io::stdin().is_terminal());
    ctrlc::set_handler(move || {
        // A second Ctrl-C in one answer ends the program.
        if IS_ANSWERING.swap(false, Ordering::Relaxed) { canceller.cancel() } else { std::process::exit(INTERRUPTED) }
    })?;
    // The editor draws on the terminal itself, so that standard output holds only the answers.
    let behavior = if is_terminal { Behavior::PreferTerm } else { Behavior::Stdio };
    let mut editor = DefaultEditor::with_config(Config::builder().behavior(behavior).auto_add_history(true).build())?;
    if is_terminal {
        note("Ctrl-C stops an answer, /clear starts anew, and Ctrl-D or /exit leaves.");
    }
    let mut was_interrupted = false;
    loop {
        let line = match editor.readline(if is_terminal { "> " } else { "" }) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) if !was_interrupted => {
                note("Ctrl-C again leaves.");
                was_interrupted = true;
                continue;
            }
            Err(ReadlineError::Interrupted | ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(format!("cannot read the message: {error}").into()),
        };
        was_interrupted = false;
        let text = line.trim_start_matches('\u{feff}');
        match text.trim() {
            "" => {}
            "/exit" => return Ok(()),
            "/clear" => chat.clear(),
            _ => match answer(&mut chat, text, arguments, options, out) {
                // Someone who is there can try a shorter message.
                Err(error) if is_terminal && error.is::<Error>() => note(&format!("error: {error}")),
                result => result?,
            },
        }
    }
}

fn answer(chat: &mut Chat, text: &str, arguments: &Arguments, options: &Options, out: &mut impl Write) -> Result<()> {
    IS_ANSWERING.store(true, Ordering::Relaxed);
    let reply = if options.json {
        chat.say(text, |_| ControlFlow::Continue(())).map_err(Into::into)
    } else {
        print_answer(out, |on_text| chat.say(text, on_text))
    };
    IS_ANSWERING.store(false, Ordering::Relaxed);
    let Reply { ref completion, prompt_tokens, reused_tokens, dropped_turns, .. } = reply?;
    if options.json {
        write_json(out, &Report { completion, prompt_tokens, reused_tokens, dropped_turns })?;
    }
    match dropped_turns {
        0 => {}
        1 => note("note: the context was full, so the oldest turn was dropped"),
        _ => note(&format!("note: the context was full, so the {dropped_turns} oldest turns were dropped")),
    }
    arguments.answer.note_cut(completion);
    Ok(())
}
