"""mmdeploy's RoIAlign for each level runs as one op, and graphs that only look like it keep their answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import graphs, paths, sessions
from harness.profiled import run_profiled
from harness.sampling import features, proposals

FUSED = "RoutedRoiAlign"
STRIDES = (4, 8, 16)
IMAGE = (64, 96)
BINS = "output_height=3, output_width=2"
CONSTANTS = {
    **{f"n{number}": np.int64(number) for number in range(5)},
    **{f"v{number}": np.int64([number]) for number in range(8)},
    **{f"shift{level}": np.float32([-stride / 2]) for level, stride in enumerate(STRIDES)},
    "end": np.int64([np.iinfo(np.int64).max]),
    "corners": np.int64([1, 2, 3, 4]),
    "swapped": np.int64([2, 1, 4, 3]),
    "each_level": np.int64([0, 1, 2]),
    "blank_rois": np.zeros((6, 5), np.float32),
    "blank_sizes": np.int64([6, 5, 3, 2]),
    "finest": np.float32(6),
    "ln2": np.float32(np.log(2)),
    "lowest": np.float32(0),
    "highest": np.float32(len(STRIDES) - 1),
    "growth": np.float32(1.25),
}

LEVELS = """
    shape = Shape(rois)  count = Gather(shape, n0)  counts = Unsqueeze<axes=[0]>(count)
    sizes = Concat<axis=0>(counts, v5, v3, v2)  zeros = ConstantOfShape<value=float[1] {0}>(sizes)
    c0 = Gather<axis=1>(rois, n0)  c1 = Gather<axis=1>(rois, n1)  c2 = Gather<axis=1>(rois, n2)
    c3 = Gather<axis=1>(rois, n3)  c4 = Gather<axis=1>(rois, n4)
    width = Sub(c3, c1)  height = Sub(c4, c2)  area = Mul(width, height)  side = Sqrt(area)
    ratio = Div(side, finest)  log = Log(ratio)  octave = Div(log, ln2)  whole = Floor(octave)
    clipped = Clip(whole, lowest, highest)  levels = Cast<to=7>(clipped)
"""
RESCALING = """
    g3 = Mul(c3, growth)  u0 = Unsqueeze<axes=[-1]>(c0)  u1 = Unsqueeze<axes=[-1]>(c1)
    u2 = Unsqueeze<axes=[-1]>(c2)  u3 = Unsqueeze<axes=[-1]>(g3)  u4 = Unsqueeze<axes=[-1]>(c4)
    grown = Concat<axis=-1>(u0, u1, u2, u3, u4)
"""
PADDING = """
    blank = ConstantOfShape<value=float[1] {{0}}>(blank_sizes)  all_zeros = Concat<axis=0>(blank, zeros)
    all_rois = Concat<axis=0>(blank_rois, {rois})  all_levels = Concat<axis=0>(each_level, each_level, levels)
"""
# In these, # stands for the level's number.
LEVEL = """
    is_own# = Equal({levels}, n#)  found# = NonZero(is_own#)  column# = Transpose<perm=[1,0]>(found#)
    chosen# = Squeeze<axes=[1]>(column#)  own# = Gather({rois}, chosen#)
    {pooling}
    count# = Shape(chosen#)  places# = Unsqueeze<axes=[-1]>(chosen#)  shape# = Shape({before})
    rest# = Slice(shape#, v1, end, v0)  sizes# = Concat<axis=0>(count#, rest#)
    updates# = Reshape(pooled#, sizes#)  after# = ScatterND({before}, places#, updates#)
"""
COLUMNS = """
    first# = Gather<axis=1>(own#, v0)  flat# = Squeeze<axes=[1]>(first#)  images# = Cast<to=7>(flat#)
    boxes# = Gather<axis=1>(own#, corners)
