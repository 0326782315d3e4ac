"""Op libraries named in `model_operations`."""

import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx.helper import make_node

from harness import graphs, paths, repository
from harness.deform_conv import CONSTANTS, Layer
from harness.graphs import unary, value
from harness.server import Server
from harness.sessions import run


def naming(library):
    return f'model_operations {{ op_library_filename: "{library}" }}\n'


def compile_library(path, source, *flags):
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-xc++", "-", "-xnone", "-o", path, *flags],
        input=source.encode(),
        check=True,
    )
    return path


@pytest.mark.parametrize("place", ["libuser.so", "1/libuser.so"], ids=["model_folder", "version_folder"])
def test_a_users_op_runs_beside_ours_in_one_domain(each_server, name, place):
    shutil.copyfile(paths.USER_OPS, repository.add(each_server.repository, name, None).parent / place)
    nodes = [
        make_node("Triple", ["x"], ["tripled"], domain="mmdeploy"),
        make_node("TRTBicubicInterpolate", ["tripled"], ["y"], domain="mmdeploy", scale_factor=[1.0, 2.0]),
    ]
    each_server.load(
        name,
        graphs.model(nodes, [value("x", [1, 1, 1, 1])], [value("y", [1, 1, 1, 2])]),
        naming("libuser.so"),
    )
    assert_allclose(each_server.http.infer(name, {"x": np.float32([[[[2]]]])})["y"], [[[[6, 6]]]], rtol=1e-6)
    assert (
        f"{name}: an op library also defines mmdeploy::TRTBicubicInterpolate (1 node); the rustops"
        in each_server.log()
    )


@pytest.mark.parametrize("loadable", [False, True])
def test_a_config_that_still_names_mmdeploys_library(tmp_path, loadable):
    """mmdeploy's own kernel is wrong for this layer, so the answer shows whose ran."""
    library = shutil.copy(paths.MMDEPLOY_OPS, tmp_path)
    launcher = ["env", f"LD_LIBRARY_PATH={paths.MMDEPLOY_OPS.parent}"] if loadable else []
    layer = Layer(32, 8, (6, 6), groups=2, deform_groups=2)
    tensors = layer.tensors()
    inputs = graphs.feed(tensors, CONSTANTS)
    with Server(launcher=launcher) as server:
        server.load("m", layer.exported(tensors), naming(library))
        assert_allclose(
            server.http.infer("m", inputs)["output"],
            run(layer.standard(tensors), inputs)["output"],
            atol=2e-5,
        )
        assert ("the rustops kernel runs" if loadable else "remove it from model_operations") in server.log()


def test_a_panicking_kernel_fails_only_its_request(server, name):
    server.load(
        name,
        unary("Triple", ["n", 5000], domain="mmdeploy"),
        naming(paths.USER_OPS) + repository.full_batches(2),
    )
    good = np.ones((1, 5000), np.float32)
    for position in (0, 2500, 4999):
        bad = good.copy()
        bad[0, position] = np.nan
        answer, refusal = server.infer_together(name, [{"x": good}, {"x": bad}])
        assert (answer["y"] == 3).all()
        assert "panicked: Triple met NaN" in refusal.message()


def test_a_library_may_call_ort_without_linking_it(server, name, tmp_path):
    source = 'extern "C" { void* OrtGetApiBase(); void* RegisterCustomOps() { OrtGetApiBase(); return 0; } }'
    server.load(name, unary("Neg", [1]), naming(compile_library(tmp_path / "lib.so", source)))
    assert server.http.infer(name, {"x": np.float32([1])})["y"] == -1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("void RegisterCustomOps() {}", 'does not export RegisterCustomOps. In C++, declare it extern "C"'),
        (
            'template <class T> void launch(T*); extern "C" void RegisterCustomOps() { launch<float>(0); }',
            "it uses void launch<float>(float*)",
        ),
    ],
    ids=["mangled_entry", "undefined_symbol"],
)
def test_a_library_that_cannot_load_says_why(load_error, tmp_path, source, reason):
    assert reason in load_error(unary("Neg", [1]), naming(compile_library(tmp_path / "lib.so", source)))


def test_missing_files_are_named(load_error, tmp_path):
    dependency = compile_library(tmp_path / "libgone.so", "")
    library = compile_library(tmp_path / "lib.so", "", "-Wl,--no-as-needed", f"-L{tmp_path}", "-lgone")
    assert "its dependency libgone.so is missing" in load_error(unary("Neg", [1]), naming(library))
    dependency.unlink()
    assert "libgone.so: there is no such file" in load_error(unary("Neg", [1]), naming(dependency))
