//! `chat`, `perplexity`, and `generate` over many lines.

#[path = "../../llm/tests/models/fixture.rs"]
mod fixture;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use self::fixture::{id, scripted, set};

const BINARY: &str = env!("CARGO_BIN_EXE_tilewright");

/// The exit code, standard output and standard error.
fn run(verb: &str, model: &Path, arguments: &[&str], input: &[u8]) -> (i32, String, String) {
    let mut command = Command::new(BINARY);
    command.arg(verb).arg(model).args(arguments).args(["--offline", "--device=cpu"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), out, errors)
}

fn rows(out: &str) -> Vec<Value> {
    out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn lines_keep_their_ids_and_order_and_a_bad_one_stops_no_other() {
    let model = scripted(&["o", "k", "</s>"].map(id));
    let input = "\u{feff}{\"id\": \"a\", \"prompt\": \"x\"}\r\n\nnot json\n{\"id\": 18446744073709551615, \"messages\": \
        [{\"role\": \"user\", \"content\": \"x\"}]}\n{\"text\": \"x\"}\n{\"prompt\": \"y\"}";
    let (code, out, errors) = run("generate", model.path(), &["--input-file=-", "--batch=2"], input.as_bytes());
    assert!(code == 1 && errors.contains("2 of 5 lines failed"), "{errors}");
    let rows = rows(&out);
    let got = Value::from_iter(rows.iter().map(|row| json!([row["id"], row["text"], row["error"].is_string()])));
    assert_eq!(
        got,
        json!([["a", "ok", false], [3, null, true], [u64::MAX, "ok", false], [5, null, true], [6, "ok", false]])
    );
    assert_eq!(rows[0]["prompt_ids"], rows[2]["prompt_ids"]);

    let (code, out, errors) = run("generate", model.path(), &["--input-file=-"], b"{\"prompt\": \"x\"}\n\xff\n");
    assert!(code == 1 && out.lines().count() == 1 && errors.contains("line 2") && errors.contains("UTF-8"), "{errors}");
}

#[test]
fn sampling_is_the_models_own_unless_an_option_says_otherwise() {
    let model = scripted(&["o", "k", "</s>"].map(id));
    let answer = |options: &[&str]| {
        run("generate", model.path(), &[&["--prompt=x", "--max-tokens=3", "--seed=1"], options].concat(), b"").1
    };
    set(model.path(), "generation_config.json", "temperature", json!(1000));
    assert_eq!(answer(&[]), "ok\n");
    set(model.path(), "generation_config.json", "do_sample", json!(true));
    assert!(answer(&[]) != "ok\n" && answer(&["--temperature=0"]) == "ok\n");
    set(model.path(), "generation_config.json", "top_k", json!(1));
    assert!(answer(&[]) == "ok\n" && answer(&["--top-k=0"]) != "ok\n");
}

#[test]
fn chat_answers_each_line_and_says_when_it_drops_turns() {
    let model = scripted(&["o", "k", "</s>"].map(id));
    let (code, out, errors) = run("chat", model.path(), &["--context=48"], b"one\r\n\ntwo\nsix\n/exit\nunread\n");
    assert_eq!(
        (code, &*out, &*errors),
        (0, "ok\nok\nok\n", "note: the context was full, so the oldest turn was dropped\n")
    );
    let rows = rows(&run("chat", model.path(), &["--json"], b"one\ntwo\n/clear\nsix").1);
    assert_eq!(Value::from_iter(rows.iter().map(|row| row["prompt_tokens"].clone())), json!([11, 33, 11]));
    assert_eq!(rows[1]["reused_tokens"], 10);
}

#[test]
#[cfg(unix)]
fn ctrl_c_stops_an_answer_and_keeps_the_conversation() {
    use std::io::Read;

    let model = scripted(&[]);
    let mut command = Command::new(BINARY);
    command.arg("chat").arg(model.path()).args(["--device=cpu", "--context=2000000", "--max-tokens=1000000"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output, mut byte) = (child.stdin.take().unwrap(), child.stdout.take().unwrap(), [0]);
    for _ in 0..2 {
        input.write_all(b"talk for ever\n").unwrap();
        output.read_exact(&mut byte).unwrap();
        assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
        while byte == *b"z" {
            output.read_exact(&mut byte).unwrap();
        }
        assert_eq!(byte, *b"\n");
    }
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk() {
    let model = scripted(&[]);
    let file = model.path().join("text.txt");
    let measure = |text: &str, options: &[&str]| {
        std::fs::write(&file, text).unwrap();
        run("perplexity", model.path(), &[&["--json", "--file", file.to_str().unwrap()], options].concat(), b"")
    };
    // The model expects `z` with a logit of the root of its width, and gives all else 0. One token in six is not `z`.
    let report = &rows(&measure("</s>zzzz<s>zzzyzrest", &["--context=8"]).1)[0];
    assert_eq!((&report["tokens"], &report["chunks"]), (&json!(6), &json!(2)));
    assert!((report["perplexity"].as_f64().unwrap().ln() - 264f64.sqrt() / 6.0).abs() < 1e-3, "{report}");
    assert!(measure("ab", &[]).2.contains("has 2 tokens"));
}
