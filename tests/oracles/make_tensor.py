"""Records what PyTorch and mmcv give for the normalisations, attention, indexing ops and running extremes.

Run `.deps/oracles/bin/python -m tests.oracles.make_tensor`.
"""

from pathlib import Path

import torch
from mmcv.ops import CornerPool
from torch.nn import functional

from harness import recorded
from harness.recorded import Recording


def record(op, inputs, outputs, domain="mmdeploy", **attributes):
    inputs, outputs = ([tensor.contiguous().numpy() for tensor in group] for group in (inputs, outputs))
    return Recording(op, inputs, outputs, attributes, domain)


def normalizations():
    x, scale, bias = torch.randn(2, 3, 4, 9) * 3 + 1, torch.randn(3), torch.randn(3)
    gamma, beta = torch.randn(2, 4, 9)
    instance = functional.instance_norm(x, weight=scale, bias=bias, eps=0.1)
    last_axis = functional.layer_norm(x, [9], gamma[0], beta[0], eps=0.1)
    two_axes = functional.layer_norm(x, [4, 9], gamma, beta)
    stored = {"gamma": gamma[0].tolist(), "beta": beta[0].tolist(), "epsilon": [0.1]}
    return {
        "instance_norm": record("TRTInstanceNormalization", [x, scale, bias], [instance], epsilon=0.1),
        "instance_norm_mmcv": record(
            "MMCVInstanceNormalization", [x, scale, bias], [instance], "", epsilon=0.1
        ),
        "layer_norm_inputs": record("LayerNorm", [x, gamma, beta], [two_axes], affine=1),
        "layer_norm_attributes": record("LayerNorm", [x], [last_axis], "", **stored),
        "layer_norm_bare": record("LayerNorm", [x], [functional.layer_norm(x, [9])], ""),
        "layer_norm_v2": record("TRTLayerNormalizationv2", [x, gamma[0], beta[0]], [last_axis], epsilon=0.1),
    }


def attention():
    op, attend = "ScaledDotProductAttentionTRT", functional.scaled_dot_product_attention
    query, key, value = torch.randn(2, 7, 8), torch.randn(2, 19, 8), torch.randn(2, 19, 8)
    mask = torch.randn(7, 19).masked_fill(torch.rand(7, 19) < 0.3, -torch.inf)
    # Attending to an identity matrix returns the weights.
    both = [attend(query, key, values, mask) for values in (value, torch.eye(19).expand(2, -1, -1))]
    return {
        "attention_masked": record(op, [query, key, value, mask], both),
        "attention_without_weights": record(op, [query, key, value], [attend(query, key, value)]),
    }


def indexing():
    data, indices = torch.randn(2, 11, 4), torch.randint(11, (2, 6))
    labels = torch.randint(80, (2, 11))
    base = torch.randn(3, 4) * 20
    y, x = torch.meshgrid(torch.arange(4) * 8, torch.arange(5) * 16, indexing="ij")
    anchors = (torch.stack([x, y, x, y], dim=-1)[:, :, None] + base).reshape(-1, 4)
    sides = [torch.zeros(4, dtype=torch.int64), torch.zeros(5, dtype=torch.int64)]
    return {
        "gather_boxes": record("GatherTopk", [data, indices], [data.take_along_dim(indices[..., None], 1)]),
        "gather_labels": record("GatherTopk", [labels, indices.int()], [labels.take_along_dim(indices, 1)]),
        "priors": record("GridPriorsTRT", [base, *sides], [anchors], stride_h=8, stride_w=16),
        "mark": record("Mark", [labels], [labels], func="detector_forward", id=0),
    }


def extremes():
    x = torch.randint(-9, 9, (1, 2, 6, 21)).float()
    x[0, 1, 3, 8] = torch.nan
    cases = {
        f"{op}_{dim}": record(op, [x], getattr(torch, op)(x, dim), "mmcv", dim=dim)
        for op in ("cummax", "cummin")
        for dim in (2, -1)
    }
    for mode, side in enumerate(["top", "bottom", "left", "right"]):
        cases[f"corner_{side}"] = record("MMCVCornerPool", [x], [CornerPool(side)(x)], "mmcv", mode=mode)
    return cases


if __name__ == "__main__":
    torch.manual_seed(0)
    recorded.save(
        Path(__file__).with_name("tensor.npz"), normalizations() | attention() | indexing() | extremes()
    )
