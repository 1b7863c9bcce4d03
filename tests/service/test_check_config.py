"""`inferd check-config`, and the shipped configs."""

import re
import subprocess
import tomllib

import msgspec
import pytest

from inferd.cli.commands import install_service
from inferd.config import load_config
from support.daemon import INFERD, put
from support.models import ROOT

TEXT = """
repository.path = "models"
defaults = {max_queue = 5, priority = 4, versions = {latest = 2}}
drivers.xnnpack = {threads = 2, tune = false}
models."a é" = {priority = 1, options.xnnpack.threads = 1, image.mean = [1, 2, 3]}
models.typo = {}
"""


def check(*arguments):
    return subprocess.run([INFERD, "check-config", *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def config(tmp_path):
    put(tmp_path / "models/a é.onnx")
    put(tmp_path / "models/b/1/model.onnx")
    put(tmp_path / "models/b/config.pbtxt", b"version_policy { all {} }")
    put(tmp_path / "my.toml", TEXT.encode())
    return tmp_path / "my.toml"


def test_each_setting_has_its_value_and_its_origin(config):
    result = check(config, "--set", "defaults.max_queue=6", "--set", "cache.max_size=1KiB")
    daemon, first, second, _ = (
        {key: (value, origin) for key, value, origin in re.findall(r"(?m)^(\S+) = (.*?) +# (.*)", part)}
        for part in result.stdout.split("\n\n")
    )
    assert (daemon["cache.max_size"], daemon["log.level"]) == (("1024", "--set"), ('"info"', "default"))
    assert daemon["repository.path"] == (f'"{config.parent}/models"', "my.toml")
    assert (first["priority"], second["priority"]) == (("1", "my.toml"), ("4", "my.toml, [defaults]"))
    assert (first["max_queue"], first["timeout"]) == (("6", "--set, [defaults]"), ("0.0", "default"))
    assert first["options.xnnpack.threads"] == ("1", "my.toml")
    assert first["options.xnnpack.tune"] == ("false", "my.toml, [drivers.xnnpack]")
    assert first["options.opencl.precision"] == ('"float32"', "default")
    assert (first["versions"], second["versions"]) == (
        ("{latest = 2}", "my.toml, [defaults]"),
        ('"all"', "config.pbtxt"),
    )
    assert result.stderr == f"Warning: [models.typo] is for no model in {config.parent}/models\n"


def test_what_it_prints_is_a_config_with_the_same_effect(config):
    put(again := config.with_name("again.toml"), check("--config", config).stdout.encode())
    assert tomllib.loads(check(again).stdout) == tomllib.loads(again.read_text())
    one, other = (load_config(each).settings_for("a é") for each in (config, again))
    assert msgspec.structs.replace(one, options={}) == msgspec.structs.replace(other, options={})


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("log.levl=info", "did you mean 'log.level'"),
        ("repository.path=/nowhere", "cannot read the model directory /nowhere"),
        ("server.token_file=/nowhere", "cannot read server.token_file"),
        ("server.listen=0.0.0.0:1", "others can reach"),
    ],
)
def test_it_fails_for_what_would_stop_the_daemon(config, assignment, message):
    result = check("--quiet", config, "--set", assignment)
    assert (result.returncode, result.stdout, message in result.stderr) == (1, "", True)


@pytest.mark.parametrize("board", install_service.params[0].type.choices)
def test_a_config_for_a_board_is_valid_and_says_whether_it_was_measured(board, tmp_path):
    file = ROOT / "config" / f"{board}.toml"
    result = check("--quiet", file, "--set", f"repository.path={tmp_path}")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert "MEASURED" in file.read_text().partition("\n\n")[0]
