//! Tensors and value descriptions, to and from their ONNX form.

use std::borrow::Cow;
use std::sync::Arc;

use bytemuck::cast_slice;

use super::Extent;
use super::onnx::{Dimension, Shape, Tensor, TensorType, ValueInfo, ValueType};
use crate::graph::{Attribute, Declared};
use crate::tensor::{DType, HostTensor, element_count};

/// A tensor that lies in the graph. Copies share its elements, which are read only when they are asked for.
#[derive(Clone, Debug, PartialEq)]
pub struct Constant(Arc<Tensor>);

impl Constant {
    pub fn dtype(&self) -> Option<DType> {
        DType::from_onnx(self.0.data_type())
    }

    pub fn dims(&self) -> &[i64] {
        &self.0.dims
    }

    /// Its elements, or `usize::MAX` for a shape that makes no sense.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        count_elements(self.dims()).unwrap_or(usize::MAX)
    }

    /// Its shape, if it has so many axes and [`to_host`](Self::to_host) would succeed.
    pub fn shape<const RANK: usize>(&self) -> Option<[usize; RANK]> {
        shape_of(&self.0).filter(|_| is_whole(&self.0))?.try_into().ok()
    }

    pub fn to_host(&self) -> Option<HostTensor> {
        to_host(&self.0)
    }

    pub(super) fn to_proto(&self) -> Tensor {
        (*self.0).clone()
    }
}

impl From<Tensor> for Constant {
    fn from(tensor: Tensor) -> Self {
        Self(tensor.into())
    }
}

impl From<&HostTensor> for Constant {
    fn from(tensor: &HostTensor) -> Self {
        from_host("", tensor).into()
    }
}

impl From<&HostTensor> for Attribute {
    fn from(tensor: &HostTensor) -> Self {
        Self::Tensor(tensor.into())
    }
}

impl Declared {
    pub(super) fn to_info(&self, name: &str) -> ValueInfo {
        let untyped = || ValueInfo { name: Some(name.to_owned()), ..ValueInfo::default() };
        self.dtype.map_or_else(untyped, |dtype| ValueInfo::of(name, dtype, self.dims.as_deref()))
    }
}

fn shape_of(tensor: &Tensor) -> Option<Vec<usize>> {
    tensor.dims.iter().map(|&size| usize::try_from(size).ok()).collect()
}

/// `None` if a size is negative, or if those that are not 0 make a tensor too large to count its bytes.
pub fn count_elements(dims: &[i64]) -> Option<usize> {
    let sizes: Option<Vec<_>> =
        dims.iter().filter(|&&size| size != 0).map(|&size| size.try_into().ok()).collect();
    element_count(&sizes?).ok().map(|count| if dims.contains(&0) { 0 } else { count })
}

/// The bytes that a tensor of plain numbers must hold.
pub fn byte_len(tensor: &Tensor) -> Option<usize> {
    let dtype = DType::from_onnx(tensor.data_type()).filter(|&dtype| dtype != DType::String)?;
    Some(count_elements(&tensor.dims)? * dtype.size())
}

/// The elements that a tensor does hold.
pub fn stored_len(tensor: &Tensor, dtype: DType) -> usize {
    match dtype {
        DType::String => tensor.string_data.len(),
        _ if tensor.has_raw_data() => tensor.raw_data().len() / dtype.size(),
        DType::F32 => tensor.float_data.len(),
        DType::F64 => tensor.double_data.len(),
        DType::I64 => tensor.int64_data.len(),
        DType::U32 | DType::U64 => tensor.uint64_data.len(),
        _ => tensor.int32_data.len(),
    }
}

/// Whether a tensor of plain numbers holds just what its shape says.
fn is_whole(tensor: &Tensor) -> bool {
    let Some((dtype, len)) = DType::from_onnx(tensor.data_type()).zip(byte_len(tensor)) else { return false };
    len == if tensor.has_raw_data() {
        tensor.raw_data().len()
    } else {
        stored_len(tensor, dtype) * dtype.size()
    }
}

/// `None` for a tensor that is external, malformed, or not of plain numbers.
pub fn to_host(tensor: &Tensor) -> Option<HostTensor> {
    let dtype = DType::from_onnx(tensor.data_type()).filter(|_| is_whole(tensor))?;
    let narrow =
        |words: &[u8], size| words.chunks(size).flat_map(|word| &word[..dtype.size()]).copied().collect();
    let bytes = match dtype {
        _ if tensor.has_raw_data() => Cow::Borrowed(tensor.raw_data()),
        DType::F32 => Cow::Borrowed(cast_slice(&tensor.float_data)),
        DType::F64 => Cow::Borrowed(cast_slice(&tensor.double_data)),
        DType::I64 => Cow::Borrowed(cast_slice(&tensor.int64_data)),
        // Every other type is kept in the low bytes of a wider one.
        DType::U32 | DType::U64 => narrow(cast_slice(&tensor.uint64_data), 8),
        _ => narrow(cast_slice(&tensor.int32_data), 4),
    };
    Some(HostTensor::from_bytes(dtype, &shape_of(tensor)?, &bytes))
}

pub fn from_host(name: &str, tensor: &HostTensor) -> Tensor {
    Tensor {
        name: Some(name.to_owned()),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: Some(tensor.dtype() as i32),
        raw_data: Some(tensor.bytes().to_vec().into()),
        ..Tensor::default()
    }
}

impl ValueInfo {
    pub fn of(name: &str, dtype: DType, dims: Option<&[Extent]>) -> Self {
        let dimension = |extent: &Extent| match extent {
            Extent::Fixed(size) => Dimension { dim_value: Some(*size as i64), ..Dimension::default() },
            Extent::Named(name) => Dimension { dim_param: Some(name.clone()), ..Dimension::default() },
            Extent::Unknown => Dimension::default(),
        };
        let shape = dims.map(|dims| Shape { dim: dims.iter().map(dimension).collect(), ..Shape::default() });
        let tensor =
            TensorType { elem_type: Some(dtype as i32), shape: shape.into(), ..TensorType::default() };
        let value_type = ValueType { tensor_type: Some(tensor).into(), ..ValueType::default() };
        Self { name: Some(name.to_owned()), value_type: Some(value_type).into(), ..Self::default() }
    }

    pub fn dtype(&self) -> Option<DType> {
        DType::from_onnx(self.value_type.tensor_type.elem_type())
    }

    /// `None` if the rank is unknown.
    pub fn dims(&self) -> Option<Vec<Extent>> {
        let extent = |dim: &Dimension| match dim.dim_value.map(usize::try_from) {
            Some(Ok(size)) => Extent::Fixed(size),
            _ if dim.dim_param().is_empty() => Extent::Unknown,
            _ => Extent::Named(dim.dim_param().to_owned()),
        };
        Some(self.value_type.tensor_type.shape.as_ref()?.dim.iter().map(extent).collect())
    }
}
