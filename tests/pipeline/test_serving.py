"""Pipelines in Triton: their tensors, batches, parameters and chains."""

import base64
import json
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from harness import graphs, repository
from harness.pipelines import LOAD, Stage, answering, decode_mask, echo, encoded, request, scenery

PICTURE = encoded(scenery(80, 40))
HALVE = {"type": "Resize", "size": [40, 20]}
DETECTOR = Stage([LOAD, HALVE], "ResizeBBox", {"score_thr": 0.3})
DETS = np.float32([[1, 2, 11, 12, 0.9], [20, 4, 30, 18, 0.7], [5, 5, 9, 9, 0.4], [0, 0, 0, 0, 0]])
BOXES = {"dets": DETS, "labels": np.int64([0, 3, 0, -1])}
# It takes what is bright for text.
FINDER = Stage([LOAD | {"color_type": "grayscale"}, {"type": "Normalize", "mean": 0, "std": 255}], "DBHead")
BRIGHTNESS = graphs.parse(
    "(float[n, 1, h, w] input) => (float[n, 1, h, w] output) { output = Identity(input) }"
)
# It reads the strongest colour of each of two halves, as a letter.
READER = Stage(
    [LOAD, {"type": "Resize", "size": [2, 1], "interpolation": "area"}], "AttnConvertor", dictionary="b\ng\nr"
)
COLOURS = graphs.parse(
    """(float[n, 3, 1, 2] input) => (float[n, 2, 3] output) {
        planes = Squeeze(input, axis)
        output = Transpose<perm = [0, 2, 1]>(planes)
    }""",
    axis=[2],
)
POSE = Stage([LOAD, {"type": "TopDownAffine", "image_size": [8, 8]}], "DeepposeRegressionHeadDecode")
MIDDLE = answering({"output": np.float32([[0.5, 0.5]])})


def page(*words):
    """A line for each word of two letters, each of which is a bright block of its colour."""
    pixels = np.zeros((40 * len(words) + 9, 131, 3), np.uint8)
    for line, word in enumerate(words):
        for at, letter in enumerate(word):
            pixels[40 * line + 18 :][:10, 20 + 40 * at :][:, :40] = [
                255 if own == letter else 150 for own in "rgb"
            ]
    return encoded(pixels)


def test_the_one_line_config_lists_the_tensors(serve, server, name):
    serve((DETECTOR, answering(BOXES)))
    config = server.config(name)
    assert [(port["name"], port["optional"]) for port in config["input"]] == [
        ("image", False),
        ("score_threshold", True),
    ]
    assert [port["name"] for port in config["output"]] == ["image_size", "count", "boxes", "scores", "labels"]
    assert config["max_batch_size"] > 1 and "dynamic_batching" in config


def test_thresholds_are_set_for_a_model_and_for_each_picture(serve, client, name):
    serve((DETECTOR, answering(BOXES)), score_threshold=0.5)
    assert client.infer(name, request(PICTURE))["boxes"].tolist() == [(2 * DETS[:2, :4]).tolist()]
    answer = client.infer(name, request(PICTURE, PICTURE, PICTURE, score_threshold=[[0.8], [0], [1]]))
    assert answer["count"].tolist() == [[1], [3], [0]]
    assert answer["labels"].tolist() == [[0, -1, -1], [0, 3, 0], [-1, -1, -1]]
    assert not answer["boxes"][0, 1:].any() and not answer["scores"][2].any()
    assert client.infer(name, request(PICTURE, score_threshold=[[1]]), ["boxes"])["boxes"].shape == (1, 0, 4)


def test_plain_json_works(serve, server, name):
    serve((FINDER, BRIGHTNESS), (READER, COLOURS))
    for words in (["rg"], []):
        image = {
            "name": "image",
            "datatype": "BYTES",
            "shape": [1, 1],
            "data": [base64.b64encode(page(*words)).decode()],
        }
        with closing(HTTPConnection("127.0.0.1", server.ports["http"])) as connection:
            connection.request("POST", f"/v2/models/{name}/infer", json.dumps({"inputs": [image]}))
            outputs = {
                output["name"]: output["data"] for output in json.load(connection.getresponse())["outputs"]
            }
        assert (outputs["texts"], outputs["count"]) == (words, [len(words)])


