"""Repositories as git, Kubernetes and disks leave them."""

import shutil
import time

import numpy as np
import pytest

from harness import graphs, paths, repository
from harness.launched import Launched
from harness.shielded import Shielded

NEGATE = graphs.unary("Neg", [1])
ONE = {"x": np.float32([1])}
POLL = ["--model-control-mode=poll", "--repository-poll-secs=1"]
LOAD_ALL = ["--model-control-mode", "explicit", "--load-model", "*"]


def clutter(folder):
    for name in (".git/objects", "lost+found", "__MACOSX/m", ".ipynb_checkpoints"):
        (folder / name).mkdir(parents=True)
    (folder / "._m.onnx").touch()
    (folder / "dangling").symlink_to("nowhere")


def project(folder, revision, models):
    """Updates a volume as the kubelet does."""
    for name, model in models.items():
        repository.add(folder / revision, name, model)
    (folder / "..new").symlink_to(revision)
    (folder / "..new").replace(folder / "..data")
    for name in models:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")


def until(holds):
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("flags", [[], POLL, LOAD_ALL])
def test_clutter_is_not_taken_for_models(tmp_path, flags):
    for name in ("m", "other"):
        project(tmp_path / name, "..2027_01_01", {name: NEGATE})
        clutter(tmp_path / name)
    with Shielded(tmp_path / "m", [f"--model-repository={tmp_path / 'other'}", *flags]) as server:
        assert server.http.raw.is_server_ready()
        assert server.http.infer("m", ONE)["y"] == server.http.infer("other", ONE)["y"] == -1


def test_a_model_can_be_loaded_the_moment_that_it_is_added(tmp_path, protocol):
    clutter(tmp_path)
    with Shielded(tmp_path, LOAD_ALL) as server:
        repository.add(tmp_path, "later", NEGATE)
        server.client(protocol).raw.load_model("later")
        assert server.http.infer("later", ONE)["y"] == -1
        assert [model["name"] for model in server.http.raw.get_model_repository_index()] == ["later"]


@pytest.mark.parametrize("flags", [POLL, LOAD_ALL])
def test_a_triton_that_needs_no_shield(tmp_path, flags):
    (triton := tmp_path / "triton/bin/tritonserver").parent.mkdir(parents=True)
    triton.write_text(f'#!/bin/sh\nexec "{paths.TRITON}/bin/tritonserver" "$@"\n')
    triton.chmod(0o755)
    (tmp_path / "triton/TRITON_VERSION").write_text("2.72.0")
    repository.add(models := tmp_path / "models", "first", NEGATE)
    clutter(models)
    with Launched(paths.DIST / "bin/rustops", "serve", f"--tritonserver={triton}", models, *flags) as server:
        repository.add(tmp_path, "later", NEGATE).parent.rename(models / "later")
        if flags == LOAD_ALL:
            server.http.raw.load_model("later")
        until(lambda: server.http.raw.is_model_ready("later"))
        assert server.http.infer("first", ONE)["y"] == -1 and "shield:" not in server.log()


def test_polling_follows_what_comes_changes_and_goes(tmp_path):
    project(tmp_path, "..first", {"kept": NEGATE, "dropped": NEGATE})
    with Shielded(tmp_path, POLL) as server:
        clutter(tmp_path)
        project(tmp_path, "..second", {"kept": graphs.unary("Abs", [1]), "added": NEGATE})
        shutil.rmtree(tmp_path / "..first")
        is_ready = server.http.raw.is_model_ready
        until(
            lambda: is_ready("added") and not is_ready("dropped") and server.http.infer("kept", ONE)["y"] == 1
        )
        assert {model["name"] for model in server.http.raw.get_model_repository_index()} <= {
            "kept",
            "added",
            "dropped",
        }


def test_a_linked_model_folder_keeps_the_links_name(tmp_path):
    repository.add(tmp_path, "build-1234", NEGATE)
    (tmp_path / "detector").symlink_to("build-1234")
    with Shielded(tmp_path / "detector") as server:
        assert server.http.infer("detector", ONE)["y"] == -1
