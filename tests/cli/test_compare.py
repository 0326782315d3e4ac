"""`rustops compare`."""

from html.parser import HTMLParser

import numpy as np
import pytest
from onnx import helper

from harness import graphs, tool
from harness.small_network import INPUT, NODES, OUTPUT, image, network, save


@pytest.fixture
def compare(tmp_path):
    def run(against, *options, status, model=None):
        other = against if isinstance(against, str) else save(tmp_path, against)
        files = [save(tmp_path, model or network()), "--inputs", save(tmp_path, image())]
        return tool.report("compare", *files, "--against", other, *options, status=status)

    return run


def negation(name="y", dtype="f4"):
    node = helper.make_node("Neg", ["x"], [name])
    return graphs.model([node], [graphs.value("x", ["n"], dtype)], [graphs.value(name, ["n"], dtype)])


def test_a_model_agrees_with_itself_and_the_fusions_are_named(compare):
    found = compare("cpu", status=0)
    assert found["first_divergence"] is None
    assert [row["node"] for row in found["layers"]] == list(NODES)
    assert [row["tensor"] for row in found["outputs"]] == [OUTPUT]
    assert found["fusions_off"]["Relu"] == 2 and "Conv" not in found["fusions_off"]
    # Only our rewriting can fold an activation into the custom op.
    plain = compare("cpu", "--no-rewriting", status=0)
    assert plain["fusions_off"].get("Relu", 0) < 2
    # Both sides then have the same kernels. Ours round otherwise than ONNX Runtime's.
    assert [(row["node"], row["max_error"]) for row in plain["layers"]] == [(name, 0) for name in NODES]


def test_a_changed_weight_spreads_downstream_unless_isolated(compare):
    changed = network(change=("offset", "head"))
    changed.graph.node.reverse()
    spread = compare(changed, status=1)
    assert spread["first_divergence"] == "offset"
    assert spread["divergent_nodes"] == ["offset", "deform", "deform_relu", "sum", "head"]
    assert compare(changed, "--isolate", status=1)["divergent_nodes"] == ["offset", "head"]
    assert [row["node"] for row in compare(changed, "--fail-fast", status=1)["layers"]] == NODES[:3]
    assert compare(changed, "--atol", "1000", status=0)["first_divergence"] is None


def test_rows_are_in_an_order_that_runs(compare):
    backwards = network()
    backwards.graph.node.reverse()
    found = compare(network(change=("stem",)), model=backwards, status=1)
    assert (found["first_divergence"], found["layers"][-1]["node"]) == ("stem", "head")


@pytest.mark.parametrize("mode", [[], ["--isolate"]])
def test_the_f16_form_gets_a_wider_default_tolerance(compare, mode):
    half = network(dtype=np.float16)
    assert compare(half, *mode, status=0)["layers"][0]["max_error"] > 0
    assert compare(half, *mode, "--atol", "1e-6", "--rtol", "0", status=1)["first_divergence"] == "stem"


@pytest.mark.parametrize("name", ["layers.npz", "folder"])
def test_saved_layers_are_a_reference_that_brings_its_inputs(tmp_path, name):
    changed, saved = save(tmp_path, network(change=("deform",))), tmp_path / name
    tool.report("run", changed, "--shape", f"{INPUT}=1x3x8x8", "--seed", 7, "--all-layers", "--save", saved)
    found = tool.report("compare", save(tmp_path, network()), "--against", saved, "--isolate", status=1)
    assert found["divergent_nodes"] == ["deform"]


def test_a_reference_may_hold_only_some_layers(tmp_path):
    inputs, saved = save(tmp_path, image()), tmp_path / "layers.npz"
    changed = save(tmp_path, network(change=("deform",)))
    tool.report("run", changed, "--inputs", inputs, "--all-layers", "--save", saved)
    some = save(tmp_path, {name: np.load(saved)[name] for name in (INPUT, "/stem/out:0", "/sum/out:0")})
    found = tool.report("compare", save(tmp_path, network()), "--against", some, status=1)
    assert [row["node"] for row in found["layers"]] == ["stem", "sum"]
    assert found["divergent_nodes"] == ["sum"]


