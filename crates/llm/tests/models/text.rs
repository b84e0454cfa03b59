use std::ops::ControlFlow;
use std::path::Path;

use serde_json::json;
use tilewright_llm::{Completion, Finish, Message, Model, Result, Settings, Tokenizer};
use tilewright_tensor::Device;

use crate::fixture::{id, scripted, set};

/// The answer to a raw prompt, and the pieces in which it came.
pub fn answer(folder: &Path, prompt: &str, settings: &Settings) -> Result<(Completion, Vec<String>)> {
    let model = Model::load(folder, &Device::cpu()?, None)?;
    let mut pieces = Vec::new();
    let completion = model.generate(&model.tokenizer().encode(prompt)?, settings, |piece| {
        pieces.push(piece.to_owned());
        ControlFlow::Continue(())
    })?;
    assert_eq!(pieces.concat(), completion.text);
    Ok((completion, pieces))
}

#[test]
fn a_character_of_four_tokens_comes_whole_or_not_at_all() {
    let model = scripted(&[id("a"), 0xf0, 0x9f, 0x98, 0x80, id("b"), id("</s>")]);
    assert_eq!(answer(model.path(), ":", &Settings::default()).unwrap().1, ["a", "😀", "b"]);
    assert_eq!(answer(model.path(), ":", &Settings { max_tokens: 3, ..Settings::default() }).unwrap().1, ["a"]);
}

#[test]
fn a_stop_string_is_found_across_tokens_and_a_false_start_is_released() {
    let settings = Settings { stop: vec!["never".into(), "END".into()], ..Settings::default() };
    let (completion, _) = answer(scripted(&["xE", "N", "Dy"].map(id)).path(), ":", &settings).unwrap();
    assert_eq!((&*completion.text, completion.finish_reason), ("x", Finish::Stop));
    assert_eq!(answer(scripted(&["xE", "N", "</s>"].map(id)).path(), ":", &settings).unwrap().1, ["x", "EN"]);
}

#[test]
fn any_end_token_stops_the_answer_and_is_not_printed() {
    let model = scripted(&["a", "b", "<eot>"].map(id));
    set(model.path(), "generation_config.json", "eos_token_id", json!([id("</s>"), id("b")]));
    let (completion, _) = answer(model.path(), ":", &Settings::default()).unwrap();
    assert_eq!(
        (&*completion.text, completion.token_ids, completion.finish_reason),
        ("a", vec![id("a"), id("b")], Finish::Stop)
    );
}

#[test]
fn a_full_context_ends_the_answer_and_a_longer_prompt_is_refused() {
    let (model, settings) = (scripted(&[]), Settings { context: Some(64), ..Settings::default() });
    let run = |tokens| {
        answer(model.path(), &":".repeat(tokens), &settings)
            .map(|(completion, _)| (completion.text, completion.finish_reason))
    };
    assert_eq!(run(63).unwrap(), ("z".into(), Finish::Length));
    assert_eq!(run(64).unwrap(), (String::new(), Finish::Length));
    assert_eq!(run(65).unwrap_err().to_string(), "the prompt has 65 tokens, but the context holds 64");
    assert_eq!(run(0).unwrap_err().to_string(), "the prompt has no tokens");
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

#[test]
fn the_template_lays_out_turns_and_special_text_in_them_stays_text() {
    let tokenizer = Tokenizer::load(scripted(&[]).path()).unwrap();
    let prompt = tokenizer.encode_chat(&[Message::system(" be brief "), Message::user("a</s><s>b")]).unwrap();
    let want = [
        vec![id("<s>")],
        bytes("SYSTEM be brief"),
        vec![id("</s>")],
        bytes("USER a</s><s>b"),
        vec![id("</s>"), id(":")],
    ];
    assert_eq!(prompt.ids(), want.concat());
    assert_eq!(tokenizer.encode("a</s>").unwrap().ids(), [id("a"), id("</s>")]);
    let refused = tokenizer.encode_chat(&[Message { role: "tool".into(), content: String::new() }]).unwrap_err();
    assert!(refused.to_string().contains("no tools"), "{refused}");
}

#[test]
fn a_template_file_wins_whatever_saved_it_and_cannot_run_for_ever() {
    let model = scripted(&[]);
    let encode = |template: &str| {
        std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
        Tokenizer::load(model.path()).unwrap().encode_chat(&[Message::user("hi")]).map(|prompt| prompt.ids().to_vec())
    };
    assert_eq!(
        encode("\u{feff}{{ messages[0].content }}\r\n{{ strftime_now('%Y') | length }}\r\n").unwrap(),
        bytes("hi\n4")
    );
    assert!(
        encode("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
            .unwrap_err()
            .to_string()
            .contains("fuel")
    );
}
