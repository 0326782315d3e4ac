//! Sends `tracing` events to Triton's log.

use std::fmt::{Debug, Write};

use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::status::check;
use super::sys::*;
use crate::error::c_text;

/// May be called again.
pub fn forward_logs() {
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(TritonLog));
}

struct TritonLog;

fn level_of(metadata: &Metadata) -> TRITONSERVER_LogLevel {
    match *metadata.level() {
        Level::ERROR => TRITONSERVER_loglevel_enum_TRITONSERVER_LOG_ERROR,
        Level::WARN => TRITONSERVER_loglevel_enum_TRITONSERVER_LOG_WARN,
        Level::INFO => TRITONSERVER_loglevel_enum_TRITONSERVER_LOG_INFO,
        _ => TRITONSERVER_loglevel_enum_TRITONSERVER_LOG_VERBOSE,
    }
}

impl<S: Subscriber> Layer<S> for TritonLog {
    /// Levels change while the server runs, so no answer may be cached.
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata, _: Context<S>) -> bool {
        // SAFETY: it only reads a flag.
        unsafe { TRITONSERVER_LogIsEnabled(level_of(metadata)) }
    }

    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut message = String::from("rustops:");
        event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(message, " {value:?}"));
        let (metadata, message) = (event.metadata(), c_text(&message));
        let (file, line) = (c_text(metadata.file().unwrap_or_default()), metadata.line().unwrap_or(0) as i32);
        // SAFETY: Triton copies both strings.
        let _ = unsafe {
            check(TRITONSERVER_LogMessage(level_of(metadata), file.as_ptr(), line, message.as_ptr()))
        };
    }
}
