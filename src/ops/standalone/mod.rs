//! Runs one node on tensors of our own, with no ONNX Runtime.

mod cuda;

use std::cell::RefCell;

pub use cuda::Uploaded;

use super::{Attribute, Attributes, Call, Constants, Declaration, Device, Op, Outputs, Tensor};
use crate::Result;
use crate::cpu::Cpu;
use crate::tensor::{DType, HostTensor};

/// A node's attributes, with inputs for it.
#[derive(Clone, Debug, Default)]
pub struct Case {
    pub attributes: Vec<(&'static str, Attribute)>,
    pub inputs: Vec<Option<HostTensor>>,
}

impl Case {
    pub fn int(self, name: &'static str, value: i64) -> Self {
        self.ints(name, &[value])
    }

    pub fn ints(self, name: &'static str, values: &[i64]) -> Self {
        self.attribute(name, Attribute::Ints(values.to_vec()))
    }

    pub fn float(self, name: &'static str, value: f32) -> Self {
        self.attribute(name, Attribute::Floats(vec![value]))
    }

    pub fn text(self, name: &'static str, value: &str) -> Self {
        self.attribute(name, Attribute::Text(value.to_owned()))
    }

    /// Sets an attribute, replacing any of that name.
    pub fn attribute(mut self, name: &'static str, value: Attribute) -> Self {
        self.attributes.retain(|(other, _)| *other != name);
        self.attributes.push((name, value));
        self
    }

    pub fn input(mut self, tensor: impl Into<Option<HostTensor>>) -> Self {
        self.inputs.push(tensor.into());
        self
    }

    /// The same case with its f32 inputs rounded to f16.
    pub fn to_half(&self) -> Self {
        let inputs = self.inputs.iter().map(|input| input.as_ref().map(HostTensor::to_half)).collect();
        Self { attributes: self.attributes.clone(), inputs }
    }

    pub fn build(&self, declaration: &Declaration) -> Result<Box<dyn Op>> {
        (declaration.build)(&Attributes(&|name| self.find(name)))
    }

    fn find(&self, attribute: &str) -> Option<Attribute> {
        self.attributes.iter().find(|(name, _)| *name == attribute).map(|(_, value)| value.clone())
    }

    /// The same case with its inputs as a rewritten graph would hold them, were all of them constants.
    pub fn packed(mut self, declaration: &Declaration) -> Result<Self> {
        let constants: Vec<_> = self.inputs.iter().map(Option::as_ref).collect();
        for (input, packed) in
            declaration.packed_constants(&Attributes(&|name| self.find(name)), &constants)?
        {
            self.inputs[input] = Some(packed);
        }
        Ok(self)
    }

    /// Prepares `op`, which was built from this case, as if every input were a constant.
    pub fn prepare_cpu(&self, op: &mut dyn Op, cpu: Cpu) -> Result<()> {
        op.prepare(&mut Constants::new(Device::Cpu(cpu), &self.tensors()))
    }

    pub fn tensors(&self) -> Vec<Option<Tensor<'_>>> {
        self.inputs.iter().map(|input| input.as_ref().map(Tensor::from)).collect()
    }

    /// Runs `op`, which was built from this case, and returns the outputs that it wrote.
    pub fn run_cpu(&self, declaration: &Declaration, op: &dyn Op, cpu: Cpu) -> Result<Vec<HostTensor>> {
        let outputs = HostOutputs(RefCell::new(vec![None; declaration.outputs.len()]));
        op.run_cpu(&Call::new(cpu, declaration, op, self.tensors(), &outputs)?)?;
        Ok(outputs.0.into_inner().into_iter().flatten().collect())
    }
}

struct HostOutputs(RefCell<Vec<Option<HostTensor>>>);

// SAFETY: each tensor's heap memory stays where it is until the outputs are taken.
unsafe impl Outputs for HostOutputs {
    fn is_wanted(&self, _: usize) -> bool {
        true
    }

    fn allocate(&self, index: usize, dtype: DType, shape: &[usize]) -> Result<*mut u8> {
        // Neither 0 nor -1, which ops use as padding, so that an element left unwritten shows.
        let unwritten = HostTensor::try_filled(dtype, shape, 0x7f)?;
        Ok(self.0.borrow_mut()[index].insert(unwritten).bytes_mut().as_mut_ptr())
    }
}
