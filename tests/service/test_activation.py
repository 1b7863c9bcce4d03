"""Sockets that a service manager has opened."""

import http.client
import json
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from running import free_port
from support import wyoming_client
from support.daemon import INFERD, Daemon, eventually, put, request_of
from support.frigate import ON_A_FREE_PORT, connected
from support.models import adder

# What systemd does between its fork and the service's start.
PASS_ON = (
    "import os, sys; os.dup2(int(sys.argv[1]), 3); os.environ.update(LISTEN_FDS='1', LISTEN_PID=str(os.getpid()));"
    "os.execv(sys.argv[2], sys.argv[2:])"
)


@contextmanager
def started(scratch, prefix, port=0, *flags, **options):
    put(scratch / "models/a.onnx", adder(1))
    command = [*prefix, INFERD, "serve", scratch / "models", "--cache-dir", scratch / "cache", *flags]
    with (scratch / "log").open("w") as log, subprocess.Popen(command, stderr=log, **options) as process:
        try:
            yield Daemon(process, scratch / "log", scratch / "models", port)
        finally:
            process.terminate()
    assert "Traceback" not in (scratch / "log").read_text()


def handed(listener, scratch, *flags):
    port = listener.getsockname()[1] if listener.family == socket.AF_INET else 0
    prefix = [sys.executable, "-c", PASS_ON, str(listener.fileno())]
    return started(scratch, prefix, port, *flags, pass_fds=[listener.fileno()])


def sockets_of(process):
    return {str(link.readlink()) for link in Path(f"/proc/{process}/fd").iterdir()}


@pytest.mark.skipif(not shutil.which("systemd-socket-activate"), reason="systemd is not installed")
def test_the_first_request_starts_the_daemon_and_is_answered(tmp_path):
    port, path = free_port(), tmp_path / "socket"
    prefix = ["systemd-socket-activate", f"--listen=127.0.0.1:{port}", f"--listen={path}"]
    with started(tmp_path, prefix, port, f"--listen=localhost:{port}") as daemon:
        daemon.logged("Listening on", 2)
        assert daemon.amount("a") == 1
        assert f"on 127.0.0.1:{port} and unix:{path}" in daemon.log
        assert "the socket unit decides" not in daemon.log
        assert subprocess.run([INFERD, "status", f"unix:{path}"], capture_output=True, check=False).returncode == 0
        listeners = {str(Path(f"/proc/{daemon.process.pid}/fd/{number}").readlink()) for number in (3, 4)}
        assert [
            pid for pid in daemon.children("worker") + daemon.children("spawner") if sockets_of(pid) & listeners
        ] == []
    assert path.is_socket()


def test_restarts_lose_no_request(tmp_path):
    answers, done = [], threading.Event()

    def ask(port, keeps_alive):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        while not done.wait(0.002):
            connection.request("POST", "/v2/models/a/infer", json.dumps(request_of(1)))
            answers.append(json.load(connection.getresponse())["outputs"][0]["data"][0])
            if not keeps_alive:
                connection.close()
        connection.close()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask, listener.getsockname()[1], keeps_alive) for keeps_alive in (True, False) * 2]
        for is_last in (False, False, False, True):
            with handed(listener, tmp_path) as daemon:
                enough = len(answers) + 100
                eventually(lambda n=enough: len(answers) > n or any(client.done() for client in clients))
                if is_last:
                    done.set()
                    assert [client.result() for client in clients] == [None] * 4
                    assert "but the socket unit decides" in daemon.log
    assert set(answers) == {2}


def test_the_passed_address_decides_whether_a_token_is_needed(tmp_path):
    with socket.create_server(("0.0.0.0", 0)) as listener, handed(listener, tmp_path) as daemon:
        assert daemon.process.wait(60) == 1
        assert "others can reach 0.0.0.0" in daemon.log


def test_a_socket_of_the_wrong_kind_is_named(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams, handed(datagrams, tmp_path) as daemon:
        assert daemon.process.wait(60) == 1
        assert "its unit needs ListenStream" in daemon.log


@pytest.mark.skipif(not shutil.which("systemd-socket-activate"), reason="systemd is not installed")
def test_the_protocols_sockets_are_told_apart_by_their_names(tmp_path):
    port, theirs, voice = free_port(), free_port(), free_port()
    listens = [f"--listen=127.0.0.1:{each}" for each in (theirs, port, voice)]
    prefix = ["systemd-socket-activate", *listens, "--fdname=frigate:inferd.socket:wyoming"]
    endpoint = f"tcp://127.0.0.1:{theirs}"
    settings = [f"--set=frigate.listen={endpoint}", f"--set=wyoming.listen=127.0.0.1:{voice}"]
    with started(tmp_path, prefix, port, f"--listen=localhost:{port}", *settings) as daemon:
        daemon.logged("Listening on", 3)
        with wyoming_client.connected(voice) as client:
            assert client.describe().asr == []
        with connected(endpoint) as client:
            assert client.ask("a.onnx") == (True, True)
        assert daemon.amount("a") == 1


def test_a_socket_that_was_not_passed_is_named(tmp_path):
    """In the unit's own network, nobody could reach one that the daemon opened."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        handed(listener, tmp_path, f"--set={ON_A_FREE_PORT}", f"--set={wyoming_client.ON_A_FREE_PORT}") as daemon,
    ):
        daemon.logged(" serves ")
        for name in ("frigate", "wyoming"):
            assert f"{name}.listen is set, but systemd passes no socket for it, so it is off: run `inferd" in daemon.log
        assert "tcp://" not in daemon.log
