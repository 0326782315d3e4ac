import os
import shutil
import subprocess
import sys

import numpy as np

from harness import paths, repository
from harness.launched import Launched

PACKAGES = paths.ROOT / "packages"
DOUBLER = """
import numpy
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        print("numpy from", numpy.__file__, flush=True)
        inputs = [utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [utils.InferenceResponse([utils.Tensor("y", 2 * x)]) for x in inputs]
"""


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_checksums_cover_both_packages():
    assert output("sha256sum", "--check", "SHA256SUMS", cwd=PACKAGES).count(": OK") == 2


def test_the_tarball_unpacks_into_a_plain_triton(models, tmp_path, assert_answers):
    triton = tmp_path / "tritonserver"
    shutil.copytree(paths.TRITON / "bin", triton / "bin")
    (triton / "lib").mkdir()
    for library in (paths.DEPS / "triton/nvidia_pytriton.libs").iterdir():
        (triton / "lib" / library.name).symlink_to(library)
    output("tar", "-xzf", *PACKAGES.glob("*.tar.gz"), "-C", triton)

    addresses = [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    flags = [f"--model-repository={models}", f"--backend-directory={triton}/backends", *addresses]
    for command in ([triton / "bin/tritonserver", *flags], [triton / "bin/rustops", "serve", models]):
        with Launched(*command) as server:
            assert_answers(server)
    notices = triton / "share/licenses/rustops"
    assert "triton-sys" in (notices / "crates.txt").read_text()
    assert "Microsoft" in (notices / "onnxruntime/LICENSE").read_text()


def test_the_wheel_serves_from_a_new_environment(models, tmp_path, assert_answers):
    """RUSTOPS_PIP_SOURCE names another source, such as a git URL."""
    source = os.environ.get("RUSTOPS_PIP_SOURCE") or next(PACKAGES.glob("*.whl")).as_uri()
    programs = tmp_path / "venv/bin"
    output(sys.executable, "-m", "venv", programs.parent)
    output(programs / "pip", "install", "--no-compile", f"triton-rustops[server] @ {source}")
    with Launched(
        programs / "rustops", "serve", "models/text_detector/1/model.onnx", "--name=text_detector"
    ) as server:
        assert_answers(server)
        assert f"from {programs.parent}" in server.log()
    repository.add_python(models, "doubler", DOUBLER)
    with Launched(programs / "rustops", "serve", models) as server:
        assert server.http.infer("doubler", {"x": np.float32([4])})["y"] == 8
        assert f"numpy from {programs.parent}" in server.log() and "rustops shield" in server.log()
    register = "onnxruntime.SessionOptions().register_custom_ops_library(rustops.library_path())"
    output(programs / "python", "-c", f"import onnxruntime, rustops; {register}")
