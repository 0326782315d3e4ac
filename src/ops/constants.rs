//! A node's constant inputs, as [`Op::prepare`] sees them, and the three moments at which it is called.

use std::sync::OnceLock;

use parking_lot::Mutex;

use super::{Attributes, Declaration, Op, Tensor};
use crate::Result;
use crate::cpu::{Cpu, SerialHost};
use crate::cuda::Gpu;
use crate::tensor::{DType, HostTensor};

/// The device that a node will run on.
#[derive(Clone, Copy)]
pub enum Device<'a> {
    Cpu(Cpu<'a>),
    /// `main` is the type that the node computes in. Runs may come on other streams than that of `gpu`, so an
    /// op that queues work there waits for it.
    Cuda {
        gpu: &'a Gpu<'a>,
        main: DType,
    },
}

pub struct Constants<'a> {
    pub device: Device<'a>,
    /// By input, while a kernel is being made.
    loaded: &'a [Option<Tensor<'a>>],
    /// By input, while a graph is being rewritten.
    replaceable: &'a [Option<&'a HostTensor>],
    replacements: Vec<(usize, HostTensor)>,
}

impl<'a> Constants<'a> {
    /// For a kernel that is being made. `loaded` has the inputs that are the same in every run.
    pub fn new(device: Device<'a>, loaded: &'a [Option<Tensor<'a>>]) -> Self {
        Self { device, loaded, replaceable: &[], replacements: Vec::new() }
    }

    /// The inputs that every run will be given, in the device's memory. The op keeps what it makes of them.
    pub fn loaded(&self) -> &'a [Option<Tensor<'a>>] {
        self.loaded
    }

    pub fn get(&self, input: usize) -> Option<&'a Tensor<'a>> {
        self.loaded.get(input)?.as_ref()
    }

    /// Has the graph hold what `convert` gives in place of a constant, so that the original is not kept too.
    ///
    /// This acts only while a graph is being rewritten, and so suits the ops that only rewriting writes.
    pub fn replace(
        &mut self,
        input: usize,
        convert: impl FnOnce(&HostTensor) -> Result<HostTensor>,
    ) -> Result<()> {
        if let Some(Some(original)) = self.replaceable.get(input) {
            self.replacements.push((input, convert(original)?));
        }
        Ok(())
    }
}

impl Declaration {
    /// What a node for the CPU must be given in place of its `constants`, each with the number of its input.
    pub fn packed_constants(
        &self,
        attributes: &Attributes,
        constants: &[Option<&HostTensor>],
    ) -> Result<Vec<(usize, HostTensor)>> {
        let device = Device::Cpu(Cpu::new(&SerialHost));
        let mut constants = Constants { replaceable: constants, ..Constants::new(device, &[]) };
        (self.build)(attributes)?.prepare(&mut constants)?;
        Ok(constants.replacements)
    }
}

/// A node's op, which is prepared once: for the CPU at once, and for a GPU when the first run brings a stream.
pub(crate) struct PreparedOp {
    ready: OnceLock<Box<dyn Op>>,
    waiting: Mutex<Option<Box<dyn Op>>>,
    is_constant: Vec<bool>,
}

impl PreparedOp {
    pub fn for_cpu(mut op: Box<dyn Op>, constants: &[Option<Tensor>]) -> Result<Self> {
        op.prepare(&mut Constants::new(Device::Cpu(Cpu::new(&SerialHost)), constants))?;
        Ok(Self { ready: op.into(), waiting: Mutex::new(None), is_constant: Vec::new() })
    }

    pub fn for_cuda(op: Box<dyn Op>, constants: &[Option<Tensor>]) -> Self {
        let is_constant = constants.iter().map(Option::is_some).collect();
        Self { ready: OnceLock::new(), waiting: Mutex::new(Some(op)), is_constant }
    }

    pub fn on_cpu(&self) -> &dyn Op {
        &**self.ready.get().expect("an op for the CPU is prepared when it is made")
    }

    pub fn on_cuda(&self, gpu: &Gpu, main: DType, inputs: &[Option<Tensor>]) -> Result<&dyn Op> {
        if self.ready.get().is_none() {
            let mut waiting = self.waiting.lock();
            if let Some(op) = &mut *waiting {
                let constant = |(input, &is): (&Option<_>, &bool)| input.clone().filter(|_| is);
                let constants: Vec<_> = inputs.iter().zip(&self.is_constant).map(constant).collect();
                op.prepare(&mut Constants::new(Device::Cuda { gpu, main }, &constants))?;
                self.ready.get_or_init(|| waiting.take().expect("it was there above"));
            }
        }
        Ok(&**self.ready.wait())
    }
}
