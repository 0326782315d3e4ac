//! Runs `model_warmup` while an instance loads.
//!
//! See [`WarmUpRequests`](crate::workarounds::triton::WarmUpRequests) for why that is not left to Triton.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io::Read;
use std::path::Path;

use super::config::{Config, Port, Sample, SampleInput};
use super::gather::gather;
use super::instance::TensorServer;
use super::job::Job;
use super::model::ModelState;
use super::scatter::Scatter;
use crate::memory::{Place, Region, host};
use crate::tensor::{DType, element_count};
use crate::triton::{Input, type_name};
use crate::{Error, Result, ensure};

/// Triton sends a request for each row.
const MOST_ROWS: u32 = 1 << 16;

/// The number of batches that Triton sends an instance before any client's.
pub fn batch_count(config: &Config) -> u64 {
    config.model_warmup.iter().map(|sample| u64::from(sample.runs())).sum()
}

/// The shape and the bytes of one row of each of a sample's inputs, by name.
pub type Tensors<'a> = BTreeMap<&'a str, (Vec<usize>, Vec<u8>)>;

/// Has `run` do each sample, as many times as it asks for.
pub(super) fn for_each_sample(
    model: &ModelState,
    mut run: impl FnMut(&Sample, &Tensors) -> Result<()>,
) -> Result<()> {
    let (config, folder) = (&model.config, model.version_folder.with_file_name("warmup"));
    let mut run_sample = |sample: &Sample| {
        ensure!(sample.batch_size <= MOST_ROWS, "batch_size is over the limit of {MOST_ROWS}");
        let mut tensors = Tensors::new();
        for (name, input) in &sample.inputs {
            let read = tensor(config, name, input, &folder);
            tensors.insert(name, read.map_err(|error| error.within(format!("input '{name}'")))?);
        }
        run(sample, &tensors)
    };
    config.model_warmup.iter().filter(|sample| sample.runs() > 0).try_for_each(|sample| {
        run_sample(sample)
            .map_err(|error| error.within(format!("failed to run warmup sample '{}'", sample.name)))
    })
}

/// As a request would bring it. It points into `tensors`.
pub(super) fn find_input(tensors: &Tensors, name: &CStr) -> Option<Input> {
    let (shape, bytes) = tensors.get(name.to_str().ok()?)?;
    Some(Input { shape: shape.clone(), pieces: vec![Region::of(bytes)] })
}

impl TensorServer {
    pub(super) fn run_sample(&mut self, config: &Config, sample: &Sample, tensors: &Tensors) -> Result<()> {
        let find = |name: &CStr| Ok(find_input(tensors, name));
        let rows = if config.is_batched() && self.stacks { sample.batch_size } else { 1 };
        // SAFETY: the tensors outlive the jobs.
        let mut jobs: Vec<_> =
            (0..rows).map(|_| unsafe { Job::sample(&self.contract, find) }).collect::<Result<_>>()?;
        let (watcher, limit) = (self.watcher.clone(), self.time_limit);
        // SAFETY: no request is watched.
        (0..sample.runs()).try_for_each(|_| unsafe {
            watcher.watch(self.runner.stopper(), Vec::new(), limit, || self.run_unanswered(&mut jobs))
        })
    }

    fn run_unanswered(&mut self, jobs: &mut [Job<()>]) -> Result<()> {
        let Self { contract, runner, .. } = self;
        let scatter = |(index, fetch)| Scatter { contract, fetch, index, preferred: Place::Host };
        let scatters: Vec<_> = contract.fetches.iter().enumerate().map(scatter).collect();
        let place = runner.place();
        let destinations: Vec<_> = scatters.iter().map(|scatter| scatter.destination(place, None)).collect();
        // SAFETY: the run is waited for, and its outputs are gone, before this function ends.
        let outputs = unsafe {
            gather(contract, runner, jobs).and_then(|inputs| runner.run_or_replay(&inputs, &destinations))
        };
        runner.wait()?;
        for (scatter, value) in scatters.iter().zip(outputs?) {
            scatter.shares(value.shape(), jobs)?;
        }
        jobs.iter_mut().find_map(|job| job.failure.take()).map_or(Ok(()), Err)
    }
}

/// The shape and the bytes of one row of a sample, as a request would bring them.
pub fn tensor(
    config: &Config,
    name: &str,
    input: &SampleInput,
    folder: &Path,
) -> Result<(Vec<usize>, Vec<u8>)> {
    let port = config.input.iter().find(|port| port.name == name);
    let shape = config.is_batched().then_some(1).into_iter().chain(graph_shape(input, port)?);
    Ok((shape.collect(), bytes(input, folder)?))
}

fn sizes(dims: &[i64]) -> Result<Vec<usize>> {
    let sizes: Result<_, _> = dims.iter().map(|&size| usize::try_from(size)).collect();
    sizes.map_err(|_| Error::invalid(format!("dims {dims:?} leave a size open")))
}

/// A `reshape` takes its open sizes, in order, from those that the port leaves open.
fn graph_shape(input: &SampleInput, port: Option<&Port>) -> Result<Vec<usize>> {
    let Some(port) = port.filter(|port| port.reshape.is_some()) else { return sizes(&input.dims.0) };
    let mut open = port.dims.0.iter().zip(&input.dims.0).filter(|(size, _)| **size == -1).map(|pair| *pair.1);
    let fill = |&size: &i64| if size == -1 { open.next().unwrap_or(size) } else { size };
    sizes(&port.graph_dims().iter().map(fill).collect::<Vec<_>>())
}

fn bytes(input: &SampleInput, folder: &Path) -> Result<Vec<u8>> {
    let dtype = DType::ALL.into_iter().find(|&dtype| type_name(dtype) == input.data_type);
    let dtype = dtype.ok_or_else(|| Error::invalid("it has no data_type"))?;
    let is_text = dtype == DType::String;
    // An empty string is four zeros.
    let size = if is_text { 4 } else { dtype.size() };
    let mut bytes = host::zeros(element_count(&sizes(&input.dims.0)?)? * size)?;
    if let Some(name) = &input.input_data_file {
        let path = folder.join(name);
        let read = match is_text {
            true => std::fs::read(&path).map(|whole| bytes = whole),
            false => std::fs::File::open(&path).and_then(|mut file| file.read_exact(&mut bytes)),
        };
        let wanted = bytes.len();
        read.map_err(|error| {
            Error::invalid(format!("cannot read {wanted} bytes from {}: {error}", path.display()))
        })?;
    } else if input.random_data.is_some() && !is_text {
        fastrand::Rng::with_seed(0).fill(&mut bytes);
    }
    Ok(bytes)
}
