"""What is asked of a model, in terms that every runtime takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from peers import Arrays
from timing import FLOAT_TOLERANCE

ONNX_RUNTIME = "ONNX Runtime"
GENAI = "onnxruntime-genai"
EXECUTORCH = "ExecuTorch"


@dataclass(frozen=True)
class Request:
    #: In the model's order, without its caches.
    inputs: Arrays
    #: The row of the table that its time counts for. With None it only warms the runtime up.
    row: str | None = None
    #: Whether it begins a sequence, with empty caches.
    is_first: bool = True
    #: What the row's time is divided by: the tokens of a prompt, or else 1.
    units: int = 1


@dataclass(frozen=True)
class Work:
    file: Path
    peer: str
    requests: Sequence[Request]
    #: inferd is tuned for the shapes of these, as a daemon is for those of a real request.
    typical: Arrays
    tolerance: float = FLOAT_TOLERANCE
    #: A decoder's answer is the logits of its last position, and its time includes choosing the best of them.
    is_decoder: bool = False
    #: As the model setting of this name.
    state: Mapping[str, str] = field(default_factory=dict)
