//! One stage's session: from planned pictures of one size to what is found in each.

mod input;

use std::ffi::CString;
use std::sync::Arc;
use std::time::Instant;

use self::input::Input;
use super::picture::Picture;
use super::tasks::{Output, View};
use super::{Findings, Phases, Stage};
use crate::error::c_text;
use crate::graph::Extent;
use crate::memory::{Place, Region};
use crate::runtime::{Destination, Runner, Session, Value, parallel};
use crate::tensor::HostTensor;
use crate::{Error, Result, bail, ensure};

/// The one output that is large, and seldom needed whole.
const MASKS: &str = "masks";

/// A picture, or one of its crops, as a network is to see it.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub picture: &'a Picture,
    pub view: View<'a>,
}

pub struct Network {
    input: Input,
    /// The graph's names of those that the task reads.
    outputs: Vec<(String, CString)>,
    /// Whether items share a run.
    pub stacks: bool,
    pub runner: Runner,
}

impl Network {
    /// `stacking` overrules what the export and the graph say of it.
    pub fn new(stage: &Stage, session: Arc<Session>, stacking: Option<bool>) -> Result<Self> {
        let signature = &session.signature;
        let [input] = signature.required_inputs().collect::<Vec<_>>()[..] else {
            bail!("a pipeline's network must have one input, not {}", signature.required_inputs().count());
        };
        let (channels, dims) = (stage.preprocess.normalization.channels, input.dims.as_deref());
        let allows = |extent: &Extent, size| !matches!(*extent, Extent::Fixed(own) if own != size);
        ensure!(
            dims.is_none_or(
                |dims| matches!(dims, [batch, own, _, _] if allows(batch, 1) && allows(own, channels))
            ),
            "the network's input is {}, but pipeline.json makes [1, {channels}, height, width]",
            input.shape_text()
        );
        let (wanted, own) = (stage.task.outputs(), signature.outputs.iter().map(|output| &*output.name));
        let own: Vec<_> = own.collect();
        // An export may have renamed them, but keeps their order.
        let names = if wanted.iter().all(|name| own.contains(name)) { wanted } else { &own };
        let Some(names) = names.get(..wanted.len()) else {
            bail!("the network's outputs are {own:?}, but pipeline.json's decoder reads {wanted:?}");
        };
        let is_safe =
            || stage.is_batched && session.rows.stacking_obstacle(|name| names.contains(&name)).is_none();
        Ok(Self {
            input: Input::new(c_text(&input.name), input.tensor_type()?)?,
            outputs: names.iter().map(|&name| (name.to_owned(), c_text(name))).collect(),
            stacks: dims.is_none_or(|dims| allows(&dims[0], 2)) && stacking.unwrap_or_else(is_safe),
            runner: Runner::new(session.clone())?,
        })
    }

    /// The items' plans have one size. An error may be due to any one of them.
    pub fn run(&mut self, stage: &Stage, items: &[Item], phases: &mut Phases) -> Result<Vec<Findings>> {
        let started = Instant::now();
        let wanted: Vec<_> = self
            .outputs
            .iter()
            .map(|(_, name)| (&**name, Destination::Anywhere(self.runner.place())))
            .collect();
        // SAFETY: the run is waited for, and its values are gone, before this function ends.
        let input = unsafe { self.input.fill(&mut self.runner, &stage.preprocess.normalization, items) };
        let filled = Instant::now();
        // SAFETY: as above.
        let values = input.and_then(|input| unsafe { self.runner.run_or_replay(&[input], &wanted) });
        let values = self.runner.wait().and(values)?;
        let computed = Instant::now();
        let found = self.decode(stage, items, &values);
        phases.before += filled - started;
        phases.network += computed - filled;
        phases.after += computed.elapsed();
        found
    }

    /// For the end of a batch.
    pub fn trim(&mut self) {
        self.input.trim();
        self.runner.trim();
    }

    fn decode(&mut self, stage: &Stage, items: &[Item], values: &[Value]) -> Result<Vec<Findings>> {
        for ((name, _), value) in self.outputs.iter().zip(values) {
            let shape = value.shape();
            ensure!(
                shape.first() == Some(&items.len()),
                "the network's output '{name}' is {shape:?} for a batch of {}",
                items.len()
            );
        }
        let copies = self.download(stage, items, values)?;
        let outputs = |(row, copies)| self.outputs_of(row, values, copies);
        let outputs: Vec<_> =
            copies.iter().map(Vec::as_slice).enumerate().map(outputs).collect::<Result<_>>()?;
        let decode = |(item, outputs): (&Item, Vec<Output>)| {
            let mut found = Findings { size: item.view.picture, ..Findings::default() };
            stage.task.decode(&outputs, &item.view, &mut found).map(|()| found)
        };
        parallel::map(items.iter().zip(outputs), decode).into_iter().collect()
    }

    /// One item's outputs: where they lie on the host, or else those that `copies` has.
    fn outputs_of<'a>(
        &'a self,
        row: usize,
        values: &'a [Value],
        copies: &'a [HostTensor],
    ) -> Result<Vec<Output<'a>>> {
        let output = |(index, ((name, _), value)): (usize, (&'a (String, _), &'a Value))| {
            let (dtype, shape) = (value.dtype(), value.shape());
            match value.host_bytes() {
                Some(bytes) => Some(Output { name, dtype, shape, bytes }.entry(row)),
                None => {
                    Some(Ok(Output { name, dtype, shape: &shape[1..], bytes: copies.get(index)?.bytes() }))
                }
            }
        };
        self.outputs.iter().zip(values).enumerate().filter_map(output).collect()
    }

    /// For each item, as much of each output as its task will read. None is needed on the CPU.
    fn download(&mut self, stage: &Stage, items: &[Item], values: &[Value]) -> Result<Vec<Vec<HostTensor>>> {
        let mut copies = vec![Vec::new(); items.len()];
        if self.runner.place() == Place::Host {
            return Ok(copies);
        }
        let whole = stage.task.outputs().iter().take_while(|&&name| name != MASKS).count();
        for stretch in [&values[..whole], &values[whole..]].into_iter().filter(|values| !values.is_empty()) {
            let mut queue = || {
                for (row, (item, copies)) in items.iter().zip(&mut copies).enumerate() {
                    let masks = (copies.len() == whole)
                        .then(|| stage.task.needed_masks(&self.outputs_of(row, values, copies)?, &item.view));
                    let entries = masks.transpose()?.unwrap_or(usize::MAX);
                    for value in stretch {
                        let mut shape = value.shape()[1..].to_vec();
                        shape.iter_mut().take(1).for_each(|size| *size = entries.min(*size));
                        let bytes =
                            copies.push_mut(HostTensor::try_filled(value.dtype(), &shape, 0)?).bytes_mut();
                        let to = Region { address: bytes.as_mut_ptr(), len: bytes.len(), place: Place::Host };
                        let from = value.region().part(row * value.region().len / items.len(), to.len);
                        // SAFETY: both outlive the wait below, and the copy is not read before it.
                        unsafe { self.runner.copier().copy(to, from) }?;
                    }
                }
                Ok::<_, Error>(())
            };
            queue().and(self.runner.wait())?;
        }
        Ok(copies)
    }
}