"""
POOLINGS = {
    "standard": COLUMNS + "pooled# = RoiAlign<{attributes}>(x#, boxes#, images#)",
    "shifted": COLUMNS
    + "moved# = Add(boxes#, shift#)  pooled# = RoiAlign<{attributes}>(x#, moved#, images#)",
    "mmcv": "pooled# = mmdeploy.MMCVRoiAlign<{attributes}, aligned=1>(x#, own#)",
    "rotated": "pooled# = mmdeploy.MMCVRoIAlignRotated<{attributes}, aligned=1, clockwise=1>(x#, own#)",
}


def extractor(pooling="shifted", is_padded=True, is_rescaled=False, columns=5):
    """The text of the nodes that mmdeploy writes at opset 11."""
    rois, levels, before = "grown" if is_rescaled else "rois", "levels", "zeros"
    nodes = LEVELS + RESCALING * is_rescaled
    if pooling == "rotated":
        nodes = nodes.replace("Mul(width, height)", "Mul(c3, c4)")
    if is_padded:
        nodes += PADDING.format(rois=rois)
        rois, levels, before = "all_rois", "all_levels", "all_zeros"
    for level, stride in enumerate(STRIDES):
        own = POOLINGS[pooling].format(attributes=f"{BINS}, sampling_ratio=0, spatial_scale={1 / stride}")
        nodes += LEVEL.format(levels=levels, rois=rois, pooling=own, before=before).replace("#", str(level))
        before = f"after{level}"
    nodes += f"y = Slice({before}, v6, end, v0)" if is_padded else f"y = Identity({before})"
    maps = "".join(f", float[2,5,{IMAGE[0] // s},{IMAGE[1] // s}] x{n}" for n, s in enumerate(STRIDES))
    return f"(float[N,{columns}] rois{maps}) => (float[M,5,3,2] y) {{ {nodes} }}"


def parsed(text, opset=11):
    return graphs.parse(text, f'"" : {opset}, "mmdeploy" : 1', **CONSTANTS)


def request_of(count=24, rotated=False):
    """Some RoIs cross the map's edge, and some are under a pixel. The second is flipped, and has no level."""
    rois = proposals(count, IMAGE, images=2, rotated=rotated)
    rois[1:2, 3] = -rois[1:2, 3] if rotated else rois[1:2, 1] - 5
    maps = {f"x{n}": features(2, 5, IMAGE[0] // s, IMAGE[1] // s) for n, s in enumerate(STRIDES)}
    return {"rois": rois, **maps}


def checked_ops(server, name, model, inputs):
    """The op library runs mmcv's ops one level at a time, and ORT does all the rest."""
    expected = sessions.run(model, inputs, paths.OP_LIBRARY)
    answer, ops = run_profiled(server, name, model, inputs)
    for output, array in expected.items():
        assert_allclose(answer[output], array, atol=1e-5, strict=True)
    return ops


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_padded": False},
        {"is_rescaled": True},
        {"is_rescaled": True, "is_padded": False},
        {"pooling": "standard"},
        {"pooling": "mmcv"},
        {"pooling": "rotated", "is_padded": False, "columns": 6},
    ],
    ids=lambda options: "_".join(map(str, options.items())),
)
@pytest.mark.on_real_gpu
def test_the_levels_become_one_op(each_server, name, options):
    inputs = request_of(rotated=options.get("pooling") == "rotated")
    ops = checked_ops(each_server, name, parsed(extractor(**options)), inputs)
    assert (ops[FUSED], ops["NonZero"], ops["ScatterND"], ops["ConstantOfShape"]) == (1, 0, 0, 0)


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.on_real_gpu
def test_levels_may_have_no_rois(server, name, count):
    assert checked_ops(server, name, parsed(extractor()), request_of(count))[FUSED] == 1


def test_a_later_opset_has_its_own_half_pixel(server, name):
    text = extractor("standard").replace("Unsqueeze<axes=[0]>(count)", "Unsqueeze(count, v0)")
    for level in range(len(STRIDES)):
        for op, axis, value in ("Squeeze", 1, "column"), ("Squeeze", 1, "first"), ("Unsqueeze", -1, "chosen"):
            text = text.replace(f"{op}<axes=[{axis}]>({value}{level})", f"{op}({value}{level}, v1)")
    assert checked_ops(server, name, parsed(text, opset=16), request_of())[FUSED] == 1


