"""What is asked of a model, in terms that every runtime takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inferd.graph import Array
from peers import Arrays
from timing import FLOAT_TOLERANCE

ONNX_RUNTIME = "ONNX Runtime"
GENAI = "onnxruntime-genai"
EXECUTORCH = "ExecuTorch"


@dataclass(frozen=True)
class Request:
    """One run of a model, and how its time counts."""

    #: The inputs in the model's order, without its caches.
    inputs: Arrays
    #: The row of the table that its time counts for. With None it only warms the runtime up.
    row: str | None = None
    #: Whether it begins a sequence, with empty caches.
    is_first: bool = True
    #: What the row's time is divided by: the tokens of a prompt, or else 1.
    units: int = 1
    #: If this is given, each runtime must agree with it, rather than with the other.
    exact: Array | None = None


@dataclass(frozen=True)
class Work:
    """One benchmark: a model, the runtime that inferd is compared with, and the requests that both run."""

    file: Path
    peer: str
    requests: Sequence[Request]
    #: inferd is tuned for the shapes of these, as a daemon is for those of a real request.
    typical: Arrays
    tolerance: float = FLOAT_TOLERANCE
    #: A decoder's answer is the logits of its last position, and its time includes choosing the best of them.
    is_decoder: bool = False
    #: The model's `state` setting: for each input that is a cache, the output that feeds it.
    state: Mapping[str, str] = field(default_factory=dict)
