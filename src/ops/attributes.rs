//! A node's attributes, read the same way from ONNX Runtime, from a file and from a test.

use crate::tensor::HostTensor;
use crate::{Error, Result, bail, ensure};

/// An attribute that keeps one of our nodes from using TF32. Our ops otherwise ask their stream, which the
/// TensorRT provider makes with the CUDA provider's default settings instead of the session's.
pub const NO_TF32: &str = "rustops_no_tf32";

/// A scalar is a list of one, and a tensor is a flat list, because exporters use all three for one attribute.
#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Text(String),
}

impl From<HostTensor> for Attribute {
    fn from(tensor: HostTensor) -> Self {
        Self::Floats(tensor.to_f64().into_iter().map(|value| value as f32).collect())
    }
}

/// Looks attributes up by name.
pub struct Attributes<'a>(pub &'a dyn Fn(&str) -> Option<Attribute>);

impl Attributes<'_> {
    /// Whole numbers, which some exporters write as floats.
    pub fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        match self.0(name) {
            None => Ok(None),
            Some(Attribute::Ints(values)) => Ok(Some(values)),
            Some(Attribute::Floats(values)) if values.iter().all(|value| value.fract() == 0.0) => {
                Ok(Some(values.iter().map(|&value| value as i64).collect()))
            }
            Some(other) => bail!("attribute '{name}' must hold integers, not {other:?}"),
        }
    }

    pub fn floats(&self, name: &str) -> Result<Option<Vec<f32>>> {
        match self.0(name) {
            None => Ok(None),
            Some(Attribute::Floats(values)) => Ok(Some(values)),
            Some(Attribute::Ints(values)) => Ok(Some(values.iter().map(|&value| value as f32).collect())),
            Some(other) => bail!("attribute '{name}' must hold numbers, not {other:?}"),
        }
    }

    /// Here and below, an attribute with no default is required.
    pub fn int(&self, name: &str, default: Option<i64>) -> Result<i64> {
        single(name, self.ints(name)?, default)
    }

    pub fn float(&self, name: &str, default: Option<f32>) -> Result<f32> {
        single(name, self.floats(name)?, default)
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name, Some(default.into()))? != 0)
    }

    pub fn text(&self, name: &str, default: Option<&str>) -> Result<String> {
        match self.0(name) {
            Some(Attribute::Text(text)) => Ok(text),
            Some(other) => bail!("attribute '{name}' must be a string, not {other:?}"),
            None => default.map(str::to_owned).ok_or_else(|| missing(name)),
        }
    }

    /// A count from `least` up to what 32 bits hold.
    pub fn size(&self, name: &str, least: usize, default: Option<usize>) -> Result<usize> {
        to_size(name, self.int(name, default.map(|size| size as i64))?, least)
    }

    /// A list of counts, each as in [`size`](Self::size).
    pub fn sizes(&self, name: &str, least: usize) -> Result<Option<Vec<usize>>> {
        let convert =
            |values: Vec<i64>| values.into_iter().map(|value| to_size(name, value, least)).collect();
        self.ints(name)?.map(convert).transpose()
    }
}

fn to_size(name: &str, value: i64, least: usize) -> Result<usize> {
    ensure!(
        (least as i64..=i32::MAX.into()).contains(&value),
        "attribute '{name}' must be from {least} to {}, not {value}",
        i32::MAX
    );
    Ok(value as usize)
}

fn single<T: Copy>(name: &str, values: Option<Vec<T>>, default: Option<T>) -> Result<T> {
    match values.as_deref() {
        None => default.ok_or_else(|| missing(name)),
        Some(&[value]) => Ok(value),
        Some(values) => bail!("attribute '{name}' must hold one value, not {}", values.len()),
    }
}

fn missing(name: &str) -> Error {
    Error::invalid(format!("attribute '{name}' is missing"))
}
