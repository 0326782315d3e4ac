//! A relay in front of a Triton whose front ends crash on a cancelled call, or on too large a body.
//!
//! Triton listens on private sockets. It is sent only whole requests within the limits, and every answer is read to
//! its end, so that it never sees a client leave. The backend learns of that from the request's ticket instead.

mod endpoint;
mod exchange;
mod grpc;
mod half_closed;
mod http;
mod intake;
mod json;
mod listener;
mod messages;
mod pipe;
mod process;
mod refusal;
mod tls;

use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use rustops::tickets::Issuer;
use rustops::{Error, Result};
use tokio::task::block_in_place;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Flags;
use super::repository::View;
use crate::cli::output;
use endpoint::{Endpoint, Protocol};
use intake::Intake;
use process::Process;

const CORES_FOR_EACH_THREAD: usize = 4;
const MOST_THREADS: usize = 8;
/// Triton sleeps for a second if it finds a connection open, so idle ones get this long to close first.
const IDLE_CLOSING: Duration = Duration::from_millis(100);
/// Once Triton has gone: for answers that slow clients are still reading, and then for their connections.
const LAST_ANSWERS: Duration = Duration::from_secs(5);
const LAST_BYTES: Duration = Duration::from_millis(300);

/// What all connections share.
struct Shield {
    intake: Arc<Intake>,
    tickets: Arc<Issuer>,
    exchanges: TaskTracker,
    views: Vec<View>,
    /// Triton has been told to exit.
    stopping: CancellationToken,
}

impl Shield {
    /// For a request that has Triton read the repositories.
    fn refresh_views(&self) {
        block_in_place(|| self.views.iter().for_each(View::refresh));
    }
}

/// Ends as Triton does. `folder` is for the sockets and the tickets.
pub fn run(
    mut command: Command,
    flags: &Flags,
    host: &str,
    views: Vec<View>,
    folder: &Path,
) -> Result<ExitCode> {
    let table = folder.join("tickets");
    let tickets = Issuer::create(&table)?;
    let shield = Shield {
        intake: Intake::new(tickets.clone())?,
        tickets,
        exchanges: TaskTracker::new(),
        views,
        stopping: CancellationToken::new(),
    };
    command.arg(format!("--backend-config=rustops,tickets={}", table.display()));
    let folder = endpoint::short_path(folder)?;
    // In the order in which Triton opens them.
    let endpoints =
        [Protocol::Grpc, Protocol::Http].into_iter().filter(|protocol| protocol.is_allowed(flags));
    let endpoints: Vec<_> = endpoints.map(|protocol| Endpoint::new(protocol, flags, host, &folder)).collect();
    command.args(endpoints.iter().flat_map(|endpoint| endpoint.private_flags(flags)));

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads((cores / CORES_FOR_EACH_THREAD).clamp(1, MOST_THREADS));
    let runtime = runtime.thread_name("rustops-shield").enable_all().build().map_err(Error::unavailable)?;
    let ended = runtime.block_on(async {
        let triton = Process::start(command)?;
        supervise(triton, Arc::new(shield), &endpoints, flags).await
    });
    runtime.shutdown_background();
    Ok(ended?.map_or(ExitCode::FAILURE, process::end_as))
}

/// None if an endpoint could not be opened.
async fn supervise(
    mut triton: Process,
    shield: Arc<Shield>,
    endpoints: &[Endpoint],
    flags: &Flags,
) -> Result<Option<ExitStatus>> {
    let open = async {
        for endpoint in endpoints {
            endpoint.open(&shield, flags).await?;
        }
        std::future::pending::<Result<()>>().await
    };
    let signal = tokio::select! {
        signal = triton.next_stop_signal() => signal,
        Err(error) = open => {
            eprintln!("error: {}", output::one_line(error));
            triton.signal(libc::SIGTERM);
            return triton.wait().await.map(|_| None);
        }
    };
    if let Some(signal) = signal {
        let _ = timeout(IDLE_CLOSING, close(endpoints, Some(Protocol::Http))).await;
        triton.signal(signal);
        shield.stopping.cancel();
    }
    // Until its models are unloaded, Triton lets sequences finish over gRPC. Then it waits for every stream to end.
    let end_streams = async {
        for endpoint in endpoints.iter().filter(|endpoint| endpoint.protocol == Protocol::Grpc) {
            endpoint.until_triton_listens(false).await;
            endpoint.close().await;
        }
        std::future::pending().await
    };
    let status = tokio::select! { status = triton.wait() => status?, never = end_streams => never };

    let closed = close(endpoints, None);
    shield.exchanges.close();
    let _ = timeout(LAST_ANSWERS, shield.exchanges.wait()).await;
    let _ = timeout(LAST_BYTES, closed).await;
    Ok(Some(status))
}

/// Begins at once. The future ends with their last connection.
fn close(endpoints: &[Endpoint], only: Option<Protocol>) -> impl Future<Output = ()> {
    let chosen = endpoints.iter().filter(|endpoint| only.is_none_or(|only| endpoint.protocol == only));
    let closing: Vec<_> = chosen.map(Endpoint::close).collect();
    async {
        for endpoint in closing {
            endpoint.await;
        }
    }
}
