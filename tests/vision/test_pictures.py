"""From a picture's file to a model's input."""

import re

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from inferd.config.schema import ImageSettings
from inferd.errors import BadRequestError, SetupError, TooLargeError
from inferd.graph import ElementType
from inferd.graph.model import Port, Signature
from inferd.tasks.vision import pictures
from inferd.tasks.vision.pictures import to_input
from inferd.tasks.vision.pipeline import make_pipeline
from inferd.tasks.vision.resampling import resample
from support.vision import picture, saved

SCORES = Port("y", ElementType.FLOAT32, (1, 3))
COLOUR = (200, 100, 50)
KINDS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF"]


def preprocessing(shape=(1, 24, 32, 3), dtype="uint8", port=None, **settings):
    signature = Signature((Port("x", ElementType(dtype), shape, **port or {}),), (SCORES,))
    return make_pipeline("my model", signature, ImageSettings(**settings), {}).preprocessing


def pixels(content, *arguments, **settings):
    return to_input(content, preprocessing(*arguments, **settings), 10**7)[0][0]


def plain(colour=COLOUR, mode="RGB", size=(64, 48)):
    return Image.new(mode, size, colour)


@pytest.mark.parametrize(
    ("content", "want"),
    [
        (saved(plain()), COLOUR),
        (saved(plain(), "WEBP", lossless=True), COLOUR),
        (saved(plain(), "JPEG", progressive=True), COLOUR),
        (saved(plain().convert("CMYK"), "JPEG"), COLOUR),
        (saved(plain().quantize()), COLOUR),
        (saved(plain(77, "L"), "JPEG"), (77,) * 3),
        (saved(plain(1, "1")), (255,) * 3),
        (saved(plain(77 * 257, "I;16")), (77,) * 3),
        (saved(plain((0, 0, 0, 128), "RGBA")), (127,) * 3),
        (saved(plain((0, 0), "LA")), (255,) * 3),
        (saved(plain().quantize(), transparency=0), (255,) * 3),
    ],
    ids=["png", "webp", "progressive", "cmyk", "palette", "grey", "bits", "deep", "alpha", "grey alpha", "key"],
)
def test_every_kind_of_picture_gives_its_colour(content, want):
    np.testing.assert_allclose(pixels(content), np.broadcast_to(want, (24, 32, 3)), atol=1, rtol=0)


@pytest.mark.parametrize(
    ("stored", "kind", "options", "want"),
    [
        (plain(), "BMP", {}, COLOUR),
        (plain(), "GIF", {"save_all": True, "append_images": [plain("blue")]}, COLOUR),
        (plain(), "MPO", {"save_all": True, "append_images": [plain("blue")]}, COLOUR),
        (plain(), "AVIF", {"quality": 100}, COLOUR),
        (plain(), "TIFF", {"save_all": True, "append_images": [plain("blue")]}, COLOUR),
        (plain(), "TIFF", {"compression": "tiff_lzw"}, COLOUR),
        (plain(), "TIFF", {"compression": "jpeg"}, COLOUR),
        (plain().convert("CMYK"), "TIFF", {}, COLOUR),
        (plain(77 * 257, "I;16"), "TIFF", {}, (77,) * 3),
        (plain(77 * 257, "I;16B"), "TIFF", {}, (77,) * 3),
    ],
    ids=lambda value: value.mode if isinstance(value, Image.Image) else str(value)[:20],
)
def test_other_formats_give_their_first_picture(stored, kind, options, want):
    got = pixels(saved(stored, kind, **options))
    np.testing.assert_allclose(got, np.broadcast_to(want, (24, 32, 3)), atol=1, rtol=0)


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_as_a_viewer_turns_it(tmp_path, orientation, kind, resize):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    options = {"TIFF": {}, "AVIF": {"speed": 10}}.get(kind, {"quality": 95})
    picture((320, 160), (90, 10, 150, 70)).save(file := tmp_path / "picture", kind, exif=exif, **options)
    with Image.open(file) as stored:
        upright = saved(ImageOps.exif_transpose(stored))
    (got, framing), (want, wanted_framing) = (
        to_input(content, preprocessing(resize=resize), 10**7) for content in (file.read_bytes(), upright)
    )
    assert framing == wanted_framing
    assert np.abs(got.astype(int) - want).mean() < 1.5


