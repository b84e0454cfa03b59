//! A server of the test's own, on a free loopback port, with a model whose answers are known.

#[path = "../../llm/tests/models/fixture.rs"]
mod fixture;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tilewright::llm::Model;
use tilewright::{Device, Tensor, load_safetensors, save_safetensors};
use tilewright_server::{Models, Options};
use tokio::sync::Semaphore;

use self::fixture::{id, scripted, set};

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";
/// The context in which answers take as long as a test needs.
const LONG: usize = 1 << 20;

struct Running {
    address: SocketAddr,
    signals: Arc<Semaphore>,
    thread: Option<JoinHandle<std::io::Result<()>>>,
}

fn options() -> Options {
    Options { address: ([127, 0, 0, 1], 0).into(), ..Options::default() }
}

fn start(folder: &Path, options: Options) -> Running {
    let model = Model::load(folder, &Device::open("cpu".parse().unwrap(), Some(1)).unwrap(), None).unwrap();
    let server = options.bind().unwrap().serve(Models { language: Some(("m".into(), model)), embedder: None }).unwrap();
    let (address, signals) = (server.address().unwrap(), Arc::new(Semaphore::new(0)));
    let shared = signals.clone();
    let thread = std::thread::spawn(move || server.run_until(|| async { shared.acquire().await.unwrap().forget() }));
    Running { address, signals, thread: Some(thread) }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signals.add_permits(2);
    }
}

impl Running {
    fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> ureq::http::Response<String> {
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        agent.run(request.body(body).unwrap()).unwrap().map(|mut body| body.read_to_string().unwrap())
    }

    fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let response = self.send("POST", path, &[], &body.to_string());
        (response.status().as_u16(), serde_json::from_str(response.body()).unwrap())
    }

    fn ask(&self, path: &str, body: &Value) -> Value {
        let (status, answer) = self.post(path, body);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    fn chunks(&self, path: &str, body: &Value) -> Vec<Value> {
        let text = self.send("POST", path, &[], &with(body, json!({ "stream": true })).to_string()).into_body();
        let mut lines = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("data: ")));
        assert_eq!(lines.pop(), Some("[DONE]"), "{text}");
        lines.into_iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Sends a completion's request, and reads nothing.
    fn begin(&self, body: &Value) -> TcpStream {
        let (mut stream, body) = (TcpStream::connect(self.address).unwrap(), body.to_string());
        write!(stream, "POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        stream
    }

    fn metric(&self, name: &str) -> u64 {
        let text = self.send("GET", "/metrics", &[], "").into_body();
        text.lines().find_map(|line| line.strip_prefix(&format!("tilewright_{name} "))?.parse().ok()).unwrap()
    }

    fn await_metrics(&self, wanted: &[(&str, u64)]) {
        let start = Instant::now();
        while wanted.iter().any(|&(name, value)| self.metric(name) != value) {
            assert!(start.elapsed().as_secs() < 120, "the metrics never came to {wanted:?}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn with(body: &Value, more: Value) -> Value {
    let mut all = body.clone();
    more.as_object().unwrap().iter().for_each(|(key, value)| all[key] = value.clone());
    all
}

fn chat(more: Value) -> Value {
    with(&json!({ "model": "m", "messages": [{ "role": "user", "content": "hi" }], "temperature": 0 }), more)
}

fn text(prompt: &str, max_tokens: usize) -> Value {
    json!({ "prompt": prompt, "max_tokens": max_tokens, "temperature": 0 })
}

fn saying_ok() -> tempfile::TempDir {
    scripted(&["o", "k", "</s>"].map(id))
}

#[test]
fn a_stream_adds_up_to_the_whole_answer() {
    let model = scripted(&[0xf0, 0x9f, 0x98, 0x80, id("xE"), id("N"), id("Dy"), id("</s>")]);
    let server = start(model.path(), options());
    for (more, content, reason, tokens) in [
        (json!({}), "😀xENDy", "stop", 8),
        (json!({ "stop": "END" }), "😀x", "stop", 7),
        (json!({ "max_completion_tokens": 5 }), "😀xE", "length", 5),
    ] {
        let (request, usage) =
            (chat(more), json!({ "prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": 10 + tokens }));
        let whole = server.ask(CHAT, &request);
        let message = json!({ "role": "assistant", "content": content });
        assert_eq!(
            whole["choices"],
            json!([{ "index": 0, "message": message, "finish_reason": reason, "logprobs": null }])
        );
        assert_eq!((&whole["object"], &whole["usage"]), (&json!("chat.completion"), &usage));

        let mut chunks = server.chunks(CHAT, &with(&request, json!({ "stream_options": { "include_usage": true } })));
        let last = chunks.pop().unwrap();
        assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &usage));
        let choices = Vec::from_iter(chunks.iter().map(|chunk| &chunk["choices"][0]));
        assert_eq!(
            String::from_iter(choices.iter().map(|choice| choice["delta"]["content"].as_str().unwrap())),
            content
        );
        assert!(choices[0]["delta"]["role"] == "assistant" && choices[choices.len() - 1]["finish_reason"] == reason);
    }
    let answer = server.ask(CHAT, &chat(json!({ "logprobs": true, "top_logprobs": 3 })));
    let entries = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
    let bytes =
        entries.iter().flat_map(|entry| entry["bytes"].as_array().unwrap()).map(|byte| byte.as_u64().unwrap() as u8);
    assert_eq!(Vec::from_iter(bytes), "😀xENDy".as_bytes());
    for entry in entries {
        let top = Vec::from_iter(
            entry["top_logprobs"].as_array().unwrap().iter().map(|top| top["logprob"].as_f64().unwrap()),
        );
        // The scripted token's logit is the root of the width, 264, and all others are 0.
        assert!(top.len() == 3 && top[0] > -1e-3 && (top[2] + 264f64.sqrt()).abs() < 0.05, "{entry}");
        assert_eq!(entry["top_logprobs"][0]["token"], entry["token"]);
    }
}

#[test]
fn prompts_and_choices_are_numbered_and_a_seed_repeats_them() {
    let model = saying_ok();
    let server = start(model.path(), options());
    let texts = |request: Value| {
        let answer = server.ask(TEXT, &request);
        Vec::from_iter(
            answer["choices"].as_array().unwrap().iter().map(|choice| choice["text"].as_str().unwrap().to_owned()),
        )
    };
    assert_eq!(texts(with(&text("", 3), json!({ "prompt": ["a:", "b"], "n": 2 }))), ["ok", "ok", "zzz", "zzz"]);
    assert_eq!(
        texts(with(&text("", 3), json!({ "prompt": [id("o")], "logit_bias": { "107": -100, "33": 5 } }))),
        ["!zz"]
    );
    let drawn = |seed| texts(with(&text("a", 12), json!({ "temperature": 20, "n": 2, "seed": seed })));
    assert!(drawn(-1) == drawn(-1) && drawn(-1) != drawn(2) && drawn(2)[0] != drawn(2)[1]);
}

#[test]
fn parts_are_joined_and_special_tokens_stay_text() {
    let model = saying_ok();
    let server = start(model.path(), options());
    let tokens = |content| {
        let answer = server.ask(CHAT, &chat(json!({ "messages": [{ "role": "user", "content": content }] })));
        answer["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "</s>" }]);
    assert_eq!([tokens(json!("a\n</s>")), tokens(parts)], [tokens(json!("abcdef")); 2]);
}

#[test]
fn bad_requests_get_errors_that_name_the_cause() {
    let model = saying_ok();
    let server = start(model.path(), options());
    let image = json!([{ "role": "user", "content": [{ "type": "image_url", "image_url": { "url": "data:," } }] }]);
    let schema = |schema| json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } });
    for (more, status, cause) in [
        (json!({ "model": "other" }), 404, "`m`"),
        (json!({ "reasoning_effort": "high" }), 400, "`reasoning_effort` is not supported"),
        (json!({ "temperature": "hot" }), 400, "`temperature`"),
        (json!({ "top_p": 2, "stream": true }), 400, "top-p"),
        (json!({ "n": 0 }), 400, "`n`"),
        (json!({ "stop": [""] }), 400, "stop"),
        (json!({ "logit_bias": { "9999": 1 } }), 400, "9999"),
        (json!({ "logprobs": true, "top_logprobs": 21 }), 400, "at most 20"),
        (json!({ "messages": [] }), 400, "empty"),
        (json!({ "messages": image }), 400, "images"),
        (json!({ "messages": [{ "role": "wizard", "content": "" }] }), 400, "[0].role"),
        (json!({ "messages": [{ "role": "tool", "content": "" }] }), 400, "no tools"),
        (
            json!({ "messages": [{ "role": "user", "content": "a".repeat(300) }] }),
            400,
            "308 tokens, but the context holds 256",
        ),
        (json!({ "tools": [{ "type": "function", "function": { "name": "f" } }] }), 400, "no tools"),
        (schema(json!({ "type": "array", "uniqueItems": true })), 400, "uniqueItems"),
        (schema(json!({ "$ref": "#/$defs/missing" })), 400, "schema"),
    ] {
        let (got, answer) = server.post(CHAT, &chat(more));
        let message = answer["error"]["message"].as_str().unwrap_or_default();
        assert!(got == status && message.contains(cause) && !message.contains("mödel"), "{cause}: {got} {answer}");
    }
    server.ask(CHAT, &chat(json!({ "user": "u", "seed": null, "audio": null, "tools": [] })));
    assert_eq!(server.post(TEXT, &with(&text("a", 1), json!({ "echo": true }))).0, 400);
    assert_eq!(server.post("/v1/embeddings", &json!({ "input": "a" })).0, 404);
    let large = " ".repeat((16 << 20) + 1);
    for (method, path, body, status) in
        [("POST", CHAT, "{", 400), ("GET", CHAT, "", 405), ("GET", "/", "", 404), ("POST", CHAT, &large, 413)]
    {
        let response = server.send(method, path, &[], body);
        assert!(response.status() == status && response.body().starts_with(r#"{"error":{"message""#), "{response:?}");
    }
}

#[test]
fn an_error_in_mid_stream_is_its_last_event() {
    let model = saying_ok();
    let path = model.path().join("model.safetensors");
    let mut weights = load_safetensors(&path).unwrap();
    let table = weights.get_mut("model.embed_tokens.weight").unwrap();
    *table = Tensor::arange(table.shape()[0]).equals(id("o")).unsqueeze(1).select(f32::NAN, &*table);
    save_safetensors(&path, weights).unwrap();
    let server = start(model.path(), options());
    let chunks = server.chunks(CHAT, &chat(json!({})));
    assert!(chunks.len() == 2 && chunks[0]["choices"][0]["delta"]["content"] == "o", "{chunks:?}");
    assert_eq!(chunks[1]["error"]["type"], "server_error");
    assert_eq!(server.post(CHAT, &chat(json!({}))).0, 500);
    assert_eq!(server.ask(TEXT, &text("a", 2))["choices"][0]["text"], "zz");
}

#[test]
fn answers_follow_a_schema_or_call_a_tool() {
    let schema = json!({
        "type": "object", "required": ["a", "b"], "additionalProperties": false,
        "properties": { "a": { "type": "integer", "minimum": 3, "maximum": 9 }, "b": { "$ref": "#/$defs/b" } },
        "$defs": { "b": { "enum": ["é", "x"] } },
    });
    let check = |text: &Value| {
        let value: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
        assert!((3..=9).contains(&value["a"].as_u64().unwrap()) && (value["b"] == "é" || value["b"] == "x"), "{value}");
    };
    let tool = |name| json!({ "type": "function", "function": { "name": name, "parameters": schema, "strict": true } });
    for [open, key, close] in [["<tool_call>", "arguments", "</tool_call>"], ["", "parameters", ""]] {
        let model = saying_ok();
        let template = format!(
            "{{% for t in tools or [] %}}{{{{ t.function.description }}}}{{% endfor %}}{{% for m in messages %}}{{{{ m.content }}}}\
             {{% for c in m.tool_calls %}}{open}{{{{ {{'name': c.function.name, '{key}': c.function.arguments}} | tojson }}}}{close}\
             {{% endfor %}}{{% endfor %}}:"
        );
        set(model.path(), "tokenizer_config.json", "chat_template", template.into());
        let (server, random) = (start(model.path(), options()), json!({ "temperature": 50, "n": 6, "seed": 1 }));
        let choices =
            |more| server.ask(CHAT, &with(&chat(random.clone()), more))["choices"].as_array().unwrap().clone();
        for choice in
            choices(json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } }))
        {
            check(&choice["message"]["content"]);
        }
        let (tools, named) =
            (json!([tool("f"), tool("g")]), json!({ "type": "function", "function": { "name": "g" } }));
        for (choice, names) in [(json!("required"), "fg"), (named, "g")] {
            for choice in choices(json!({ "tools": tools, "tool_choice": choice, "parallel_tool_calls": false })) {
                let function = &choice["message"]["tool_calls"][0]["function"];
                assert!(choice["finish_reason"] == "tool_calls" && choice["message"]["content"].is_null(), "{choice}");
                assert!(names.contains(function["name"].as_str().unwrap()));
                check(&function["arguments"]);
            }
        }
        assert_eq!(server.ask(CHAT, &chat(json!({ "tools": tools })))["choices"][0]["message"]["content"], "ok");
    }
}

