"""`inferd install-service`, below a root of its own."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from inferd.cli import sandbox, service_files
from inferd.config import load_config
from inferd.errors import ConfigError
from support.daemon import INFERD, put
from support.models import ROOT

CONFIG, SERVICE, SOCKET = (
    "etc/inferd/inferd.toml",
    *(f"etc/systemd/system/inferd.{kind}" for kind in ("service", "socket")),
)
NVIDIA = "etc/systemd/system/inferd-nvidia.service"
FILES = {CONFIG, SERVICE, SOCKET, NVIDIA, "etc/sysusers.d/inferd.conf"}

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")


def install(root, *flags, status=0):
    command = [INFERD, "install-service", "--root", root, *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False, umask=0o077)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def append(path, text):
    path.write_text(path.read_text() + text)


def test_it_can_be_tried_repeated_and_undone(tmp_path):
    assert f"would write {tmp_path}/{SERVICE}" in install(tmp_path, "--dry-run")
    assert not list(tmp_path.iterdir())

    install(tmp_path)
    written = files(tmp_path)
    assert written.keys() == FILES
    assert f"ExecStart={sys.executable}".encode() in written[SERVICE]
    assert all(path.stat().st_mode & 0o004 for path in tmp_path.rglob("*"))
    config = load_config(tmp_path / CONFIG)
    assert (str(config.repository.path), config.cache.dir) == ("/var/lib/inferd/models", sandbox.CACHE)

    assert "write" not in install(tmp_path).replace(str(tmp_path), "")
    assert "would remove" in install(tmp_path, "--uninstall", "--dry-run")
    assert files(tmp_path) == written

    (wants := tmp_path / "etc/systemd/system/sockets.target.wants").mkdir()
    (wants / "inferd.socket").symlink_to(f"/{SOCKET}")
    put(tmp_path / "var/lib/inferd/models/mine.onnx", b"mine")
    for _ in range(2):
        install(tmp_path, "--uninstall")
        assert (files(tmp_path), list(wants.iterdir())) == ({"var/lib/inferd/models/mine.onnx": b"mine"}, [])


def test_an_edited_file_is_neither_overwritten_nor_removed(tmp_path):
    install(tmp_path)
    for name in (CONFIG, SERVICE):
        append(tmp_path / name, "# mine\n")
    edited = {name: content for name, content in files(tmp_path).items() if name in (CONFIG, SERVICE)}
    assert install(tmp_path, "--board=pi5").count("which was edited") == 2
    install(tmp_path, "--uninstall")
    assert files(tmp_path) == edited


def test_a_board_replaces_only_an_unedited_config_and_then_stays(tmp_path):
    for flags in ((), ("--board=rk3588",), ()):
        install(tmp_path, *flags)
    assert load_config(tmp_path / CONFIG).drivers["opencl"]["device"] == "Mali"


@pytest.mark.parametrize(
    ("listen", "stream"), [("[::1]:81", "[::1]:81"), ("unix:/run/50% a", "/run/50%% a"), ("unix:a", "/etc/inferd/a")]
)
def test_the_socket_and_the_directory_follow_the_config(tmp_path, listen, stream):
    install(tmp_path)
    put(tmp_path / CONFIG, f'\ufeffserver.listen = "{listen}"\r\nrepository.path = "mine"'.encode())
    install(tmp_path)
    assert re.findall(r"(?m)^ListenStream=(.*)", (tmp_path / SOCKET).read_text()) == [stream]
    assert (tmp_path / "etc/inferd/mine").is_dir()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must set repository.path"),
        ("server.lisen = 1", "did you mean 'server.listen'"),
        ('server.listen = "127.0.0.1:0"\nrepository.path = "/m"', "needs a fixed port"),
    ],
)
def test_a_bad_config_stops_it_before_it_writes(tmp_path, text, message):
    put(tmp_path / CONFIG, text.encode())
    assert message in install(tmp_path, status=1)
    assert files(tmp_path).keys() == {CONFIG}


def test_paths_that_the_sandbox_hides_are_named(tmp_path):
    put(tmp_path / CONFIG, b'repository.path = "/home/pi/models"\ncache.dir = "/srv/cache"')
    said = install(tmp_path)
    assert "could not reach repository.path: /home/pi/models is below /home, which ProtectHome hides" in said
    assert "ReadWritePaths=/srv/cache" in said


def test_an_interpreter_that_the_sandbox_hides_is_named(tmp_path, monkeypatch):
    def obstacles(interpreter):
        monkeypatch.setattr(sys, "executable", str(interpreter))
        return "".join(sandbox.obstacles(load_config(), Path("/")))

    assert "this interpreter: /home/pi/v/bin/python is below /home" in obstacles("/home/pi/v/bin/python")
    monkeypatch.setattr(sandbox, "_HIDDEN", {"/run/user": "ProtectHome"})
    (tmp_path / "link").symlink_to("/run/user/1/python")
    tmp_path.chmod(0o700)
    assert "is closed to the user inferd" in obstacles(tmp_path / "link")
    monkeypatch.setattr(sandbox, "_is_allowed", lambda path, need: True)
    assert "/run/user/1/python is below /run/user" in obstacles(tmp_path / "link")
    assert obstacles("/usr/bin/python3") == ""


def test_nvidia_s_nodes_are_made_before_the_daemon_starts(tmp_path):
    """The unit's commands run against a made-up /proc with two GPUs, and a helper that prints its arguments."""
    install(tmp_path)
    for key in ("Wants", "After"):
        names = " ".join(re.findall(rf"(?m)^{key}=(.*)", (tmp_path / SERVICE).read_text())).split()
        assert {"modprobe@nvidia_uvm.service", Path(NVIDIA).name} <= set(names)
    for bus, minor in (("0000:01:00.0", 2), ("0000:02:00.0", 0)):
        put(tmp_path / f"proc/driver/nvidia/gpus/{bus}/information", b"IRQ: \t 9\nDevice Minor: \t %d\n" % minor)
    put(tmp_path / "bin/nvidia-modprobe", b'#!/bin/sh\necho "$@"')
    (tmp_path / "bin/nvidia-modprobe").chmod(0o755)
    text = (tmp_path / NVIDIA).read_text().replace("$$", "$").replace("/proc/", f"{tmp_path}/proc/")
    calls = [
        subprocess.check_output(shlex.split(command), env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}, text=True)
        for command in re.findall(r"(?m)^ExecStart=-(.*)", text)
    ]
    assert calls == ["-c 255\n", "-c 2 -c 0\n", "-u -c 0\n"]


