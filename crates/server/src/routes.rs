//! The routes, and what they share.

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, MatchedPath, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tilewright::tasks::Embedder;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Result, require};
use crate::generate::{self, Language};
use crate::guard::{self, Guard};
use crate::metrics::Metrics;
use crate::{Models, Options, embeddings};

/// Several times the text that the longest contexts hold.
const MAX_BODY: usize = 16 << 20;

pub struct App {
    pub language: Option<(String, Language)>,
    pub embedder: Option<(String, Embedder)>,
    metrics: Arc<Metrics>,
    /// A place for each answer that may run or wait.
    places: Arc<Semaphore>,
    capacity: usize,
    started: u64,
}

pub fn router(models: Models, guard: Guard, options: &Options) -> tilewright::llm::Result<Router> {
    let (metrics, guard) = (Arc::new(Metrics::new()), Arc::new(guard));
    let language =
        models.language.map(|(name, model)| Language::start(model, options, &metrics).map(|one| (name, one)));
    let capacity = options.batch.saturating_add(options.queue).min(1 << 24);
    let app = Arc::new(App {
        language: language.transpose()?,
        embedder: models.embedder,
        places: Arc::new(Semaphore::new(capacity)),
        started: now(),
        metrics,
        capacity,
    });
    let router = Router::new()
        .route("/v1/chat/completions", post(generate::chat))
        .route("/v1/completions", post(generate::text))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(one_model))
        .route("/metrics", get(report))
        .fallback(async || Error::new(StatusCode::NOT_FOUND, "there is no such route; the API is under /v1"))
        .layer(from_fn_with_state(guard.clone(), guard::check_key))
        .route("/health", get(health))
        .method_not_allowed_fallback(async || {
            Error::new(StatusCode::METHOD_NOT_ALLOWED, "the route takes another method")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(guard.cors())
        .layer(from_fn_with_state(guard, guard::check_source))
        .layer(from_fn_with_state(app.clone(), count));
    Ok(router.with_state(app))
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

impl App {
    /// Takes places in the queue until the result is dropped.
    pub fn reserve(&self, answers: usize) -> Result<OwnedSemaphorePermit> {
        let most = self.capacity;
        require!(answers <= most, "n", "the request asks for {answers} answers, but the server holds {most} at a time");
        let full = |_| Error::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again").code("queue_full");
        self.places.clone().try_acquire_many_owned(answers as u32).map_err(full)
    }

    fn models(&self) -> impl Iterator<Item = Value> {
        let names = self.language.iter().map(|(name, _)| name).chain(self.embedder.iter().map(|(name, _)| name));
        names.map(|name| json!({ "id": name, "object": "model", "created": self.started, "owned_by": "tilewright" }))
    }
}

/// The model of one kind with its name, unless the request names another.
pub fn named<'a, T>(served: &'a Option<(String, T)>, kind: &str, asked: Option<&str>) -> Result<&'a (String, T)> {
    served.as_ref().filter(|(name, _)| asked.is_none_or(|asked| asked == name)).ok_or_else(|| {
        no_model(match served {
            Some((name, _)) => format!("the server's {kind} is `{name}`, and not the model that was asked for"),
            None => format!("the server has no {kind}"),
        })
    })
}

fn no_model(message: String) -> Error {
    Error::new(StatusCode::NOT_FOUND, message).code("model_not_found")
}

/// A request's bytes, whatever type its header gives them.
pub struct Body(pub Bytes);

impl<S: Sync + Send> FromRequest<S> for Body {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Body> {
        Bytes::from_request(request, state).await.map(Body).map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                Error::new(status, format!("a body has at most {} MiB", MAX_BODY >> 20))
            }
            status => Error::new(status, rejection.body_text()),
        })
    }
}

/// Does work that would hold up the sockets on another thread.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::internal("the request's work failed"))?
}

async fn count(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let response = next.run(request).await;
    tracing::info!(route, status = response.status().as_u16());
    app.metrics.requests.get_or_create(&[("route", route), ("status", response.status().as_str().into())]).inc();
    response
}

async fn list_models(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({ "object": "list", "data": Vec::from_iter(app.models()) }))
}

async fn one_model(State(app): State<Arc<App>>, Path(name): Path<String>) -> Result<Json<Value>> {
    let found = app.models().find(|model| model["id"] == name);
    found.map(Json).ok_or_else(|| no_model("there is no such model; see /v1/models".into()))
}

async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    match &app.language {
        Some((_, language)) if !language.worker.is_alive() => {
            Err(Error::new(StatusCode::SERVICE_UNAVAILABLE, "the model's thread has ended"))
        }
        _ => Ok(Json(json!({ "status": "ok" }))),
    }
}

async fn report(State(app): State<Arc<App>>) -> Result<impl IntoResponse> {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, kind)], app.metrics.text().map_err(Error::internal)?))
}
