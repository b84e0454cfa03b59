//! Language models and embedders behind the OpenAI API.
//!
//! ```no_run
//! # fn run(model: tilewright::llm::Model) -> Result<(), Box<dyn std::error::Error>> {
//! use tilewright_server::{Models, Options};
//!
//! let models = Models { language: Some(("smol".into(), model)), embedder: None };
//! Options::default().bind()?.serve(models)?.run()?;
//! # Ok(())
//! # }
//! ```

mod answer;
mod embeddings;
mod error;
mod generate;
mod grammar;
mod guard;
mod metrics;
mod request;
mod routes;
mod tools;
mod worker;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use axum::Router;
use axum::serve::ListenerExt;
use tilewright::llm::Model;
use tilewright::tasks::Embedder;
use tokio::runtime::Runtime;

use self::guard::Guard;

/// What is served, each under the name that requests give as `model`.
#[derive(Default)]
pub struct Models {
    /// Answers `/v1/chat/completions` and `/v1/completions`.
    pub language: Option<(String, Model)>,
    /// Answers `/v1/embeddings`.
    pub embedder: Option<(String, Embedder)>,
}

/// Who may ask, and how much.
#[derive(Clone)]
pub struct Options {
    /// Where to listen. Any address but loopback needs an API key.
    pub address: SocketAddr,
    /// What requests must give as their bearer token.
    pub api_key: Option<String>,
    /// Names that the `Host` header may have, besides `localhost` and the server's addresses.
    pub hosts: Vec<String>,
    /// Web origins whose pages may call it, such as `https://example.com`.
    pub origins: Vec<String>,
    /// The answers that are computed at a time.
    pub batch: usize,
    /// The answers that may wait. More are refused with 429.
    pub queue: usize,
    /// The most tokens in a prompt and its answer; by default, what the model was made for.
    pub context: Option<usize>,
    /// The tokens that the KV cache holds; by default it grows as needed.
    pub cache_tokens: Option<usize>,
    /// How long a shutdown waits for the requests under way.
    pub drain: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            address: (Ipv4Addr::LOCALHOST, 8000).into(),
            api_key: None,
            hosts: Vec::new(),
            origins: Vec::new(),
            batch: 32,
            queue: 256,
            context: None,
            cache_tokens: None,
            drain: Duration::from_secs(60),
        }
    }
}

impl Options {
    /// Checks them and takes the address, so that a mistake shows before any model is loaded.
    pub fn bind(self) -> io::Result<Bound> {
        let guard = Guard::new(&self).map_err(io::Error::other)?;
        let failed =
            |error: io::Error| io::Error::new(error.kind(), format!("cannot listen on {}: {error}", self.address));
        let listener = TcpListener::bind(self.address).map_err(failed)?;
        listener.set_nonblocking(true)?;
        Ok(Bound { listener, guard, options: self })
    }
}

/// An address that is taken, and not yet answered on.
pub struct Bound {
    listener: TcpListener,
    guard: Guard,
    options: Options,
}

impl Bound {
    /// Readies the models. A language model takes one step, so that its weights are in place.
    pub fn serve(self, models: Models) -> io::Result<Server> {
        let Bound { listener, guard, options } = self;
        // Tokenizers and models work on other threads, so one is enough for the sockets.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let router = runtime.block_on(async { routes::router(models, guard, &options) }).map_err(io::Error::other)?;
        Ok(Server { listener, router, runtime, drain: options.drain })
    }
}

/// A server that is ready to answer.
pub struct Server {
    listener: TcpListener,
    router: Router,
    runtime: Runtime,
    drain: Duration,
}

impl Server {
    /// Where it listens, which tells the port if 0 was asked for.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Answers until SIGINT or SIGTERM, and then finishes the requests under way, unless a second signal comes.
    pub fn run(self) -> io::Result<()> {
        self.run_until(signal)
    }

    /// The same, where each future that `stop` makes stands for one signal.
    pub fn run_until<F: Future<Output = ()>>(self, mut stop: impl FnMut() -> F) -> io::Result<()> {
        let Server { listener, router, runtime, drain } = self;
        let result = runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
            let (close, closed) = tokio::sync::oneshot::channel::<()>();
            let serving = axum::serve(listener, router).with_graceful_shutdown(async { _ = closed.await });
            let stopping = async {
                stop().await;
                drop(close);
                _ = tokio::time::timeout(drain, stop()).await;
            };
            tokio::select! {
                result = serving.into_future() => result,
                () = stopping => Err(io::Error::other("the server stopped before every request was answered")),
            }
        });
        runtime.shutdown_background();
        result
    }
}

async fn signal() {
    #[cfg(unix)]
    let terminate = async {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::terminate()).ok()?.recv().await
    };
    #[cfg(not(unix))]
    let terminate = std::future::pending::<Option<()>>();
    tokio::select! {
        Some(()) = terminate => {}
        Ok(()) = tokio::signal::ctrl_c() => {}
        else => std::future::pending().await,
    }
}