@pytest.mark.parametrize(
    ("side", "resize", "decoded"),
    [
        (224, "stretch", (480, 270)),
        (300, "stretch", (480, 270)),
        (320, "stretch", (960, 540)),
        (300, "crop", (960, 540)),
        (480, "letterbox", (480, 270)),
        (481, "letterbox", (960, 540)),
        (2000, "stretch", (1920, 1080)),
    ],
)
def test_a_jpeg_is_decoded_as_small_as_the_model_allows(monkeypatch, side, resize, decoded):
    content, sizes = saved(plain(size=(1920, 1080)), "JPEG"), []
    monkeypatch.setattr(pictures, "resample", lambda x, *more: sizes.append(x.size) or resample(x, *more))
    np.testing.assert_allclose(pixels(content, (1, side, side, 3), resize=resize)[side // 2, 0], COLOUR, atol=1)
    assert sizes == [decoded]


def test_the_three_ways_to_fit():
    stripes = Image.fromarray(np.uint8([0, 250, 250, 0]).repeat(40)[None].repeat(40, 0))
    stretched, boxed, cropped = (
        pixels(saved(stripes), (1, 16, 16, 1), resize=each)[..., 0] for each in ("stretch", "letterbox", "crop")
    )
    assert stretched[[0, 15]][:, [0, 8, 15]].tolist() == [[0, 250, 0]] * 2
    assert boxed[:, 8].tolist() == [114] * 6 + [250] * 4 + [114] * 6
    assert np.unique(cropped).tolist() == [250]


@pytest.mark.parametrize(
    ("dtype", "port", "settings", "want"),
    [
        ("float32", {"mean": (100,), "std": (50,)}, {}, [2, 0, -1]),
        ("float16", {"mean": (100,), "std": (50,)}, {"std": (1, 2, 4)}, [100, 0, -12.5]),
        ("float32", {}, {"mean": (50, 0, 0), "std": 1, "channel_order": "bgr"}, [0, 100, 200]),
        ("uint8", {"mean": (127.5,), "std": (127.5,)}, {}, COLOUR),
        ("int8", {"scale": 1 / 255, "zero_point": -128}, {"mean": 0, "std": 255}, [72, -28, -78]),
        ("int8", {}, {"mean": 0, "std": 1}, [127, 100, 50]),
    ],
)
def test_normalisation(dtype, port, settings, want):
    got = pixels(saved(plain()), (1, 3, 4, 5), dtype, port, **settings)
    assert (got.dtype, got.shape) == (dtype, (3, 4, 5))
    np.testing.assert_allclose(got[:, 2, 2], want, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "settings", "key"),
    [
        (((1, 8, 8, 3), "float32"), {}, "mean and std"),
        (((1, 8, 8, 3), "float32"), {"mean": 0}, "std"),
        (((1, 8, 8, 3), "float32"), {"mean": 0, "std": 0}, "std"),
        (((1, 8, 8, 3), "float32"), {"mean": (1, 2), "std": 1}, "mean"),
        (((1, 3, 8, 3),), {}, "layout"),
        (((1, 3, None, None),), {}, "size"),
        (((1, 3, 8, 8),), {"size": (9, 9)}, "layout and size"),
    ],
)
def test_what_cannot_be_known_is_asked_for_by_its_key(arguments, settings, key):
    with pytest.raises(SetupError, match=rf'models\."my model"\.image\.{key} '):
        preprocessing(*arguments, **settings)


def test_a_large_jpeg_is_decoded_at_a_fraction_of_its_size(monkeypatch):
    sizes, load = set(), JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda self: sizes.add(self.size) or load(self))
    pixels(saved(plain(size=(1920, 1080)), "JPEG"), (1, 224, 224, 3))
    assert sizes == {(480, 270)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"image": 1}', "expected a JPEG, PNG, .* picture, got 12 bytes"),
        (saved(plain(), "PPM"), "that begin b'P6"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "the picture is HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "the picture is HEIC"),
        (saved(plain(0.5, "F"), "TIFF"), "32-bit samples"),
        (saved(plain(), "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: 1}), "a camera's raw file"),
        (saved(picture(), "JPEG")[:2000], "the JPEG picture is damaged"),
        (saved(picture())[:500], "the PNG picture is damaged"),
    ],
    ids=["json", "ppm", "heic", "heif", "float tiff", "raw", "cut jpeg", "cut png"],
)
def test_what_is_no_picture_is_refused(content, message):
    with pytest.raises(BadRequestError, match=message):
        pixels(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header_alone():
    with pytest.raises(TooLargeError, match=r"4000 by 3000, .*server\.max_image_pixels"):
        pixels(saved(plain(0, "1", (4000, 3000)))[:100])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("limit", [64 * 48 - 1, 100])
def test_every_format_has_the_same_limit(kind, limit):
    with pytest.raises(TooLargeError, match=r"server\.max_image_pixels"):
        to_input(saved(plain(), kind), preprocessing(), limit)


def test_a_small_tiff_cannot_have_huge_tiles():
    content = saved(plain(), "TIFF", tiffinfo={65000: 2**15, 65001: 2**15})
    for private, tag in (
        (65000, ExifTags.Base.TileWidth),
        (65001, ExifTags.Base.TileLength),
    ):  # Pillow writes no tiles.
        content = content.replace(private.to_bytes(2, "little"), tag.to_bytes(2, "little"), 1)
    with pytest.raises(TooLargeError, match="a tile of the picture is 32768 by 32768"):
        pixels(content)


def test_a_tiff_in_lab_can_be_made_grey():
    content = saved(plain((77,) * 3).convert("LAB"), "TIFF")
    np.testing.assert_allclose(pixels(content, (1, 4, 4, 1)), np.full((4, 4, 1), 77), atol=1)


def photo():
    return Image.fromarray(np.random.default_rng(0).normal(COLOUR, 30, (48, 64, 3)).clip(0, 255).astype(np.uint8))


JPEG_OPTIONS = [
    {},
    {"optimize": True, "subsampling": 0},
    {"restart_marker_rows": 1},
    {"progressive": True},
    {"progressive": True, "restart_marker_rows": 1},
]


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@pytest.mark.parametrize("missing", [1, 2])
def test_a_jpeg_needs_no_end_marker(options, missing):
    content = saved(photo(), "JPEG", **options)
    np.testing.assert_array_equal(pixels(content[:-missing]), pixels(content))


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_a_jpeg_that_lacks_more_is_refused(options):
    content = saved(photo(), "JPEG", **options)
    markers = [match.start() for match in re.finditer(b"\xff[\xc4\xd0-\xd7\xda]", content)]
    for length in [*markers, *range(600, len(content) - 20, 37), *range(len(content) - 20, len(content) - 3)]:
        with pytest.raises(BadRequestError):
            pixels(content[:length], (1, 6, 8, 3))


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_half_a_jpeg_is_refused_whatever_follows_it(options):
    content = saved(photo(), "JPEG", **options)
    half = content[: len(content) // 2]
    for rest in (b"\xff\xd9", bytes(len(content)), content):
        with pytest.raises(BadRequestError, match="damaged"):
            pixels(half + rest)


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_what_follows_a_whole_jpeg_does_not_count(options):
    content = saved(photo(), "JPEG", **options)
    for longer in (content + b"\xff\xda\0\2" * 200, content + content[:700], content[:-2] + bytes(300)):
        np.testing.assert_array_equal(pixels(longer), pixels(content))


def test_a_plain_jpeg_may_end_in_zeros():
    content = saved(plain(128, "L", (256, 256)), "JPEG", optimize=True)[:-2]
    assert content.endswith(bytes(100))
    assert np.unique(pixels(content)).tolist() == [128]


def test_a_progressive_jpeg_may_leave_out_its_finest_scan_but_not_have_any_number():
    content = saved(plain(), "JPEG", progressive=True)
    last = content.rindex(b"\xff\xda")
    np.testing.assert_array_equal(pixels(content[:last] + content[-2:]), pixels(content))
    with pytest.raises(BadRequestError, match="more than 100 scans"):
        pixels(content[:last] + content[last:-2] * 100 + content[-2:])


def test_deep_grey_may_count_from_white():
    entry = ExifTags.Base.PhotometricInterpretation.to_bytes(2, "little") + b"\3\0\1\0\0\0"
    content = saved(plain(77 * 257, "I;16"), "TIFF").replace(entry + b"\1", entry + b"\0")
    assert np.unique(pixels(content)).tolist() == [255 - 77]


@pytest.mark.parametrize(("transparent", "want"), [(77 * 257, 255), (77 * 257 + 1, 77), (77, 77)])
def test_deep_grey_may_have_a_transparent_value(transparent, want):
    assert np.unique(pixels(saved(plain(77 * 257, "I;16"), transparency=transparent))).tolist() == [want]


@pytest.mark.parametrize("kind", KINDS)
def test_half_a_file_is_refused(kind):
    content = saved(photo(), kind)
    with pytest.raises(BadRequestError):
        pixels(content[: len(content) // 2])


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in KINDS), ("TIFF", {"compression": "tiff_lzw"})], ids=str
)
def test_damage_is_an_answer_or_a_refusal_and_never_logged(capfd, kind, options):
    content = saved(picture((20, 12), (3, 3, 9, 9)), kind, **options)
    random, refused = np.random.default_rng(0), 0
    for place in random.choice(len(content), 100):
        (damaged := bytearray(content))[place] ^= int(random.integers(1, 256))
        try:
            assert pixels(bytes(damaged)).shape == (24, 32, 3)
        except (BadRequestError, TooLargeError):
            refused += 1
    assert refused
    assert not capfd.readouterr().err
