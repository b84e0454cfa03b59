//! Chat templates, against what `transformers` renders.

use serde_json::json;
use tilewright_llm::Tokenizer;

use crate::fixture::scripted;

#[test]
fn templates_give_the_bytes_that_transformers_does() {
    let model = scripted(&[]);
    let cases: Vec<[String; 2]> = serde_json::from_str(include_str!("templates.json")).unwrap();
    let tool =
        json!({ "name": "a<b>&'é😀\"\n", "of": [1, 2.0, 1e-7, 1e21, true, null, [], {}], "by": { "z": 1, "a": 2 } });
    let messages = json!([{ "role": "user", "content": "hi" }, { "role": "assistant", "content": "yes" }]);
    for [template, want] in cases {
        std::fs::write(model.path().join("chat_template.jinja"), &template).unwrap();
        let got =
            Tokenizer::load(model.path()).unwrap().render_template(&json!({ "messages": messages, "tools": [tool] }));
        assert_eq!(got.unwrap(), want, "{template}");
    }
}
