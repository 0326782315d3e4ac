//! An HTTP client that has only finished sending, as `nc` does, looks the same as one that has left.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::listener::Stream;

/// So it gets any answer that takes less than this, and is then taken to have left.
const GRACE: Duration = Duration::from_millis(500);

/// A connection whose end is reported late while an answer is due.
pub struct Patient {
    stream: Box<dyn Stream>,
    is_answer_due: bool,
    grace: Option<Pin<Box<Sleep>>>,
}

impl Patient {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, is_answer_due: false, grace: None }
    }
}

impl AsyncRead for Patient {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.grace.is_none() {
            let before = into.filled().len();
            ready!(Pin::new(&mut self.stream).poll_read(context, into))?;
            if into.filled().len() > before {
                self.is_answer_due = true;
            } else if self.is_answer_due {
                self.grace = Some(Box::pin(sleep(GRACE)));
            }
        }
        self.grace.as_mut().map_or(Poll::Ready(()), |grace| grace.as_mut().poll(context)).map(Ok)
    }
}

impl AsyncWrite for Patient {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.is_answer_due = false;
        Pin::new(&mut self.stream).poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