#[test]
fn a_client_that_leaves_frees_its_place_and_a_full_queue_refuses() {
    let model = saying_ok();
    let server = start(model.path(), Options { batch: 2, queue: 1, context: Some(LONG), ..options() });
    let endless = with(&text("a", LONG), json!({ "stream": true }));
    let mut staying = BufReader::new(server.begin(&endless));
    server.await_metrics(&[("answers_running", 1)]);
    let mid_stream = server.begin(&endless);
    server.await_metrics(&[("answers_running", 2)]);
    let queued = server.begin(&text("a", LONG));
    server.await_metrics(&[("answers_waiting", 1)]);
    let (status, refusal) = server.post(TEXT, &text("a:", 9));
    assert_eq!((status, &refusal["error"]["type"]), (429, &json!("rate_limit_error")));
    drop(queued);
    server.await_metrics(&[("answers_waiting", 0), ("answers_running", 2)]);
    drop(mid_stream);
    server.await_metrics(&[("answers_running", 1)]);

    let in_prefill = server.begin(&text(&"b ".repeat(LONG / 4), 1));
    server.await_metrics(&[("answers_running", 2)]);
    let before = server.metric("generated_tokens_total");
    while server.metric("generated_tokens_total") < before + 5 {}
    assert_eq!(server.metric("first_token_seconds_count"), 2, "the other answer goes on while the prompt is read");
    drop(in_prefill);
    server.await_metrics(&[("answers_running", 1), ("answers_cancelled_total", 3)]);

    assert_eq!(server.ask(TEXT, &text("a:", 9))["choices"][0]["text"], "ok");
    let count = server.metric("generated_tokens_total") as usize;
    let chunks = staying.by_ref().lines().map(Result::unwrap).filter(|line| line.starts_with("data: "));
    assert_eq!(chunks.take(count).filter(|line| line.contains(r#""text":"z""#)).count(), count);
}

#[test]
fn a_prefix_is_computed_once() {
    let model = saying_ok();
    let server = start(model.path(), options());
    ["a:", "b:"].iter().for_each(|end| _ = server.ask(TEXT, &text(&("c".repeat(130) + end), 1)));
    assert!(server.metric("reused_tokens_total") >= 128);
}

#[test]
fn a_shutdown_finishes_what_is_under_way_unless_it_is_hurried() {
    let model = saying_ok();
    for (signals, tokens) in [(1, 2000), (2, LONG)] {
        let mut server = start(model.path(), Options { context: Some(LONG), ..options() });
        let mut client = BufReader::new(server.begin(&with(&text("a", tokens), json!({ "stream": true }))));
        client.fill_buf().unwrap();
        server.signals.add_permits(signals);
        let mut answer = String::new();
        _ = client.read_to_string(&mut answer);
        assert_eq!(
            [answer.contains("[DONE]"), server.thread.take().unwrap().join().unwrap().is_ok()],
            [signals == 1; 2]
        );
    }
}

#[test]
fn only_known_hosts_origins_and_keys_are_answered() {
    let model = saying_ok();
    let status = |server: &Running, path, headers: &[_]| server.send("GET", path, headers, "").status().as_u16();
    let (host, origin) = (("Host", "app.test:80"), ("Origin", "https://app.test"));
    let plain = start(model.path(), options());
    assert_eq!(
        [host, origin, ("Origin", "null"), ("Host", "[::1]:1")].map(|one| status(&plain, "/health", &[one])),
        [403, 403, 403, 200]
    );

    let (hosts, origins) = (vec!["App.test".into()], vec!["https://app.test/".into()]);
    let open = start(model.path(), Options { api_key: Some("secret".into()), hosts, origins, ..options() });
    let key = ("Authorization", "Bearer secret");
    assert_eq!(["/health", "/v1/models", "/metrics"].map(|path| status(&open, path, &[])), [200, 401, 401]);
    assert_eq!(status(&open, "/v1/models", &[("Authorization", "Bearer secre")]), 401);
    assert_eq!(status(&open, "/v1/models/m", &[key, host, origin]), 200);
    let preflight = open.send("OPTIONS", CHAT, &[origin, ("Access-Control-Request-Method", "POST")], "");
    assert_eq!(preflight.headers()["access-control-allow-origin"], origin.1);
}
