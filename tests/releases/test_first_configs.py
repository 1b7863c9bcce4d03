"""The config files of release 0.1.0 keep their meaning and serve, and its steps for the service still work."""

import json
import re
import tomllib

import pytest

from inferd.graph import LATEST_FEATURE_LEVEL
from releases.frozen import DIGITS, FIRST, MANUAL, SEVEN, Shell, assert_keeps, table
from support.daemon import put, serving

INSTALL = MANUAL["install"]
#: In that file, each key is a comment that shows its default or an example.
EVERY_KEY = re.sub(r"(?m)^#(?=\S)", "", (FIRST / "config/inferd.toml").read_text())


@pytest.fixture
def shell(tmp_path):
    """The machine's paths in an example become paths below `tmp_path`, where the example model is."""
    put(tmp_path / "var/lib/inferd/models/digits.onnx", DIGITS.read_bytes())
    put(tmp_path / "etc/inferd/token", b"sesame\n")
    return Shell(tmp_path, {"/etc/": f"{tmp_path}/etc/", "install-service": f"install-service --root {tmp_path}"})


def below(root, config):
    return re.sub(r'"(?=/etc/|/var/)', f'"{root}', config)


def in_force(shell, config):
    """Gives the settings that `inferd check-config` prints for that text."""
    put(shell.folder / "checked.toml", config.encode())
    return tomllib.loads(shell("inferd check-config checked.toml"))


def in_bytes(value):
    if isinstance(value, dict):
        return {key: in_bytes(inner) for key, inner in value.items()}
    size = re.fullmatch(r"(\d+) ([MG])iB", str(value))
    return int(size[1]) << {"M": 20, "G": 30}[size[2]] if size else value


def meaning_of(config):
    """Gives what `in_force` must show. `[defaults]` and `[drivers]` show in the settings of the example model."""
    tables = in_bytes(tomllib.loads(config))
    digits = tables.pop("defaults", {}) | {"options": tables.pop("drivers", {})}
    return tables | {"models": tables.get("models", {}) | {"digits": digits}}


@pytest.mark.parametrize("board", ["pi5", "rk3588", "x86"])
def test_a_board_s_config_keeps_its_meaning_and_serves(shell, tmp_path, board):
    config = below(tmp_path, (FIRST / f"config/{board}.toml").read_text())
    meaning = meaning_of(config)
    assert_keeps(meaning, in_force(shell, config))
    # The made-up sysfs keeps a hot test machine from reaching the board's `max_temperature`.
    (tmp_path / "sys").mkdir()
    with serving(meaning["repository"]["path"], tmp_path, "--config=checked.toml", "scheduler.sysfs=sys") as daemon:
        assert daemon.infer("digits", SEVEN).data == [7]
        assert daemon.metric("memory_budget_bytes") == meaning["repository"]["memory_budget"]


def test_every_key_keeps_its_meaning(shell, tmp_path):
    shell("openssl req -x509 -newkey ed25519 -nodes -subj /CN=pi -keyout /etc/inferd/key.pem -out /etc/inferd/cert")
    (tmp_path / "etc/inferd/cert").rename(tmp_path / "etc/inferd/certificate.pem")
    put(tmp_path / "var/lib/inferd/models/detector/model.onnx", DIGITS.read_bytes())
    put(tmp_path / "var/lib/inferd/models/detector/coco.txt", b"person\n")
    config = below(tmp_path, EVERY_KEY)
    assert_keeps(meaning_of(config), in_force(shell, config))


def test_the_defaults_are_the_same_but_for_the_feature_level(shell, tmp_path):
    """CHANGELOG.md has the step of deleting `feature_level = 4`, which then follows the latest level."""
    examples = "token_file|tls_certificate|tls_key|compile_memory|memory_budget|max_temperature|dir|model"
    defaults = re.sub(rf"(?m)^({examples}) = .*", "", below(tmp_path, EVERY_KEY).partition("\n[models.")[0])
    defaults = defaults.replace("feature_level = 4", f"feature_level = {LATEST_FEATURE_LEVEL}")
    only_the_path = f'repository.path = "{tmp_path}/var/lib/inferd/models"'
    assert_keeps(meaning_of(defaults), in_force(shell, only_the_path))


def test_a_config_that_lets_other_machines_in_survives_an_upgrade(shell, tmp_path):
    # The first release's `install-service` wrote this file, with the model directory set.
    config = tmp_path / "etc/inferd/inferd.toml"
    config.write_text((FIRST / "config/inferd.toml").read_text().replace("#path =", "path ="))
    shell(INSTALL["open_up"])
    edited = config.read_text()
    shell(INSTALL["install"])
    assert config.read_text() == edited
    assert "ListenStream=0.0.0.0:8000" in (socket := tmp_path / "etc/systemd/system/inferd.socket").read_text()

    # `serving` overrides the address with one on loopback.
    config.write_text(below(tmp_path, edited))
    with serving(tmp_path / "var/lib/inferd/models", tmp_path, f"--config={config}") as daemon:
        assert daemon.get("/v2/models/digits").status == 401
        shell.replacements["localhost:8000"] = f"localhost:{daemon.port}"
        metadata = json.loads(shell(INSTALL["with_token"]))
        assert_keeps(table("routes.toml")["GET /v2/models/digits"]["reply"], metadata)
    assert re.search(r"xnnpack +ok", shell(f"{INSTALL['doctor']} --set cache.dir=cache"))

    shell(INSTALL["uninstall"])
    assert (socket.exists(), config.exists()) == (False, True)


def test_a_dry_run_for_a_board_writes_nothing(shell, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    assert "inferd.service" in shell(INSTALL["dry_run"])
    assert sorted(tmp_path.rglob("*")) == before
