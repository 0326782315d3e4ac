"""Rows share a run only where that changes no answer."""

import copy
from collections import Counter

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness import repository, sessions, shuffling, small_network, tool
from harness.graphs import parse
from harness.repository import full_batches, parameters, port

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def alone(model, x):
    """What plain ORT gives each row."""
    return np.concatenate([sessions.run(model, {"x": row[None]})["y"] for row in x])


def largest_run(server, name):
    return max(batch["batch_size"] for batch in server.statistics(name)["batch_stats"])


def frozen_by_tracing():
    """As Swin's window_reverse is exported. The shapes still come out right."""
    return parse(
        """(float[batch,4,6] x) => (float[batch,24] y) {
            one = Reshape(x, picture)  turned = Transpose<perm=[0,2,1]>(one)  y = Reshape(turned, rows) }""",
        picture=[1, 4, -1],
        rows=[-1, 24],
    )


def on_rows(body, functions="", opsets='"" : 16', **constants):
    return parse(
        f"(float[batch,4,6] x) => (float[batch,?,?] y) {{ {body} }} {functions}", opsets, **constants
    )


LOCAL = '"" : 16, "local" : 1'
SOFTEN = """<domain: "local", opset_import: ["" : 16]>
    soften <along> (p) => (q) { q = Softmax<axis: int = @along>(p) }"""
STEPS = """y = Loop<body = b (int64 i, bool c, float[?,?,?] v) => (bool d, float[?,?,?] w) {{
    d = Identity(c)  w = {} }}>(three, "", x)"""
MIXING = {
    "tracing": ("Reshape node 'one'", frozen_by_tracing()),
    "quantisation": (
        "DynamicQuantizeLinear node 'q'",
        on_rows("q, scale, zero = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, zero)"),
    ),
    "function": ("Softmax node 'y'", on_rows("y = local.soften<along=0>(x)", SOFTEN, LOCAL)),
    "loop": ("Loop node 'y'", on_rows(STEPS.format("Softmax<axis=0>(v)"), three=3)),
    "sequence_first": (
        "GRU node 'all'",
        on_rows(
            "all = GRU<hidden_size=2>(x, w, r)  y = Squeeze(all, second)",
            w=normal(1, 6, 6),
            r=normal(1, 6, 2),
            second=[1],
        ),
    ),
    "pool_indices": (
        "MaxPool node 'most'",
        on_rows("most, where = MaxPool<kernel_shape=[2]>(x)  y = Cast<to=1>(where)"),
    ),
    "custom_op": ("cummax node 'y'", on_rows("y, at = mmcv.cummax<dim=0>(x)", "", '"" : 16, "mmcv" : 1')),
}
APART = {
    "function": on_rows("y = local.soften<along=1>(x)", SOFTEN, LOCAL),
    "loop": on_rows(STEPS.format("Softmax<axis=1>(v)"), three=3),
    "recurrent": on_rows(
        """steps = Transpose<perm=[1,0,2]>(x)  all, last = LSTM<hidden_size=2>(steps, w, r)
        y = Transpose<perm=[1,0,2]>(last)""",
        w=normal(1, 8, 6),
        r=normal(1, 8, 2),
    ),
    "merged_heads": on_rows(
        """steps = Transpose<perm=[1,0,2]>(x)  split = Reshape(steps, heads)
            h = Transpose<perm=[1,0,2]>(split)
        k = Transpose<perm=[0,2,1]>(h)  s = MatMul(h, k)  p = Softmax(s)  mixed = MatMul(p, h)
        back = Transpose<perm=[1,0,2]>(mixed)  joined = Reshape(back, width)
        y = Transpose<perm=[1,0,2]>(joined)""",
        heads=[4, -1, 3],
        width=[4, -1, 6],
    ),
    "class_token": on_rows(
        """n = Shape<end=1>(x)  sizes = Concat<axis=0>(n, ones)  each = Expand(token, sizes)
            y = Concat<axis=1>(each, x)""",
        ones=[1, 1],
        token=normal(1, 1, 6),
    ),
    "classical": on_rows(
        """flat = Flatten(x)  scaled = ai.onnx.ml.Normalizer<norm="L2">(flat)
        few = ai.onnx.ml.ArrayFeatureExtractor(scaled, two)
        fitted = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0], intercepts=[3.0]>(few)
        y = Unsqueeze(fitted, second)""",
        opsets='"" : 16, "ai.onnx.ml" : 2',
        two=[0, 5],
        second=[1],
    ),
    "attention": on_rows("y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", opsets='"" : 23'),
    "rois": on_rows(
        """s = Shape(x)  n = Gather(s, zero)  numbers = Range(zero, n, one)  maps = Unsqueeze(x, second)
        corner = Gather<axis=2>(x, zero)  boxes = Abs(corner)
        pooled = RoiAlign<output_height=2>(maps, boxes, numbers)
        y = Squeeze(pooled, second)""",
        zero=0,
        one=1,
        second=[1],
    ),
}


