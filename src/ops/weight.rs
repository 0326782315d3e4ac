//! A layer's weight, which is packed for the CPU at the earliest moment that it is known.

use super::{Attributes, Call, Constants, Device, Dim, Shapes, Tensor};
use crate::cpu::Cpu;
use crate::cpu::floats::Floats;
use crate::cpu::matmul::Precision;
use crate::cpu::simd::MAX_LANES;
use crate::tensor::{DType, HostTensor};
use crate::{Result, ensure};

/// The packed form of a weight of some shape.
pub trait Pack {
    fn packed_len(&self, cpu: &Cpu) -> usize;

    fn pack(&self, cpu: &Cpu, weight: &[f32], packed: &mut [f32]) -> Result<()>;
}

pub fn precision(attributes: &Attributes) -> Result<Precision> {
    attributes.text("precision", Some("exact"))?.parse()
}

pub struct Weight {
    pub input: usize,
    /// The attribute `weight_shape`. With it, the graph holds the packed form in the weight's place, and
    /// nothing is kept twice.
    plain_shape: Option<Vec<usize>>,
    /// Otherwise the packed form of a constant, and where in the tensor it starts on a cache line.
    kept: Option<(HostTensor, usize)>,
}

impl Weight {
    pub fn plain(input: usize) -> Self {
        Self { input, plain_shape: None, kept: None }
    }

    pub fn parse(attributes: &Attributes, input: usize) -> Result<Self> {
        let plain_shape = attributes.sizes("weight_shape", 1)?;
        let count = plain_shape.as_deref().map_or(Ok(0), crate::tensor::element_count)?;
        ensure!(
            count <= super::MAX_ELEMENTS,
            "attribute 'weight_shape' is over the limit of a tensor's size"
        );
        Ok(Self { plain_shape, ..Self::plain(input) })
    }

    pub fn dim(&self, inputs: &Shapes, axis: usize) -> Dim {
        match &self.plain_shape {
            Some(shape) => shape.get(axis).map_or(Dim::Unknown, |&size| Dim::Fixed(size)),
            None => inputs.dim(self.input, axis),
        }
    }

    pub fn shape<'a, Device>(&'a self, call: &'a Call<Device>) -> Result<&'a [usize]> {
        Ok(self.plain_shape.as_deref().unwrap_or(call.input(self.input)?.shape()))
    }

    /// `packer` checks the plain shape.
    pub fn prepared<P: Pack>(
        &self,
        constants: &mut Constants,
        packer: impl Fn(&[usize]) -> Result<P>,
    ) -> Result<Self> {
        let same = Self { plain_shape: self.plain_shape.clone(), ..Self::plain(self.input) };
        let Device::Cpu(cpu) = constants.device else { return Ok(same) };
        let pack = |weight: &Tensor, spare: usize| {
            let packer = packer(weight.shape())?;
            let len = packer.packed_len(&cpu);
            let mut packed = HostTensor::try_filled(DType::F32, &[len + spare], 0)?;
            let values = packed.values_mut::<f32>();
            let start = values.as_ptr().align_offset(size_of::<[f32; MAX_LANES]>()).min(spare);
            let plain = weight.floats(&cpu).map_err(|error| error.within("weight"))?;
            packer.pack(&cpu, &plain, &mut values[start..][..len]).map(|()| (packed, start))
        };
        let Some(shape) = &self.plain_shape else {
            let kept = constants.get(self.input).map(|weight| pack(weight, MAX_LANES));
            return Ok(Self { kept: kept.transpose()?, ..same });
        };
        constants.replace(self.input, |weight| {
            ensure!(weight.shape() == shape, "weight {:?} is not of the shape {shape:?}", weight.shape());
            Ok(pack(&weight.into(), 0)?.0)
        })?;
        Ok(same)
    }

    /// `packer` is the one for [`shape`](Self::shape).
    pub fn packed<'a>(&'a self, call: &Call<'a, Cpu<'a>>, packer: &impl Pack) -> Result<Floats<'a>> {
        let (cpu, len) = (&call.device, packer.packed_len(&call.device));
        match (&self.kept, &self.plain_shape) {
            (Some((kept, start)), _) => Ok(Floats::Borrowed(&kept.values()[*start..][..len])),
            (None, Some(_)) => {
                let fits = call.input(self.input)?.shape() == [len];
                ensure!(fits, "{} was not packed for this layer", call.describe(self.input));
                call.floats(self.input)
            }
            (None, None) => {
                let mut packed = cpu.scratch(&[len])?;
                packer.pack(cpu, &call.floats(self.input)?, &mut packed)?;
                Ok(Floats::Widened(packed))
            }
        }
    }
}
