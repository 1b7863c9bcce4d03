import shutil

import pytest
from onnx import TensorProto, helper

from support.daemon import serving
from support.models import FIXTURES, ROOT, adder, onnx_model

ECHOED = [
    "BOOL",
    "INT8",
    "UINT8",
    "INT16",
    "UINT16",
    "INT32",
    "UINT32",
    "INT64",
    "UINT64",
    "FLOAT16",
    "BFLOAT16",
    "FLOAT",
    "DOUBLE",
]


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    """One daemon, whose models no test changes."""
    scratch = tmp_path_factory.mktemp("daemon")
    models = shutil.copytree(FIXTURES, scratch / "models")
    shutil.copy(ROOT / "examples" / "models" / "digits.onnx", models)
    (models / "add one é.onnx").write_bytes(adder(1))
    for kind in ECHOED:
        model = onnx_model(
            [helper.make_node("Identity", ["x"], ["y"])], {"x": (getattr(TensorProto, kind), ["n"])}, ["y"]
        )
        (models / f"echo_{kind}.onnx").write_bytes(model.SerializeToString())
    with serving(models, scratch, "server.max_request_size=32MiB") as running:
        yield running


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"
