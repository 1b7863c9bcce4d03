"""Several daemons behind the example's HAProxy."""

import csv
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest

from running import free_port
from support.daemon import Daemon, eventually, put, request_of, serving
from support.models import ROOT, adder
from support.stage import staged


def test_it_is_not_ready_before_it_stops_listening(tmp_path):
    put(tmp_path / "models/a.onnx", adder(1))
    with serving(tmp_path / "models", tmp_path, "server.drain_delay=600") as daemon:
        daemon.process.terminate()
        eventually(lambda: daemon.get("/v2/health/ready").status == 503)
        reply = daemon.infer("a", request_of(1))
        assert (reply.data, reply.headers["Connection"], daemon.get("/v2/health/live").status) == ([2], "close", 200)
        daemon.process.terminate()  # a second signal ends the delay
        assert daemon.process.wait(60) == 0


def servers(control):
    """By name: HAProxy's statistics."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(control))
        connection.sendall(b"show stat\n")
        return {row["svname"]: row for row in csv.DictReader(connection.makefile())}
    return {}


@pytest.mark.skipif(not shutil.which("haproxy"), reason="HAProxy is not installed")
def test_a_rolling_restart_and_a_killed_daemon_lose_no_request(tmp_path):
    ports, front, control = [free_port() for _ in range(3)], free_port(), tmp_path / "control"
    text = (ROOT / "examples/haproxy.cfg").read_text().replace("127.0.0.1:8080", f"127.0.0.1:{front}")
    for number, port in enumerate(ports, 1):
        text = text.replace(f"192.0.2.{number}:8000", f"127.0.0.1:{port}")
    assert "192.0.2" not in text
    put(tmp_path / "haproxy.cfg", text.replace("global\n", f"global\n    stats socket {control}\n").encode())
    with ExitStack() as stack:

        def start(number):
            settings = (f"--listen=127.0.0.1:{ports[number]}", "server.drain_delay=2", "scheduler.workers=2")
            return stack.enter_context(staged(tmp_path / f"{number}-{free_port()}", ["a"], *settings))

        def wait_for_traffic(stage):
            eventually(lambda: stage.daemon.metric("requests_total") > 20)

        stages = [start(number) for number in range(3)]
        proxy = stack.enter_context(subprocess.Popen(["haproxy", "-f", tmp_path / "haproxy.cfg"]))
        stack.callback(proxy.kill)
        eventually(lambda: servers(control))
        balanced = Daemon(proxy, tmp_path, tmp_path, front)
        with balanced.traffic("a", clients=4) as seen:
            for number in range(3):
                wait_for_traffic(stages[number])
                stages[number].daemon.process.terminate()
                assert stages[number].daemon.process.wait(60) == 0
                stages[number] = start(number)
                wait_for_traffic(stages[number])
            assert servers(control)["BACKEND"]["wretr"] == servers(control)["BACKEND"]["wredis"] == "0"

            # Whichever daemon has this request in hand is the one that dies.
            for stage in stages:
                stage.order(70, "wait")
            reply = stages[0].clients.submit(balanced.infer, "a", request_of(*[70] * 50_000))
            (victim,) = eventually(lambda: [each for each in stages if any(run[0] == 70 for run in each.values)])
            victim.daemon.process.kill()
            victim.daemon.process.wait()
            for stage in stages:
                stage.release(70)
            assert reply.result().data == [71] * 50_000
        assert seen == {1}
