//! A graph's inputs and outputs, as its file declares them.

use std::collections::HashSet;
use std::fmt;

use super::onnx::{Model, ValueInfo};
use crate::tensor::DType;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    Fixed(usize),
    Named(String),
    Unknown,
}

impl Extent {
    /// Such as `[batch, 3, ?, ?]`.
    pub fn text(dims: Option<&[Self]>) -> String {
        let join = |dims: &[Self]| dims.iter().map(Self::to_string).collect::<Vec<_>>().join(", ");
        dims.map_or("of unknown rank".to_owned(), |dims| format!("[{}]", join(dims)))
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Unknown => f.write_str("?"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Value {
    pub name: String,
    /// `None` for a sequence, a map, an optional, or an element type that Triton lacks.
    pub dtype: Option<DType>,
    /// `None` if the rank is unknown.
    pub dims: Option<Vec<Extent>>,
    /// An input that has an initializer to fall back on.
    pub optional: bool,
}

impl Value {
    pub fn tensor_type(&self) -> Result<DType> {
        self.dtype.ok_or_else(|| {
            Error::invalid(format!("'{}' is not a tensor of a type that Triton has", self.name))
        })
    }

    pub fn shape_text(&self) -> String {
        Extent::text(self.dims.as_deref())
    }
}

#[derive(Clone, Debug)]
pub struct Signature {
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
}

impl Signature {
    pub fn of(model: &Model) -> Self {
        let initializers: HashSet<_> = model.graph.initializer.iter().map(|tensor| tensor.name()).collect();
        let value = |info: &ValueInfo, optional| Value {
            name: info.name().to_owned(),
            dtype: info.dtype(),
            dims: info.dims(),
            optional,
        };
        Self {
            inputs: model
                .graph
                .input
                .iter()
                .map(|info| value(info, initializers.contains(info.name())))
                .collect(),
            outputs: model.graph.output.iter().map(|info| value(info, false)).collect(),
        }
    }

    pub fn required_inputs(&self) -> impl Iterator<Item = &Value> {
        self.inputs.iter().filter(|input| !input.optional)
    }

    /// Why it is not safe to stack different clients' requests along axis 0, if it is not.
    pub fn batching_obstacle(&self) -> Option<String> {
        let Some(first) = self.required_inputs().next() else { return Some("it has no input".to_owned()) };
        let axis = |value: &Value| value.dims.as_ref()?.first().cloned();
        self.required_inputs().chain(&self.outputs).find_map(|value| {
            let shown = format!("'{}' {}", value.name, value.shape_text());
            match axis(value) {
                named @ Some(Extent::Named(_)) if named == axis(first) => None,
                Some(Extent::Named(_)) => Some(format!(
                    "{shown} and '{}' {} begin with different axes",
                    first.name,
                    first.shape_text()
                )),
                _ => Some(format!("{shown} does not begin with a named, dynamic axis")),
            }
        })
    }
}
