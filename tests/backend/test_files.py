"""Where a model's files may lie, and what they may hold."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from harness import graphs, repository
from harness.graphs import unary, value

X = {"x": np.float32([[1, -2]])}


@pytest.mark.parametrize(
    ("path", "config"),
    [
        ("modèle 2.onnx", 'default_model_filename: "modèle 2.onnx"'),
        ("model.onnx/model.onnx", 'platform: "onnxruntime_onnx"'),
        ("model.onnx", 'cc_model_filenames { key: "9.0" value: "only_for_that_gpu.onnx" }'),
    ],
    ids=["named", "folder", "by_gpu"],
)
def test_file_names(server, name, path, config):
    file = repository.add(server.repository, name, None) / path
    file.parent.mkdir(exist_ok=True)
    onnx.save(unary("Neg", ["n", 2]), file)
    assert server.http.infer(server.load(name, None, config), X)["y"].tolist() == [[-1, 2]]


def with_external_data(version, rewritten):
    """y = reshape(x @ weight) + bias, with every initializer and constant outside the file."""
    weight, bias = np.arange(2000, dtype=np.float32).reshape(2, 1000), np.ones(500, np.float32)
    nodes = [
        make_node("Mark", ["x"], ["marked"], domain="mmdeploy")
        if rewritten
        else make_node("Identity", ["x"], ["marked"]),
        make_node("MatMul", ["marked", "weight"], ["product"]),
        make_node("Reshape", ["product", "shape"], ["rows"]),
        make_node("Constant", [], ["bias"], value=onnx.numpy_helper.from_array(bias, "bias")),
        make_node("Add", ["rows", "bias"], ["y"]),
    ]
    model = graphs.model(
        nodes, [value("x", [1, 2])], [value("y", [2, 500])], {"weight": weight, "shape": np.array([2, 500])}
    )
    options = {"size_threshold": 0, "convert_attribute": True}
    onnx.save(model, version / "model.onnx", save_as_external_data=True, location="weights.bin", **options)
    return (X["x"] @ weight).reshape(2, 500) + bias


@pytest.mark.parametrize("rewritten", [False, True])
def test_external_data(each_server, name, rewritten):
    expected = with_external_data(repository.add(each_server.repository, name, None), rewritten)
    assert each_server.http.infer(each_server.load(name, None), X)["y"].tolist() == expected.tolist()


@pytest.mark.parametrize("config", ["", repository.parameters(rewriting="off")], ids=["default", "as_is"])
def test_new_weights_may_be_copied_over_those_of_a_loaded_model(each_server, name, config):
    table, request = np.arange(100_000, dtype=np.float32), {"x": np.array([1, 99_999])}
    gather = make_node("Gather", ["table", "x"], ["y"])
    model = graphs.model([gather], [value("x", [2], np.int64)], [value("y", [2])], {"table": table})
    version = repository.add(each_server.repository, name, None)
    onnx.save(model, version / "model.onnx", save_as_external_data=True, location="weights.bin")
    each_server.load(name, None, config)
    for content in (-table).tobytes(), b"":
        (version / "weights.bin").write_bytes(content)
        assert each_server.http.infer(name, request)["y"].tolist() == [1, 99_999]


def test_damaged_external_data(server, name, load_error):
    version = repository.add(server.repository, name, None)
    with_external_data(version, rewritten=True)
    (version / "weights.bin").write_bytes(b"short")
    assert "tensor 'weight': 'weights.bin' is cut short" in load_error(None)
    model = onnx.load(version / "model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../config.pbtxt"
    (version / "model.onnx").write_bytes(model.SerializeToString())
    assert "lies outside the model's folder" in load_error(None)


def test_a_rewritten_model_over_2_gb(each_server, name):
    size, count = 300_000_000, 2
    version = repository.add(each_server.repository, name, None)
    nodes = [make_node("Mark", ["x"], ["index"], domain="mmdeploy")]
    nodes += [make_node("Gather", [f"table{n}", "index"], [f"y{n}"]) for n in range(count)]
    model = graphs.model(nodes, [value("x", [2], np.int64)], [value(f"y{n}", [2]) for n in range(count)])
    # A sparse file: only each table's last element is written.
    with (version / "weights.bin").open("wb") as file:
        for n in range(count):
            file.seek(4 * size * (n + 1) - 4)
            file.write(np.float32(n + 1).tobytes())
            table = model.graph.initializer.add(name=f"table{n}", dims=[size], data_type=1, data_location=1)
            for key, text in {"location": "weights.bin", "offset": 4 * size * n, "length": 4 * size}.items():
                table.external_data.add(key=key, value=str(text))
    answer = each_server.http.infer(each_server.load(name, model), {"x": np.array([0, size - 1])})
    each_server.unload(name)
    assert [answer[f"y{n}"].tolist() for n in range(count)] == [[0, 1], [0, 2]]


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("model.onnx", b"ftrt\0\0\0\0", "TensorRT engine. Serve the ONNX file"),
        ("model.plan", b"ptrt\0\0\0\0", "TensorRT engine. Serve the ONNX file"),
        ("model.onnx", unary("Neg", [2]).SerializeToString()[:-9], "is not an ONNX model"),
        ("model.onnx", b"", "holds no graph"),
    ],
    ids=["engine", "plan", "truncated", "empty"],
)
def test_a_file_that_is_no_model(server, name, load_error, file, content, reason):
    (repository.add(server.repository, name, None) / file).write_bytes(content)
    assert reason in load_error(None)
