//! A network's output for one picture, in host memory.

use std::borrow::Cow;

use bytemuck::{Pod, cast_slice};
use half::f16;

use crate::memory::host;
use crate::tensor::DType;
use crate::{Error, Result, bail, ensure};

#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a [usize],
    /// Aligned to the element. It may end after any entry of the first axis, if no more are needed.
    pub bytes: &'a [u8],
}

impl<'a> Output<'a> {
    /// Its sizes, if it has `N` axes. `layout` names them, for the error.
    pub fn sizes<const N: usize>(&self, layout: &str) -> Result<[usize; N]> {
        self.shape.try_into().map_err(|_| self.unfit(layout))
    }

    /// As [`sizes`](Self::sizes), for an output that cannot be empty.
    pub fn full_sizes<const N: usize>(&self, layout: &str) -> Result<[usize; N]> {
        if self.shape.contains(&0) { Err(self.unfit(layout)) } else { self.sizes(layout) }
    }

    pub fn unfit(&self, layout: &str) -> Error {
        let Self { name, shape, .. } = self;
        Error::invalid(format!(
            "the network's output '{name}' is {shape:?} for a picture, but must be {layout}"
        ))
    }

    /// One entry of the first axis.
    pub fn entry(&self, index: usize) -> Result<Self> {
        ensure!(
            self.shape.first() > Some(&index),
            "the network's output '{}' has no entry {index}",
            self.name
        );
        let shape = &self.shape[1..];
        let len = shape.iter().product::<usize>() * self.dtype.size();
        Ok(Self { shape, bytes: &self.bytes[index * len..][..len], ..*self })
    }

    /// Labels too, which are exact below 2^24.
    pub fn floats(&self) -> Result<Cow<'a, [f32]>> {
        fn convert<T: Pod>(bytes: &[u8], convert: impl Fn(T) -> f32) -> Result<Cow<'static, [f32]>> {
            let mut values = host::with_capacity(bytes.len() / size_of::<T>())?;
            values.extend(cast_slice(bytes).iter().copied().map(convert));
            Ok(values.into())
        }
        match self.dtype {
            _ if self.bytes.is_empty() => Ok(Cow::default()),
            DType::F32 => Ok(cast_slice(self.bytes).into()),
            DType::F16 => convert(self.bytes, f16::to_f32),
            DType::F64 => convert(self.bytes, |value: f64| value as f32),
            DType::I64 => convert(self.bytes, |value: i64| value as f32),
            DType::I32 => convert(self.bytes, |value: i32| value as f32),
            DType::U8 | DType::Bool => convert::<u8>(self.bytes, f32::from),
            dtype => bail!("the network's output '{}' cannot be {dtype}", self.name),
        }
    }
}
