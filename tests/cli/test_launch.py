"""The wheel's console script, in front of a command that prints what it was given."""

import shutil
import subprocess
import sys

import pytest

from harness import paths


@pytest.fixture
def launch(tmp_path):
    package = tmp_path / "rustops"
    (package / "bin").mkdir(parents=True)
    shutil.copy(paths.ROOT / "python/rustops/_launch.py", package)
    (package / "bin/rustops").symlink_to(shutil.which("bash"))

    def run(variable, **environment):
        # -S hides this environment's own packages.
        command = [
            sys.executable,
            "-S",
            "-c",
            "from rustops._launch import main; main()",
            "-c",
            f"echo ${variable}",
        ]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        )

    return run


@pytest.mark.parametrize(
    ("variable", "file"),
    [
        ("RUSTOPS_ONNXRUNTIME", "onnxruntime/capi/libonnxruntime.so.1.19.2"),
        ("RUSTOPS_TRITONSERVER", "pytriton/tritonserver/bin/tritonserver"),
    ],
)
def test_an_installed_package_is_used_unless_the_user_chose(launch, tmp_path, variable, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    assert launch(variable).stdout == f"{tmp_path / file}\n"
    assert launch(variable, **{variable: "chosen"}).stdout == "chosen\n"


def test_nvidias_libraries_come_after_the_users(launch, tmp_path):
    (tmp_path / "nvidia/cudnn/lib").mkdir(parents=True)
    assert launch("LD_LIBRARY_PATH", LD_LIBRARY_PATH="/mine").stdout == f"/mine:{tmp_path}/nvidia/cudnn/lib\n"


def test_python_models_get_this_python(launch):
    assert launch("RUSTOPS_PYTHON").stdout == f"{sys.executable}\n"


def test_a_missing_runtime_gets_advice(launch):
    assert "pip install onnxruntime" in launch("RUSTOPS_ONNXRUNTIME").stderr
