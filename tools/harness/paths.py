"""Where `make` puts things."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "tools"
DEPS = ROOT / ".deps"
DIST = ROOT / "dist"

BACKENDS = DIST / "backends"
OP_LIBRARY = DIST / "lib/librustops_ort.so"
TRITON = DEPS / "triton/pytriton/tritonserver"
OLDEST_ORT = DEPS / "oldest-ort/onnxruntime/capi/libonnxruntime.so.1.19.2"
GPU_ORT = DEPS / "gpu-ort/onnxruntime/capi/libonnxruntime.so.1.32.0"
CUDA12_ORT = DEPS / "gpu-ort-cuda12/onnxruntime/capi/libonnxruntime.so.1.23.2"
PEERS = DEPS / "peers"
MMDEPLOY_OPS = PEERS / "mmdeploy/lib/libmmdeploy_onnxruntime_ops.so"
ORACLES = ROOT / "tests/oracles"
USER_OPS = ROOT / "target/debug/examples/libuser_ops.so"
