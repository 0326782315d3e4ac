"""Our op library beside its peers, all inside Python's ONNX Runtime with their tensors left on the device."""

import ctypes
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnxruntime

from benches.timing import Table, Trial, best_ms, timed
from gpu_check import op_timings
from gpu_check.report import require
from harness import paths
from harness.deform_conv import Layer
from harness.graphs import Tensors


@dataclass(frozen=True)
class Runtime:
    on_gpu: bool
    options: Mapping[str, int] = field(default_factory=dict)

    @property
    def provider(self) -> str:
        return "CUDAExecutionProvider" if self.on_gpu else "CPUExecutionProvider"

    def session(
        self, model: onnx.ModelProto, library: Path | None, profile_in: Path | None = None
    ) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        if profile_in:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_in / "profile")
        if library == paths.MMDEPLOY_OPS:
            # It is linked to this exact file name.
            ctypes.CDLL(str(library.with_name("libonnxruntime.so.1.15.1")))
        if library:
            options.register_custom_ops_library(str(library))
        settings = dict(self.options) if self.on_gpu else {}
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, [(self.provider, settings)]
        )
        require(session.get_providers()[0] == self.provider, f"{self.provider} did not start")
        return session

    def trial(
        self,
        model: onnx.ModelProto,
        library: Path | None,
        inputs: Tensors,
        outputs: Tensors | None = None,
        waits: bool = False,
    ) -> Trial:
        """`outputs` are examples, for memory that stays bound. `waits` times each run to its end."""
        session, device = self.session(model, library), "cuda" if self.on_gpu else "cpu"
        binding = session.io_binding()
        for port in session.get_inputs():
            value = onnxruntime.OrtValue.ortvalue_from_numpy(inputs[port.name], device)
            binding.bind_ortvalue_input(port.name, value)
        for port in session.get_outputs():
            if outputs:
                value = onnxruntime.OrtValue.ortvalue_from_numpy(outputs[port.name].copy(), device)
                binding.bind_ortvalue_output(port.name, value)
            else:
                binding.bind_output(port.name, device)
        # The first run tunes the convolutions.
        session.run_with_iobinding(binding)
        if waits:
            return timed(lambda: session.run_with_iobinding(binding))
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return op_timings.in_bursts(
            lambda: session.run_with_iobinding(binding, options), binding.synchronize_outputs
        )


def time_the_op(on_gpu: bool) -> None:
    table = Table("Deformable 3x3 convolution in ONNX Runtime, ms", ["rustops", "ORT DeformConv"])
    for size in op_timings.sizes(on_gpu):
        layer = Layer(size[0], size[0], size[1:])
        for precision in op_timings.PRECISIONS:
            dtype = "float16" if precision == "f16" else "float32"
            tensors = {name: array.astype(dtype) for name, array in layer.tensors().items()}
            runtime = Runtime(on_gpu, {"use_tf32": int(precision == "tf32")})
            trials = {
                "rustops": runtime.trial(layer.exported(tensors), paths.OP_LIBRARY, tensors),
                "ORT DeformConv": runtime.trial(layer.standard(tensors), None, tensors),
            }
            table.row(op_timings.label(size, precision), best_ms(trials))


def time_a_model(exported: onnx.ModelProto, standard: onnx.ModelProto, inputs: Tensors, on_gpu: bool) -> None:
    runtime = Runtime(on_gpu)
    trials = {
        "rustops": runtime.trial(exported, paths.OP_LIBRARY, inputs),
        "mmdeploy's op": runtime.trial(exported, paths.MMDEPLOY_OPS, inputs),
        "ORT DeformConv": runtime.trial(standard, None, inputs),
    }
    shapes = ", ".join(" x ".join(map(str, array.shape)) for array in inputs.values())
    Table("DBNet++ in ONNX Runtime, ms", list(trials)).row(shapes, best_ms(trials))


def check_the_profile(model: onnx.ModelProto, inputs: Tensors, on_gpu: bool) -> None:
    """Our nodes run on the device, and nothing is copied to the host in mid-graph."""
    runtime = Runtime(on_gpu)
    with tempfile.TemporaryDirectory() as folder:
        session = runtime.session(model, paths.OP_LIBRARY, Path(folder))
        session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})
        events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    providers = {node["provider"] for node in nodes if "DeformConv2d" in node["op_name"]}
    require(providers == {runtime.provider}, f"our nodes ran on {providers}")
    copies = sum(node["op_name"] == "MemcpyToHost" for node in nodes)
    require(copies == 0, f"the graph copies to the host {copies} times")