def test_each_picture_of_a_batch_gets_the_answer_that_it_gets_alone(serve, server, name):
    files = [page("rg", "bb", "gr"), page("br"), PICTURE[:-200], page(), page("gg")]
    serve((FINDER, BRIGHTNESS), (READER, COLOURS), config=repository.full_batches(len(files)))
    together = server.infer_together(name, [request(file) for file in files])
    assert "cut off" in together.pop(2).message()
    assert [batch["batch_size"] for batch in server.statistics(name)["batch_stats"]] == [4]
    ask = serve((FINDER, BRIGHTNESS), (READER, COLOURS))
    for answer, file in zip(together, files[:2] + files[3:], strict=True):
        np.testing.assert_equal(answer, ask(request(file)))
    assert [sorted(answer["texts"][0]) for answer in together] == [
        [b"bb", b"gr", b"rg"],
        [b"br"],
        [],
        [b"gg"],
    ]


def test_a_chain_reads_any_number_of_texts_each_where_it_lies(serve):
    words = ["".join(pair) for pair in np.random.default_rng(0).choice(list("rgb"), (70, 2))]
    answer = serve((FINDER, BRIGHTNESS), (READER, COLOURS))(request(page(*words), page()))
    assert answer["count"].tolist() == [[70], [0]] and set(answer["texts"][1]) == {b""}
    lines = answer["quads"][0, :, :, 1].mean(1) // 40
    assert [text.decode() for text in answer["texts"][0, lines.argsort()]] == words


def test_a_recogniser_reads_the_quads_that_it_is_given(serve):
    ask = serve((READER, COLOURS))
    quad = np.float32([[20, 18], [100, 18], [100, 27], [20, 27]])
    assert ask(request(page("rg")))["texts"].tolist() == [[b"rg"]]
    upside_down, padding = np.roll(quad, 2, 0), 0 * quad
    assert ask(request(page("rg"), input_quads=[[quad, padding, upside_down]]))["texts"].tolist() == [
        [b"rg", b"gr"]
    ]
    assert ask(request(page("rg"), input_quads=np.empty((1, 0, 4, 2))))["count"].tolist() == [[0]]
    for quads, cause in [
        (quad * np.nan, "not finite"),
        (quad * 1e6, "max_input_pixels"),
        (quad * 1e36, "max_input_pixels"),
    ]:
        with pytest.raises(InferenceServerException, match=cause):
            ask(request(page("rg"), input_quads=[[quads]]))


def test_a_chain_finds_the_pose_of_each_sure_person(serve):
    stages = (DETECTOR, answering(BOXES)), (POSE, MIDDLE)
    ask = serve(*stages)
    assert ask(request(PICTURE))["keypoints"].tolist() == [[[[12, 14, 1]]]]
    assert ask(request(PICTURE, score_threshold=[[0.95]]))["keypoints"].shape == (1, 0, 0, 3)
    answer = serve(*stages, crop_label="any", score_threshold=0.1)(request(PICTURE))
    np.testing.assert_allclose(answer["keypoints"][0, :, 0, :2], DETS[:3, :2] + DETS[:3, 2:4])


def test_label_maps_are_padded_to_the_largest(serve):
    stage = Stage([LOAD, HALVE], "ResizeMask", {"num_classes": 5})
    mask = serve((stage, answering({"output": np.full((1, 20, 40), 4)})))(request(PICTURE, page()))["mask"]
    assert (mask.dtype, mask.shape) == (np.uint8, (2, 40, 131))
    assert (mask[0, :, :80] == 4).all() and (mask[0, :, 80:] == 255).all() and (mask[1, 9:] == 255).all()


def test_a_full_or_an_empty_mask_is_one_run(serve):
    stage = replace(DETECTOR, component="ResizeInstanceMask")
    masks = np.float32([1, 0, 0, 0]).reshape(4, 1, 1)
    full, empty, _ = serve((stage, answering(BOXES | {"masks": masks})))(request(PICTURE))["masks"][0]
    assert decode_mask(full, 40, 80).all() and not decode_mask(empty, 40, 80).any()
    assert (len(full), len(empty)) == (4, 3)


def test_it_serves_unbatched_and_with_listed_tensors(serve):
    ports = repository.port("input", "image", "STRING", [1]) + repository.port(
        "output", "boxes", "FP32", [-1, 4]
    )
    answer = serve((DETECTOR, answering(BOXES)), config=ports)({"image": np.array([PICTURE], object)})
    assert {name: array.shape for name, array in answer.items()} == {"boxes": (3, 4)}


def test_a_folder_that_served_tensors_still_does(serve, server, name):
    tensor = np.ones((1, 3, 2, 2), np.float32)
    ask = serve((Stage(), echo()), config='default_model_filename: "end2end.onnx"\n')
    assert ask({"input": tensor})["output"].shape == (1, 12)
    server.load(name, echo())
    assert ask({"input": tensor})["output"].shape == (1, 12)


