//! Serves a pipeline: files in, findings out.

mod config;
mod order;

use std::ffi::{CStr, CString};
use std::sync::Arc;
use std::time::Duration;

pub use self::config::{complete, read_pipeline};
use self::order::Order;
use super::model::ModelState;
use super::watch::{Watcher, cancelled};
use super::{strings, warm_up};
use crate::error::{Kind, c_text};
use crate::memory::{Place, Region};
use crate::pipeline::{Argument, Column, Field, Findings, Phases, Pipeline, Query, Worker};
use crate::runtime::Session;
use crate::triton::{Input, Instance, Request, Sender, Timing, Unwritten, now};
use crate::{Error, Result};

pub struct PictureServer {
    worker: Worker,
    arguments: Vec<Argument>,
    fields: Vec<(Field, CString)>,
    is_batched: bool,
    /// With the response cache on.
    cached_output: Option<Arc<Unwritten>>,
    watcher: Arc<Watcher>,
    time_limit: Option<Duration>,
    host_policy: CString,
}

impl PictureServer {
    pub fn new(
        instance: Instance,
        model: &ModelState,
        pipeline: Arc<Pipeline>,
        sessions: Vec<Arc<Session>>,
    ) -> Result<Self> {
        let (arguments, fields) = config::listed(&model.config, &pipeline)?;
        let is_batched = model.config.is_batched();
        let cached_output = fields.first().filter(|_| model.config.response_cache.enable).map(|field| {
            let port = field.port();
            let shape =
                is_batched.then_some(1).into_iter().chain(port.dims.iter().map(|&size| size.max(1) as usize));
            Arc::new(Unwritten { name: c_text(port.name), dtype: port.dtype, shape: shape.collect() })
        });
        let mut server = Self {
            worker: Worker::new(pipeline, sessions, model.parameters.stacking)?,
            arguments,
            fields: fields.into_iter().map(|field| (field, c_text(field.port().name))).collect(),
            is_batched,
            cached_output,
            watcher: model.backend.watcher.clone(),
            time_limit: model.parameters.time_limit,
            host_policy: instance.host_policy()?,
        };
        warm_up::for_each_sample(model, |sample, tensors| {
            // SAFETY: the tensors outlive the order, and no request is watched.
            unsafe {
                let order = server.read(|name| Ok(warm_up::find_input(tensors, name)))?;
                let queries = vec![order.queries()?; sample.batch_size as usize].concat();
                (0..sample.runs()).try_for_each(|_| {
                    server.process(&queries, Vec::new()).0.into_iter().try_for_each(|answer| answer.map(drop))
                })
            }
        })?;
        Ok(server)
    }

    pub fn execute(&mut self, instance: Instance, mut requests: Vec<Request>) {
        let started = now();
        let read = |request: &mut Request| {
            request.keep_failure_from_cache(self.cached_output.clone());
            if self.watcher.is_abandoned(request) {
                return Err(cancelled());
            }
            let policy = self.host_policy.clone();
            // SAFETY: the orders are gone before any request is finished.
            unsafe { self.read(|name| request.input(name, &policy)) }
        };
        let orders: Vec<_> = requests.iter_mut().map(read).collect();
        let asked: Vec<_> =
            orders.iter().map(|order| order.as_ref().map_err(Error::clone)?.queries()).collect();
        let queries: Vec<_> = asked.iter().flatten().flatten().cloned().collect();
        let counts: Vec<_> = asked.into_iter().map(|own| own.map(|queries| queries.len())).collect();
        let senders =
            requests.iter().zip(&counts).filter(|(_, count)| count.is_ok()).map(|(own, _)| own.sender());
        // SAFETY: the requests are finished only below.
        let (answers, phases) = unsafe { self.process(&queries, senders.collect()) };
        drop(orders);

        let mut answers = answers.into_iter();
        let mut results = Vec::new();
        for (request, count) in requests.iter_mut().zip(counts) {
            results.push(count.and_then(|count| {
                let name = |(row, answer): (usize, Result<_>)| {
                    answer.map_err(|error| {
                        error.within(if count > 1 { format!("image {row}") } else { "image".to_owned() })
                    })
                };
                let own: Vec<_> = answers.by_ref().take(count).enumerate().map(name).collect();
                self.respond(request, &own.into_iter().collect::<Result<Vec<_>>>()?).map(|()| count)
            }));
        }
        let inputs_ready = started + (phases.decoding + phases.before).as_nanos() as u64;
        let timing = Timing {
            started,
            inputs_ready,
            computed: inputs_ready + phases.network.as_nanos() as u64,
            ended: now(),
        };
        if let rows @ 1.. = results.iter().flatten().sum() {
            instance.report_batch(rows, timing);
        }
        requests
            .into_iter()
            .zip(results)
            .for_each(|(request, result)| request.finish(result.as_ref().map(drop), timing));
    }

    /// # Safety
    /// The inputs' memory outlives the order.
    unsafe fn read(&mut self, find: impl Fn(&CStr) -> Result<Option<Input>>) -> Result<Order> {
        // SAFETY: as the caller promises.
        unsafe { Order::read(&self.arguments, self.is_batched, self.worker.copier(), find) }
    }

    /// # Safety
    /// No request of `senders` is finished meanwhile.
    unsafe fn process(&mut self, queries: &[Query], senders: Vec<Sender>) -> (Vec<Result<Findings>>, Phases) {
        let (stopper, work) = (self.worker.stopper(), || Ok(self.worker.process(queries)));
        // SAFETY: as the caller promises.
        let (result, stop_reason) =
            unsafe { self.watcher.watch_with_reason(stopper, senders, self.time_limit, work) };
        let (mut answers, phases) = result.unwrap_or_else(|panic| {
            (queries.iter().map(|_| Err(panic.clone())).collect(), Phases::default())
        });
        // A bad file is still a bad file.
        let stopped = answers
            .iter_mut()
            .filter_map(|answer| answer.as_mut().err())
            .filter(|error| error.kind != Kind::Invalid);
        stopped.zip(stop_reason.iter().cycle()).for_each(|(error, reason)| *error = reason.clone());
        (answers, phases)
    }

    fn respond(&mut self, request: &mut Request, found: &[Findings]) -> Result<()> {
        let named: Vec<_> =
            request.requested_outputs()?.map(|name| name.map(CStr::to_owned)).collect::<Result<_>>()?;
        // The cache gives this response to every request with these inputs, whichever outputs it names.
        for (field, name) in
            self.fields.iter().filter(|(_, name)| self.cached_output.is_some() || named.contains(name))
        {
            let (column, encoded) = (Column::of(*field, found)?, &mut Vec::new());
            let (shape, bytes) = match &column {
                Column::Numbers(tensor) => (tensor.shape(), tensor.bytes()),
                Column::Texts { shape, bytes, bounds } => {
                    *encoded = strings::encode(bytes, bounds)?;
                    (&shape[..], &encoded[..])
                }
            };
            let shape = &shape[usize::from(!self.is_batched)..];
            let target = request.output(name, field.port().dtype, shape, bytes.len(), Place::Host);
            let (target, copier) =
                (target.map_err(|error| error.within(format!("output {name:?}")))?, self.worker.copier());
            // SAFETY: the copy is waited for.
            unsafe { copier.copy(target, Region::of(bytes)) }.and(copier.wait())?;
        }
        Ok(())
    }
}
