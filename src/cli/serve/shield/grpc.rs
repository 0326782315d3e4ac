//! Relays one gRPC connection.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2::SendRequest;
use hyper::header::{CONTENT_LENGTH, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustops::Result;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::endpoint::Link;
use super::listener::Stream;
use super::messages::Messages;
use super::pipe::{Pipe, Writer};
use super::refusal::{Reason, Refusal};
use super::{Shield, tls};
use crate::cli::serve::Flags;

/// The shield does these for the public connection. On the private one, the last three would cancel calls.
pub const PRIVATE_FLAGS: [&str; 4] = [
    "--grpc-use-ssl=false",
    "--grpc-keepalive-time=2147483647",
    "--grpc-max-connection-age=0",
    "--grpc-max-connection-age-grace=0",
];

const STREAM_WINDOW: u32 = 4 << 20;
/// So large that calls which are not being read never stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
const LARGEST_FRAME: u32 = 256 << 10;
/// An open stream keeps its models loaded. So while Triton exits, one that is silent for this long is ended.
const LAST_SILENCE: Duration = Duration::from_secs(2);
/// gRPC's own.
const HANDSHAKE: Duration = Duration::from_secs(120);

/// What Triton's flags say about connections, with Triton's defaults.
#[derive(Clone)]
pub struct Settings {
    tls: Option<TlsAcceptor>,
    ping_interval: Duration,
    ping_timeout: Duration,
    age: Option<Duration>,
    grace: Option<Duration>,
}

impl Settings {
    pub fn read(flags: &Flags) -> Result<Self> {
        let time = |name| flags.number(name).filter(|&number| number > 0).map(Duration::from_millis);
        Ok(Self {
            tls: tls::acceptor(flags)?,
            ping_interval: time("grpc-keepalive-time").unwrap_or(Duration::from_secs(7200)),
            ping_timeout: time("grpc-keepalive-timeout").unwrap_or(Duration::from_secs(20)),
            age: time("grpc-max-connection-age"),
            grace: time("grpc-max-connection-age-grace"),
        })
    }
}

pub async fn relay(Link { client, triton, shield, closing }: Link, settings: Settings) -> Option<()> {
    let client: Box<dyn Stream> = match &settings.tls {
        Some(tls) => {
            Box::new(closing.run_until_cancelled(timeout(HANDSHAKE, tls.accept(client))).await?.ok()?.ok()?)
        }
        None => client,
    };
    let (sender, upstream) = client::conn::http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(LARGEST_FRAME)
        // An error may quote any amount of the request, and too long a one would end the connection.
        .max_header_list_size(i32::MAX as u32)
        .handshake(TokioIo::new(triton))
        .await
        .ok()?;
    // It outlives the client for as long as an answer is due.
    let upstream = tokio::spawn(upstream);
    let ending = closing.clone();
    let service = service_fn(move |request| {
        let answer = answer(request, shield.clone(), sender.clone(), ending.clone());
        async { Ok::<_, Infallible>(answer.await.unwrap_or_else(Refusal::for_grpc)) }
    });
    let downstream = server::conn::http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(LARGEST_FRAME)
        .max_concurrent_streams(None)
        // Past these counts, a client that cancels many calls would lose its other ones with the connection.
        .max_pending_accept_reset_streams(usize::MAX)
        .max_local_error_reset_streams(None)
        .timer(TokioTimer::new())
        .keep_alive_interval(settings.ping_interval)
        .keep_alive_timeout(settings.ping_timeout)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(client), service);
    let mut downstream = pin!(downstream);
    let grace = tokio::select! {
        _ = &mut downstream => return None,
        _ = upstream => None,
        () = closing.cancelled() => None,
        () = after(settings.age) => settings.grace,
    };
    downstream.as_mut().graceful_shutdown();
    tokio::select! { _ = downstream => None, () = after(grace) => None }
}

async fn answer(
    request: Request<Incoming>,
    shield: Arc<Shield>,
    mut sender: SendRequest<Pipe>,
    closing: CancellationToken,
) -> Result<Response<Pipe>, Refusal> {
    let (mut head, body) = request.into_parts();
    let mut deadline = Box::pin(after(head.headers.remove("grpc-timeout").as_ref().and_then(parse_timeout)));
    head.headers.remove(CONTENT_LENGTH);
    let mut messages = Messages::new(&mut head.headers, body, shield.intake.clone());
    let first = tokio::select! {
        biased;
        first = messages.next() => first?,
        () = &mut deadline => return Err(late()),
        () = closing.cancelled() => return Err(Reason::Unreachable.saying("the server is exiting")),
    };
    let mut pipe = Pipe::of(first.unwrap_or_default());
    let mut writer = None;
    if !messages.has_ended() {
        let (more, longer) = pipe.with_more();
        (writer, pipe) = (Some(more), longer);
    }
    let stopping = shield.stopping.clone();
    let interruption = async move {
        let rest = async { closing.run_until_cancelled(send_rest(messages, writer?, stopping)).await?.err() };
        tokio::select! { Some(refusal) = rest => refusal, () = deadline => late() }
    };
    if head.uri.path().contains("/Repository") {
        shield.refresh_views();
    }
    // The requests of a stream share its ticket.
    let ticket = head.uri.path().ends_with("Infer").then(|| shield.give_ticket(&mut head.headers)).flatten();
    shield.exchange(sender.send_request(Request::from_parts(head, pipe)), interruption, ticket).await
}

/// However this ends, Triton sees a client that has finished sending.
async fn send_rest(
    mut messages: Messages,
    writer: Writer,
    stopping: CancellationToken,
) -> Result<(), Refusal> {
    loop {
        let silence = async {
            stopping.cancelled().await;
            sleep(LAST_SILENCE).await;
        };
        tokio::select! { begun = messages.has_bytes() => begun?, () = silence => return Ok(()) };
        let Some(message) = messages.next().await? else { return Ok(()) };
        if writer.send(Ok(Frame::data(message))).await.is_err() {
            return Ok(());
        }
    }
}

fn parse_timeout(value: &HeaderValue) -> Option<Duration> {
    let (count, unit) = value.to_str().ok()?.split_at_checked(value.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

fn late() -> Refusal {
    Reason::Late.saying("Deadline Exceeded")
}

/// Never, for no duration.
async fn after(duration: Option<Duration>) {
    match duration {
        Some(duration) => sleep(duration).await,
        None => pending().await,
    }
}
