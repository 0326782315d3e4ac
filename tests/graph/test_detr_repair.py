"""mmdeploy's DETR head gives each picture its own boxes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import detr, sessions, tool
from harness.repository import parameters
from harness.small_network import save

GIVEN = detr.inputs(3)
FORMS = pytest.mark.parametrize("folded_for", [0, 3], ids=["traced", "folded"])


@FORMS
@pytest.mark.parametrize("rewriting", ["on", "off"])
def test_served(each_server, name, folded_for, rewriting):
    model = detr.head(folded_for=folded_for)
    assert not np.array_equal(sessions.run(model, GIVEN)["dets"], detr.expected(GIVEN))
    each_server.load(name, model, parameters(rewriting=rewriting))
    assert_array_equal(each_server.http.infer(name, GIVEN)["dets"], detr.expected(GIVEN))


@FORMS
def test_converted_and_compared(tmp_path, folded_for):
    file, converted = save(tmp_path, detr.head(folded_for=folded_for)), tmp_path / "converted.onnx"
    assert [repair["nodes"] for repair in tool.report("inspect", file)["repairs"]] == [["picked"]]
    assert len(tool.report("convert", file, converted, status=0)["repairs"]) == 1
    assert_array_equal(sessions.run(converted, GIVEN)["dets"], detr.expected(GIVEN))
    assert tool.report("inspect", converted)["repairs"] == []
    reference = save(tmp_path, {"dets": detr.expected(GIVEN)})
    tool.report("compare", file, "--inputs", save(tmp_path, GIVEN), "--against", reference, status=0)


@FORMS
def test_another_stride_is_left_alone(server, name, folded_for):
    model = detr.head(stride=2, folded_for=folded_for)
    answer = server.http.infer(server.load(name, model), GIVEN)
    assert_array_equal(answer["dets"], sessions.run(model, GIVEN)["dets"])
