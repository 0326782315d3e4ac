"""The Python package, under the real Polygraphy."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import paths, tool
from harness.small_network import INPUT, NODES, network, save

ENTRY_POINT = "[polygraphy.run.plugins]\nrustops = rustops.polygraphy:export_argument_groups\n"
SHAPE = ["--input-shapes", f"{INPUT}:[1,3,8,8]"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The package as its wheel lays it out."""
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(paths.ROOT / "python/rustops", folder / "rustops")
    (folder / "rustops/lib").symlink_to(paths.OP_LIBRARY.parent)
    metadata = folder / "rustops-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: rustops\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINT)
    return folder


@pytest.fixture
def polygraphy(site):
    def run(*arguments, status=0):
        environment = {**os.environ, "PYTHONPATH": f"{site}:{paths.DEPS / 'polygraphy'}"}
        command = [sys.executable, paths.DEPS / "polygraphy/bin/polygraphy", "run", *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def test_compare_reads_what_polygraphy_saves(tmp_path, polygraphy):
    model, changed = save(tmp_path, network()), save(tmp_path, network(change=("deform",)))
    inputs, outputs = tmp_path / "inputs.json", tmp_path / "outputs.json"
    saving = ["--save-inputs", inputs, "--save-outputs", outputs]
    polygraphy(model, "--rustops", *SHAPE, "--onnx-outputs", "mark", "all", *saving)
    reading = ["--inputs", inputs, "--against", outputs, "--isolate"]
    assert [row["node"] for row in tool.report("compare", model, *reading, status=0)["layers"]] == NODES
    assert tool.report("compare", changed, *reading, status=1)["divergent_nodes"] == ["deform"]

    outputs.write_bytes(outputs.read_bytes()[:5000])
    assert "not Polygraphy's JSON" in tool.refusal("compare", model, *reading)


def test_it_runs_beside_another_runner_whose_outputs_compare_prefers(tmp_path, polygraphy):
    standard, outputs = tmp_path / "standard.onnx", tmp_path / "outputs.json"
    tool.report("convert", save(tmp_path, network()), standard, status=0)
    log = polygraphy(standard, "--rustops", "--onnxrt", *SHAPE, "--save-outputs", outputs)
    assert "PASSED" in log and "rustops-runner" in log
    result = tool.run("compare", standard, "--shape", f"{INPUT}=1x3x8x8", "--against", outputs)
    assert "reading onnxrt-runner" in result.stderr


def test_an_absent_provider_is_an_error(tmp_path, polygraphy):
    log = polygraphy(save(tmp_path, network()), "--rustops", "--providers", "abacus", status=1)
    assert "no provider 'abacus'" in log
