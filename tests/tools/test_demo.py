import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from demo import MODEL_FILE, PIPELINE, REPOSITORY
from demo.boxes import Box, core_map
from demo.detect import detect
from demo.evaluate import UNSEEN_SEEDS, count_matches, overlap, score
from demo.pages import random_page
from demo.poster import poster
from harness import paths
from harness.pipelines import Stage, answering, encoded, request


@pytest.fixture(scope="module")
def client(server):
    shutil.copytree(REPOSITORY / PIPELINE, server.repository / PIPELINE)
    server.load(PIPELINE, None)
    return server.http


def run_demo(*arguments):
    command = [sys.executable, "-m", "demo", *arguments]
    return subprocess.run(command, cwd=paths.TOOLS, capture_output=True, text=True)


def test_the_model_is_small_and_deformable():
    assert MODEL_FILE.stat().st_size < 2_000_000
    assert [node.op_type for node in onnx.load(MODEL_FILE).graph.node].count("MMCVModulatedDeformConv2d") == 2


def test_overlap_is_intersection_over_union():
    assert overlap(Box(0, 0, 200, 100, 0), Box(100, 0, 200, 100, 0).corners()) == pytest.approx(
        1 / 3, abs=0.01
    )
    assert overlap(Box(0, 0, 300, 100, 0), Box(0, 0, 300, 100, np.pi / 2).corners()) == pytest.approx(
        1 / 5, abs=0.01
    )


@pytest.mark.parametrize("angle", [0, 0.3, -0.5])
def test_a_word_is_recovered_from_its_core(server, name, angle):
    word = Box(120, 90, 150, 40, angle)
    params = json.loads((REPOSITORY / PIPELINE / "1/pipeline.json").read_text())["pipeline"]["tasks"][2][
        "params"
    ]
    network = answering({"output": np.float32(core_map([word], (240, 180)) / 255)})
    Stage(component="DBHead", params=params).write(server.repository / name / "1", network)
    (found,) = server.http.infer(server.load(name, None), request(encoded(Image.new("L", (240, 180)))))[
        "quads"
    ][0]
    assert overlap(word, found) > 0.85


def test_words_are_found_on_unseen_pages(client):
    assert score(client, map(random_page, UNSEEN_SEEDS[:10])).hmean > 0.8


def test_a_large_picture_gets_boxes_in_its_own_pixels(client):
    page = poster()
    found = detect(client, encoded(page.image.resize((page.image.width * 3, page.image.height * 3)), "BMP"))
    assert count_matches([word.scaled(3) for word in page.words], found) > 0.8 * len(page.words)


def test_the_demo_takes_a_picture_of_any_size_and_mode(tmp_path):
    Image.new("L", (37, 5), 255).save(tmp_path / "blank.jpg")
    assert "found 0 words" in run_demo(tmp_path / "blank.jpg", "--output", tmp_path / "out.png").stdout
    assert Image.open(tmp_path / "out.png").size == (37, 5)


def test_the_demo_names_a_picture_that_it_cannot_read():
    assert "cannot read the picture: cannot identify image file" in run_demo(__file__).stderr
