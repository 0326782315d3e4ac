"""Every kernel against its reference, then timings. Needs only Python, a driver, cuBLAS and cuDNN."""

import importlib.util
import json
import os
import re
import shutil
from functools import partial

from benches.timing import Table
from gpu_check import layout, op_timings
from gpu_check.report import Report, output_of, require
from harness import paths

PROGRAM = paths.ROOT / layout.TESTS
# These need the simulator or the source tree. Every other test runs, so new ops join by themselves.
SKIPPED = ("on_the_simulator", "every_op::", "reference_pages::")


def run(report: Report, on_gpu: bool) -> None:
    environment = os.environ | ({"RUSTOPS_TEST_GPU": "0"} if on_gpu else {})
    sanitizer = shutil.which("compute-sanitizer") if on_gpu else None
    if not sanitizer:
        print("not run: compute-sanitizer")

    def run_tests(names: list[str], *launcher: str) -> None:
        output = output_of([*launcher, PROGRAM, "--exact", *names], environment)
        require(f"ok. {len(names)} passed" in output, "not every test ran")

    modules = _tests_by_module()
    checks = {module: partial(run_tests, names) for module, names in modules.items()}
    for module, names in modules.items() if sanitizer else []:
        # These two are too slow for anything but the self-check's small cases.
        slow_tools = ["racecheck", "synccheck"] if module == "self_check" else []
        for tool in ["memcheck", *slow_tools]:
            launcher = str(sanitizer), f"--tool={tool}", "--error-exitcode=1"
            checks[f"{module} under {tool}"] = partial(run_tests, names, *launcher)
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


def _tests_by_module() -> dict[str, list[str]]:
    listing = output_of([PROGRAM, "--list", *(f"--skip={part}" for part in SKIPPED)], dict(os.environ))
    modules: dict[str, list[str]] = {}
    for name, module in re.findall(r"^((\w+)::\S+): test$", listing, re.MULTILINE):
        modules.setdefault(module, []).append(name)
    require("self_check" in modules, f"the self-check is not among the tests: {listing}")
    return modules
