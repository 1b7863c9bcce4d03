"""What a 1080p JPEG costs over HTTP, beside the model's own time."""

import http.client
import io
import statistics
import time
from pathlib import Path

import numpy as np
from PIL import Image

from running import Running, running

CLASSIFIER = "tflite_mobilenet_v2_uint8"
_MODELS = (CLASSIFIER, "tflite_ssd_mobilenet_v1_uint8")
_REQUESTS = 10


def camera_frame(corpus: Path) -> bytes:
    """Enlarges a photo to 1080p and adds a sensor's noise, so that it has as much to decode as a camera's frame."""
    if not corpus.is_dir():
        raise SystemExit("timing pictures needs the model corpus")
    photo = corpus / "images" / "astronaut.jpg"
    smooth = np.asarray(Image.open(photo).resize((1920, 1080), Image.Resampling.BICUBIC))
    noisy = smooth + np.random.default_rng(0).normal(0, 4, smooth.shape)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _round(daemon: Running, model: str, frame: bytes) -> tuple[float, float]:
    """Gives the mean milliseconds of a request, and of the model in it."""
    connection = http.client.HTTPConnection("127.0.0.1", daemon.port)
    before = daemon.metric("compute_duration_seconds_sum")
    start = time.perf_counter()
    for _ in range(_REQUESTS):
        connection.request("POST", f"/v1/models/{model}/predict", frame)
        if b'"label"' not in (reply := connection.getresponse().read()):
            raise RuntimeError(reply)
    seconds = time.perf_counter() - start
    connection.close()
    return seconds / _REQUESTS * 1e3, (daemon.metric("compute_duration_seconds_sum") - before) / _REQUESTS * 1e3


def time_pictures(corpus: Path, rounds: int) -> None:
    frame = camera_frame(corpus)
    print(f"\n| Model | A JPEG of {len(frame) // 1000} kB, ms | The model, ms | The rest, ms (quartiles) |")
    print("|---|--:|--:|---|")

    def link_models(folder: Path) -> None:
        for name in _MODELS:
            (folder / name).symlink_to(corpus.resolve() / name)

    with running(link_models) as daemon:
        for model in _MODELS:
            daemon.wait_until_settled(model)
        for model in _MODELS:
            wholes, own = zip(*(_round(daemon, model, frame) for _ in range(rounds)), strict=True)
            low, rest, high = statistics.quantiles(np.subtract(wholes, own), n=4)
            medians = f"{statistics.median(wholes):.1f} | {statistics.median(own):.1f}"
            print(f"| {model} | {medians} | {rest:.1f} ({low:.1f} to {high:.1f}) |")
