"""Each step and decoder against OpenMMLab's own Python, as tests/oracles/make_pipelines.py recorded it."""

import os
from pathlib import Path

import numpy as np
import pytest

from harness import graphs, paths, pipelines
from harness.pipelines import Stage, answering, decode_mask, echo, request

CASES = pipelines.load(Path(os.environ.get("RUSTOPS_PIPELINE_CASES", paths.ORACLES / "pipelines.npz")))
DECODED = [name for name, case in CASES.items() if case.outputs]


def gaps(found, wanted):
    """For each corner of an outline, how far it lies from the other outline."""
    edges = np.roll(wanted, -1, 0) - wanted
    offsets = found[:, None] - wanted
    shares = ((offsets * edges).sum(-1) / np.maximum((edges**2).sum(-1), 1e-9)).clip(0, 1)
    return np.linalg.norm(offsets - shares[..., None] * edges, axis=-1).min(1)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_input_is_within_one_level(serve, case):
    (std,) = (step["std"] for step in case.stage.transforms if step["type"] == "Normalize")
    if case.arguments:
        found = seen_through_a_pose(serve, case)
    else:
        found = serve((Stage(case.stage.transforms), echo()), **case.parameters)(request(case.file))["scores"]
    levels = np.abs(found.reshape(case.input.shape) - case.input) * np.reshape(std, (-1, 1, 1))
    assert levels.max() <= 1.001


def seen_through_a_pose(serve, case):
    """Only a pose takes boxes. SimCC's scores, where the graph has decoded them, pass through unchanged."""
    network = graphs.parse(
        """(float[1, c, h, w] input) => (float[1, n, 2] simcc_x, float[1, n] simcc_y) {
            simcc_y = Flatten(input)
            column = Unsqueeze(simcc_y, last)
            simcc_x = Concat<axis = 2>(column, column)
        }""",
        last=[2],
    )
    stage = Stage(case.stage.transforms, "SimCCLabelDecode", {"export_postprocess": True})
    return serve((stage, network), **case.parameters)(request(case.file, **case.arguments))["keypoints"][
        ..., 2
    ]


@pytest.mark.parametrize("case", [CASES[name] for name in DECODED], ids=DECODED)
def test_the_findings_are_pythons(serve, case):
    answer = serve((case.stage, answering(case.outputs)), **case.parameters)(
        request(case.file, **case.arguments)
    )
    for name, wanted in case.expected.items():
        found = answer[name][0]
        assert len(found) == len(wanted), name
        if name in ("labels", "texts"):
            assert found.tolist() == wanted.tolist()
        elif name in ("scores", "text_scores"):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
        elif name in ("boxes", "keypoints"):
            # An angle or a score comes last.
            np.testing.assert_allclose(found, wanted, atol=0.05)
            np.testing.assert_allclose(found[..., -1], wanted[..., -1], atol=1e-3)
        elif name in ("quads", "polygons"):
            for own, other in zip(found, wanted, strict=True):
                assert max(gaps(own, other).max(), gaps(other, own).max()) <= 1.5
        elif name == "mask":
            assert found.shape == wanted.shape and (found == wanted).mean() >= 0.999
        else:
            for pair in zip(found, wanted, strict=True):
                own, other = (decode_mask(text, *answer["image_size"][0]) for text in pair)
                assert (own & other).sum() >= 0.99 * (own | other).sum()
                assert pair[0] == pair[1] or (own != other).any()
