"""The models on which runtimes are compared."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from exports import NCNN, PUBLISHED, exported, input_shape
from peers import Arrays
from timing import QUANTIZED_TOLERANCE, check_agreement

#: The model corpus is in this folder, if the machine has it.
SHARED = Path(os.environ.get("INFERD_SHARED", Path(__file__).parents[2] / "shared"))

_MINILM = "Xenova/all-MiniLM-L6-v2"
_TOKENS = 128
#: ncnn's converter fails on these.
_NOT_FOR_NCNN = ("rt_detr",)
_ROUGHLY = partial(check_agreement, tolerance=QUANTIZED_TOLERANCE)


@dataclass(frozen=True)
class Entry:
    """A model with its inputs, and the rule by which the runtimes must agree on it."""

    name: str
    #: This gives one network in several formats. inferd gets the first, and each peer those that it is made for.
    files: Callable[[], list[Path]]
    inputs: Arrays
    #: This raises if our outputs, which come first, are not the peer's.
    check: Callable[[Arrays, Arrays], None] = check_agreement
    #: The model counts only if it takes a peer at least this long.
    min_seconds: float = 0
    #: Whether it is one of the networks that boards run today.
    is_recent: bool = False


def standard() -> Iterator[Entry]:
    random = np.random.default_rng(0)
    picture = [random.normal(size=(1, 3, 224, 224)).astype(np.float32)]
    for name in ("mobilenet_v2", "resnet_18", "resnet_50"):
        yield Entry(name, partial(_exported, f"{name}.onnx", f"{name}.pte", name + NCNN), picture)
        if name != "resnet_50":
            yield Entry(f"{name}_int8", partial(_exported, f"{name}_int8.onnx"), picture, _ROUGHLY)
    tokens = random.integers(1000, 20000, (1, _TOKENS))
    sentence = [tokens, np.ones_like(tokens), np.zeros_like(tokens)]
    yield Entry("minilm", partial(_downloaded, "onnx/model.onnx"), sentence)
    yield Entry("minilm_quantized", partial(_downloaded, "onnx/model_quantized.onnx"), sentence, _ROUGHLY)


def recent() -> Iterator[Entry]:
    for name in PUBLISHED:
        picture = [np.random.default_rng(0).normal(size=input_shape(name)).astype(np.float32)]
        for_ncnn = [] if name in _NOT_FOR_NCNN else [name + NCNN]
        yield Entry(name, partial(_exported, f"{name}.onnx", *for_ncnn), picture, is_recent=True)
        if name == "yolo11n":
            yield Entry(f"{name}_int8", partial(_exported, f"{name}_int8.onnx"), picture, _ROUGHLY, is_recent=True)


def of_corpus(shared: Path) -> Iterator[Entry]:
    """Gives the corpus's models with its own checker's rules, but not the tiny ones with state or several methods."""
    sys.path.append(str(shared / "tools"))
    import check_corpus

    for file in sorted(shared.glob("corpus/*/about.json")):
        about = json.loads(file.read_text())
        folder = file.parent
        if about.keys().isdisjoint(("refuse", "stateful", "case_methods")) and not any(folder.glob("*.ptd")):
            inputs, _ = check_corpus.load_case(folder / "case0.npz")
            check = partial(check_corpus.compare, about=about)
            yield Entry(folder.name, partial(sorted, [*folder.glob("model.*")]), inputs, check, 1e-3)


def _exported(*names: str) -> list[Path]:
    return [*map(exported, names)]


def _downloaded(file: str) -> list[Path]:
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(_MINILM, file))]
