//! Tensors and value descriptions, to and from their ONNX form.

use super::Extent;
use super::onnx::{Dimension, Shape, Tensor, TensorType, ValueInfo, ValueType};
use crate::tensor::{DType, HostTensor, element_count};

pub fn shape_of(tensor: &Tensor) -> Option<Vec<usize>> {
    tensor.dims.iter().map(|&size| usize::try_from(size).ok()).collect()
}

/// `None` for a tensor that is external, malformed, or of a type that no pass reads.
pub fn to_host(tensor: &Tensor) -> Option<HostTensor> {
    let (dtype, shape) = (DType::from_onnx(tensor.data_type())?, shape_of(tensor)?);
    let narrowed: Vec<u8>;
    let bytes = match dtype {
        DType::String => return None,
        _ if tensor.has_raw_data() => tensor.raw_data(),
        DType::F32 => bytemuck::cast_slice(&tensor.float_data),
        DType::I64 => bytemuck::cast_slice(&tensor.int64_data),
        DType::F64 | DType::U32 | DType::U64 => return None,
        // Every smaller type is kept in the low bytes of an int32.
        _ => {
            narrowed = tensor
                .int32_data
                .iter()
                .flat_map(|n| n.to_le_bytes().into_iter().take(dtype.size()))
                .collect();
            &narrowed
        }
    };
    (bytes.len() == element_count(&shape).ok()? * dtype.size())
        .then(|| HostTensor::from_bytes(dtype, &shape, bytes))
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
