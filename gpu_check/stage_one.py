"""Every kernel against its reference and the CPU, then timings. Needs only Python, a driver and cuBLAS."""

import importlib.util
import json
import os
import shutil

from benches.timing import Table
from gpu_check import layout, op_timings
from gpu_check.report import Report, output_of, require
from harness import paths


def run(report: Report, on_gpu: bool) -> None:
    environment = os.environ | ({"RUSTOPS_TEST_GPU": "0"} if on_gpu else {})
    sanitizer = shutil.which("compute-sanitizer") if on_gpu else None
    if not sanitizer:
        print("not run: compute-sanitizer")

    for program in sorted((paths.ROOT / layout.TESTS).iterdir()):
        command = [str(program), "--skip=on_the_simulator"]
        with report.check(program.name):
            require("ok. 0 passed" not in output_of(command, environment), "no test ran")
        if not sanitizer:
            continue
        # These two are too slow for anything but the self-check's small cases.
        slow_tools = ["racecheck", "synccheck"] if program.name == "cuda_self_check" else []
        for tool in ["memcheck", *slow_tools]:
            with report.check(f"{program.name} under {tool}"):
                output_of([sanitizer, f"--tool={tool}", "--error-exitcode=1", *command], environment)

    with report.check("the timed layers"):
        has_torchvision = importlib.util.find_spec("torchvision") is not None
        table = Table("Deformable 3x3 convolution, ms", ["rustops", "torchvision"])
        for size in op_timings.sizes(on_gpu):
            ours = json.loads(output_of([paths.ROOT / layout.TIMER, *map(str, size)], environment))
            for precision in op_timings.PRECISIONS:
                row = {"rustops": ours[precision]}
                if has_torchvision:
                    row["torchvision"] = op_timings.torchvision_ms(size, precision, on_gpu)
                table.row(op_timings.label(size, precision), row)
