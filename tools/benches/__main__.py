"""Runs benchmark suites, each in a fresh process that is confined to as many cores as it has threads."""

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import sys
from pathlib import Path

from benches import suites
from benches.timing import Settings


def run_suite(name: str, settings: Settings) -> None:
    # Some peers start threads of their own, whatever they are told.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: settings.threads])
    importlib.import_module(f"benches.suites.{name}").run(settings)


def main() -> int:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=names, default=names)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument(
        "--dbnetpp", type=Path, help="a folder with model.onnx and its DeformConv form, standard.onnx"
    )
    parser.add_argument("--stock-backend", type=Path, help="the folder of Triton's own onnxruntime backend")
    parser.add_argument("--exports", type=Path, help="a folder of models, each with ONNX test data sets")
    parser.add_argument(
        "--work-dirs", type=Path, help="a folder of mmdeploy's, each with picture.jpg and its input.npy"
    )
    parser.add_argument("--sdk-python", type=Path, help="a Python that has mmdeploy-runtime and OpenCV")
    zoo = parser.add_argument_group("the zoo suites")
    zoo.add_argument("--zoo", type=Path, help="a folder of models, each with input.npy or inputs.npz")
    zoo.add_argument("--models", nargs="+", default=[], help="only these of them")
    zoo.add_argument("--batches", nargs="+", type=int, default=[1])
    zoo.add_argument("--fast", action="store_true", help="also run ours with the precision 'fast'")
    zoo.add_argument("--inputs", type=int, default=1000, help="how many varied inputs zoo_classes tries")
    options = vars(parser.parse_args())
    chosen, thread_counts = options.pop("suites"), options.pop("threads")
    failed = False
    for name in chosen:
        for threads in thread_counts:
            settings = Settings(threads, **options)
            process = multiprocessing.get_context("fork").Process(target=run_suite, args=(name, settings))
            process.start()
            process.join()
            failed |= process.exitcode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