@pytest.mark.parametrize("case", MIXING)
def test_rows_that_could_mix_run_singly(server, name, case):
    (culprit, model), x = MIXING[case], normal(4, 4, 6) * np.float32([1, 100, 1, 9])[:, None, None]
    expected = x if case == "custom_op" else alone(model, x)
    server.load(name, model, full_batches(4))
    answers = server.infer_together(name, [{"x": x[:1]}, {"x": x[1:2]}, {"x": x[2:]}])
    assert_allclose(np.concatenate([answer["y"] for answer in answers]), expected, atol=1e-5)
    assert (largest_run(server, name), server.statistics(name)["execution_count"]) == (1, 4)
    assert server.log().count(f"{name}: rows run singly, since {culprit} may let") == 1

    found = tool.report("inspect", server.repository / name / "1")
    assert (found["can_batch"], found["batching"]) == (False, "singly")
    assert culprit in found["batching_obstacle"]


@pytest.mark.parametrize("case", APART)
def test_rows_that_stay_apart_share_a_run(server, name, case):
    model, x = APART[case], normal(3, 4, 6)
    server.load(name, model, full_batches(3))
    answers = server.infer_together(name, [{"x": x[:1]}, {"x": x[1:]}])
    assert_allclose(np.concatenate([answer["y"] for answer in answers]), alone(model, x), atol=1e-5)
    assert largest_run(server, name) == 3
    assert tool.report("inspect", server.repository / name / "1")["can_batch"]


