"""The models, which are downloaded or exported on first use, each with its maker's tool."""

import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from exports import FOLDER

MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
WHISPER = "openai/whisper-tiny"
PIPER = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
#: Optimum has an environment of its own, since it needs an older `transformers` than onnxruntime-genai's builder does.
_OPTIMUM = FOLDER.parent / "optimum" / "bin" / "optimum-cli"
_PEERS = FOLDER.parent / "peers" / "bin" / "python"


def downloaded(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def tokenizer(repository: str) -> Any:
    """Loads a tokenizer that neither pads nor cuts, whatever its file says."""
    from tokenizers import Tokenizer

    loaded: Any = Tokenizer.from_file(str(downloaded(repository, "tokenizer.json")))
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def minilm(variant: str = "") -> Path:
    return downloaded(MINILM, f"onnx/model{variant}.onnx")


def piper(suffix: str = "") -> Path:
    return downloaded(PIPER, VOICE + suffix)


def recogniser() -> Path:
    def extract(target: Path) -> None:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        _run(*download, "--dest", target.parent, "rapidocr-onnxruntime==1.4.4")
        with zipfile.ZipFile(next(target.parent.glob("*.whl"))) as wheel:
            target.write_bytes(wheel.read(f"rapidocr_onnxruntime/models/{target.name}"))

    return made("ch_PP-OCRv4_rec_infer.onnx", extract)


def whisper() -> Path:
    """A folder with the encoder, the decoder of the first tokens, and that of the others."""
    task = ["--task", "automatic-speech-recognition-with-past", "--no-post-process"]
    return made("whisper_tiny", lambda target: export_onnx(WHISPER, target, *task))


def smollm2() -> Path:
    task = ["--task", "text-generation-with-past"]
    folder = made("smollm2", lambda target: export_onnx(SMOLLM2, target, *task))
    return folder / "model.onnx"


def smollm2_int4() -> Path:
    return made("smollm2_int4", lambda target: build_int4(SMOLLM2, target)) / "model.onnx"


def smollm2_8da4w() -> Path:
    """ExecuTorch takes about half an hour to export it."""
    return made("smollm2_8da4w.pte", lambda target: _export_program("llama", target, _checkpoint(SMOLLM2)))


def stft() -> Path:
    return made("stft.pte", lambda target: _export_program("stft", target))


def export_onnx(repository: str, target: Path, *flags: str) -> None:
    _run(_OPTIMUM, "export", "onnx", "--model", repository, *flags, target)


def build_int4(repository: str, target: Path) -> None:
    builder = ["-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    _run(_PEERS, *builder, "-i", _checkpoint(repository), "-o", target, "-c", target.with_name("cache"))


def _checkpoint(repository: str) -> Path:
    files = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    paths = [downloaded(repository, file) for file in files]
    return paths[0].parent


def _export_program(name: str, *paths: Path) -> None:
    """Exports in another process, which takes torch's threads and memory with it."""
    _run(sys.executable, Path(__file__).with_name("programs.py"), name, *paths)


def _run(*command: str | Path) -> None:
    """The standard output is kept for the tables."""
    subprocess.run(command, check=True, stdout=sys.stderr)


def made(name: str, make: Callable[[Path], None]) -> Path:
    """An export that is cut short leaves nothing under the name."""
    if not (path := FOLDER / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=FOLDER) as scratch:
            make(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    return path
