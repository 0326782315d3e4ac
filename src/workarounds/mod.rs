//! Ways round faults in ONNX Runtime (ORT) and Triton. Each names the versions that need it.
//!
//! "Every release" means ORT 1.19 to 1.32. Triton's faults were seen in 2.51, and none is known to be mended
//! unless it says so.
//!
//! These few are woven into other code:
//!
//! | Fault | Versions | Where |
//! |---|---|---|
//! | Some values crash standard ops | By op and release | `graph::passes::guards` |
//! | Malformed tensors and attributes crash loading | Every ORT, and most in 1.19 | `graph::format::validate` |
//! | Each level of nested graphs doubles the time to load | ORT 1.19 | `graph::format::limits` |
//! | Two libraries cannot register one domain | Every ORT | `graph::passes::claim` |
//! | Equal names are taken for equal sizes | Every ORT, and TensorRT | `graph::tensorrt` |
//! | The shape hook shows an unknown rank as 0, and hides optional outputs | Every ORT | `runtime::adapter` |
//! | `enable_cuda_graph` refuses or corrupts common models | Every ORT | `runtime::runner::replay` |
//! | A memory plan is kept for each input shape, for ever | Every ORT | `backend::model` |
//! | Given outputs are held to the file's stale shapes | Every ORT | `backend::run` |
//! | A state with no initial value starts with old bytes | Triton 2.51 | `backend::execute` |
//! | The check of an input's size wraps around, and skips states | Triton 2.51 | `backend::job` |
//! | The cache stores errors, and ignores which outputs are named | Triton 2.51 | `backend::job` |
//! | The gRPC allocator aborts when it gets no memory | Triton 2.51 | `triton::request` |
//! | The front ends crash on cancelled calls and large bodies | Triton before 2.65 | `cli::serve::shield` |

pub mod ort;
#[cfg(feature = "server")]
pub mod triton;
