"""`rustops inspect` and `rustops init`."""

import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper

from harness import graphs, paths, sessions, tool
from harness.small_network import INPUT, OUTPUT, image, network, save


def test_a_model_that_can_be_served(tmp_path):
    found = tool.report("inspect", save(tmp_path, network()), status=0)
    assert found["inputs"] == [{"name": INPUT, "dtype": "f32", "shape": ["batch", 3, "h", "w"]}]
    assert found["can_batch"]
    assert any("deform" in rewrite["nodes"] for rewrite in found["rewrites"])
    assert found["custom_ops"] == [
        {"op": "mmdeploy::MMCVModulatedDeformConv2d", "nodes": 1, "runs_on": "rustops: CPU and CUDA"}
    ]


@pytest.mark.parametrize(
    ("device", "place", "is_laid_out"), [("cpu", "this CPU", False), ("cuda", "CUDA", True)]
)
def test_rewrites_are_listed_for_a_device_that_need_not_be_there(tmp_path, device, place, is_laid_out):
    arguments = ["inspect", save(tmp_path, network()), "--device", device]
    descriptions = [rewrite["description"] for rewrite in tool.report(*arguments, status=0)["rewrites"]]
    assert ("a layer is laid out for the GPU" in descriptions) == is_laid_out
    assert f"Rewrites for speed on {place}" in tool.run(*arguments).stdout


def test_layers_are_left_to_tensorrt(tmp_path):
    assert not tool.report("inspect", save(tmp_path, network()), "--device", "tensorrt", status=0)["rewrites"]


def test_every_missing_op_and_bad_attribute_is_listed(tmp_path):
    ops = [("acme", "One"), ("", "Two"), ("com.microsoft", "Gelu"), ("mmcv", "MMCVCornerPool"), ("", "Relu")]
    nodes = [helper.make_node(op, ["x"], [op], domain=domain) for domain, op in ops]
    file = save(tmp_path, graphs.model(nodes, [graphs.value("x", [1, 2])], [graphs.value("One", None)]))
    found = tool.report("inspect", file, status=1)
    assert found["missing_ops"] == ["Two", "acme::One"]
    assert [op["runs_on"] for op in found["custom_ops"]] == [
        "missing",
        "missing",
        "ONNX Runtime",
        "rustops: CPU only",
    ]
    assert found["faults"] == ["MMCVCornerPool node 'MMCVCornerPool': attribute 'mode' is missing"]
    assert not found["can_batch"]
    assert "Missing ops: Two, acme::One." in tool.run("inspect", file).stdout


def test_a_graph_that_onnx_runtime_refuses_is_a_problem(tmp_path):
    model = network()
    model.graph.node[1].input[0] = "nowhere"
    assert "nowhere" in tool.report("inspect", save(tmp_path, model), status=1)["faults"][0]


def build(folder, name, source, *flags):
    path = folder / name
    command = ["g++", "-shared", "-fPIC", "-o", path, "-x", "c++", "-", "-x", "none", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def test_a_library_is_diagnosed_without_being_loaded(tmp_path):
    source = """
        template <typename T> void launch(const T*, int);
        extern "C" void OrtGetApiBase();
        int helper();
        __attribute__((constructor)) void start() { __builtin_trap(); }
        void RegisterCustomOps(float* x) { launch(x, helper()); OrtGetApiBase(); }
    """
    helper_library = build(tmp_path, "libhelper.so", "int helper() { return 1; }")
    library = build(tmp_path, "libops.so", source, f"-L{tmp_path}", "-lhelper", "-Wl,-rpath,$ORIGIN")
    found = tool.report("inspect", library, status=1)
    assert found["undefined_symbols"] == ["OrtGetApiBase", "void launch<float>(float const*, int)"]
    assert (found["missing_dependencies"], found["mangled_entry"]) == ([], "_Z17RegisterCustomOpsPf")

    helper_library.unlink()
    found = tool.report("inspect", library, status=1)
    assert found["missing_dependencies"] == ["libhelper.so"] and "helper()" in found["undefined_symbols"]
    library.write_bytes(library.read_bytes()[:2000])
    assert "cut short" in tool.refusal("inspect", library)


def test_a_dependency_that_is_too_old_shows_in_a_symbols_version(tmp_path):
    def build_helper(version):
        (tmp_path / "versions").write_text(f"{version} {{ global: *; }};")
        build(
            tmp_path,
            "libhelper.so",
            "int helper() { return 1; }",
            f"-Wl,--version-script={tmp_path}/versions",
        )

    build_helper("NEW")
    source = "int helper(); int use() { return helper(); }"
    library = build(tmp_path, "libops.so", source, f"-L{tmp_path}", "-lhelper", "-Wl,-rpath,$ORIGIN")
    tool.report("inspect", library, status=0)
    build_helper("OLD")
    assert tool.report("inspect", library, status=1)["undefined_symbols"] == ["helper() [NEW]"]


def test_our_own_libraries_are_sound():
    assert tool.report("inspect", paths.OP_LIBRARY, status=0)["is_op_library"]
    assert not tool.report("inspect", paths.BACKENDS / "rustops/libtriton_rustops.so", status=0)[
        "is_op_library"
    ]


def test_init_writes_a_folder_that_triton_serves(tmp_path, server, name):
    file = save(tmp_path, network(), save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert tool.run("init", file, server.repository, "--name", name).returncode == 0
    server.http.raw.load_model(name)
    expected = sessions.run(network(), image(), paths.OP_LIBRARY)[OUTPUT]
    np.testing.assert_allclose(server.http.infer(name, image())[OUTPUT], expected, atol=1e-4)

    config = server.repository / name / "config.pbtxt"
    config.write_text(
        config.read_text().replace("# max_batch", "max_batch").replace("# dynamic_", "dynamic_")
    )
    server.http.raw.load_model(name)
    assert server.config(name)["max_batch_size"] == 16


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "dbnet").mkdir()
    file = save(tmp_path, network()).rename(tmp_path / "dbnet/end2end.onnx")
    assert tool.run("init", file, tmp_path / "models").returncode == 0
    config = tmp_path / "models/dbnet/config.pbtxt"
    config.write_text("mine")
    assert "already exists" in tool.refusal("init", file, tmp_path / "models")
    assert config.read_text() == "mine"


@pytest.mark.parametrize(
    ("option", "value"), [("--name", "../up"), ("--name", ""), ("--op-library", "absent.so")]
)
def test_init_leaves_nothing_after_a_failure(tmp_path, option, value):
    assert value in tool.refusal("init", save(tmp_path, network()), tmp_path / "models", option, value)
    assert not list(tmp_path.glob("*/*"))


def test_paths_may_have_spaces_and_accents(tmp_path, server):
    folder = tmp_path / "données d'été"
    folder.mkdir()
    file, saved, name = folder / "modèle 2.onnx", folder / "entrées 1.npz", "mod_le_2"
    onnx.save(network(), file, save_as_external_data=True, location="poids é.bin")
    np.savez(saved, **image())
    tool.report("inspect", file, status=0)
    tool.report("run", file, "--inputs", saved, "--save", folder / "résultat 1", status=0)
    tool.report("convert", file, folder / "à part.onnx", status=0)
    page = ["--html", folder / "écart 1.html"]
    tool.report("compare", file, "--inputs", saved, "--against", folder / "résultat 1", *page, status=0)
    assert tool.run("init", file, server.repository).returncode == 0
    assert server.http.infer(server.load(name, None), image())[OUTPUT].shape == (2, 2, 10, 12)
