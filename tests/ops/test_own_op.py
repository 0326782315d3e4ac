"""The example crate of docs/write-your-own-op.md, which `make dist` builds."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from onnx import helper

from harness import graphs, paths, sessions, tool
from harness.small_network import save

RELEASE = paths.ROOT / "target/release"
LIBRARY = RELEASE / "libown_op.so"
X = np.linspace(-3, 3, 200_000, dtype="f4").reshape(2, -1)
EXPECTED = np.sign(X) * np.maximum(np.abs(X) - 1.25, 0)


def model(dtype="f4", threshold=1.25):
    """The new op beside one of ours."""
    nodes = [
        helper.make_node("SoftShrink", ["x"], ["shrunk"], domain="example", threshold=threshold),
        helper.make_node("Mark", ["shrunk"], ["y"], domain="mmdeploy"),
    ]
    return graphs.model(nodes, *([graphs.value(name, ["n", X.shape[1]], dtype)] for name in "xy"))


def test_triton_serves_it_through_model_operations(tmp_path, each_server, name):
    options = ["--name", name, "--op-library", LIBRARY]
    assert tool.run("init", save(tmp_path, model()), each_server.repository, *options).returncode == 0
    each_server.http.raw.load_model(name)
    assert each_server.config(name)["model_operations"]["op_library_filename"] == [LIBRARY.name]
    np.testing.assert_array_equal(each_server.http.infer(name, {"x": X})["y"], EXPECTED)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_python_loads_it(dtype):
    alone = graphs.one_node(
        "SoftShrink", {"x": X.astype(dtype)}, {"y": (dtype, 2)}, domain="example", threshold=1.25
    )
    np.testing.assert_allclose(sessions.run(alone, {"x": X.astype(dtype)}, LIBRARY)["y"], EXPECTED, atol=2e-3)


def test_the_commands_take_it(tmp_path):
    file, library = save(tmp_path, model()), ["--op-library", LIBRARY]
    assert tool.report("inspect", file, status=1)["missing_ops"] == ["example::SoftShrink"]
    assert "example::SoftShrink" in tool.refusal("run", file)
    assert tool.report("inspect", file, *library, status=0)["custom_ops"][0]["runs_on"] == "op library"
    assert "cannot load absent.so" in tool.refusal("inspect", file, "--op-library", "absent.so")
    tool.report("inspect", LIBRARY, status=0)
    tool.report("compare", file, "--against", save(tmp_path, {"x": X, "y": EXPECTED}), *library, status=0)
    assert "must be 0 or more" in tool.refusal("run", save(tmp_path, model(threshold=-1.0)), *library)


def crates(*options):
    command = ["cargo", "tree", "--locked", "--package=own-op", "--edges=normal,build", "--prefix=none"]
    tree = subprocess.check_output([*command, *options], cwd=paths.ROOT, text=True)
    return {line.split()[0] for line in tree.splitlines()}


def test_it_builds_none_of_the_servers_dependencies():
    assert crates("--depth=1") == {"own-op", "rustops-op"}
    assert not crates() & {
        "bindgen",
        "cc",
        "clap",
        "prost",
        "protobuf",
        "serde",
        "tokio",
        "triton-sys",
        "zip",
    }
    assert len(crates()) <= 35, f"make it optional, and part of the feature `server`: {sorted(crates())}"


def test_it_holds_none_of_our_ops_or_kernels():
    library, ours = LIBRARY.read_bytes(), paths.OP_LIBRARY.read_bytes()
    for mark in (b"MMCVModulatedDeformConv2d", b"transpose_tiles"):
        assert mark in ours and mark not in library
    fatbin = (0xBA55ED50).to_bytes(4, "little") + b"\x01\x00\x10\x00"
    assert library.count(fatbin) == 1 < ours.count(fatbin)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "complaint"),
    [
        ("kernels.cu", "KERNEL(soft_shrink", "KERNEL(soft_shrink, Shrink); KERNEL(other", "`SOFT_SHRINK`"),
        ("lib.rs", "#[cfg(cuda)]\n    fn run_cuda", "#[cfg(any())]\n    fn run_cuda", "is never used"),
        ("lib.rs", "fn run_cpu", "#[cfg(any())] fn run_cpu", "missing: `run_cpu`"),
    ],
)
def test_a_kernel_that_is_declared_but_not_defined_fails_the_build(tmp_path, file, right, wrong, complaint):
    """Takes cargo's steps by hand, to use the rustops that is already built."""
    crate = shutil.copytree(paths.ROOT / "examples/own-op", tmp_path / "examples/own-op")
    (tmp_path / "kernels").symlink_to(paths.ROOT / "kernels")
    source = crate / "src" / file
    source.write_text(source.read_text().replace(right, wrong))
    nvcc = os.environ.get("NVCC") or str(paths.DEPS / "nvcc/nvidia/cu13/bin/nvcc")
    options = {
        "cwd": crate,
        "env": os.environ | {"OUT_DIR": str(tmp_path), "NVCC": nvcc},
        "capture_output": True,
    }
    rustc = ["rustc", "--edition=2024", "--out-dir", tmp_path]
    subprocess.run([*rustc, "build.rs"], check=True, **options)
    subprocess.run(tmp_path / "build", check=True, **options)
    rustops = [f"--extern=rustops={RELEASE}/librustops_op.rlib", f"-Ldependency={RELEASE}/deps"]
    library = ["--crate-type=cdylib", "--emit=metadata", "--cfg=cuda", "src/lib.rs"]
    built = subprocess.run([*rustc, *rustops, *library], text=True, **options)
    assert built.returncode != 0 and complaint in built.stderr, built.stderr
