//! A body that another task writes.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use tokio::sync::mpsc;

use super::refusal::Refusal;

/// Enough for a small answer and its trailers to go out in one write.
const FRAMES: usize = 4;

pub type Writer = mpsc::Sender<Result<Frame<Bytes>, Refusal>>;

/// Ends when its writer is dropped. The default is empty.
#[derive(Default)]
pub struct Pipe {
    first: Option<Bytes>,
    rest: Option<mpsc::Receiver<Result<Frame<Bytes>, Refusal>>>,
}

impl Pipe {
    pub fn of(whole: Bytes) -> Self {
        Self { first: Some(whole).filter(|whole| !whole.is_empty()), rest: None }
    }

    pub fn with_more(self) -> (Writer, Self) {
        let (writer, rest) = mpsc::channel(FRAMES);
        (writer, Self { rest: Some(rest), ..self })
    }
}

impl Body for Pipe {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        match (self.first.take(), &mut self.rest) {
            (Some(first), _) => Poll::Ready(Some(Ok(Frame::data(first)))),
            (None, Some(rest)) => rest.poll_recv(context),
            (None, None) => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.rest.is_none()
    }
}