def test_a_model_with_our_ops_and_external_constants_stacks(server, name):
    version = repository.add(server.repository, name, None)
    model = copy.deepcopy(APART["merged_heads"])
    onnx.save(model, version / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert "dynamic_batching" in server.config(server.load(name, None))
    assert "dynamic_batching" in server.config(server.load(f"{name}_ours", small_network.network()))


def test_no_answer_depends_on_its_neighbours(server, name):
    seen = Counter()
    for seed in range(120):
        model, x = shuffling.generate(seed), normal(4, *shuffling.ROW)
        expected, own = alone(model, x), server.load(f"{name}_{seed}", model, full_batches(4))
        answers = server.infer_together(own, [{"x": x[:1]}, {"x": x[1:3]}, {"x": x[3:]}])
        found = np.concatenate([answer["y"] for answer in answers])
        assert_allclose(found, expected, atol=1e-4, err_msg=f"seed {seed}", strict=True)
        seen["stacked" if largest_run(server, own) > 1 else "singly"] += 1
        seen["mixing"] += mixes(model, x, expected)
        server.http.raw.unload_model(own)
    assert min(seen[kind] for kind in ("stacked", "singly", "mixing")) >= 30, seen


def mixes(model, x, expected):
    """Whether plain ORT answers the whole batch, and otherwise than row by row."""
    try:
        whole = sessions.run(model, {"x": x})["y"]
    except Exception:
        return False
    return whole.shape == expected.shape and not np.allclose(whole, expected, atol=1e-3)


def test_the_one_line_config_keeps_the_batch_axis_and_needs_no_batcher(server, protocol, name):
    config, x = server.config(server.load(name, frozen_by_tracing())), normal(3, 4, 6)
    assert (config["max_batch_size"], "dynamic_batching" in config) == (4, False)
    assert_array_equal(server.client(protocol).infer(name, {"x": x})["y"], alone(frozen_by_tracing(), x))


@pytest.mark.parametrize(
    ("model", "choice", "rows"), [(frozen_by_tracing(), "on", 2), (APART["loop"], "off", 1)]
)
def test_the_parameter_overrules_the_graph(server, name, model, choice, rows):
    server.load(name, model, parameters(stacking=choice))
    server.http.infer(name, {"x": normal(2, 4, 6)})
    assert largest_run(server, name) == rows


def test_a_batch_size_that_was_left_fixed_inside_is_not_folded_in(each_server, name):
    """The input was made dynamic after the export."""
    model = parse(
        """(float[batch,4,6] x) => (float[batch,24] y) <float[1,4,6] kept> {
            kept = Relu(x)  n = Shape<end=1>(kept)  sizes = Concat<axis=0>(n, rest)
            own = Reshape(kept, sizes)
            turned = Transpose<perm=[0,2,1]>(own)  y = Reshape(turned, rows) }""",
        rest=[4, -1],
        rows=[-1, 24],
    )
    x = normal(3, 4, 6)
    answer = each_server.http.infer(each_server.load(name, model), {"x": x})
    assert_array_equal(answer["y"], np.maximum(x, 0).transpose(0, 2, 1).reshape(3, 24))
    assert largest_run(each_server, name) == 3


def test_a_row_that_does_not_divide_evenly_fails_whatever_comes_with_it(server, name):
    model = parse(
        """(float[batch,width] x) => (float[batch,width] y) {
            pairs = Reshape(x, two)  soft = Softmax(pairs)  sizes = Shape(x)  y = Reshape(soft, sizes) }""",
        two=[-1, 2],
    )
    server.load(name, model, full_batches(2))
    assert all("Reshape" in own.message() for own in server.infer_together(name, [{"x": normal(1, 3)}] * 2))


def test_stacking_that_always_fails_is_given_up(server, name):
    model = on_rows("one = Reshape(x, picture)  y = Neg(one)", picture=[1, 4, 6])
    server.load(name, model, full_batches(2) + parameters(stacking="on"))
    for _ in range(5):
        x = normal(1, 4, 6)
        assert [own["y"].tolist() for own in server.infer_together(name, [{"x": x}] * 2)] == [
            (-x).tolist()
        ] * 2
    assert server.log().count(f"instance {name}_0_0 now runs requests singly") == 1


DETECTIONS = """(float[batch,2,4] boxes, float[batch,1,2] scores) => (float[batch,4] found) {{
    kept = NonMaxSuppression(boxes, scores, most, half, half)  where = Gather<axis=1>(kept, columns)
    rows = GatherND(boxes, where)  found = {} }}"""


@pytest.mark.parametrize(
    ("last", "limit"), [("Identity(rows)", 0), ("Slice(rows, first, most)", 4)], ids=["evident", "hidden"]
)
def test_an_axis_of_detections_may_be_called_batch(server, name, last, limit):
    model = parse(DETECTIONS.format(last), most=[10], first=[0], half=np.float32([0.5]), columns=[0, 2])
    assert server.config(server.load(name, model))["max_batch_size"] == limit
    boxes = np.float32([[[0, 0, 1, 1], [5, 5, 6, 6]]])
    blank = {"boxes": boxes + 100, "scores": np.float32([[[0.1, 0.1]]])}
    full = {"boxes": boxes, "scores": np.float32([[[0.9, 0.8]]])}
    both = {key: np.concatenate([blank[key], full[key]]) for key in full}
    answers = server.infer_together(name, [blank, full, both] * 4)
    assert [answer["found"].tolist() for answer in answers] == [[], *boxes.tolist() * 2] * 4


def test_rows_of_different_sizes_are_padded_as_detectors_pad_them(server, protocol, name):
    model = parse(
        """(float[batch,3] x, string[batch,3] words)
            => (float[batch,?,?] y, int64[batch,?] at, string[batch,?] kept) {
            most = ReduceMax<axes=[0]>(x)  count = Cast<to=7>(most)  k = Slice(count, zero, one, one)
            flat = Reshape(k, one)  best, at = TopK(x, flat)  kept = GatherElements<axis=1>(words, at)
            column = Unsqueeze(best, two)  row = Unsqueeze(best, one)  y = Mul(column, row) }""",
        zero=[0],
        one=[1],
        two=[2],
    )
    words = np.array([[b"a", b"bb", b""], [b"c", b"d", b"eee"], [b"f", b"g", b"h"]], object)
    x = np.float32([[1, 5, 0], [2, 0, 3], [0, 1, 1]])
    answer = server.client(protocol).infer(server.load(name, model), {"x": x, "words": words})
    assert answer["y"].tolist() == [[[25, 0], [0, 0]], [[9, 6], [6, 4]], [[0, 0], [0, 0]]]
    assert answer["at"].tolist() == [[1, -1], [2, 0], [-1, -1]]
    assert answer["kept"].tolist() == [[b"bb", b""], [b"eee", b"c"], [b"", b""]]


def test_a_model_that_needs_two_rows_still_takes_them(server, name):
    model = on_rows(
        "pair = Reshape(x, two)  turned = Neg(pair)  sizes = Shape(x)  y = Reshape(turned, sizes)",
        two=[2, 24],
    )
    x = normal(2, 4, 6)
    assert_array_equal(server.http.infer(server.load(name, model), {"x": x})["y"], -x)


def test_each_row_has_its_own_scalars(server, protocol, name):
    model = parse(
        """(float[n,4] x, float gain) => (float[n,4] y, float total, float[n,4] x) {
            y = Mul(x, gain)  total = ReduceSum<keepdims=0>(y) }"""
    )
    config = "max_batch_size: 4" + port("input", "x", "FP32", [4]) + port("input", "gain", "FP32", [1])
    config += "".join(port("output", key, "FP32", [size]) for key, size in [("y", 4), ("total", 1), ("x", 4)])
    server.load(name, model, config)
    for rows in (1, 3):
        x, gain = normal(rows, 4), normal(rows, 1)
        answer = server.client(protocol).infer(name, {"x": x, "gain": gain})
        assert_array_equal(answer["y"], x * gain)
        assert_array_equal(answer["x"], x)
        assert_allclose(answer["total"], (x * gain).sum(1, keepdims=True), atol=1e-5, strict=True)
