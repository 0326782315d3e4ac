"""The images, packed from dist/ on bases that are made here, so that no image registry is needed."""

import os
import random
import shutil
import subprocess
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from demo import MODEL
from harness import paths, repository
from harness.client import PROTOCOLS
from harness.faulty import inflater, inflating
from harness.launched import Launched
from harness.server import process_status

DEBIAN = "localhost/rustops-check-bare-debian"
CPU, STAND_IN, GPU = (f"localhost/rustops-check-{name}" for name in ("cpu", "stand-in", "gpu"))
# These let podman work inside a sandbox that has no network namespaces and low limits.
PODMAN = ["podman", "--runtime=runc"]
SANDBOXED = ["--network=host", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]

# NVIDIA's layout: Triton, an entry point, and an ONNX Runtime in the stock backend's folder.
STAND_IN_RECIPE = f"""
FROM {CPU}
USER root
WORKDIR /opt/tritonserver
RUN rm -r backends/rustops bin/rustops lib/librustops_ort.so share /usr/local/bin/* /models
COPY {paths.OLDEST_ORT.name} /opt/tritonserver/backends/onnxruntime/libonnxruntime.so
ENTRYPOINT ["/usr/bin/env"]
HEALTHCHECK NONE
"""


def podman(*arguments, **options):
    return subprocess.run(
        [*PODMAN, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def build(tag, *arguments, **options):
    podman("build", "--format=docker", "--layers", *SANDBOXED, f"--tag={tag}", *arguments, **options)
    return tag


def build_target(tag, target):
    bases = {"DEBIAN": DEBIAN, "RUST": DEBIAN, "TRITON": STAND_IN if target == "gpu" else DEBIAN}
    arguments = [f"--build-arg={name}_IMAGE={image}" for name, image in bases.items()]
    arguments += [f"--build-context=dist={paths.DIST}", f"--file={paths.ROOT}/docker/Dockerfile"]
    return build(tag, f"--target={target}", *arguments, paths.ROOT)


@pytest.fixture(scope="module")
def cpu_image(tmp_path_factory):
    if subprocess.run([*PODMAN, "image", "exists", DEBIAN]).returncode:
        root = tmp_path_factory.mktemp("debian") / "root"
        # Like the published base, it has no CA certificates.
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
        # pip alone trusts what this machine trusts, such as a package proxy.
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "etc/pip.crt")
        (root / "etc/pip.conf").write_text("[global]\ncert = /etc/pip.crt\n")
        subprocess.run(["tar", "-C", root, "--exclude=*.deb", "-cf", f"{root}.tar", "."], check=True)
        podman(
            "import",
            "--change=ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin",
            f"{root}.tar",
            DEBIAN,
        )
    return build_target(CPU, "cpu")


@contextmanager
def container(image, models, *limits):
    """Runs the image's own command, with free ports added. Checks its user and its health on the way."""
    subprocess.run(["chmod", "-R", "a+rX", models], check=True)
    name = f"rustops-check-{uuid.uuid4()}"
    command = podman("inspect", '--format={{join .Config.Cmd " "}}', image).split()
    options = [
        f"--name={name}",
        "--env=RUSTOPS_HOST=127.0.0.1",
        f"--volume={models}:/models:ro",
        # As in Docker, that leaves no /tmp to write to.
        "--read-only",
        "--read-only-tmpfs=false",
        *limits,
    ]
    try:
        with Launched(*PODMAN, "run", *SANDBOXED, *options, image, *command) as server:
            assert podman("exec", name, "sh", "-c", "echo $(id -u) $LD_PRELOAD") == "1000\n"
            health = podman("inspect", "--format={{index .Config.Healthcheck.Test 1}}", name).strip()
            podman("exec", f"--env=HEALTH_PORT={server.ports['http']}", name, health)
            with pytest.raises(subprocess.CalledProcessError):
                podman("exec", f"--env=HEALTH_PORT={server.ports['grpc']}", name, health)
            server.container = name
            yield server
    finally:
        podman("rm", "--force", "--ignore", name)


def test_the_cpu_image_serves_a_mounted_repository(cpu_image, models, assert_answers):
    with container(cpu_image, models) as server:
        assert_answers(server)
        assert "rustops shield" in server.log()


def test_the_cpu_image_brings_ca_certificates(cpu_image):
    def count(image):
        script = "cat /etc/ssl/certs/ca-certificates.crt 2>/dev/null; true"
        return podman("run", "--rm", *SANDBOXED, image, "sh", "-c", script).count("BEGIN CERTIFICATE")

    assert count(DEBIAN) == 0 and count(cpu_image) > 100


@pytest.mark.skipif("CORPUS_CHECKER" not in os.environ, reason="needs real exports: see harness.corpus")
def test_the_cpu_image_serves_dbnetpp(cpu_image, tmp_path):
    checker = [sys.executable, Path(os.environ["CORPUS_CHECKER"])]
    subprocess.run([*checker, "repo", tmp_path / "models", "dbnetpp"], check=True)
    with container(cpu_image, tmp_path / "models") as server:
        subprocess.run([*checker, "check", str(server.ports["http"]), "dbnetpp"], check=True)


def test_the_main_image_uses_the_runtime_of_its_base(cpu_image, models, assert_answers):
    build(STAND_IN, "--file=-", paths.OLDEST_ORT.parent, input=STAND_IN_RECIPE)
    with container(build_target(GPU, "gpu"), models) as server:
        assert_answers(server)
        assert "1.19 from /opt/tritonserver/backends/onnxruntime/" in server.log()


def test_a_containers_allowance_sizes_the_pool_and_bounds_memory(cpu_image, tmp_path):
    """The system grants each of these allocations, and would kill the server as it wrote them."""
    repository.add(tmp_path, "inside", inflater())
    repository.add(tmp_path, "returned", inflater(returns_all=True))
    with container(cpu_image, tmp_path, "--cpus=1", "--memory=1g", "--memory-swap=1g") as server:
        assert "with 1 shared threads" in server.log() and "memory limit of 768 MiB" in server.log()
        for model, mebibytes in [("inside", 2000), ("returned", 600)]:
            with pytest.raises(InferenceServerException, match="out of memory"):
                server.http.infer(model, inflating(mebibytes << 18))
        for mebibytes in (300, 400, 500, 600, 700):
            assert server.http.infer("inside", inflating(mebibytes << 18))["y"] == 7


@pytest.mark.parametrize("model", [MODEL, "dbnetpp"])
def test_four_clients_with_mixed_pictures_in_512_mebibytes(cpu_image, models, model):
    if model == "dbnetpp":
        checker = os.environ.get("CORPUS_CHECKER") or pytest.skip("needs real exports: see harness.corpus")
        subprocess.run([sys.executable, checker, "repo", models, model], check=True)
    sizes = [(320, 320), (640, 640), (736, 1280), (480, 864), (1024, 1024), (1280, 1280), (1536, 2048)]

    def send(protocol, seed):
        outcomes, client = Counter(), server.client(protocol)
        for size in random.Random(seed).choices(sizes, k=15):
            try:
                client.infer(model, {"input": np.ones((1, 3, *size), np.float32)})
                outcomes["answered"] += 1
            except InferenceServerException as refusal:
                assert "out of memory" in refusal.message()
                outcomes["refused"] += 1
        return outcomes

    with container(cpu_image, models, "--memory=512m", "--memory-swap=512m") as server:
        pids = [int(pid) for pid in podman("top", server.container, "hpid").split()[1:]]
        levels = []

        def note_level():
            levels.append(sum(process_status(pid, "VmRSS") for pid in pids) >> 10)

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(send, protocol, seed) for seed, protocol in enumerate(PROTOCOLS * 2)]
            while wait(clients, 0.005).not_done:
                note_level()
        outcomes = sum((client.result() for client in clients), Counter())
        time.sleep(2)
        note_level()
        print(f"{model}: {dict(outcomes)}, at most {max(levels)} MiB, and {levels[-1]} when idle")
        assert outcomes["answered"] > 2 * outcomes["refused"] and max(levels) < 512 and levels[-1] < 350
