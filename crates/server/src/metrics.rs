//! What `/metrics` reports. Nothing in it comes from a request's text.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub struct Metrics {
    registry: Registry,
    pub requests: Family<[(&'static str, String); 2], Counter>,
    pub prompt_tokens: Counter,
    pub reused_tokens: Counter,
    pub generated_tokens: Counter,
    pub cancelled: Counter,
    pub failed: Counter,
    pub running: Gauge,
    pub waiting: Gauge,
    pub first_token: Histogram,
}

impl Metrics {
    pub fn new() -> Metrics {
        let mut registry = Registry::with_prefix("tilewright");
        macro_rules! add {
            ($name:literal, $help:literal, $metric:expr) => {{
                let metric = $metric;
                registry.register($name, $help, metric.clone());
                metric
            }};
        }
        let seconds = Histogram::new(exponential_buckets(0.001, 2.0, 18));
        Metrics {
            requests: add!("requests", "HTTP requests, by route and status", Family::<_, Counter>::default()),
            prompt_tokens: add!("prompt_tokens", "Tokens in prompts", <Counter>::default()),
            reused_tokens: add!(
                "reused_tokens",
                "Tokens of prompts that were found in the cache",
                <Counter>::default()
            ),
            generated_tokens: add!("generated_tokens", "Tokens drawn", <Counter>::default()),
            cancelled: add!("answers_cancelled", "Answers whose client left", <Counter>::default()),
            failed: add!("answers_failed", "Answers that ended in an error", <Counter>::default()),
            running: add!("answers_running", "Answers being computed", <Gauge>::default()),
            waiting: add!("answers_waiting", "Answers in the queue", <Gauge>::default()),
            first_token: add!("first_token_seconds", "Time from a request to an answer's first token", seconds),
            registry,
        }
    }

    pub fn text(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).map(|()| text)
    }
}
