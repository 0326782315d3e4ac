"""The commands, on a folder of mmdeploy's."""

import numpy as np
import pytest
from PIL import Image

from harness import paths, tool
from harness.launched import Launched
from harness.pipelines import LOAD, Stage, answering, encoded, request
from harness.server import Server

DETS = np.float32([[10, 10, 30, 30, 0.9], [40, 4, 50, 18, 0.4]])
PICTURE = encoded(np.zeros((40, 60, 3), np.uint8))


@pytest.fixture
def folders(tmp_path):
    """A detector's, a pose model's, and a picture."""
    detector = Stage([LOAD], "ResizeInstanceMask", {"class_names": ["person", "cat"], "rcnn": {}})
    outputs = {"dets": DETS, "labels": np.arange(2), "masks": np.ones((2, 4, 4), np.float32)}
    pose = Stage([LOAD, {"type": "TopDownAffine", "image_size": 8}], "DeepposeRegressionHeadDecode")
    (tmp_path / "picture.png").write_bytes(PICTURE)
    return (
        detector.write(tmp_path / "my detector", answering(outputs)),
        pose.write(tmp_path / "pose", answering({"output": np.float32([[0.5, 0.5]])})),
        tmp_path / "picture.png",
    )


def test_run_prints_and_draws_what_it_finds(folders, tmp_path):
    detector, _, picture = folders
    printed = tool.run("run", detector, picture, "--draw", tmp_path / "out.png").stdout
    assert printed.splitlines()[1].split()[:6] == ["person", "0.900", "(10,", "10)", "(30,", "30)"]
    drawn = np.asarray(Image.open(tmp_path / "out.png"))
    assert drawn[10, 20].sum() > drawn[20, 20].sum() > drawn[35, 5].sum() == 0


def test_run_times_each_phase(folders):
    detector, _, picture = folders
    (answer,) = tool.report("run", detector, picture, "--profile", "--runs", 2)["pictures"]
    assert list(answer["profile"]) == ["decoding_ms", "before_ms", "network_ms", "after_ms"]
    assert min(answer["profile"].values()) > 0
    assert "post-processing" in tool.run("run", detector, picture, "--profile").stdout


def test_run_takes_a_chain_and_parameters(folders):
    detector, pose, picture = folders
    settings = "--set", "crop_label=1", "--set", "score_threshold=0.1", "--set", "then.box_padding=2"
    ((found,),) = (
        own["found"] for own in tool.report("run", detector, picture, "--then", pose, *settings)["pictures"]
    )
    assert (found["name"], found["box"], found["keypoints"]) == ("cat", [40, 4, 50, 18], [[45, 11, 1]])


def test_mistakes_are_named(folders):
    detector, pose, picture = folders
    assert "name a picture" in tool.refusal("run", detector)
    assert "--dump-info" in tool.refusal("run", detector / "end2end.onnx", picture)
    assert "not a JPEG" in tool.refusal("run", detector, pose / "pipeline.json")
    assert "nearest known one is 'score_threshold'" in tool.refusal(
        "run", detector, picture, "--set", "score_treshold=1"
    )
    assert "cannot follow" in tool.refusal("inspect", pose, "--then", detector)


def test_inspect_shows_the_tensors_and_the_steps(folders):
    report = tool.report("inspect", folders[0], "--then", folders[1], status=0)
    assert [port["name"] for port in report["outputs"]][-2:] == ["masks", "keypoints"]
    assert report["stages"][0] == ["LoadImageFromFile", "ResizeInstanceMask"] and len(report["networks"]) == 2


def test_init_writes_a_chain_that_any_triton_serves(folders, tmp_path):
    options = "--then", folders[1], "--set", "score_threshold=0.3", "--set", "crop_label=any"
    assert tool.run("init", folders[0], tmp_path / "models", *options).returncode == 0
    with Server(tmp_path / "models") as server:
        assert server.http.infer("my_detector", request(PICTURE))["keypoints"].shape == (1, 2, 1, 3)


def test_serve_takes_the_folder_under_its_name(folders):
    triton = f"--tritonserver={paths.TRITON / 'bin/tritonserver'}"
    with Launched(tool.EXECUTABLE, "serve", folders[0], triton, "--set", "score_threshold=0.5") as server:
        assert server.http.infer("my_detector", request(PICTURE))["boxes"].tolist() == [[[10, 10, 30, 30]]]