def analyze(*arguments):
    result = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, check=False)
    return result.returncode, result.stdout + result.stderr


@needs_systemd
def test_systemd_finds_the_units_sound_and_well_guarded(tmp_path):
    install(tmp_path)
    assert analyze("verify", tmp_path / SERVICE, tmp_path / SOCKET, tmp_path / NVIDIA) == (0, "")
    _, report = analyze("security", "--offline=true", ROOT / "systemd/inferd.service")
    assert float(re.search(r"exposure level for inferd.service: ([\d.]+)", report)[1]) <= 2.5


@needs_systemd
def test_an_interpreter_with_an_odd_path_is_quoted_or_refused(tmp_path, monkeypatch):
    (interpreter := tmp_path / "100% é python").symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(interpreter))
    for path, text in service_files.system_files(load_config()).items():
        (tmp_path / path.name).write_text(text)
    assert analyze("verify", tmp_path / "inferd.service") == (0, "")
    monkeypatch.setattr(sys, "executable", "/it's/python")
    with pytest.raises(ConfigError, match="has a quote"):
        service_files.system_files(load_config())


@pytest.mark.parametrize(("name", "address"), [("frigate", "tcp://*:5555"), ("wyoming", "0.0.0.0:5555")])
def test_an_optional_socket_follows_the_config(tmp_path, name, address):
    unit = tmp_path / f"etc/systemd/system/inferd-{name}.socket"
    put(tmp_path / CONFIG, f'repository.path = "/m"\n{name}.listen = "{address}"\n'.encode())
    assert f"{name}.allowed_peers" in install(tmp_path, status=1)
    append(tmp_path / CONFIG, f'{name}.allowed_peers = ["192.0.2.1"]')
    install(tmp_path)
    assert re.findall(r"(?m)^ListenStream=(.*)", unit.read_text()) == ["0.0.0.0:5555"]
    assert f"FileDescriptorName={name}\n" in unit.read_text()
    service = unit.with_name("inferd.service").read_text()
    assert re.findall(rf"(?m)^(\w+)=.*{unit.name}", service) == ["Wants", "After"]
    install(tmp_path, "--uninstall")
    assert not unit.exists()

    install(tmp_path)
    put(tmp_path / CONFIG, b'repository.path = "/m"')
    assert f"remove {unit}" in install(tmp_path)
    assert files(tmp_path).keys() == FILES
