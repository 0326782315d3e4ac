//! Relays one HTTP connection.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;
use hyper::service::service_fn;
use hyper::{Request, Response, Version, client, server};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;

use super::endpoint::Link;
use super::exchange::discard;
use super::half_closed::Patient;
use super::pipe::Pipe;
use super::refusal::Refusal;
use super::{Shield, json};

/// The length of the JSON that precedes an inference request's binary tensors.
const JSON_LENGTH: &str = "inference-header-content-length";
/// In Triton's parsed document, on its parser's stack, and in the tensor.
const BYTES_FOR_EACH_VALUE: usize = 48;

pub async fn relay(Link { client, triton, shield, closing }: Link) {
    let mut upstream = client::conn::http1::Builder::new();
    let Ok((sender, upstream)) = upstream.preserve_header_case(true).handshake(TokioIo::new(triton)).await
    else {
        return;
    };
    // It outlives the client for as long as an answer is due.
    let upstream = tokio::spawn(upstream);
    let sender = Arc::new(Mutex::new(sender));
    let service = service_fn(move |request| {
        let (shield, sender) = (shield.clone(), sender.clone());
        async move {
            Ok::<_, Infallible>(answer(request, &shield, &sender).await.unwrap_or_else(Refusal::for_http))
        }
    });
    let mut downstream = server::conn::http1::Builder::new();
    downstream.preserve_header_case(true).title_case_headers(true).auto_date_header(false);
    let mut downstream = pin!(downstream.serve_connection(TokioIo::new(Patient::new(client)), service));
    tokio::select! {
        _ = &mut downstream => return,
        _ = upstream => {}
        () = closing.cancelled() => {}
    }
    downstream.as_mut().graceful_shutdown();
    let _ = downstream.await;
}

async fn answer(
    request: Request<Incoming>,
    shield: &Shield,
    sender: &Mutex<SendRequest<Pipe>>,
) -> Result<Response<Pipe>, Refusal> {
    let (mut head, mut body) = request.into_parts();
    let whole = match receive(&mut head, &mut body, shield).await {
        Ok(whole) => whole,
        Err(refusal) => {
            // Most clients read no answer until they have sent everything.
            tokio::spawn(discard(body));
            return Err(refusal);
        }
    };
    for name in [CONNECTION, EXPECT, TRANSFER_ENCODING, UPGRADE] {
        head.headers.remove(name);
    }
    head.headers.insert(CONTENT_LENGTH, whole.len().into());
    head.version = Version::HTTP_11;
    if head.uri.path().starts_with("/v2/repository/") {
        shield.refresh_views();
    }
    let ticket = is_inference(&head).then(|| shield.give_ticket(&mut head.headers)).flatten();

    let mut sender = sender.lock().await;
    sender.ready().await?;
    shield.exchange(sender.send_request(Request::from_parts(head, Pipe::of(whole))), pending(), ticket).await
}

async fn receive(head: &mut Parts, body: &mut Incoming, shield: &Shield) -> Result<Bytes, Refusal> {
    shield.intake.check_size(body.size_hint().lower() as usize)?;
    let mut buffer = shield.intake.buffer();
    while let Some(frame) = body.frame().await {
        if let Some(bytes) = frame?.data_ref() {
            buffer.push(bytes).await?;
        }
    }
    // Triton refuses any other encoding.
    if head.headers.get(CONTENT_ENCODING).is_some_and(|name| name == "gzip" || name == "deflate") {
        head.headers.remove(CONTENT_ENCODING);
        if buffer.len() > 0 {
            buffer = buffer.expanded(0).await?;
        }
    }
    let length = json_length(head).unwrap_or(usize::MAX).min(buffer.len());
    let values = buffer.examine(|bytes| json::count_values(&bytes[..length]))?;
    buffer.promise(values * BYTES_FOR_EACH_VALUE).await?;
    Ok(buffer.seal())
}

/// Not a model called "infer", whose path is one part shorter.
fn is_inference(head: &Parts) -> bool {
    head.uri.path().strip_prefix("/v2/models/").is_some_and(|rest| rest.ends_with("/infer"))
}

/// Other endpoints ignore the header, and parse the whole body.
fn json_length(head: &Parts) -> Option<usize> {
    head.headers.get(JSON_LENGTH).filter(|_| is_inference(head))?.to_str().ok()?.parse().ok()
}
