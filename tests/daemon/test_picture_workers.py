"""Pictures are decoded in workers, and what goes wrong there stays with the picture."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from support.daemon import put, serving
from support.onnx_graphs import parsed
from support.vision import saved

#: Its scores are the mean of each colour.
COLOURS = parsed("""
g (float[n, 3, 8, 8] image) => (float[n, 3] scores) { pooled = GlobalAveragePool(image) scores = Flatten(pooled) }
""").SerializeToString()
SETTINGS = ('models.m.labels=["red", "green", "blue"]', 'models.m.image={mean=0, std=255, decoder="classes"}')
PHOTOS = {name: saved(Image.new("RGB", (20, 20), name)) for name in ("red", "green", "blue")}

CRASHING_DECODER = b"""
import resource, signal, PIL.Image
real = PIL.Image.open
def open_or_crash(file, *arguments, **options):
    if file.getvalue() == b"fatal":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)
    return real(file, *arguments, **options)
PIL.Image.open = open_or_crash
"""


def best_label(reply):
    return reply.predictions[0]["label"]


def has_decoders(process):
    return "_imaging" in Path(f"/proc/{process}/maps").read_text()


def test_the_front_never_loads_a_decoder(models, tmp_path):
    put(models / "m.onnx", COLOURS)
    with serving(models, tmp_path, *SETTINGS) as daemon:
        assert best_label(daemon.predict("m", PHOTOS["green"])) == "green"
        assert any(map(has_decoders, daemon.children("worker")))
        assert not has_decoders(daemon.process.pid)


def test_pictures_share_a_batch_and_a_bad_one_fails_alone(models, tmp_path):
    put(models / "m.onnx", COLOURS)
    batches = ("models.m.max_batch=3", "models.m.batch_delay=50")
    with serving(models, tmp_path, *SETTINGS, *batches) as daemon, ThreadPoolExecutor(3) as clients:
        replies = clients.map(lambda photo: daemon.predict("m", photo), PHOTOS.values())
        assert [*map(best_label, replies)] == [*PHOTOS]
        assert daemon.metric("runs_total") == 1

        red, bad, blue = clients.map(lambda photo: daemon.predict("m", photo), [PHOTOS["red"], b"?", PHOTOS["blue"]])
        assert (best_label(red), bad.status, best_label(blue)) == ("red", 400, "blue")


def test_a_picture_that_crashes_its_decoder_does_not_count_against_the_model(models, tmp_path):
    put(models / "m.onnx", COLOURS)
    put(tmp_path / "site/sitecustomize.py", CRASHING_DECODER)
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    with serving(models, tmp_path, *SETTINGS, "defaults.max_crashes=1", environment=environment) as daemon:
        error = "the worker process was killed by SIGSEGV while it decoded the picture"
        assert daemon.predict("m", b"fatal").error == (500, error)
        assert best_label(daemon.predict("m", PHOTOS["red"])) == "red"
        assert daemon.metric("model_loads_total", outcome="set_aside") == 0


def test_settings_that_are_larger_than_a_socket_s_buffer(models, tmp_path):
    count = 30_000
    model = parsed(f"""
    g (float[1, 3, 8, 8] image) => (float[1, {count}] scores)
    <int64[2] pads = {{{count - 3}, 0}}, int64[1] axis = {{1}}>
    {{ pooled = GlobalAveragePool(image) flat = Flatten(pooled) scores = Pad(flat, pads, , axis) }}
    """)
    put(models / "m.onnx", model.SerializeToString())
    labels = [f"a class with the number {number}" for number in range(count)]
    put(tmp_path / "inferd.toml", f"models.m.labels = {json.dumps(labels)}".encode())
    with serving(models, tmp_path, f"--config={tmp_path}/inferd.toml", SETTINGS[1]) as daemon:
        assert best_label(daemon.predict("m", PHOTOS["blue"])) == labels[-1]
