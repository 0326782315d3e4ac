//! One request's stay in Triton, which goes on to its end whatever the client does.

use std::pin::pin;

use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use hyper::{HeaderMap, Response};
use rustops::tickets::{self, Ticket};
use tokio::sync::oneshot;

use super::Shield;
use super::pipe::{Pipe, Writer};
use super::refusal::{Reason, Refusal};

type Answer = Result<Response<Pipe>, Refusal>;

impl Shield {
    pub fn give_ticket(&self, headers: &mut HeaderMap) -> Option<Ticket> {
        headers.remove(tickets::PARAMETER);
        self.tickets
            .issue()
            .inspect(|ticket| drop(headers.insert(tickets::PARAMETER, ticket.number().into())))
    }

    /// Passes Triton's `answer` on, until `interruption` ends or the client drops this future or its body.
    pub async fn exchange(
        &self,
        answer: impl Future<Output = hyper::Result<Response<Incoming>>> + Send + 'static,
        interruption: impl Future<Output = Refusal> + Send + 'static,
        ticket: Option<Ticket>,
    ) -> Answer {
        let (client, passed_on) = oneshot::channel();
        self.exchanges.spawn(async move {
            let (mut answer, mut body) = (pin!(answer), None);
            let outcome = pass_on(&mut answer, &mut body, interruption, client).await;
            if outcome == Outcome::Finished {
                return;
            }
            ticket.iter().for_each(Ticket::abandon);
            if body.is_none() {
                body = answer.await.ok().map(Response::into_body);
            }
            if let Some(body) = body {
                discard(body).await;
            }
        });
        passed_on.await.unwrap_or_else(|error| Err(Reason::Unreachable.saying(error)))
    }
}

#[derive(PartialEq)]
enum Outcome {
    Finished,
    Abandoned,
}

/// Leaves the answer's body in `body`, once there is one.
async fn pass_on(
    answer: impl Future<Output = hyper::Result<Response<Incoming>>>,
    body: &mut Option<Incoming>,
    interruption: impl Future<Output = Refusal>,
    mut client: oneshot::Sender<Answer>,
) -> Outcome {
    let mut interruption = pin!(interruption);
    let response = tokio::select! {
        biased;
        response = answer => response,
        () = client.closed() => return Outcome::Abandoned,
        refusal = &mut interruption => {
            let _ = client.send(Err(refusal));
            return Outcome::Abandoned;
        }
    };
    let (head, incoming) = match response {
        Ok(response) => response.into_parts(),
        Err(error) => {
            let _ = client.send(Err(error.into()));
            return Outcome::Finished;
        }
    };
    // gRPC's errors are headers that must also end the stream.
    if incoming.is_end_stream() {
        let _ = client.send(Ok(Response::from_parts(head, Pipe::default())));
        return Outcome::Finished;
    }
    let (writer, pipe) = Pipe::default().with_more();
    let _ = client.send(Ok(Response::from_parts(head, pipe)));
    tokio::select! {
        biased;
        outcome = copy(body.insert(incoming), &writer) => outcome,
        () = writer.closed() => Outcome::Abandoned,
        refusal = interruption => {
            // A client that has stopped reading must not hold up the rest.
            tokio::spawn(async move { writer.send(Ok(Frame::trailers(refusal.trailers()))).await });
            Outcome::Abandoned
        }
    }
}

async fn copy(body: &mut Incoming, writer: &Writer) -> Outcome {
    while let Some(frame) = body.frame().await {
        let is_last = !frame.as_ref().is_ok_and(Frame::is_data);
        if writer.send(frame.map_err(Refusal::from)).await.is_err() {
            return Outcome::Abandoned;
        }
        if is_last {
            break;
        }
    }
    Outcome::Finished
}

pub async fn discard(mut body: Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}
