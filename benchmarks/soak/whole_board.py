"""A camera, a voice and embeddings together, with real models, in the memory of a small board."""

import json
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException
from itertools import cycle
from pathlib import Path
from threading import Event
from typing import TypeVar

import numpy as np

import model_folders
from cgroups import limited_to
from picture_cost import camera_frame
from running import Running, running
from sizes.models import VOICE
from soak.clients import Answer, Request, connected, meanwhile, post
from soak.figures import Figure
from suite import SHARED
from tasks import texts
from tasks.client import Client, RefusedError, have_same_words

_LIMIT_BYTES = 2**30
_SECONDS_BETWEEN_FRAMES = 0.2
_DETECTOR = "tflite_ssd_mobilenet_v1_uint8"
#: Whisper tiny mishears the end of the fourth, also in transformers.
_UTTERANCES = texts.UTTERANCES[:3]
#: A frame that is still waiting when the next one comes is dropped, and so shows as a failure.
_SETTINGS = (
    "models.camera.priority=1",
    "models.camera.queue=newest",
    "models.embedder.text.pooling=mean",
)

_Item = TypeVar("_Item")


@dataclass
class _Outcomes:
    """What one client has got."""

    seconds: list[float] = field(default_factory=list)
    wrong: int = 0
    errors: set[str] = field(default_factory=set)


def camera_voice_and_embeddings(seconds: float = 600) -> list[Figure]:
    """The voice and the embeddings ask again as soon as they are answered, from the first request on."""
    frames = list[Answer]()
    voice = _Outcomes()
    vectors = _Outcomes()
    with limited_to(_LIMIT_BYTES) as cgroup, running(_fill, *_SETTINGS, prefix=cgroup.prefix) as daemon:
        clients = [
            partial(_camera, daemon, frames),
            partial(_keep_asking, daemon, partial(_is_understood, daemon.folder, {}), _UTTERANCES, voice),
            partial(_keep_asking, daemon, partial(_has_steady_vector, {}), texts.TO_EMBED, vectors),
        ]
        held = []
        with meanwhile(clients):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                held.append(daemon.pss())
                time.sleep(5)
        deaths = daemon.metric("worker_deaths_total") + cgroup.kills
    for error in voice.errors | vectors.errors:
        print(error, file=sys.stderr)
    lost = sum(each.status != 200 or each.seconds > _SECONDS_BETWEEN_FRAMES for each in frames)
    return [
        Figure("Frames of 1080p, five a second", len(frames), at_least=0.99 * seconds / _SECONDS_BETWEEN_FRAMES),
        Figure("Frames that failed, or were answered after the next was due", lost, at_most=0, needs_quiet=True),
        Figure("Their p99", float(np.percentile([each.seconds for each in frames], 99)) * 1000, "ms"),
        Figure("Sentences that Piper spoke and Whisper transcribed", len(voice.seconds), at_least=1),
        Figure("The two together, for 5 s of speech", float(np.median(voice.seconds)), "s"),
        Figure("Embeddings", len(vectors.seconds), at_least=1),
        Figure("Refused or wrong answers to those", voice.wrong + vectors.wrong, at_most=0),
        Figure("Processes that died", deaths, at_most=0),
        Figure("The most that the daemon held (PSS)", max(held), "MB"),
    ]


def _fill(models: Path) -> None:
    folders = {
        "embedder": model_folders.minilm_download,
        "whisper": model_folders.whisper,
        "voice": model_folders.piper,
    }
    for name, folder in folders.items():
        shutil.copytree(folder(), models / name)
    # With no random noise, the voice says a text alike each time, and so its transcript must not change.
    config = models / "voice" / f"{VOICE}.json"
    steady = {"inference": {"noise_scale": 0, "length_scale": 1, "noise_w": 0}}
    config.write_text(json.dumps(json.loads(config.read_text()) | steady))
    shutil.copy(SHARED / "corpus" / _DETECTOR / "model.tflite", models / "camera.tflite")


def _camera(daemon: Running, answers: list[Answer], done: Event) -> None:
    frame = Request(camera_frame(SHARED / "corpus"), {})
    due = time.monotonic()
    with connected(daemon.port) as connection:
        while not done.wait(max(0, due - time.monotonic())):
            answers.append(post(connection, "/v1/models/camera/predict", frame))
            due += _SECONDS_BETWEEN_FRAMES


def _keep_asking(
    daemon: Running, is_right: Callable[[Client, _Item], bool], items: Sequence[_Item], outcomes: _Outcomes, done: Event
) -> None:
    with connected(daemon.port) as connection:
        for item in cycle(items):
            start = time.monotonic()
            try:
                outcomes.wrong += not is_right(Client(connection), item)
            except (RefusedError, OSError, HTTPException) as error:
                outcomes.errors.add(str(error))
                outcomes.wrong += 1
                connection.close()
            outcomes.seconds.append(time.monotonic() - start)
            if done.is_set():
                return


def _is_understood(folder: Path, earlier: dict[str, str], client: Client, text: str) -> bool:
    (file := folder / "speech.wav").write_bytes(client.wav_of("voice", text))
    heard, _ = client.transcribe("whisper", str(file))
    return have_same_words(heard, text) and heard == earlier.setdefault(text, heard)


def _has_steady_vector(earlier: dict[str, object], client: Client, text: str) -> bool:
    (vector,), _ = client.embed("embedder", [text])
    return bool(np.allclose(vector, np.asarray(earlier.setdefault(text, vector)), rtol=0, atol=1e-5))
