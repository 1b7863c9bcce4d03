"""One peer in a process and an environment of its own: `python peer.py KIND FOLDER THREADS`.

It reads a request from each line of JSON, and answers with one. It times itself, so the pipe does not count.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

#: It gives an answer, and the seconds of each thing that is measured.
Peer = Callable[[Any], tuple[Any, list[float]]]


def _session(path: Path, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def embeddings(folder: Path, threads: int) -> Peer:
    """The texts of a request are one batch, padded to the longest."""
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    session = _session(folder / "onnx" / "model.onnx", threads)

    def embed(texts: list[str]) -> tuple[Any, list[float]]:
        start = time.perf_counter()
        encodings = tokenizer.encode_batch(texts)
        ids, mask = (np.array([getattr(each, key) for each in encodings]) for key in ("ids", "attention_mask"))
        (tokens,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        sums = np.einsum("btc,bt->bc", tokens, mask.astype(np.float32))
        vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        seconds = time.perf_counter() - start
        return vectors.tolist(), [seconds]

    return embed


def whisper(folder: Path, threads: int) -> Peer:
    """It is as lean as it can be made: greedy, with the language given, and with no timestamps."""
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=threads)

    def transcribe(file: str) -> tuple[Any, list[float]]:
        start = time.perf_counter()
        segments, _ = model.transcribe(file, "en", beam_size=1, temperature=0, without_timestamps=True)
        text = "".join(segment.text for segment in segments).strip()
        return text, [time.perf_counter() - start]

    return transcribe


def piper(folder: Path, threads: int) -> Peer:
    from piper import PiperConfig, PiperVoice

    (file,) = folder.rglob("*.onnx")
    config = PiperConfig.from_dict(json.loads(Path(f"{file}.json").read_text()))
    voice = PiperVoice(session=_session(file, threads), config=config)

    def speak(text: str) -> tuple[Any, list[float]]:
        start = time.perf_counter()
        parts = [(len(chunk.audio_int16_bytes), time.perf_counter() - start) for chunk in voice.synthesize(text)]
        return sum(size for size, _ in parts), [parts[0][1], parts[-1][1]]

    return speak


def genai(folder: Path, threads: int) -> Peer:
    """Its time is that of each token after the first."""
    import onnxruntime_genai

    config = onnxruntime_genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = onnxruntime_genai.Model(config)
    tokenizer = onnxruntime_genai.Tokenizer(model)

    def write(request: dict[str, Any]) -> tuple[Any, list[float]]:
        prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(request["messages"])))
        options = onnxruntime_genai.GeneratorParams(model)
        options.set_search_options(max_length=len(prompt) + request["max_tokens"])
        generator = onnxruntime_genai.Generator(model, options)
        generator.append_tokens(prompt)
        stream = tokenizer.create_stream()
        moments = []
        while not generator.is_done():
            generator.generate_next_token()
            stream.decode(generator.get_next_tokens()[0])
            moments.append(time.perf_counter())
        return len(prompt), [(moments[-1] - moments[0]) / (len(moments) - 1)]

    return write


def main(kind: str, folder: str, threads: str) -> None:
    make = {each.__name__: each for each in (embeddings, whisper, piper, genai)}[kind]
    peer = make(Path(folder), int(threads))
    for line in sys.stdin:
        print(json.dumps(peer(json.loads(line))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
