//! The three requests that the hub is asked.

use std::io::Read;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::Hub;
use crate::patient::Patient;
use crate::{Error, Result};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// How long a download may bring nothing.
const STALL: Duration = Duration::from_secs(30);

/// A repository's newest commit and its files.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

/// A file's bytes from `start`, of `total`.
pub struct Download {
    pub start: u64,
    pub total: u64,
    pub body: Box<dyn Read>,
}

pub struct Client<'a> {
    hub: &'a Hub,
    name: String,
    agent: Agent,
}

/// Whether the hub's word for a commit or a blob is safe as a file name.
fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.len() <= 128 && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

/// Whether a file's name keeps it inside its snapshot.
pub fn stays_inside(file: &str) -> bool {
    file.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':']))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, name: &str) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_send_request(Some(Duration::from_secs(300)))
            .user_agent(concat!("tilewright/", env!("CARGO_PKG_VERSION")));
        Client { hub, name: name.into(), agent: config.build().into() }
    }

    pub fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Model {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let request = self.agent.get(self.url(&format!("/api/models/{}/revision/main", self.name)));
        let mut response = self.send(request.config().timeout_global(Some(Duration::from_secs(30))).build())?;
        let json = response.body_mut().read_to_vec().map_err(|error| self.failure(error))?;
        let model = serde_json::from_slice::<Model>(&json).ok().filter(|model| is_hash(&model.sha));
        let model = model.ok_or_else(|| self.failure("its answer is not a list of files"))?;
        let files = model.siblings.into_iter().map(|sibling| sibling.rfilename).filter(|file| stays_inside(file));
        Ok(Listing { commit: model.sha, files: files.collect() })
    }

    /// The name of a file's blob: its SHA-256 if it is large, else its Git hash.
    pub fn blob_name(&self, commit: &str, file: &str) -> Result<String> {
        let mut path = self.path(commit, file);
        // The hub redirects to itself for renamed repositories, and to a store, with the name, for large files.
        for _ in 0..5 {
            let response = self.send(self.agent.head(self.url(&path)).config().max_redirects(0).build())?;
            let own = header(&response, "etag").filter(|_| response.status().is_success());
            let name =
                header(&response, "x-linked-etag").or(own).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            match (name, header(&response, "location")) {
                (Some(name), _) if is_hash(name) => return Ok(name.into()),
                (None, Some(location)) if location.starts_with('/') => path = location.into(),
                _ => break,
            }
        }
        Err(self.failure(format!("it gives no checksum for {file}")))
    }

    /// Asks for a file from byte `start`; the answer may start at 0 instead.
    pub fn download(&self, commit: &str, file: &str, start: u64) -> Result<Download> {
        let request = self.agent.get(self.url(&self.path(commit, file))).header("accept-encoding", "identity");
        let response =
            self.send(if start > 0 { request.header("range", format!("bytes={start}-")) } else { request })?;
        let start = match response.status() {
            StatusCode::RANGE_NOT_SATISFIABLE if start > 0 => return self.download(commit, file, 0),
            StatusCode::PARTIAL_CONTENT
                if header(&response, "content-range")
                    .is_some_and(|range| range.starts_with(&format!("bytes {start}-"))) =>
            {
                start
            }
            StatusCode::OK => 0,
            status => return Err(self.failure(format!("it answered {status} for {file}"))),
        };
        let len =
            response.body().content_length().ok_or_else(|| self.failure(format!("it gives no size for {file}")))?;
        Ok(Download {
            start,
            total: start.saturating_add(len),
            body: Box::new(Patient::new(response.into_body().into_reader(), STALL)),
        })
    }

    fn path(&self, commit: &str, file: &str) -> String {
        format!("/{}/resolve/{commit}/{}", self.name, utf8_percent_encode(file, ESCAPED))
    }

    fn url(&self, path: &str) -> String {
        format!("{}{path}", self.hub.endpoint.trim_end_matches('/'))
    }

    fn send(&self, request: RequestBuilder<ureq::typestate::WithoutBody>) -> Result<Response<Body>> {
        let request = self
            .hub
            .token
            .iter()
            .fold(request, |request, token| request.header("authorization", format!("Bearer {token}")));
        let response =
            request.call().map_err(|error| self.failure(format!("{error}; check the network, or give a folder")))?;
        match response.status().as_u16() {
            // The hub does not tell a missing model from one that is hidden.
            code @ (401 | 403 | 404) => Err(self.failure(format!(
                "there is no such folder here, and the model is missing, private or gated (HTTP {code}); check the name, or set HF_TOKEN"
            ))),
            ..=399 | 416 => Ok(response),
            _ => Err(self.failure(format!("it answered {}; try again later", response.status()))),
        }
    }

    pub fn failure(&self, why: impl std::fmt::Display) -> Error {
        Error::Hub(format!("cannot get {} from {}: {why}", self.name, self.hub.endpoint))
    }
}