def test_the_cache_tells_thresholds_apart_and_keeps_no_error(serve):
    ask = serve((DETECTOR, answering(BOXES)), config="response_cache { enable: true }\n")
    for _ in range(2):
        assert [ask(request(PICTURE, score_threshold=[[own]]))["count"].item() for own in (0.8, 0.1, 1)] == [
            1,
            3,
            0,
        ]
        with pytest.raises(InferenceServerException, match="not a JPEG"):
            ask(request(b"?"))


def test_warm_up_runs_a_picture(serve, server, name):
    def sample(source):
        image = f'key: "image" value {{ data_type: TYPE_STRING dims: 1 {source} }}'
        return f'model_warmup {{ name: "one" batch_size: 2 inputs {{ {image} }} }}\n'

    (folder := server.repository / name / "warmup").mkdir(parents=True)
    (folder / "picture").write_bytes(len(PICTURE).to_bytes(4, "little") + PICTURE)
    stage = DETECTOR, answering(BOXES)
    with pytest.raises(InferenceServerException, match="warmup sample 'one': the file is empty"):
        serve(stage, config=sample("zero_data: true"))
    assert serve(stage, config=sample('input_data_file: "picture"'))(request(PICTURE))["count"].item() == 3


def test_an_ensemble_passes_boxes_from_one_pipeline_to_another(server, name):
    for part, stage, network in [("people", DETECTOR, answering(BOXES)), ("pose", POSE, MIDDLE)]:
        stage.write(server.repository / part / "1", network)
        server.load(part, None)
    config = """platform: "ensemble"
        max_batch_size: 4
        input { name: "image" data_type: TYPE_STRING dims: 1 }
        output { name: "keypoints" data_type: TYPE_FP32 dims: [-1, -1, 3] }
        ensemble_scheduling {
          step { model_name: "people" model_version: -1
                 input_map { key: "image" value: "image" }
                 output_map { key: "boxes" value: "found" } }
          step { model_name: "pose" model_version: -1
                 input_map { key: "image" value: "image" }
                 input_map { key: "input_boxes" value: "found" }
                 output_map { key: "keypoints" value: "keypoints" } }
        }"""
    repository.add(server.repository, name, None, config, backend="")
    server.http.raw.load_model(name)
    keypoints = server.http.infer(name, request(PICTURE))["keypoints"]
    np.testing.assert_allclose(keypoints[0, :, 0, :2], DETS[:3, :2] + DETS[:3, 2:4])


@pytest.mark.parametrize(
    ("stages", "config", "cause"),
    [
        ([Stage([LOAD, {"type": "mmdet.Sharpen"}])], "", "step 'mmdet.Sharpen': rustops has no such step"),
        ([Stage([HALVE | {"size": [0, 5]}])], "", "step 'Resize': 'size' cannot be [0,5]"),
        ([Stage([HALVE | {"interpolation": "lanczos"}])], "", "no interpolation 'lanczos'"),
        ([Stage([*FINDER.transforms, HALVE])], "", "only Pad can follow Normalize"),
        ([Stage(component="FCEHead")], "", "component 'FCEHead': rustops has no decoder"),
        ([Stage(component="CTCConvertor")], "", "dict_file.txt: No such file"),
        ([DETECTOR], "", 'outputs are ["output"], but pipeline.json\'s decoder reads ["dets", "labels"]'),
        ([FINDER, POSE], "", "DeepposeRegressionHeadDecode cannot follow DBHead"),
        (
            [FINDER],
            repository.parameters(mask_thr="high"),
            "parameter 'mask_thr' must be a number, not 'high'",
        ),
        ([FINDER], repository.port("input", "input", "FP32", [3, -1, -1]), "no input 'input', only image"),
    ],
)
def test_a_load_fails_with_its_cause(serve, stages, config, cause):
    with pytest.raises(InferenceServerException) as refusal:
        serve(*((stage, echo()) for stage in stages), config=config)
    assert cause in refusal.value.message()


def test_outputs_of_a_wrong_shape_fail_the_request(serve):
    with pytest.raises(
        InferenceServerException, match=r"'dets' is \[4, 3\] for a picture, but must be \[boxes, 5\]"
    ):
        serve((DETECTOR, answering(BOXES | {"dets": DETS[:, :3]})))(request(PICTURE))
    with pytest.raises(InferenceServerException, match="has 3 classes, but the dictionary has 2"):
        serve((replace(READER, dictionary="a\nb"), COLOURS))(request(PICTURE))
