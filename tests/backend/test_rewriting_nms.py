"""Standard NonMaxSuppression on our kernels gives ONNX Runtime's rows, in its order."""

import itertools
from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper
from tritonclient.utils import InferenceServerException

from harness import graphs, sessions
from harness.detections import Scene, by_class, corners
from harness.profiled import profiling, run_profiled

pytestmark = pytest.mark.on_gpu
LIMITS = {"keep": np.int64([7]), "iou": np.float32([0.4]), "score": np.float32([1e-4])}
ONE_INSTANCE = "instance_group { count: 1 kind: KIND_CPU }"
MOST = np.iinfo(np.int64).max


def nms(limits=tuple(LIMITS), constants=None, opset=11, **attributes):
    """`limits` names the node's optional inputs. Those that are not constants are fed."""
    node = helper.make_node("NonMaxSuppression", ["boxes", "scores", *limits], ["rows"], **attributes)
    inputs = [
        graphs.value("boxes", ["images", "count", 4]),
        graphs.value("scores", ["images", None, "count"]),
    ]
    inputs += [
        graphs.value(key, [1], LIMITS[key].dtype)
        for key in graphs.feed(dict.fromkeys(limits), constants or ())
    ]
    return graphs.model([node], inputs, [graphs.value("rows", ["kept", 3], np.int64)], constants, opset)


def crowd(is_centred=False):
    """Whole pixels and few scores, so that IoUs and scores tie. Some boxes are flipped, and some are flat."""
    boxes, scores = Scene(40, 2, 3, images=2).draw()
    boxes = np.round(boxes[..., :4] / 8)
    boxes[:, ::5, 2] *= -1
    boxes[:, ::7, 3] *= -1
    boxes[:, ::11, 3] = 0
    return {"boxes": boxes if is_centred else corners(boxes), "scores": by_class(np.round(scores * 8) / 8)}


def limited(tensors, keep=MOST, iou=0.5, score=-1):
    return tensors | {"keep": np.int64([keep]), "iou": np.float32([iou]), "score": np.float32([score])}


@pytest.fixture
def rows_of(each_server, name):
    """Loads a model, and gives a function that asks it and holds the answer to plain ORT's."""
    loaded, counts = ExitStack(), []

    def load(model):
        counts.append(loaded.enter_context(profiling(each_server, name, model)))
        oracle = sessions.session(model)

        def ask(inputs):
            rows = each_server.http.infer(name, inputs)["rows"]
            assert_array_equal(rows, oracle.run(None, inputs)[0], str(inputs), strict=True)
            return rows

        return ask

    with loaded:
        yield load
    # Otherwise ORT was compared with itself.
    assert all(ops["StandardNMS"] and not ops["NonMaxSuppression"] for ops in counts)


@pytest.mark.parametrize("are_fed", [False, True], ids=["constant", "fed"])
@pytest.mark.parametrize(
    "limits",
    ["", ",,", "keep", "keep,,", "keep,iou", "keep,,score", ",iou,score", "keep,iou,score"],
    ids=lambda limits: limits.replace(",", "_"),
)
def test_any_limit_may_be_absent(each_server, name, limits, are_fed):
    limits = limits.split(",") if limits else []
    given = {key: LIMITS[key] for key in limits if key}
    model, inputs = (nms(limits), crowd() | given) if are_fed else (nms(limits, given), crowd())
    answer, ops = run_profiled(each_server, name, model, inputs, ONE_INSTANCE)
    assert_array_equal(answer["rows"], sessions.run(model, inputs)["rows"], strict=True)
    assert (len(answer["rows"]) > 0) == ("keep" in limits)
    assert (ops["StandardNMS"], ops["NonMaxSuppression"]) == (1, 0)


def test_scalar_limits_at_the_first_opset(rows_of):
    scalars = {key: array.reshape(()) for key, array in LIMITS.items()}
    assert len(rows_of(nms(constants=scalars, opset=10))(crowd())) > 0


@pytest.mark.parametrize("is_centred", [0, 1])
def test_limits_at_their_ends_and_at_ties(rows_of, is_centred):
    ask, tensors = rows_of(nms(center_point_box=is_centred)), crowd(is_centred)
    changes = {
        "keep": [-MOST, -1, 0, 1, 3, 40, 1 << 32],
        "iou": [0, -0.0, 1e-40, 0.25, np.nextafter(np.float32(1), 0), 1],
        "score": [-np.inf, -0.0, 0, 0.125, 1, np.inf, np.nan],
    }
    for key, values in changes.items():
        assert len({len(ask(limited(tensors, **{key: value}))) for value in values}) > 2


def test_an_iou_at_the_threshold_does_not_suppress_and_ties_go_by_index(rows_of):
    ask = rows_of(nms())
    boxes = np.float32([[[0, 0, 1, 3], [0, 1, 1, 4], [0, 0, 1, 3]]])
    tensors = {"boxes": boxes, "scores": np.float32([[[-0.0, 0, 0]]])}
    assert ask(limited(tensors, iou=0.5))[:, 2].tolist() == [0, 1]
    assert ask(limited(tensors, iou=np.nextafter(np.float32(0.5), 0)))[:, 2].tolist() == [0]


@pytest.mark.parametrize("is_centred", [0, 1])
def test_boxes_and_scores_that_are_not_finite(rows_of, is_centred):
    ask, tensors = rows_of(nms(center_point_box=is_centred)), crowd(is_centred)
    rng = np.random.default_rng(0)
    for array in tensors.values():
        array.flat[rng.integers(array.size, size=40)] = rng.choice([np.nan, np.inf, -np.inf, 3e38, 1e-30], 40)
    for iou in 0, 0.5:
        ask(limited(tensors, iou=iou))


def test_empty_inputs(rows_of):
    ask = rows_of(nms())
    for images, classes, count in itertools.product([0, 2], repeat=3):
        tensors = {
            "boxes": np.ones((images, count, 4), "f"),
            "scores": np.ones((images, classes, count), "f"),
        }
        assert len(ask(limited(tensors))) == images * classes * count


def test_many_survivors(rows_of):
    boxes, scores = Scene(900, 1, 100).upright()
    assert len(rows_of(nms())(limited({"boxes": boxes, "scores": by_class(scores)}, iou=0.7))) > 512


def test_a_bad_request_is_refused_and_the_next_is_served(rows_of):
    ask = rows_of(nms())
    for iou in -0.1, 1.5, np.nan:
        with pytest.raises(InferenceServerException, match="iou_threshold must be from 0 to 1"):
            ask(limited(crowd(), iou=iou))
    with pytest.raises(InferenceServerException, match=r"boxes \[2, 39, 4\]"):
        ask(limited(crowd()) | {"boxes": crowd()["boxes"][:, 1:]})
    assert len(ask(limited(crowd()))) > 0
