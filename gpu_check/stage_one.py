"""Every kernel against its reference, then timings. Needs only Python, a driver, cuBLAS and cuDNN."""

import importlib.util
import json
import os
import shutil
from functools import partial
from pathlib import Path

from benches.timing import Table
from gpu_check import layout, op_timings
from gpu_check.report import Report, output_of, require
from harness import paths


def run(report: Report, on_gpu: bool) -> None:
    environment = os.environ | ({"RUSTOPS_TEST_GPU": "0"} if on_gpu else {})
    sanitizer = shutil.which("compute-sanitizer") if on_gpu else None
    if not sanitizer:
        print("not run: compute-sanitizer")

    def run_tests(program: Path, *launcher: str) -> None:
        output = output_of([*launcher, program, "--skip=on_the_simulator"], environment)
        require("ok. 0 passed" not in output, "no test ran")

    programs = sorted((paths.ROOT / layout.TESTS).iterdir())
    checks = {program.name: partial(run_tests, program) for program in programs}
    for program in programs if sanitizer else []:
        # These two are too slow for anything but the self-check's small cases.
        slow_tools = ["racecheck", "synccheck"] if program.name == "cuda_self_check" else []
        for tool in ["memcheck", *slow_tools]:
            launcher = str(sanitizer), f"--tool={tool}", "--error-exitcode=1"
            checks[f"{program.name} under {tool}"] = partial(run_tests, program, *launcher)
    report.check_together(checks)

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
