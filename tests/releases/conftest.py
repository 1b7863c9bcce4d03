"""A folder as a user of release 0.1.0 had it, and today's daemon serving it.

`first` holds frozen copies from that release. Never edit one to make a test pass: either mend the break, or record it
in CHANGELOG.md and have the test follow the upgrade step.
"""

import shlex
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper

from releases.frozen import DIGITS, FIRST, MANUAL, WEIGHTS, Shell
from support import sysfs
from support.daemon import put, serving
from support.example_driver import environment_with, install
from support.models import adder, model_file, onnx_model
from support.vision import colour_classifier, onnx_detector, picture, saved


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The first release's example driver is installed here, and is found by its entry point."""
    return install(FIRST / "examples/driver", tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """It has each file that the examples name."""
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(FIRST / "examples", home / "examples")
    shutil.copy(FIRST / "config/inferd.toml", home)
    put(home / "street.jpg", saved(picture(), "JPEG", quality=95))
    put(home / "detector.onnx", onnx_detector())
    put(home / "tests/fixtures/models/pte_conv/model.pte", model_file("pte_conv").read_bytes())
    sysfs.write(home / "sys", sysfs.zone(0, "cpu-thermal", 50) | sysfs.cooling(0, "cpufreq-cpu0", 0))

    layer = [helper.make_node("MatMul", ["x", "w"], ["product"]), helper.make_node("Relu", ["product"], ["y"])]
    dense = onnx_model(layer, {"x": [1, 2]}, ["y"], {"w": WEIGHTS})
    digits = DIGITS.read_bytes()
    files = {
        "digits.onnx": digits,
        "bert.onnx": adder(1),
        "dense.onnx": dense.SerializeToString(),
        "detector/model.onnx": onnx_detector(),
        "counter/1/model.pte": model_file("pte_state").read_bytes(),
        "methods.pte": model_file("pte_methods").read_bytes(),
        "colours.onnx": colour_classifier(),
        "colours.labels.txt": b"0 red\n1 green\n2: blue\n",
        "triton/config.pbtxt": (FIRST / "config.pbtxt").read_bytes(),
        "triton/names.txt": b"zero\none\ntwo\nthree\nfour\nfive\nsix\nseven\neight\nnine\n",
        **{f"triton/{version}/model.onnx": digits for version in (1, 2, 3)},
    }
    for name, content in files.items():
        put(home / "models" / name, content)

    (folder := home / "models/summed").mkdir()
    summed = onnx_model(layer, {"x": [1, 2]}, ["y"], {"w": np.abs(WEIGHTS)})
    onnx.save(summed, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data", size_threshold=0)
    Shell(folder)(MANUAL["models"]["checksums"])
    return home


@pytest.fixture(scope="session")
def daemon(home, site):
    """It is started with the command on the config page, and with the further settings that the tests need."""
    _, _, models, *words = shlex.split(MANUAL["config"]["serve"])
    flags = [f"{flag}={value}" for flag, value in zip(words[::2], words[1::2], strict=True)]
    settings = (
        "server.shared_memory=true",
        "scheduler.sysfs=sys",
        'models.dense={drivers=["example"], options.example.max_weights=6}',
        "models.colours.image={mean=0, std=255}",
        "models.counter.max_sequences=1",
    )
    with serving(home / models, home, *flags, *settings, environment=environment_with(site)) as daemon:
        yield daemon


@pytest.fixture
def shell(home, site, daemon):
    return Shell(home, {"localhost:8000": f"localhost:{daemon.port}"}, environment_with(site))
