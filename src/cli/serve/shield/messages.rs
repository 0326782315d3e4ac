//! Cuts a gRPC call's body into whole, uncompressed messages.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Incoming};

use super::intake::{Intake, RequestBuffer};
use super::refusal::{Reason, Refusal};

/// Whether the message is compressed, and its length in four bytes.
const PREFIX: usize = 5;

pub struct Messages {
    body: Incoming,
    unread: Bytes,
    may_be_compressed: bool,
    intake: Arc<Intake>,
}

impl Messages {
    pub fn new(headers: &mut HeaderMap, body: Incoming, intake: Arc<Intake>) -> Self {
        let encoding = headers.remove("grpc-encoding");
        let may_be_compressed = encoding.is_some_and(|name| name == "gzip" || name == "deflate");
        Self { body, unread: Bytes::new(), may_be_compressed, intake }
    }

    /// With its prefix.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        if !self.has_bytes().await? {
            return Ok(None);
        }
        let mut buffer = self.intake.buffer();
        self.fill(&mut buffer, PREFIX).await?;
        let [is_compressed, length @ ..]: [u8; PREFIX] = std::array::from_fn(|index| buffer.as_ref()[index]);
        let size = PREFIX + u32::from_be_bytes(length) as usize;
        self.intake.check_size(size)?;
        self.fill(&mut buffer, size).await?;
        if is_compressed != 0 {
            if !self.may_be_compressed {
                return Err(Reason::UnknownEncoding.saying("grpc-encoding must be gzip or deflate"));
            }
            buffer = buffer.expanded(PREFIX).await?;
            let length = (buffer.len() - PREFIX) as u32;
            buffer.as_mut()[0] = 0;
            buffer.as_mut()[1..PREFIX].copy_from_slice(&length.to_be_bytes());
        }
        Ok(Some(buffer.seal()))
    }

    pub fn has_ended(&self) -> bool {
        self.unread.is_empty() && self.body.is_end_stream()
    }

    async fn fill(&mut self, buffer: &mut RequestBuffer, size: usize) -> Result<(), Refusal> {
        while buffer.len() < size {
            if !self.has_bytes().await? {
                return Err(Reason::Malformed.saying("the call ended within a message"));
            }
            buffer.push(&self.unread.split_to(self.unread.len().min(size - buffer.len()))).await?;
        }
        Ok(())
    }

    /// Waits for some, or for the end.
    pub async fn has_bytes(&mut self) -> Result<bool, Refusal> {
        while self.unread.is_empty() {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            self.unread = frame?.into_data().unwrap_or_default();
        }
        Ok(true)
    }
}
