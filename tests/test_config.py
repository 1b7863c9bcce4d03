import re
import subprocess
import tomllib
from pathlib import Path

import msgspec
import pytest

from inferd.config import Config, load_config
from inferd.config.loading import dotted_keys
from inferd.errors import ConfigError
from support.models import ROOT

EXAMPLE = ROOT / "config" / "inferd.toml"


def from_text(tmp_path, text, *assignments, flags=None):
    (tmp_path / "inferd.toml").write_text(text, newline="")
    return load_config(tmp_path / "inferd.toml", assignments, flags)


def test_a_model_overrides_the_defaults_and_the_drivers_key_by_key(tmp_path):
    text = """
        defaults = {placement = "ordered", max_queue = 5}
        drivers.xnnpack = {threads = 2, feature_level = 3}
        models."a.b" = {max_queue = 7, options.xnnpack.threads = 1}
    """
    config = from_text(tmp_path, text)
    own, other = config.settings_for("a.b"), config.settings_for("other")
    assert (own.placement, own.max_queue, own.options) == (
        "ordered",
        7,
        {"xnnpack": {"threads": 1, "feature_level": 3}},
    )
    assert (other.max_queue, other.options["xnnpack"]["threads"]) == (5, 2)


def test_flags_override_assignments_which_override_the_file(tmp_path):
    text = 'server = {listen = "a:1", max_request_size = "1.5 kB"}\nlog.level = "error"'
    config = from_text(
        tmp_path, text, "log.level=verbose", "server.listen=b:2", flags={"server": {"listen": "[::1]:3"}}
    )
    assert (config.log.level, str(config.server.listen), config.server.max_request_size) == ("verbose", "[::1]:3", 1500)


def test_an_assignment_is_toml_or_a_bare_word():
    assignments = [
        'defaults.drivers=["reference"]',
        "drivers.xnnpack.threads=auto",
        "cache.dir=/a b/é",
        "cache.max_size=2MiB",
    ]
    config = load_config(None, [*assignments, 'models."a.b".strict_slices = true'])
    assert (config.defaults.drivers, config.cache.dir, config.cache.max_size) == (("reference",), Path("/a b/é"), 2**21)
    assert config.settings_for("a.b").strict_slices


def test_a_file_from_windows_reads_the_same_and_its_paths_are_relative_to_it(tmp_path):
    assert from_text(tmp_path, '\ufeff[repository]\r\npath = "models"\r\n').repository.path == tmp_path / "models"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("server.lisen=a:1", "unknown key 'server.lisen'; did you mean 'server.listen'?"),
        ("sever.listen=a:1", "unknown key 'sever'; did you mean 'server'?"),
        ("server.threads=2", "unknown key 'server.threads'; did you mean 'drivers.xnnpack.threads'?"),
        ("wyoming.listen=unix:/run/voice", "expected HOST:PORT"),
        ("log.zzz=1", "unknown key 'log.zzz'; expected one of level"),
        ("drivers.xnnpack.thread=2", "did you mean 'drivers.xnnpack.threads'?"),
        ("drivers.xnpack.threads=2", "no driver 'xnpack' is installed; did you mean 'xnnpack'?"),
        (
            'defaults.drivers=["refrence"]',
            "'defaults.drivers': no driver 'refrence' is installed; did you mean 'reference'?",
        ),
        ("models.a.optimisation=none", "unknown key 'models.a.optimisation'; did you mean 'models.a.optimization'?"),
        ("models.a.options.xnnpack.cpu=[0]", "did you mean 'models.a.options.xnnpack.cpus'?"),
        ("models.max_queue=1", "'models.max_queue' must be a table"),
        ("models.a.options=1", "'models.a.options' cannot be 1"),
        ("log.level=warn", "'log.level' cannot be 'warn'; did you mean 'warning'?"),
        ("defaults.max_queue=many", "'defaults.max_queue' cannot be 'many': expected int, got str"),
        ("defaults.versions=2", 'expected "latest", "all", {latest = 2} for the highest two, or a list such as [1, 3]'),
        ("models.a.versions={newest = 2}", "'models.a.versions' cannot be {'newest': 2}"),
        ("defaults.versions=[]", "'defaults.versions' cannot be []"),
        ("models.a.traffic={v1 = 90}", "expected a weight for each version's number, as in {1 = 90, 2 = 10}"),
        ("models.a.traffic={01 = 90}", "expected a weight for each version's number"),
        ('models.a.traffic={1 = "90%"}', "expected a weight for each version's number"),
        ("models.a.traffic={1 = -1, 2 = 2}", "expected a weight for each version's number"),
        ("models.a.traffic={1 = nan}", "expected a weight for each version's number"),
        ("models.a.traffic=[90, 10]", "expected a weight for each version's number"),
        ("models.a.traffic={1 = 0}", "'models.a.traffic' gives no version any requests"),
        ("models.a.traffic={}", "'models.a.traffic' gives no version any requests"),
        ("defaults.queue=lifo", "did you mean 'fifo'?"),
        ("scheduler.workers=0", "expected int >= 1"),
        ("defaults.max_queue=0", "expected int >= 1"),
        ("defaults.drivers=xnnpack", "expected array, got str"),
        ("drivers.xnnpack.feature_level=7", "'drivers.xnnpack.feature_level' cannot be 7: expected int <= 6"),
        ("drivers.xnnpack.cpus=[5000]", "'drivers.xnnpack': cpus names [5000], and this process may use only"),
        ("drivers.xnnpack.threads=aut", "did you mean 'auto'?"),
        ("drivers.xnnpack.threads=0", "expected int >= 1"),
        ("server.listen=8000", "expected HOST:PORT or unix:PATH"),
        ("cache.max_size=big", "expected a size such as"),
        ("cache.dir=1", "expected a path"),
        (f"drivers.{'x' * 64}.a=1", "1 to 63 bytes"),
        ("defaults.drivers=[reference]", "expected a dotted key, '=' and a TOML value"),
        ("verbose", "expected a dotted key"),
    ],
)
def test_errors_name_the_key(assignment, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_config(None, [assignment])


def test_a_socket_is_relative_to_the_file_too_and_an_unknown_home_stays_as_it_is(tmp_path):
    config = from_text(tmp_path, 'server.listen = "unix:api.sock"', "cache.dir=~nobody-at-all/cache")
    assert (config.server.listen.host, str(config.cache.dir)) == (f"{tmp_path}/api.sock", "~nobody-at-all/cache")


def test_a_file_that_is_not_toml_is_named_with_the_line(tmp_path):
    with pytest.raises(ConfigError, match=r"inferd\.toml is not valid TOML.*line 2"):
        from_text(tmp_path, "[log]\nlevel = info")


def test_a_memory_limit_whose_unit_was_forgotten_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r'memory_limit.*400.*"128 MiB" or more'):
        from_text(tmp_path, "[server]\nmemory_limit = 400")


