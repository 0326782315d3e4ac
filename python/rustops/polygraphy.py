"""Adds `--rustops` to `polygraphy run`: ONNX Runtime with the op library registered."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence

import onnxruntime
from polygraphy import util
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.logger import G_LOGGER
from polygraphy.tools.args import ModelArgs, OnnxLoadArgs, OnnxrtSessionArgs
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import Script, make_invocable

from rustops import library_path

Model = str | bytes


class RustopsRunner(OnnxrtRunner):
    """Runs a model, given as a path, as bytes, or as a loader of either."""

    def __init__(
        self,
        model: Model | Callable[[], Model],
        providers: Sequence[str] = ("cpu",),
        op_libraries: Sequence[str] = (),
        graph_optimization_level: str = "ORT_ENABLE_ALL",
        name: str = "rustops-runner",
    ) -> None:
        def load() -> onnxruntime.InferenceSession:
            options = onnxruntime.SessionOptions()
            # ONNX Runtime's own default counts the host's cores, whatever the container may use.
            options.intra_op_num_threads = len(os.sched_getaffinity(0))
            options.graph_optimization_level = getattr(
                onnxruntime.GraphOptimizationLevel, graph_optimization_level
            )
            for library in [library_path(), *op_libraries]:
                options.register_custom_ops_library(os.path.abspath(library))
            source = model() if callable(model) else model
            return onnxruntime.InferenceSession(source, options, providers=list(map(_provider, providers)))

        super().__init__(load, name=name)


def _provider(partial_name: str) -> str:
    available = onnxruntime.get_available_providers()
    match = util.find_str_in_iterable(partial_name, available)
    if match is None:
        G_LOGGER.critical(f"ONNX Runtime has no provider '{partial_name}'. It has: {', '.join(available)}")
    return str(match)


class RustopsRunnerArgs(BaseRunnerArgs):
    """
    rustops Inference: running inference with ONNX Runtime and OpenMMLab's custom ops.

    Depends on:

        - ModelArgs
        - OnnxLoadArgs
        - OnnxrtSessionArgs
    """

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "rustops", "rustops"

    def add_parser_args_impl(self) -> None:
        self.group.add_argument("--op-libraries", nargs="+", help="Libraries of your own ops, for --rustops")

    def parse_impl(self, args: Namespace) -> None:
        self.op_libraries = args.op_libraries

    def add_to_script_impl(self, script: Script) -> None:
        loader, session = self.arg_groups[OnnxLoadArgs], self.arg_groups[OnnxrtSessionArgs]
        model = self.arg_groups[ModelArgs].path
        if loader.must_use_onnx_loader():
            model = loader.add_to_script(script, serialize_model=True)
        script.add_import(imports=["RustopsRunner"], frm=__name__)
        runner = make_invocable(
            "RustopsRunner",
            model,
            providers=session.providers,
            op_libraries=self.op_libraries,
            graph_optimization_level=getattr(session, "graph_optimization_level", None),
        )
        script.add_runner(runner)


def export_argument_groups() -> list[BaseRunnerArgs]:
    """The entry point that Polygraphy looks up."""
    return [RustopsRunnerArgs()]
