//! `/v1/embeddings`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tilewright::tasks::Embedding;

use crate::error::{Error, Result, require};
use crate::request::{Parameters, Texts};
use crate::routes::{App, Body, aside, named};

const MAX_TEXTS: usize = 2048;

#[derive(serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

pub async fn embed(State(app): State<Arc<App>>, Body(body): Body) -> Result<Response> {
    let place = app.reserve(1)?;
    aside(move || {
        let (mut parameters, _place) = (Parameters::parse(&body)?, place);
        let (name, embedder) = named(&app.embedder, "embedding model", parameters.take::<String>("model")?.as_deref())?;
        let texts = parameters.need::<Texts>("input")?.into_vec();
        require!((1..=MAX_TEXTS).contains(&texts.len()), "input", "`input` must have 1 to {MAX_TEXTS} texts");
        let encoding = parameters.take("encoding_format")?.unwrap_or(Encoding::Float);
        let dimensions = parameters.take("dimensions")?;
        parameters.finish()?;

        let embeddings = embedder.embed(&texts).map_err(Error::internal)?;
        if let Some(index) = embeddings.iter().position(|embedding| embedding.truncated) {
            let message =
                format!("text {index} has more than the {} tokens that the model reads", embedder.max_tokens());
            return Err(Error::invalid("input", message).code("context_length_exceeded"));
        }
        let size = embeddings[0].vector.len();
        require!(dimensions.unwrap_or(size) == size, "dimensions", "the model's vectors have {size} dimensions");
        let entry = |(index, Embedding { vector, .. }): (usize, &Embedding)| {
            let bytes = || Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
            let embedding = match encoding {
                Encoding::Float => json!(vector),
                Encoding::Base64 => json!(BASE64_STANDARD.encode(bytes())),
            };
            json!({ "object": "embedding", "index": index, "embedding": embedding })
        };
        let tokens: usize = embeddings.iter().map(|embedding| embedding.tokens).sum();
        let data = Vec::from_iter(embeddings.iter().enumerate().map(entry));
        let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
        Ok(Json(json!({ "object": "list", "data": data, "model": name, "usage": usage })).into_response())
    })
    .await
}
