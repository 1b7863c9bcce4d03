"""The full-size models of the benchmarks, which are made on first use."""

import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_ROOT = Path(__file__).parents[1]
FOLDER = _ROOT / "build" / "models"
NCNN = ".param"
#: These networks come from their makers' own definitions. Each takes square pictures of this side.
PUBLISHED = {
    "yolo11n": 640,
    "yolov9t": 640,
    "yolo26n": 640,
    "rt_detr": 320,
    "mobilenet_v3": 224,
    "mobilenet_v4": 224,
    "efficientnet_b0": 224,
    "convnext_nano": 224,
    "vit_tiny": 224,
}
_INT8 = "_int8"
_USUAL_SIDE = 224
_EXPORTERS = "build/vision"


def input_shape(name: str) -> tuple[int, ...]:
    side = PUBLISHED.get(name.removesuffix(_INT8), _USUAL_SIDE)
    return 1, 3, side, side


def exported(name: str) -> Path:
    if (path := FOLDER / name).exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    if path.suffix == NCNN:
        _convert_for_ncnn(exported(f"{path.stem}.onnx"), path)
    elif path.stem.endswith(_INT8):
        _quantize(exported(name.replace(_INT8, "")), path)
    elif path.stem in PUBLISHED:
        _run_exporter("python", Path(__file__).with_name("published_networks.py"), path.stem, path)
    else:
        from networks import export

        export(path.stem, path)
    return path


def _run_exporter(program: str, *arguments: str | Path) -> None:
    """The exporters take several gigabytes, so a board that has been given the models never installs them."""
    subprocess.run(["make", "--silent", f"{_EXPORTERS}/.installed"], cwd=_ROOT, check=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [_ROOT / _EXPORTERS / "bin" / program, *arguments]
        environment = os.environ | {"YOLO_CONFIG_DIR": folder, "ORT_DISABLE_TELEMETRY": "1"}
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{program} failed:\n{result.stderr}")


def _convert_for_ncnn(source: Path, target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, source.name)  # pnnx writes more files beside its input.
        link.symlink_to(source)
        shape = f"inputshape={list(input_shape(source.stem))}".replace(" ", "")
        _run_exporter("pnnx", link, shape, "fp16=0", f"ncnnparam={target}", f"ncnnbin={target.with_suffix('.bin')}")


def _quantize(source: Path, target: Path) -> None:
    """As ONNX Runtime advises for x86: with eight-bit weights, its kernels for AVX2 saturate."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import QuantType, quantize_static

    pictures = np.random.default_rng(1).normal(size=(8, *input_shape(source.stem))).astype(np.float32)
    feeds = ({"x": x} for x in pictures)
    quantize_static(
        source,
        target,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        per_channel=True,
        reduce_range=True,
        activation_type=QuantType.QUInt8,
        nodes_to_exclude=_box_decoding(source) if source.stem in PUBLISHED else [],
    )


def _box_decoding(path: Path) -> list[str]:
    """Lists the nodes after a detector's last layers. One scale for both boxes and scores would erase the scores."""
    import onnx

    needed: set[str] = set()
    names = []
    for node in reversed(onnx.load(path).graph.node):
        is_layer = node.op_type == "Conv" and "dfl" not in node.name
        if is_layer or not needed.isdisjoint(node.output):
            needed.update(node.input)
        else:
            names.append(node.name)
    return names
