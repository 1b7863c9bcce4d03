"""The full-size models of the benchmarks, which are made on first use."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np

FOLDER = Path(__file__).parents[1] / "build" / "models"
_INT8 = "_int8"


def exported(name: str) -> Path:
    if (path := FOLDER / name).exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    if path.stem.endswith(_INT8):
        _quantize(exported(name.replace(_INT8, "")), path)
    else:
        from networks import export

        export(path.stem, path)
    return path


def _quantize(source: Path, target: Path) -> None:
    """As ONNX Runtime advises for x86: with eight-bit weights, its kernels for AVX2 saturate."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import QuantType, quantize_static

    pictures = ({"x": x} for x in np.random.default_rng(1).normal(size=(8, 1, 3, 224, 224)).astype(np.float32))
    reader = SimpleNamespace(get_next=lambda: next(pictures, None))
    quantize_static(source, target, reader, per_channel=True, reduce_range=True, activation_type=QuantType.QUInt8)
