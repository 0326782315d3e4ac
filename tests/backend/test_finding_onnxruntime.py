"""Which ONNX Runtime the backend loads, and what it says when it cannot."""

import subprocess

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from harness import paths, repository
from harness.graphs import unary
from harness.server import Server

BUILT = paths.BACKENDS / "rustops"
TOO_OLD = """
struct Base { void* (*api)(unsigned); const char* (*version)(void); };
static const char* version(void) { return "1.15.1"; }
struct Base* OrtGetApiBase(void) { static struct Base base = {0, version}; return &base; }
"""


def install(folder, name, **links):
    (folder / name).mkdir()
    for link, target in links.items():
        (folder / name / f"{link}.so").symlink_to(target)


@pytest.fixture
def backends(tmp_path):
    install(tmp_path, "rustops", libtriton_rustops=BUILT / "libtriton_rustops.so")
    return tmp_path


def chosen(backends, flags=()):
    with Server(backends=backends, flags=flags) as server:
        assert server.http.infer(server.load("m", unary("Neg", [1])), {"x": np.float32([1])})["y"] == -1
        return server.log().split("using ONNX Runtime ")[1].split(",")[0].split(" from ")[1]


def refusal(backends):
    with Server(backends=backends) as server:
        for _ in range(2):
            with pytest.raises(InferenceServerException) as refused:
                server.load("m", unary("Neg", [1]))
        return refused.value.message()


def test_the_setting_comes_first_then_the_stock_backends_then_ours(backends):
    own, stock = backends / "rustops/libonnxruntime.so", backends / "onnxruntime/libonnxruntime.so"
    own.symlink_to(BUILT / "libonnxruntime.so")
    assert chosen(backends) == str(own)
    install(backends, "onnxruntime", libonnxruntime=paths.OLDEST_ORT)
    assert chosen(backends) == str(stock)
    assert chosen(backends, [f"--backend-config=rustops,onnxruntime-library={own}"]) == str(own)


def test_none_lists_the_paths_tried(backends):
    message = refusal(backends)
    assert "ONNX Runtime was not found" in message
    assert all(
        str(backends / folder / "libonnxruntime.so") in message for folder in ("onnxruntime", "rustops")
    )


def test_one_that_is_too_old(backends):
    library = backends / "rustops/libonnxruntime.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=TOO_OLD.encode(), check=True)
    message = refusal(backends)
    assert "1.15.1 is too old: rustops needs 1.19 or later" in message
    assert str(library) in message


def test_one_that_is_cut_short(backends):
    (backends / "rustops/libonnxruntime.so").write_bytes(paths.OLDEST_ORT.read_bytes()[:2_000_000])
    assert "is cut short" in refusal(backends)


def test_a_second_copy_under_the_stock_backends_name(backends):
    """Two images share one ORT, as we do with the stock backend."""
    install(backends, "onnxruntime", libonnxruntime=BUILT / "libonnxruntime.so")
    (backends / "onnxruntime/libtriton_onnxruntime.so").write_bytes(
        (BUILT / "libtriton_rustops.so").read_bytes()
    )
    with Server(backends=backends) as server:
        repository.add(server.repository, "stock", unary("Abs", [1]), backend='platform: "onnxruntime_onnx"')
        server.http.raw.load_model("stock")
        server.load("ours", unary("Neg", [1]))
        assert [server.http.infer(name, {"x": np.float32([2])})["y"] for name in ("stock", "ours")] == [2, -2]
