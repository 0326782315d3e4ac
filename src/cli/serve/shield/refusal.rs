//! The shield's own answers, in the forms that Triton's errors have.

use std::fmt::Display;

use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode};

use super::pipe::Pipe;

#[derive(Clone, Copy, Debug)]
pub enum Reason {
    Malformed,
    UnknownEncoding,
    TooLarge,
    OutOfMemory,
    Late,
    /// The connection to Triton, or to the client, broke.
    Unreachable,
}

impl Reason {
    pub fn saying(self, message: impl Display) -> Refusal {
        Refusal { reason: self, message: message.to_string() }
    }

    /// HTTP's, and gRPC's.
    fn codes(self) -> (StatusCode, u16) {
        match self {
            Self::Malformed => (StatusCode::BAD_REQUEST, 3),
            Self::UnknownEncoding => (StatusCode::UNSUPPORTED_MEDIA_TYPE, 12),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, 8),
            Self::OutOfMemory | Self::Unreachable => (StatusCode::SERVICE_UNAVAILABLE, 14),
            Self::Late => (StatusCode::GATEWAY_TIMEOUT, 4),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    reason: Reason,
    message: String,
}

impl From<hyper::Error> for Refusal {
    fn from(error: hyper::Error) -> Self {
        Reason::Unreachable.saying(error)
    }
}

impl Refusal {
    pub fn for_http(self) -> Response<Pipe> {
        let body = serde_json::json!({ "error": self.message }).to_string();
        let (length, mut response) = (body.len(), Response::new(Pipe::of(body.into())));
        *response.status_mut() = self.reason.codes().0;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
        response
    }

    pub fn for_grpc(self) -> Response<Pipe> {
        let mut response = Response::new(Pipe::default());
        *response.headers_mut() = self.trailers();
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        response
    }

    pub fn trailers(self) -> HeaderMap {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", self.reason.codes().1.into());
        if let Ok(message) = self.message.try_into() {
            trailers.insert("grpc-message", message);
        }
        trailers
    }
}
