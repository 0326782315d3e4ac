//! Safe, owning wrappers over Triton's backend API.

mod handles;
mod log;
mod model_share;
mod request;
mod sender;
mod status;

pub use handles::{Attributes, Backend, Instance, Model, Stateful};
pub use log::forward_logs;
pub use model_share::ModelShare;
pub use request::{Input, Request, State, Timing, Unwritten, now};
pub use sender::Sender;
pub use status::{Status, status_of};
pub use triton_sys as sys;

use crate::tensor::DType;

/// A type's name in a model configuration.
pub fn type_name(dtype: DType) -> &'static str {
    describe(dtype).0
}

fn type_code(dtype: DType) -> sys::TRITONSERVER_DataType {
    describe(dtype).1
}

fn describe(dtype: DType) -> (&'static str, sys::TRITONSERVER_DataType) {
    use sys::*;
    match dtype {
        DType::Bool => ("TYPE_BOOL", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_BOOL),
        DType::U8 => ("TYPE_UINT8", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_UINT8),
        DType::U16 => ("TYPE_UINT16", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_UINT16),
        DType::U32 => ("TYPE_UINT32", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_UINT32),
        DType::U64 => ("TYPE_UINT64", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_UINT64),
        DType::I8 => ("TYPE_INT8", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_INT8),
        DType::I16 => ("TYPE_INT16", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_INT16),
        DType::I32 => ("TYPE_INT32", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_INT32),
        DType::I64 => ("TYPE_INT64", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_INT64),
        DType::F16 => ("TYPE_FP16", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_FP16),
        DType::F32 => ("TYPE_FP32", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_FP32),
        DType::F64 => ("TYPE_FP64", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_FP64),
        DType::String => ("TYPE_STRING", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_BYTES),
        DType::BF16 => ("TYPE_BF16", TRITONSERVER_datatype_enum_TRITONSERVER_TYPE_BF16),
    }
}
