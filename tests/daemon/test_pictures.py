"""A picture in, labels or boxes out: through our route, DeepStack's and `inferd run`."""

import json

import deepstack.core
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

from inferd.cli.commands import commands
from support.daemon import eventually, put, serving
from support.models import SHARED, adder
from support.vision import (
    BOX,
    NAMES,
    assert_finds,
    box_of,
    colour_classifier,
    form,
    onnx_detector,
    picture,
    saved,
    tflite_detector,
)

LAYOUTS = ["v5", "v8", "end2end"]
PHOTO = saved(picture())
BY_CONFIG = '{decoder="yolo-v8", box_units="pixels", mean=0, std=255, resize="%s"}'


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("pictures")
    files = {f"onnx_{layout}.onnx": onnx_detector(layout) for layout in LAYOUTS}
    files |= {f"tflite_{layout}.tflite": tflite_detector(layout) for layout in LAYOUTS}
    files |= {"free.onnx": onnx_detector(shape=("n", 3, "h", "w")), "adder.onnx": adder(1)}
    files |= {f"{name}.onnx": onnx_detector(is_described=False) for name in ("silent", "stretch", "crop")}
    files |= {"stretch.labels.txt": "\r\n".join(NAMES.values()).encode("utf-8-sig")}
    files |= {"Côte d'Azur/MODEL.ONNX": colour_classifier(), "Côte d'Azur/labels.txt": b"red\ngreen\nblue\n"}
    for name, content in files.items():
        put(scratch / "models" / name, content)
    settings = [f"models.{resize}.image={BY_CONFIG % resize}" for resize in ("stretch", "crop")]
    settings += [f"models.crop.labels={json.dumps([*NAMES.values()])}", "server.max_image_pixels=3000000"]
    with serving(scratch / "models", scratch, *settings, 'models."Côte d\'Azur".image={mean=0, std=100}') as running:
        yield running


@pytest.mark.parametrize("model", ["free", *(f"{kind}_{layout}" for kind in ("onnx", "tflite") for layout in LAYOUTS)])
@pytest.mark.parametrize(
    ("size", "box"), [((640, 360), BOX), ((300, 900), (30, 500, 200, 850)), ((80, 50), (0, 10, 30, 50))]
)
def test_an_ultralytics_export_needs_no_config(daemon, model, size, box):
    reply = daemon.predict(model, saved(picture(size, box)))
    assert_finds(reply.predictions, box, size)
    assert (reply.json["width"], reply.json["height"]) == size


@pytest.mark.parametrize("model", ["stretch", "crop"])
def test_the_config_can_say_what_the_file_does_not(daemon, model):
    assert_finds(daemon.predict(model, PHOTO).predictions)


def test_boxes_are_in_the_upright_picture(daemon):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    stored = picture().transpose(Image.Transpose.ROTATE_90)
    assert_finds(daemon.predict("onnx_v8", saved(stored, "JPEG", exif=exif)).predictions)


def test_labels_come_best_first_and_follow_their_file(daemon):
    def labels(query=""):
        found = daemon.predict("Côte d'Azur", saved(Image.new("RGB", (9, 9), (10, 30, 20))), query).predictions
        return [(each["label"], each["index"], round(each["confidence"], 6)) for each in found]

    assert labels() == [("green", 1, 0.3), ("blue", 2, 0.2), ("red", 0, 0.1)]
    put(daemon.models / "Côte d'Azur/labels.txt", b"rouge\nvert\nbleu")
    eventually(lambda: labels("?top=1") == [("vert", 1, 0.3)])


def test_a_form_and_its_options(daemon):
    found = daemon.request("POST", "/v1/models/onnx_v8/predict", *form({"photo": PHOTO, "min_confidence": "0.7"}))
    assert [each["label"] for each in found.predictions] == [NAMES[1]]
    assert len(daemon.predict("onnx_v8", PHOTO, "?min_confidence=0.05").predictions) == 3


