"""The tiny folders for text and speech, their makers' recorded answers, and clients for them."""

import io
import json
import shutil

import httpx
import openai
import pytest
import soundfile

from support.models import ROOT

FOLDERS = ROOT / "tests" / "fixtures" / "folders"

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


def copy_folders(models, *names, **renamed):
    """A keyword is the name that its folder gets."""
    for target, name in (dict(zip(names, names, strict=True)) | renamed).items():
        shutil.copytree(FOLDERS / name, models / target)


def recorded(name):
    return json.loads((FOLDERS / f"{name}.json").read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def client_of(daemon, token="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{daemon.port}/v1", api_key=token, max_retries=0, timeout=60)


def encoded(samples, rate=16000, kind="WAV", subtype=None):
    with soundfile.SoundFile(file := io.BytesIO(), "w", rate, samples[0].size, subtype, format=kind) as sound:
        for start in range(0, len(samples), rate):  # libvorbis puts a whole block on the stack
            sound.write(samples[start : start + rate])
    return file.getvalue()


def form_of(content, **fields):
    """Gives the body and the headers of a transcription."""
    request = httpx.Request("POST", "http://127.0.0.1/", data=fields, files={"file": content})
    return request.read(), {"Content-Type": request.headers["Content-Type"]}
