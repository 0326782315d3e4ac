//! What CUDA kernels share: the driver, modules and workspace.
