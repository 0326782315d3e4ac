//! What an op tells the rest of the program about itself.

use super::standalone::Case;
use super::{Attributes, Call, Constants, Device, Dim, Shapes, Tensor};
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::tensor::DType;
use crate::{Error, Result, ensure};

pub const FLOATS: &[DType] = &[DType::F32, DType::F16];

/// An op's names and signature. It is the only description: registration, rewriting and the docs all read it.
pub struct Declaration {
    pub name: &'static str,
    /// The domains that it is registered in. `""` is ONNX's default domain. `names.rs` has the other names
    /// and domains of our own ops.
    pub domains: &'static [&'static str],
    /// Whether the name alone identifies it, as it does for TensorRT. Then rewriting accepts any domain.
    pub any_domain: bool,
    /// For a type that many ops share, such as `Plugin`: the text attribute that tells them apart, and its
    /// values for this one.
    pub selector: Option<(&'static str, &'static [&'static str])>,
    /// What [`PortType::Main`] may be.
    pub types: &'static [DType],
    pub inputs: &'static [Port],
    pub outputs: &'static [Port],
    /// Reads and checks a node's attributes.
    pub build: fn(&Attributes) -> Result<Box<dyn Op>>,
    /// A small f32 case for the self-check. An op has one exactly if it has [`Op::run_cuda`].
    pub cuda_example: Option<fn(&mut fastrand::Rng) -> Case>,
    /// Inputs that stay in host memory when the op runs on a GPU, such as a count that sizes an output.
    pub host_inputs: &'static [usize],
    pub output_sizes: OutputSizes,
}

/// What decides the sizes of an op's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputSizes {
    /// The attributes and the inputs' shapes.
    FromShapes,
    /// Also the values of these host inputs.
    FromInputs(&'static [usize]),
    /// The result of the work, such as the number of boxes kept. On a GPU the op waits to learn it.
    FromData,
}

impl Declaration {
    /// Defaults for an OpenMMLab op on floats, to fill in with `..`.
    pub const fn new(name: &'static str, build: fn(&Attributes) -> Result<Box<dyn Op>>) -> Self {
        let domains = &["mmdeploy", "mmcv"];
        Self {
            name,
            domains,
            any_domain: true,
            selector: None,
            types: FLOATS,
            inputs: &[],
            outputs: &[],
            build,
            cuda_example: None,
            host_inputs: &[],
            output_sizes: OutputSizes::FromShapes,
        }
    }

    /// The same for an op that no exporter writes.
    pub const fn private(name: &'static str, build: fn(&Attributes) -> Result<Box<dyn Op>>) -> Self {
        Self { domains: &[], any_domain: false, ..Self::new(name, build) }
    }

    /// Refuses a node that has this op's type, but whose [`selector`](Self::selector) names another op.
    pub fn check_selector(&self, attributes: &Attributes) -> Result<()> {
        let Some((attribute, values)) = self.selector else { return Ok(()) };
        let value = attributes.text(attribute, None)?;
        ensure!(
            values.contains(&value.as_str()),
            "attribute '{attribute}' must be one of {values:?}, not {value:?}"
        );
        Ok(())
    }

    pub fn has_cuda(&self) -> bool {
        self.cuda_example.is_some()
    }

    /// The input whose element type picks the op's variant.
    pub fn main_input(&self) -> Option<usize> {
        self.inputs.iter().position(|port| port.dtype == PortType::Main)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortType {
    /// One of the declaration's `types`, the same on every such port.
    Main,
    /// An input that the kernel converts itself, such as f32 boxes beside f16 features, or int32 indices.
    Any,
    Fixed(DType),
}

/// An input or an output.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub name: &'static str,
    pub dtype: PortType,
    pub optional: bool,
}

impl Port {
    pub const fn main(name: &'static str) -> Self {
        Self { name, dtype: PortType::Main, optional: false }
    }

    pub const fn any(name: &'static str) -> Self {
        Self { dtype: PortType::Any, ..Self::main(name) }
    }

    pub const fn fixed(name: &'static str, dtype: DType) -> Self {
        Self { dtype: PortType::Fixed(dtype), ..Self::main(name) }
    }

    pub const fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// The element type in the variant for `main`, unless it can be any.
    pub fn dtype_for(&self, main: DType) -> Option<DType> {
        match self.dtype {
            PortType::Main => Some(main),
            PortType::Any => None,
            PortType::Fixed(dtype) => Some(dtype),
        }
    }
}

/// One node, with its attributes read. Several threads may run it at once.
pub trait Op: Send + Sync {
    /// Each output's shape, as far as `inputs` tell it, or `None` for an unknown rank.
    ///
    /// This serves both shape inference and allocation. It checks nothing: the inputs may be partly unknown,
    /// or wrong. A size that depends on the data is [`Dim::Unknown`].
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>>;

    /// The inputs whose first axis may be a batch: each row of each output then follows from the same row of these
    /// alone, and has a shape that the data cannot change. Without them, requests are never stacked.
    fn batched_inputs(&self, _inputs: &Shapes) -> &'static [usize] {
        &[]
    }

    /// An input that takes the place of the batched ones in that promise: each of its rows begins with the number of
    /// the only row of theirs that it reads, as a RoI does.
    fn addressing_input(&self) -> Option<usize> {
        None
    }

    /// Does once, before any run, the work that depends only on constant inputs, such as packing weights.
    fn prepare(&mut self, constants: &mut Constants) -> Result<()> {
        match constants.device {
            Device::Cpu(cpu) => self.prepare_cpu(&cpu, constants.loaded()),
            Device::Cuda { .. } => Ok(()),
        }
    }

    /// Shorthand for a [`prepare`](Self::prepare) that has work only on the CPU. Nothing else calls it.
    fn prepare_cpu(&mut self, _cpu: &Cpu, _constants: &[Option<Tensor>]) -> Result<()> {
        Ok(())
    }

    /// Checks the inputs, and writes every element of every output.
    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()>;

    /// Checks the inputs, and queues work that writes every element of every output.
    fn run_cuda(&self, _call: &Call<Gpu>) -> Result<()> {
        Err(Error::internal("the op has no CUDA kernel"))
    }
}
