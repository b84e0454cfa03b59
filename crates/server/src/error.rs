//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tilewright::llm;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Error {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl Error {
    pub fn new(status: StatusCode, message: impl ToString) -> Error {
        Error { status, message: message.to_string(), param: None, code: None }
    }

    /// A parameter that is wrong, or is not supported.
    pub fn invalid(param: &str, message: impl ToString) -> Error {
        Error { param: Some(param.into()), ..Error::new(StatusCode::BAD_REQUEST, message) }
    }

    pub fn internal(message: impl ToString) -> Error {
        Error::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn code(self, code: &'static str) -> Error {
        Error { code: Some(code), ..self }
    }

    /// A request that the model refuses before it starts.
    pub fn refused(error: llm::Error) -> Error {
        match error {
            llm::Error::TooLong { .. } => Error::new(StatusCode::BAD_REQUEST, error).code("context_length_exceeded"),
            // Clients have no business with the server's paths.
            llm::Error::Tensor(tilewright::Error::File(_, cause)) => Error::new(StatusCode::BAD_REQUEST, cause),
            _ => Error::new(StatusCode::BAD_REQUEST, error),
        }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let extra = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.status, extra, Json(self.body())).into_response()
    }
}

/// Refuses a parameter, with the formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $param:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Error::invalid($param, format!($($message)+)));
        }
    };
}
pub(crate) use require;