@pytest.mark.parametrize(
    ("model", "body", "query", "status", "message"),
    [
        ("silent", PHOTO, "", 400, "set models.silent.image.decoder"),
        ("adder", PHOTO, "", 400, "takes no picture"),
        ("onnx_v8", b"", "", 400, "expected a picture"),
        ("onnx_v8", b"photo.jpg", "", 400, "got 9 bytes that begin b'photo.jpg'"),
        ("onnx_v8", PHOTO, "?min_confidence=50", 400, "from 0 to 1"),
        ("onnx_v8", PHOTO, "?top=nan", 400, "top: expected"),
        ("onnx_v8", saved(Image.new("1", (2000, 2000))), "", 413, "server.max_image_pixels"),
        ("onnx_v8", saved(Image.new("1", (1, 70_000))), "", 413, "a side may have 65535"),
        ("..%2Fmodels%2Fonnx_v8", PHOTO, "", 404, "unknown model"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_refusals(daemon, model, body, query, status, message):
    got, text = daemon.predict(model, body, query).error
    assert (got, message in text) == (status, True), text


def test_a_form_that_is_cut_off_is_refused(daemon):
    body, headers = form({"image": PHOTO})
    assert daemon.request("POST", "/v1/vision/custom/onnx_v8", body[:-9], headers).json == {
        "success": False,
        "error": "cannot read the form: its last boundary is missing",
    }


def test_deepstack_s_refusals_are_logged_but_not_each_time(models, tmp_path):
    put(models / "yolo.onnx", onnx_detector())
    with serving(models, tmp_path) as daemon:
        for _ in range(3):
            daemon.request("POST", "/v1/vision/detection", b"api_key=sesame")
        daemon.request("POST", "/v1/vision/detection", PHOTO, {"Host": "board.example"})
        for number in range(20):
            daemon.request("POST", f"/v1/vision/custom/m{number}", *form({"image": PHOTO}))
        lines = [line for line in daemon.log.splitlines() if "WARNING /v1/vision/" in line]
    assert "/v1/vision/detection answered 400: expected a picture" in lines[0]
    assert "/v1/vision/detection answered 403" in lines[1]
    assert "/v1/vision/custom/m0 answered 404" in lines[2]
    assert len(lines) == 5
    assert "sesa" not in daemon.log


def test_among_several_detectors_one_must_be_named(daemon):
    assert "set deepstack.model" in daemon.request("POST", "/v1/vision/detection", *form({"image": PHOTO})).error[1]
    assert_finds(deepstack.core.DeepstackObject("127.0.0.1", daemon.port, custom_model="tflite_v5").detect(PHOTO))
    names = daemon.request("POST", "/v1/vision/custom/list").json["models"]
    assert {"crop", "onnx_v5"} <= set(names)
    assert not {"adder", "Côte d'Azur"} & set(names)


def test_the_only_detector_serves_home_assistant_with_its_key(models, tmp_path):
    put(models / "yolo.onnx", onnx_detector())
    put(models / "colours.onnx", colour_classifier())
    put(tmp_path / "token", b"sesame\n")
    with serving(models, tmp_path, "server.token_file=token") as daemon:

        def detect(**options):
            return deepstack.core.DeepstackObject("127.0.0.1", daemon.port, **options).detect(PHOTO)

        assert_finds(detect(api_key="sesame"))
        assert len(detect(api_key="sesame", min_confidence=0.7)) == 1
        with pytest.raises(deepstack.core.DeepstackException, match="401"):
            detect(api_key="barley")


@pytest.mark.parametrize(("setting", "want"), [("max_predictions=1", NAMES[1]), ('labels=["BÉRET"]', NAMES[0])])
def test_what_frigate_has_no_room_or_name_for_is_left_out(models, tmp_path, setting, want):
    put(models / "yolo.onnx", onnx_detector())
    with serving(models, tmp_path, f"deepstack.{setting}") as daemon:
        reply = daemon.request("POST", "/v1/vision/detection", *form({"api_key": "", "image": PHOTO}))
        assert [each["label"] for each in reply.predictions] == [want]


def test_run_gives_the_daemon_s_answer_and_draws_it(daemon, tmp_path):
    put(tmp_path / "photo.png", PHOTO)
    arguments = [daemon.models / "stretch.onnx", tmp_path / "photo.png", "--output", tmp_path / "drawn.png"]
    result = CliRunner().invoke(
        commands, ["run", *map(str, arguments), f"--set=models.stretch.image={BY_CONFIG % 'stretch'}"]
    )
    assert json.loads(result.stdout) == daemon.predict("stretch", PHOTO).json
    with Image.open(tmp_path / "drawn.png") as drawn:
        rows, columns = np.nonzero((np.asarray(drawn) != np.asarray(picture())).any(2))
    np.testing.assert_allclose([columns.min(), rows.min(), columns.max(), rows.max()], BOX, atol=4)


def test_run_takes_a_phone_s_mpo(daemon, tmp_path):
    put(tmp_path / "photo.mpo", saved(picture(), "MPO", save_all=True, append_images=[Image.new("RGB", (64, 36))]))
    arguments = [daemon.models / "onnx_v8.onnx", tmp_path / "photo.mpo", "--output", tmp_path / "drawn.jpg"]
    result = CliRunner().invoke(commands, ["run", *map(str, arguments)])
    assert_finds(json.loads(result.stdout)["predictions"])


@pytest.mark.skipif(not (SHARED / "corpus").exists(), reason="the model corpus is not there")
def test_real_models_on_real_photos_need_no_config(models, tmp_path):
    for name in ("tflite_mobilenet_v2_uint8", "tflite_ssd_mobilenet_v1_uint8"):
        (models / name).symlink_to(SHARED / "corpus" / name)
    cat, astronaut = ((SHARED / "corpus/images" / name).read_bytes() for name in ("cat.jpg", "astronaut.jpg"))
    with serving(models, tmp_path) as daemon:
        assert "cat" in daemon.predict("tflite_mobilenet_v2_uint8", cat).predictions[0]["label"]
        person = daemon.request("POST", "/v1/vision/detection", *form({"image": astronaut})).predictions[0]
    assert person["label"] == "person"
    np.testing.assert_allclose(box_of(person), (20, 15, 365, 510), atol=30)
