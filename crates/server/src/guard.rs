//! Who gets an answer: the `Host` and `Origin` headers, and the API key.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, CorsLayer};

use crate::Options;
use crate::error::{Error, Result};

pub struct Guard {
    key: Option<String>,
    is_loopback: bool,
    hosts: Vec<String>,
    origins: Vec<HeaderValue>,
}

impl Guard {
    pub fn new(options: &Options) -> Result<Guard, String> {
        let (ip, key) = (options.address.ip(), options.api_key.clone());
        if key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err("the API key must be one or more printable ASCII characters, with no spaces".into());
        }
        if key.is_none() && !ip.is_loopback() {
            return Err(format!("other machines can reach {ip}, so it needs an API key; set TILEWRIGHT_API_KEY"));
        }
        let origin = |text: &String| {
            let whole = |uri: Uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?).to_lowercase());
            let value = text.parse().ok().and_then(whole).and_then(|origin| origin.parse().ok());
            value.ok_or_else(|| format!("`{text}` is not an origin such as https://example.com"))
        };
        let host = |text: &String| {
            let name = text.parse::<Authority>().map(|authority| authority.host().to_lowercase());
            name.map_err(|_| format!("`{text}` is not a host's name"))
        };
        Ok(Guard {
            key,
            is_loopback: ip.is_loopback(),
            hosts: options.hosts.iter().map(host).collect::<Result<_, _>>()?,
            origins: options.origins.iter().map(origin).collect::<Result<_, _>>()?,
        })
    }

    pub fn cors(&self) -> CorsLayer {
        let layer = CorsLayer::new().allow_origin(self.origins.clone()).allow_methods([Method::GET, Method::POST]);
        layer.allow_headers(AllowHeaders::mirror_request())
    }

    /// A web page can point its own name at this machine, but not an address or `localhost`.
    fn knows_host(&self, headers: &HeaderMap) -> Option<bool> {
        let name = Authority::try_from(headers.get(header::HOST)?.as_bytes()).ok()?.host().to_lowercase();
        let ip = name.trim_matches(['[', ']']).parse::<IpAddr>();
        Some(
            name == "localhost"
                || self.hosts.contains(&name)
                || ip.is_ok_and(|ip| ip.is_loopback() || !self.is_loopback),
        )
    }
}

pub async fn check_source(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Result<Response> {
    let headers = request.headers();
    if guard.knows_host(headers) != Some(true) {
        return Err(Error::new(StatusCode::FORBIDDEN, "this host name is not allowed; see --allow-host"));
    }
    if !headers.get_all(header::ORIGIN).iter().all(|origin| guard.origins.contains(origin)) {
        return Err(Error::new(StatusCode::FORBIDDEN, "this origin is not allowed; see --allow-origin"));
    }
    Ok(next.run(request).await)
}

pub async fn check_key(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Result<Response> {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key.trim());
    if guard.key.as_ref().is_some_and(|key| key.as_bytes().ct_ne(given.as_bytes()).into()) {
        return Err(Error::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong").code("invalid_api_key"));
    }
    Ok(next.run(request).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_address_but_loopback_needs_a_key() {
        let is_allowed = |address: &str, key: Option<&str>| {
            let (address, api_key) = (address.parse().unwrap(), key.map(String::from));
            Guard::new(&Options { address, api_key, ..Options::default() }).is_ok()
        };
        assert_eq!(
            ["127.0.0.1:1", "[::1]:1", "0.0.0.0:1", "[::]:1"].map(|at| is_allowed(at, None)),
            [true, true, false, false]
        );
        assert_eq!([Some("key"), Some("")].map(|key| is_allowed("0.0.0.0:1", key)), [true, false]);
    }
}