def test_a_no_break_space_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"line 2.*no-break spaces"):
        from_text(tmp_path, '[log]\nlevel =\N{NO-BREAK SPACE}"info"')


def test_the_example_shows_every_key_with_its_default(tmp_path):
    text = re.sub(r"(?m)^#(?=[a-z_]+ ?=|\[)", "", EXAMPLE.read_text())
    table = tomllib.loads(text)
    shown = {f"{section}.{key}" for section, keys in table.items() for key in keys}
    shown |= {f"drivers.{driver}.{key}" for driver, keys in table["drivers"].items() for key in keys}
    assert set(dotted_keys()) <= shown

    def view(config):
        tables = msgspec.to_builtins(config, enc_hook=str)
        del tables["repository"]["path"], tables["repository"]["compile_memory"], tables["cache"]["dir"]
        del tables["repository"]["memory_budget"], tables["scheduler"]["max_temperature"], tables["deepstack"]["model"]
        del tables["server"]["token_file"], tables["server"]["tls_certificate"], tables["server"]["tls_key"]
        del tables["server"]["memory_limit"], tables["deepstack"]["face_model"], tables["frigate"]["listen"]
        del tables["wyoming"]["listen"]
        return {name: keys for name, keys in tables.items() if name not in ("drivers", "models")}

    assert view(from_text(tmp_path, text)) == view(load_config(EXAMPLE)) == view(Config())


def test_the_manual_s_command_that_opens_the_server_leaves_the_other_sockets_off(tmp_path):
    """Users have that command in their scripts, so the file spells Frigate's key in a way that it does not match."""
    (script,) = re.findall(r"sed -i '(.*)' /etc/inferd", (ROOT / "docs/install.md").read_text())
    config = from_text(tmp_path, subprocess.check_output(["sed", script, EXAMPLE], text=True))
    assert (str(config.server.listen), config.frigate.listen, config.wyoming.listen) == ("0.0.0.0:8000", None, None)


def test_a_key_for_pictures_that_is_in_the_model_s_own_table_is_shown_its_place(tmp_path):
    with pytest.raises(ConfigError, match=r"did you mean 'models\.faces\.image\.decoder'"):
        from_text(tmp_path, '[models.faces]\ndecoder = "yunet"')