def test_an_exposed_level_is_still_computed(server, name):
    model = parsed(extractor())
    model.graph.output.append(graphs.value("pooled1", ["own", 5, 3, 2]))
    ops = checked_ops(server, name, model, request_of())
    assert (ops[FUSED], ops["StandardRoiAlign"]) == (1, 1)


NEAR_MISSES = {
    "ones_for_zeros": ("{0}>(sizes)", "{1}>(sizes)"),
    "levels_out_of_order": ("Equal(all_levels, n1)", "Equal(all_levels, n0)"),
    "another_comparison": ("Equal(all_levels, n1)", "Greater(all_levels, n0)"),
    "other_levels": ("Equal(all_levels, n1)", "Equal(levels, n1)"),
    "rois_without_their_padding": ("Concat<axis=0>(blank_rois, rois)", "Concat<axis=0>(rois, blank_rois)"),
    "levels_with_less_padding": ("each_level, each_level, levels", "each_level, levels"),
    "some_padding_kept": ("Slice(after2, v6", "Slice(after2, v5"),
    "rows_cut_short": ("Slice(after2, v6, end", "Slice(after2, v6, v7"),
    "every_other_row": ("v6, end, v0)", "v6, end, v0, v2)"),
    "a_level_skipped": ("ScatterND(after1", "ScatterND(after0"),
    "another_shift": ("Add(boxes1, shift1)", "Add(boxes1, shift0)"),
    "one_level_unshifted": ("(x1, moved1", "(x1, boxes1"),
    "swapped_corners": ("(own1, corners)", "(own1, swapped)"),
    "another_ratio": ("sampling_ratio=0, spatial_scale=0.125", "sampling_ratio=1, spatial_scale=0.125"),
    "largest_sample": ("sampling_ratio=0", 'mode="max", sampling_ratio=0'),
    "transposed_bins": (BINS, "output_height=2, output_width=3"),
    "scaled_results": ("updates1 = Reshape(pooled1,", "more = Mul(pooled1, growth) updates1 = Reshape(more,"),
}


@pytest.mark.parametrize("change", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_is_left_alone(server, name, change):
    assert change[0] in extractor()
    assert checked_ops(server, name, parsed(extractor().replace(*change)), request_of())[FUSED] == 0


def test_rois_with_a_spare_column_are_left_alone(server, name):
    inputs = request_of()
    inputs["rois"] = np.pad(inputs["rois"], [(0, 0), (0, 1)])
    assert checked_ops(server, name, parsed(extractor(is_padded=False, columns=6)), inputs)[FUSED] == 0


@pytest.mark.gpu
def test_a_gpu_takes_f16_without_the_casts_round_each_level(gpu_passes_server, name):
    """As a converter leaves it, with the RoIs in f32."""
    text = extractor().replace("float[2,", "float16[2,").replace("float[M", "float16[M")
    text = text.replace("value=float[1]", "value=float16[1]")
    for level in range(len(STRIDES)):
        text = text.replace(f"pooled{level} =", f"wide{level} = Cast<to=1>(x{level}) full{level} =")
        text = text.replace(f"(x{level}, moved", f"(wide{level}, moved")
        text = text.replace(f"count{level} =", f"pooled{level} = Cast<to=10>(full{level}) count{level} =")
    inputs = {
        key: array if key == "rois" else array.astype(np.float16) for key, array in request_of().items()
    }
    expected = sessions.run(parsed(extractor()), {key: array.astype("f") for key, array in inputs.items()})
    answer, ops = run_profiled(gpu_passes_server, name, parsed(text), inputs)
    # Half of f16's step below 1.
    assert_allclose(answer["y"], expected["y"], atol=2**-12 + 1e-5)
    assert (answer["y"].dtype, ops[FUSED], ops["Cast"]) == (np.float16, 1, 1)
