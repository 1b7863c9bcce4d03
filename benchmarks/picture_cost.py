"""What a 1080p JPEG costs over HTTP, beside the model's own time and a bare decode of that JPEG."""

import http.client
import io
import json
import statistics
import time
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from PIL import Image

from exports import exported
from running import Running, running
from timing import ratio_of

CLASSIFIER = "tflite_mobilenet_v2_uint8"
_SSD = "tflite_ssd_mobilenet_v1_uint8"
_YOLO = "yolo11n"
#: The frame has this size in each model's input. The YOLO's is 640 by 640, with bars above and below.
_SIZES = {CLASSIFIER: (224, 224), _SSD: (300, 300), _YOLO: (640, 360)}
#: The YOLO's file has no metadata.
_YOLO_SETTINGS = ('decoder="yolo-v8"', 'box_units="pixels"', "mean=0", "std=255")
_YOLO_BOXES = 10
_REQUESTS = 10
#: The time beyond the model's may be so many bare decodes, and so many milliseconds more.
_BAR_DECODES = 1.3
_BAR_MILLISECONDS = 1


def camera_frame(corpus: Path) -> bytes:
    """Enlarges a photo to 1080p and adds a sensor's noise, so that it has as much to decode as a camera's frame."""
    if not corpus.is_dir():
        raise SystemExit("timing pictures needs the model corpus")
    photo = corpus / "images" / "astronaut.jpg"
    smooth = np.asarray(Image.open(photo).resize((1920, 1080), Image.Resampling.BICUBIC))
    noisy = smooth + np.random.default_rng(0).normal(0, 4, smooth.shape)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _route(daemon: Running, model: str, frame: bytes) -> str:
    """Random weights find nothing at the usual threshold, so the YOLO gets one that leaves a busy scene's boxes."""
    route = f"/v1/models/{model}/predict"
    if model != _YOLO:
        return route
    with urlopen(f"http://127.0.0.1:{daemon.port}{route}?min_confidence=0&top={_YOLO_BOXES + 1}", frame) as reply:
        last_two = [found["confidence"] for found in json.load(reply)["predictions"][-2:]]
    return f"{route}?min_confidence={statistics.mean(last_two)}"


def _bare_decode(frame: bytes, size: tuple[int, int]) -> None:
    with Image.open(io.BytesIO(frame)) as picture:
        picture.draft("RGB", size)
        picture.load()


def _round(daemon: Running, route: str, frame: bytes, size: tuple[int, int]) -> tuple[float, float, float]:
    """Gives the mean milliseconds of a request, of the model in it, and of a bare decode. The two take turns."""
    connection = http.client.HTTPConnection("127.0.0.1", daemon.port)
    before = daemon.metric("compute_duration_seconds_sum")
    whole = bare = 0.0
    for _ in range(_REQUESTS):
        start = time.perf_counter()
        _bare_decode(frame, size)
        decoded = time.perf_counter()
        connection.request("POST", route, frame)
        if b'"label"' not in (reply := connection.getresponse().read()):
            raise RuntimeError(reply)
        whole += time.perf_counter() - decoded
        bare += decoded - start
    connection.close()
    own = daemon.metric("compute_duration_seconds_sum") - before
    return whole / _REQUESTS * 1e3, own / _REQUESTS * 1e3, bare / _REQUESTS * 1e3


def _row(daemon: Running, model: str, frame: bytes, rounds: int) -> str:
    route = _route(daemon, model, frame)
    wholes, own, bare = np.transpose([_round(daemon, route, frame, _SIZES[model]) for _ in range(rounds)])
    rests = wholes - own
    bars = _BAR_DECODES * bare + _BAR_MILLISECONDS
    medians = " | ".join(f"{np.median(times):.1f}" for times in (wholes, own, rests, bare, bars))
    return f"| {model} | {medians} | {ratio_of(rests.tolist(), bars.tolist())} |"


def time_pictures(corpus: Path, rounds: int) -> None:
    frame = camera_frame(corpus)
    times = f"A JPEG of {len(frame) // 1000} kB, ms | The model, ms | The rest, ms | A bare decode, ms | The bar, ms"
    print(f"\n| Model | {times} | The rest over the bar (quartiles) |")
    print("|---|--:|--:|--:|--:|--:|---|")

    def link_models(folder: Path) -> None:
        for name in (CLASSIFIER, _SSD):
            (folder / name).symlink_to(corpus.resolve() / name)
        (folder / f"{_YOLO}.onnx").symlink_to(exported(f"{_YOLO}.onnx"))

    with running(link_models, *(f"models.{_YOLO}.image.{setting}" for setting in _YOLO_SETTINGS)) as daemon:
        for model in _SIZES:
            daemon.wait_until_settled(model)
        for model in _SIZES:
            print(_row(daemon, model, frame, rounds))
