//! Triton 2.51 crashes when one of its warm-up requests fails.
//!
//! So an instance runs the samples itself as it loads, where a failure fails the load, and then answers
//! Triton's requests unread.

use crate::triton::{Request, Timing, now};

/// The batches of warm-up requests that Triton has yet to send. They come before any client's.
pub struct WarmUpRequests(pub u64);

impl WarmUpRequests {
    /// Answers a batch of warm-up requests, and returns any other.
    pub fn filter(&mut self, requests: Vec<Request>) -> Option<Vec<Request>> {
        let Some(left) = self.0.checked_sub(1) else { return Some(requests) };
        self.0 = left;
        requests.into_iter().for_each(|request| request.finish(Ok(()), Timing::at(now())));
        None
    }
}
