"""The one pass from decoded pixels to a model's input, beside the same steps in Pillow and NumPy."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from inferd.graph import ElementType
from inferd.graph.model import Port
from inferd.tasks.vision.pictures import to_input
from inferd.tasks.vision.preprocessing import Preprocessing
from inferd.tasks.vision.resampling import resample

MODES = {1: "L", 3: "RGB"}
TYPES = ["uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
FITS = ["stretch", "letterbox", "crop"]


def noise(random, size, channels):
    """Black beside white shows a wrong weight most clearly."""
    shape = (size[1], size[0], channels)
    levels = random.integers(0, 256, shape) if random.integers(2) else 255 * random.integers(0, 2, shape)
    return Image.frombytes(MODES[channels], size, levels.astype(np.uint8).tobytes())


def any_size(random, longest):
    """Sides of a few pixels are as likely as long ones."""
    return tuple(np.exp(random.uniform(0, np.log(longest), 2)).astype(int).tolist())


def levels_of(picture):
    return np.atleast_3d(np.asarray(picture)).astype(int)


def resampled(picture, size, box):
    """Also checks that nothing is written beside the target."""
    channels = len(picture.getbands())
    framed = np.full((size[1] + 2, size[0] + 2, channels + 2), -1, np.int16)
    resample(picture, box, np.tile(np.arange(256, dtype=np.int16), (channels, 1)), target := framed[1:-1, 1:-1, 1:-1])
    assert (framed == -1).sum() == framed.size - target.size
    return target


def input_of(picture, orientation, preprocessing):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    picture.save(file := io.BytesIO(), "PNG", exif=exif, compress_level=0)
    return to_input(file.getvalue(), preprocessing, 10**8)


def plain_bytes(size, channels, fit):
    port = Port("x", ElementType.UINT8, ())
    return Preprocessing(port, *size, channels, False, False, fit, (1,) * channels, (0,) * channels)


def turned(picture, orientation):
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(picture)


def fitted_by_pillow(picture, orientation, size, fit):
    """Resizes the picture as it is stored, since blocks of pixels are averaged from that corner."""
    width, height = picture.size[:: -1 if orientation > 4 else 1]
    shown = size
    kept = (1, 1)
    scales = size[0] / width, size[1] / height
    if fit == "letterbox":
        shown = max(1, round(width * min(scales))), max(1, round(height * min(scales)))
    elif fit == "crop":
        kept = scales[0] / max(scales), scales[1] / max(scales)
    stored_size, kept = (shown[::-1], kept[::-1]) if orientation > 4 else (shown, kept)
    x, y = np.multiply(picture.size, np.subtract(1, kept) / 2)
    box = (x, y, picture.width - x, picture.height - y)
    small = picture.resize(stored_size, Image.Resampling.BILINEAR, box, reducing_gap=2)
    canvas = Image.new(picture.mode, size, (114,) * len(picture.getbands()))
    canvas.paste(turned(small, orientation), ((size[0] - shown[0]) // 2, (size[1] - shown[1]) // 2))
    return levels_of(canvas)


@pytest.mark.parametrize("channels", MODES)
def test_any_box_at_any_size_is_within_one_level_of_pillow_s_and_unbiased(channels):
    random = np.random.default_rng(channels)
    errors = []
    for _ in range(300):
        picture = noise(random, any_size(random, 500), channels)
        size = any_size(random, 200)
        margins = random.uniform(0, 0.45, 4) * random.integers(2)
        box = tuple((abs([0, 0, 1, 1] - margins) * (picture.size * 2)).tolist())
        want = picture.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=2)
        error = resampled(picture, size, box) - levels_of(want)
        assert abs(error).max() <= 1, (picture.size, size, box)
        errors.append(error.mean())
    assert abs(np.mean(errors)) < 0.1


@pytest.mark.parametrize("channels", MODES)
def test_a_picture_of_the_right_size_is_unchanged(channels):
    picture = noise(np.random.default_rng(1), (67, 45), channels)
    np.testing.assert_array_equal(resampled(picture, picture.size, (0, 0, 67, 45)), levels_of(picture))


@pytest.mark.parametrize("channels", MODES)
def test_each_plain_level_stays_exact(channels):
    random = np.random.default_rng(0)
    for level in range(256):
        picture = Image.new(MODES[channels], any_size(random, 100), (level,) * channels)
        assert np.unique(resampled(picture, any_size(random, 50), (0, 0, *picture.size))).tolist() == [level]


def test_a_picture_that_pillow_would_store_in_pieces_is_read():
    picture = noise(np.random.default_rng(0), (60, 50), 3).resize((2400, 2000))
    want = picture.resize((700, 600), Image.Resampling.BILINEAR)
    assert abs(resampled(picture, want.size, (0, 0, *picture.size)) - levels_of(want)).max() <= 1


def test_deep_grey_whose_pixels_are_numpy_s_is_read():
    levels = levels_of(noise(np.random.default_rng(0), (31, 17), 1))
    deep = Image.fromarray((levels[..., 0] * 257).astype(np.uint16))
    np.testing.assert_array_equal(input_of(deep, 1, plain_bytes(deep.size, 1, "stretch"))[0][0], levels)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_fit_and_rotation_is_within_one_level_of_pillow_s(fit, orientation):
    random = np.random.default_rng(orientation)
    for channels in [1, 3, 3] * 6:
        picture = noise(random, any_size(random, 400), channels)
        size = any_size(random, 120)
        got, _ = input_of(picture, orientation, plain_bytes(size, channels, fit))
        assert abs(got[0] - fitted_by_pillow(picture, orientation, size, fit)).max() <= 1, (picture.size, size)


@pytest.mark.parametrize("dtype", [ElementType(name) for name in TYPES], ids=TYPES)
@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("is_bgr", [False, True])
def test_each_type_and_layout_has_the_same_levels_normalised(dtype, is_planar, is_bgr):
    random = np.random.default_rng(0)
    for channels, fit in zip([3, 3, 3, 1, 1, 1], FITS * 2, strict=True):
        picture = noise(random, random.integers(5, 90, 2).tolist(), channels)
        size = random.integers(5, 40, 2).tolist()
        orientation = int(random.integers(1, 9))
        gains = tuple(random.uniform(0.01, 2, channels))
        offsets = tuple(random.uniform(-128, 10, channels))
        preprocessing = Preprocessing(Port("x", dtype, ()), *size, channels, is_planar, is_bgr, fit, gains, offsets)
        got, _ = input_of(picture, orientation, preprocessing)

        levels, _ = input_of(picture, orientation, plain_bytes(size, channels, fit))
        want = (levels[..., ::-1] if is_bgr else levels) * np.array(gains) + offsets
        want = want.round().clip(*dtype.limits) if dtype.is_integer else want
        want = want.transpose(0, 3, 1, 2) if is_planar else want
        np.testing.assert_array_equal(got, want.astype(dtype.numpy), strict=True)