def row_for(folder, own, reference, *options):
    arrays = save(folder, {"x": -own, "y": reference})
    model = save(folder, negation(dtype=own.dtype))
    return tool.report("compare", model, "--against", arrays, *options)["layers"][0]


def test_the_errors_are_numpys(tmp_path):
    rng = np.random.default_rng(0)
    own = rng.normal(size=5000).astype("f4")
    reference = own + rng.normal(0, 0.01, 5000)
    row = row_for(tmp_path, own, reference, "--atol", "0.005", "--rtol", "0.01")
    assert row["mismatched"] == np.sum(~np.isclose(own, reference, atol=0.005, rtol=0.01)) > 0
    assert row["max_error"] == pytest.approx(np.abs(own - reference).max())
    norms = [np.linalg.norm(array) for array in (own - reference, own, reference)]
    assert row["relative_error"] == pytest.approx(norms[0] / max(norms[1:]))


@pytest.mark.parametrize(
    ("own", "reference", "diverges"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0001], False),
        ([1e4, 0.0], [1e4, 0.1], False),
        ([1.0, 0.0], [1.0, 0.1], True),
        ([np.nan], [1.0], True),
        ([1.0], [np.inf], True),
        ([-np.inf], [np.inf], True),
        ([1.0, 1.0], [1.0], True),
        ([100000], [100001], True),
    ],
)
def test_odd_values_shapes_and_integers(tmp_path, own, reference, diverges):
    assert row_for(tmp_path, np.array(own), np.array(reference))["diverges"] == diverges


def test_a_divergence_is_reported_though_the_next_layer_cannot_run_on_it(tmp_path):
    model = negation()
    model.graph.node.append(helper.make_node("Add", ["x", "y"], ["z"]))
    saved = save(tmp_path, {"x": np.ones(2, "f4"), "y": np.ones(3, "f4")})
    result = tool.run("compare", save(tmp_path, model), "--against", saved, "--isolate")
    assert result.returncode == 1 and "shape [2], not [3]" in result.stdout
    assert "stopped at node 'z'" in result.stderr


def test_a_reference_that_cannot_serve_is_refused(tmp_path):
    model = save(tmp_path, negation())
    for against, cause in [
        ("gpu", "neither a file nor a device"),
        (save(tmp_path, {"z": np.zeros(1)}), "no tensor with the name"),
        (save(tmp_path, network()), f"takes input '{INPUT}'"),
    ]:
        assert cause in tool.refusal("compare", model, "--against", against)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    name = '</title></td><script>alert("&amp;")</script>'
    saved = save(tmp_path, {"x": np.ones(2, "f4"), name: np.ones(2, "f4")})
    result = tool.run(
        "compare", save(tmp_path, negation(name)), "--against", saved, "--html", tmp_path / "r.html"
    )
    assert f"First divergence: {name} (Neg): 2 of 2 differ" in result.stdout
    page = Page((tmp_path / "r.html").read_text())
    tags = [tag for tag, _ in page.tags]
    assert name in page.text and "script" not in tags and tags.count("circle") == 1
    assert all("src" not in own and own.get("href", "#").startswith("#") for _, own in page.tags)


@pytest.mark.parametrize(("last", "status"), [("ReduceSum(picked)", 0), ("Identity(picked)", 1)])
def test_a_near_tie_matters_only_if_the_outputs_differ(tmp_path, last, status):
    def ranker(nudge):
        return graphs.parse(
            f"""(float[3] x) => (float[?] y) {{ scores = Add(x, nudge)  best, order = TopK(scores, two)
                picked = Gather(boxes, order)  y = {last} }}""",
            nudge=np.float32([nudge, -nudge, 0]),
            two=[2],
            boxes=np.float32([10, 20, 30]),
        )

    files = [
        save(tmp_path, content) for content in (ranker(1e-6), {"x": np.float32([1, 1, 0])}, ranker(-1e-6))
    ]
    found = tool.report("compare", files[0], "--inputs", files[1], "--against", files[2], status=status)
    assert found["first_divergence"] == ("best" if status else None)
    assert [row["tensor"] for row in found["layers"] if row["is_near_tie"]] == ([] if status else ["order"])
