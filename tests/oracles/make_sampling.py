"""Writes sampling.npz: small nodes of the sampling ops, with the outputs that PyTorch and mmcv give.

Run it from the repository's root, as `.deps/oracles/bin/python -m tests.oracles.make_sampling`.
"""

import json
from itertools import product
from pathlib import Path

import numpy as np

from harness import sampling, sampling_torch
from harness.sampling import proposals, uniform


def nodes():
    for mode, padding, align in product(range(3), range(3), range(2)):
        yield sampling.grid_sampler((2, 2, 4, 5), uniform(-2, 2, 2, 3, 6, 2), mode, padding, align)
        if mode < 2:
            grid = uniform(-1.5, 1.5, 1, 2, 3, 3, 3)
            yield sampling.grid_sampler((1, 2, 3, 4, 5), grid, mode, padding, align)

    upright, rotated = (proposals(6, (40, 56), 2, rotated) for rotated in (False, True))
    shape = (2, 2, 10, 14)
    for aligned, ratio in product(range(2), (0, 2)):
        common = {"spatial_scale": 0.25, "aligned": aligned, "sampling_ratio": ratio}
        for mode, clockwise in (("avg", 0), ("max", 1)):
            yield sampling.roi_align(upright, shape, (2, 3), mode=mode, **common)
            yield sampling.roi_align(rotated, shape, (2, 3), clockwise=clockwise, **common)
    for flag, ratio, factor in ((1, 0, 1.0), (0, 2, 1.4)):
        common = {"finest_scale": 2, "sampling_ratio": ratio, "roi_scale_factor": factor, "aligned": flag}
        yield sampling.pyramid(upright, shape, 3, pool_mode=flag, **common)
        yield sampling.pyramid(rotated, shape, 3, clockwise=flag, **common)
        yield sampling.deform_roi_pool(upright, shape, (2, 3), 0.25, ratio)

    yield sampling.deform_attention([(9, 11), (5, 6)], (2, 3), queries=5, images=2)
    yield sampling.dcnv3((4, 5), (2, 3), remove_center=1)
    yield sampling.dcnv3((6, 7), (2, 3), kernel=(2, 3), stride=2)
    for scale, align in product([(2.0, 3.0), (1.5, 0.7)], range(2)):
        yield sampling.bicubic((1, 2, 5, 7), scale, align)
    yield sampling.carafe((2, 4, 2, 3), kernel=3, groups=2)
    yield sampling.carafe((1, 2, 3, 2), kernel=5, scale=3)
    for points in (1, 5):
        yield sampling.rotated_feature_align((2, 2, 6, 7), points)
    yield sampling.bev_pool((2, 4, 3, 5), 3, 6)


def main():
    arrays, cases = {}, []

    def keep(array):
        """Returns the array's key. Many cases share their inputs."""
        key = next((key for key, kept in arrays.items() if np.array_equal(kept, array)), str(len(arrays)))
        arrays[key] = array
        return key

    for node in nodes():
        inputs = {name: keep(array) for name, array in node.inputs.items()}
        output = keep(sampling_torch.run(node).numpy())
        cases.append({"op": node.op, "attributes": node.attributes, "inputs": inputs, "output": output})
    np.savez_compressed(Path(__file__).with_name("sampling.npz"), cases=json.dumps(cases), **arrays)


if __name__ == "__main__":
    main()
