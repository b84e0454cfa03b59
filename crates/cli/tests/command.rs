//! The command as scripts see it.

#[path = "../../llm/tests/models/fixture.rs"]
mod fixture;

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use self::fixture::{id, scripted, set};

const BINARY: &str = env!("CARGO_BIN_EXE_tilewright");

fn command(verb: &str, model: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.arg(verb).arg(model).args(arguments).arg("--offline").env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// The exit code, standard output and standard error.
fn run(mut command: Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn json(command: Command) -> Value {
    let (code, out, errors) = run(command);
    assert_eq!(code, 0, "{errors}");
    serde_json::from_str(&out).unwrap()
}

#[test]
fn generate_prints_the_answer_alone_or_every_field() {
    let model = scripted(&["o", "k", "</s>"].map(id));
    assert_eq!(run(command("generate", model.path(), &["--prompt", "-hi"])), (0, "ok\n".into(), String::new()));
    for (asked, used) in [("auto", "cpu"), ("sim", "sim")] {
        let mut report =
            json(command("generate", model.path(), &["--prompt", "a:", "--raw", "--json", "--device", asked]));
        let logprobs = report.as_object_mut().unwrap().remove("logprobs").unwrap();
        assert!(
            logprobs
                .as_array()
                .unwrap()
                .iter()
                .map(|value| value.as_f64().unwrap())
                .map(|value| (-1e-3..=0.0).contains(&value))
                .eq([true; 3])
        );
        let want = json!({ "text": "ok", "prompt_ids": [97, 58], "token_ids": [111, 107, 257], "finish_reason": "stop", "device": used });
        assert_eq!(report, want);
    }
}

#[test]
fn a_seed_repeats_its_draws() {
    let model = scripted(&[]);
    let draw = |seed| {
        json(command(
            "generate",
            model.path(),
            &["--prompt=x", "--json", "--max-tokens=8", "--temperature=9", "--seed", seed],
        ))["token_ids"]
            .clone()
    };
    assert_eq!(draw("1"), draw("1"));
    assert_ne!(draw("1"), draw("2"));
}

#[test]
fn a_prompt_file_is_the_same_from_any_editor() {
    let model = scripted(&[id("</s>")]);
    let file = model.path().join("prompt.txt");
    let from_file = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        command("generate", model.path(), &["--json", "--prompt-file", file.to_str().unwrap()])
    };
    assert_eq!(
        json(from_file("\u{feff}a\r\né".as_bytes())),
        json(command("generate", model.path(), &["--json", "--prompt", "a\né"]))
    );
    assert!(run(from_file(b"\xff\xfea\0")).2.contains("save it as UTF-8"));
}

#[test]
fn errors_exit_with_1_and_one_line_and_wrong_usage_with_2() {
    let model = scripted(&[]);
    for (path, option, want) in [
        (Path::new("no such model"), "--raw", "no such file or folder"),
        (model.path(), "--device=cuda", "driver"),
        (model.path(), "--device=wgpu:99", "adapter"),
        (model.path(), "--context=3", "the prompt has 9 tokens, but the context holds 3"),
        (model.path(), "--threads=99999", "from 1 to 1024"),
    ] {
        let (code, out, errors) = run(command("generate", path, &["--prompt", "x", option]));
        assert!((code, &*out, errors.lines().count()) == (1, "", 1) && errors.contains(want), "{errors}");
    }
    for arguments in [
        &[][..],
        &["--prompt=x", "--temperature", "-1"],
        &["--prompt=x", "--device=gpu"],
        &["--prompt=x", "--threads=0"],
    ] {
        assert_eq!(run(command("generate", model.path(), arguments)).0, 2, "{arguments:?}");
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (model, (reader, writer)) = (scripted(&[]), std::io::pipe().unwrap());
    drop(reader);
    let mut command = command("generate", model.path(), &["--prompt=x"]);
    command.stdout(Stdio::from(writer));
    assert_eq!(run(command), (0, String::new(), String::new()));
}

#[test]
fn bench_needs_only_a_config() {
    let model = scripted(&[]);
    std::fs::remove_file(model.path().join("model.safetensors")).unwrap();
    set(model.path(), "config.json", "dtype", json!("float16"));
    let rows = json(command(
        "bench",
        model.path(),
        &["--random-weights", "--json", "--batch=2", "--prompt-tokens=5", "--max-tokens=3"],
    ));
    for (row, name) in [(&rows[0], "prefill"), (&rows[1], "decode")] {
        assert_eq!((&row["name"], &row["device"]), (&json!(name), &json!("cpu")));
        assert!(["min_us", "median_us", "p99_us"].map(|field| row[field].as_f64().unwrap()).is_sorted(), "{row}");
    }
}

fn bench_ops(arguments: &[&str]) -> Command {
    command("bench", Path::new("ops"), &[&["--iterations=3", "--warmup=0", "--budget-ms=0"], arguments].concat())
}

/// A small case of every op.
const SMALL_CASES: &str = "matmul:f32:tt:3x17x33x65 matmul:bf16:nt:40x24x64 linear:f16:3x40x33 mixed:4x2x5x7x30 \
    attention:f32:2x4x2x5x19x32:causal softmax:f32:5x301:t logsoftmax:bf16:5x301:axis=0 sum:1000:uniform \
    mean:f16:3x40x50:axis=1:uniform max:30x40 argmax:bf16:30x40:axis=0 cumsum:3x500 sort:3x100 topk:3x400:k=7 \
    rmsnorm:3x100 layernorm:f16:3x100 rope:1x2x9x16 silu:100 gelu:100 exp:100 tanh:100 transpose:30x20 add:30x20:t \
    mul:bf16:30x20:with=30x1 swiglu:30x20:with=20 add:999:kernel=256 softmax:5x301:kernel \
    matmul:bf16:nt:40x24x64:kernel=32x16x16 attention:1x2x2x19x19x32:causal:kernel=16x8 embedding:5x100x30 \
    gather:5x100x30 sample:2x999:uniform \
    sample:2x999:temperature=0.8:top-k=50:top-p=0.9:min-p=0.1";

fn small_cases() -> impl Iterator<Item = String> {
    SMALL_CASES.split(' ').map(|case| format!("--case={case}"))
}

#[test]
fn bench_ops_times_any_case_and_goes_on_after_one_that_fails() {
    assert_eq!(json(bench_ops(&["--list", "--json"])).as_array().unwrap().len(), 29);
    let mut all = bench_ops(&["--json", "--case=matmul:8x8x8:engine=wgmma"]);
    all.args(small_cases());
    let (code, out, errors) = run(all);
    assert!(code == 1 && errors.contains("no Wgmma engine") && errors.contains("1 of 34 cases failed"), "{errors}");
    let rows: Vec<Value> = serde_json::from_str(&out).unwrap();
    assert!(rows.iter().map(|row| &row["name"]).eq(SMALL_CASES.split(' ')));
    for field in ["min_us", "median_us", "p99_us", "device_us"] {
        assert!(rows.iter().all(|row| row[field].is_f64() && row["device"] == "cpu"), "{field}");
    }
    assert_eq!(rows[0]["engines"], json!(["simd"]));
    for (case, want) in [
        ("frob:8", "no op `frob`"),
        ("sum", "expected OP:TYPE:SIZES"),
        ("sum:0x4", "not a list of sizes"),
        ("sum:8:causal", "no option `causal`"),
        ("attention:8x8", "takes the sizes"),
        ("attention:1x2x2x8x8x8:kernel=8x8", "only causal"),
        ("sum:8x8:kernel=8", "the kernels are"),
    ] {
        let (code, _, errors) = run(bench_ops(&["--case", case]));
        assert!(code == 2 && errors.contains(want), "{errors}");
    }
}

#[test]
fn bench_jit_counts_what_each_row_compiles() {
    let rows = json(command("bench", Path::new("jit"), &["--device=sim", "--iterations=3", "--json"]));
    let row = |name: &str| rows.as_array().unwrap().iter().find(|row| row["name"] == name).unwrap().clone();
    for (name, compiles) in
        [("cold call", 15), ("warm-up", 15), ("warmed first call", 0), ("new size", 0), ("launch and wait", 0)]
    {
        assert!(row(name)["compiles"] == compiles && row(name)["p99_us"].is_f64(), "{name}");
    }
    assert!(row("hit, 16 threads")["hits_per_s"].as_f64().unwrap() > 0.0);
}

#[test]
#[ignore = "needs Python with PyTorch"]
fn bench_ops_agrees_with_pytorch() {
    let mut command = Command::new("python3");
    command.args([concat!(env!("CARGO_MANIFEST_DIR"), "/../../bench/run.py"), BINARY, "--ops=cpu", "--budget-ms=1"]);
    assert!(command.args(small_cases()).status().unwrap().success());
}

#[test]
fn filters_and_biases_steer_generate_but_not_its_logprobs() {
    let model = scripted(&["o", "k", "</s>"].map(id));
    let report = |options: &[&str]| {
        json(command(
            "generate",
            model.path(),
            &[&["--prompt=a:", "--raw", "--json", "--max-tokens=3"], options].concat(),
        ))
    };
    let greedy = report(&[]);
    for filter in ["--top-k=1", "--top-p=0", "--min-p=1"] {
        assert_eq!(report(&["--temperature=1000", filter]), greedy);
    }
    let biased = report(&["--logit-bias=120=1e4", "--logit-bias=121=9e3", "--frequency-penalty=600"]);
    assert!(biased["text"] == "xxy" && biased["logprobs"][0].as_f64().unwrap() < -5.0, "{biased}");
    for wrong in ["--top-p=2", "--min-p=-1", "--repetition-penalty=0", "--presence-penalty=nan", "--logit-bias=1"] {
        assert_eq!(run(command("generate", model.path(), &["--prompt=a", wrong])).0, 2, "{wrong}");
    }
}

#[test]
fn devices_says_what_is_usable_and_why_not() {
    let mut command = Command::new(BINARY);
    command.args(["devices", "--json"]).env("CUDA_VISIBLE_DEVICES", "");
    let devices = json(command);
    assert!(devices[0]["name"] == "cpu" && devices[0]["memory_gb_per_s"].as_f64().unwrap() > 0.0, "{devices}");
    assert!(
        devices[1]["usable"] == false && devices[1]["description"].as_str().unwrap().contains("driver"),
        "{devices}"
    );
}

fn parity(arguments: &[&str]) {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../checks/parity.py");
    assert!(Command::new("python3").arg(script).arg(BINARY).args(arguments).status().unwrap().success());
}

#[test]
#[ignore = "needs Python with transformers, and downloads a model"]
fn smollm2_matches_transformers() {
    parity(&["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]);
}

#[test]
#[ignore = "needs Python with transformers"]
fn random_models_match_transformers() {
    parity(&["--small-random"]);
}

#[test]
#[ignore = "needs an NVIDIA GPU, and Python with transformers"]
fn random_models_match_transformers_on_cuda() {
    parity(&["--small-random", "--device", "cuda"]);
}

#[test]
#[ignore = "needs Python with openai, and downloads models"]
fn serve_satisfies_the_openai_client() {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../checks/openai_client.py");
    assert!(Command::new("python3").arg(script).arg(BINARY).status().unwrap().success());
}
