"""Which files are read, and how. Pillow is the oracle."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from tritonclient.utils import InferenceServerException

from harness.pipelines import LOAD, Stage, echo, encoded, request, scenery

RGB = Stage([LOAD | {"channel_order": "rgb"}])
PICTURE = Image.fromarray(scenery(45, 31))
JPEG, PNG = encoded(PICTURE, "JPEG"), encoded(PICTURE)
ORIENTATION = 0x112


def seen(ask, file):
    answer = ask(request(file))
    return answer["scores"].reshape(-1, *answer["image_size"][0]).transpose(1, 2, 0)


def opened(file, tmp_path):
    (tmp_path / "file").write_bytes(file)
    return Image.open(tmp_path / "file")


def refusal(ask, inputs):
    with pytest.raises(InferenceServerException) as refused:
        ask(inputs)
    return refused.value.message()


def test_each_kind_of_file_is_read_as_pillow_reads_it(serve, tmp_path):
    ask = serve((RGB, echo()))
    clear = PICTURE.convert("RGBA")
    clear.putalpha(40)
    files = {
        "baseline": JPEG,
        "progressive": encoded(PICTURE, "JPEG", progressive=True),
        "unsubsampled": encoded(PICTURE, "JPEG", subsampling=0),
        "grey JPEG": encoded(PICTURE.convert("L"), "JPEG"),
        "CMYK": encoded(PICTURE.convert("CMYK"), "JPEG"),
        "stray bytes between headers": JPEG[:20] + bytes(5) + JPEG[20:],
        "bytes after the end": JPEG + b"more",
        "grey PNG": encoded(PICTURE.convert("L")),
        "palette": encoded(PICTURE.quantize(16)),
        "alpha": encoded(clear),
        "WebP": encoded(PICTURE, "WEBP"),
        "BMP": encoded(PICTURE, "BMP"),
    }
    for kind, file in files.items():
        assert np.abs(seen(ask, file) - np.asarray(opened(file, tmp_path).convert("RGB"))).max() <= 1, kind
    deep = np.arange(0, 60000, 100, np.uint16).reshape(20, 30)
    assert np.abs(seen(ask, encoded(deep)) - (deep[..., None] >> 8)).max() <= 1


def test_base64_is_read_in_its_usual_forms(serve):
    ask = serve((RGB, echo()))
    for text in (
        base64.b64encode(PNG),
        base64.encodebytes(PNG),
        b"data:image/png;base64," + base64.b64encode(PNG),
    ):
        np.testing.assert_array_equal(seen(ask, text), PICTURE)


@pytest.mark.parametrize("obeys", [True, False])
def test_exif_orientation_is_obeyed_unless_turned_off(serve, obeys, tmp_path):
    ask = serve((RGB, echo()), **({} if obeys else {"exif_orientation": "off"}))
    for kind in ("JPEG", "PNG", "WEBP"):
        for orientation in range(1, 9):
            exif = Image.Exif()
            exif[ORIENTATION] = orientation
            picture = opened(file := encoded(PICTURE, kind, exif=exif), tmp_path)
            assert (
                np.abs(
                    seen(ask, file) - np.asarray(ImageOps.exif_transpose(picture) if obeys else picture)
                ).max()
                <= 1
            )


def claiming(width, height):
    """A PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_a_bad_file_is_refused_with_its_cause(serve):
    ask = serve((Stage([LOAD, {"type": "Resize", "size": [256, -1]}]), echo()))
    progressive = encoded(PICTURE, "JPEG", progressive=True)
    for file, cause in [
        (b"", "the file is empty"),
        (b"hello, world", "not a JPEG, PNG, WebP or BMP file"),
        (encoded(PICTURE, "GIF"), "it is a GIF file"),
        (JPEG[:100], "JPEG file is cut off"),
        (JPEG[:-60], "JPEG file is cut off"),
        (progressive[:-200], "JPEG file is cut off"),
        (PNG[:-300], "PNG file is cut off"),
        (PNG[:60] + bytes(40) + PNG[100:], "PNG file is damaged"),
        (encoded(PICTURE, "WEBP")[:-90], "WEBP file is"),
        (claiming(30000, 30000), "30000 x 30000, over the limit of 67108864 pixels (max_pixels)"),
        (encoded(scenery(1, 5000)), "256 x 1280000, over the limit of 16777216 pixels (max_input_pixels)"),
    ]:
        assert cause in refusal(ask, request(file))
    assert "image 1: the file is empty" in refusal(ask, request(PNG, b""))
    assert ask(request(PNG))["image_size"].tolist() == [[31, 45]]


def test_the_limits_are_parameters(serve):
    ask = serve(
        (Stage([LOAD, {"type": "Pad", "pad_to_square": True}]), echo()),
        max_pixels=1400,
        max_input_pixels=2000,
    )
    assert "(max_pixels)" in refusal(ask, request(encoded(scenery(38, 37), "JPEG")))
    assert "(max_input_pixels)" in refusal(ask, request(PNG))
    assert ask(request(encoded(scenery(40, 35))))["scores"].shape == (1, 3 * 40 * 40)


def test_damaged_files_never_panic(serve):
    ask, rng = serve((RGB, echo()), max_pixels=100_000), np.random.default_rng(0)
    for file in (
        JPEG,
        encoded(PICTURE, "JPEG", progressive=True),
        PNG,
        encoded(PICTURE, "WEBP"),
        encoded(PICTURE, "BMP"),
    ):
        for _ in range(40):
            damaged = np.frombuffer(file, np.uint8).copy()
            damaged[rng.integers(0, min(len(file), 700), 2)] = rng.integers(0, 256, 2)
            try:
                assert seen(ask, damaged.tobytes()).shape[2] == 3
            except InferenceServerException as refused:
                assert refused.status() == "400", refused.message()
