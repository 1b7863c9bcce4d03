"""The real daemon, on a real notify socket."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest

from support.daemon import eventually, put, serving
from support.models import adder
from support.stage import staged


class Manager:
    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.settimeout(60)
        self.environment = {"NOTIFY_SOCKET": address}

    def next(self):
        return dict(line.split("=", 1) for line in self.socket.recv(4096).decode().split("\n"))

    def until(self, key, value="1"):
        """The messages up to the first that has this field."""
        messages = [self.next()]
        while messages[-1].get(key) != value:
            messages.append(self.next())
        return messages

    def forget(self):
        self.socket.setblocking(False)
        with pytest.raises(BlockingIOError):
            self.until("nothing")
        self.socket.settimeout(60)


@pytest.fixture
def manager(tmp_path):
    manager = Manager(f"@inferd-test-{os.getpid()}")
    with manager.socket:
        yield manager


def test_readiness_status_reload_and_stop(tmp_path):
    put(tmp_path / "models/a.onnx", adder(1))
    put(tmp_path / "models/bad.onnx", b"no model")
    put(config := tmp_path / "inferd.toml")
    manager = Manager(str(tmp_path / "notify"))
    options = {"environment": manager.environment, "wait": False}
    with manager.socket, serving(tmp_path / "models", tmp_path, f"--config={config}", **options) as daemon:
        assert manager.until("READY")[-1]["STATUS"] == "Model versions: 1 ready, 1 unavailable"
        assert daemon.amount("a") == 1
        put(tmp_path / "models/b.onnx", adder(2))
        manager.until("STATUS", "Model versions: 2 ready, 1 unavailable")

        for text, is_bad in ((b"nonsense", True), (b"", False)):
            put(config, text)
            before = time.monotonic()
            daemon.process.send_signal(signal.SIGHUP)
            assert before < int(manager.until("RELOADING")[-1]["MONOTONIC_USEC"]) / 1e6 < time.monotonic()
            ending = manager.next()
            assert (ending["READY"], "the config is bad" in ending["STATUS"]) == ("1", is_bad)

        daemon.process.terminate()
        assert int(manager.until("STOPPING")[-1]["EXTEND_TIMEOUT_USEC"]) > 30e6
        assert daemon.process.wait(60) == 0


def test_a_start_is_extended_while_a_model_loads_and_a_reload_does_not_end_it(tmp_path, manager):
    put(tmp_path / "puppet/0", b"wait")  # a worker warms up on zeros
    with staged(tmp_path, ["a"], wait=False, environment=manager.environment | {"WATCHDOG_USEC": "400000"}) as stage:
        stage.daemon.process.send_signal(signal.SIGHUP)
        stage.daemon.logged("reloaded")
        messages = [manager.next() for _ in range(6)]
        assert {"STATUS": "Model versions: 1 loading", "EXTEND_TIMEOUT_USEC": "60000000"} in messages
        assert not [message for message in messages if "READY" in message or "RELOADING" in message]
        stage.release(0)
        manager.until("READY")


def test_the_watchdog_is_fed_only_while_the_daemon_can_work(tmp_path, manager):
    put(tmp_path / "models/a.onnx", adder(1))
    with serving(
        tmp_path / "models", tmp_path, environment=manager.environment | {"WATCHDOG_USEC": "400000"}
    ) as daemon:
        manager.forget()
        manager.until("WATCHDOG")
        (spawner,) = daemon.children("spawner")
        os.kill(spawner, signal.SIGSTOP)
        daemon.logged("the spawner does not answer", (seen := daemon.log.count("does not answer")) + 2)
        manager.forget()
        daemon.logged("the spawner does not answer", seen + 6)
        daemon.process.send_signal(signal.SIGHUP)
        assert not [message for message in manager.until("RELOADING") if "WATCHDOG" in message]

        os.kill(spawner, signal.SIGKILL)  # a dead one is replaced
        manager.until("WATCHDOG")
        assert daemon.amount("a") == 1
        (spawner,) = daemon.children("spawner")
        assert b"NOTIFY_SOCKET" not in Path(f"/proc/{spawner}/environ").read_bytes()
        manager.forget()
        for _ in range(3):
            manager.until("WATCHDOG")


def test_the_watchdog_of_another_process_is_left_alone(tmp_path, manager):
    (tmp_path / "models").mkdir()
    environment = manager.environment | {"WATCHDOG_USEC": "40000", "WATCHDOG_PID": "1"}
    with serving(tmp_path / "models", tmp_path, environment=environment) as daemon:
        daemon.process.terminate()
        assert [message.keys() & {"WATCHDOG", "READY"} for message in manager.until("STOPPING")] == [{"READY"}, set()]


def test_a_manager_that_is_not_there_does_no_harm_and_the_front_is_the_last_to_be_killed_for_memory(tmp_path):
    put(tmp_path / "models/a.onnx", adder(1))
    with serving(tmp_path / "models", tmp_path, environment={"NOTIFY_SOCKET": str(tmp_path / "gone")}) as daemon:
        assert daemon.amount("a") == 1
        processes = (daemon.process.pid, eventually(lambda: daemon.children("worker"))[0])
        front, worker = (int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in processes)
        assert front < worker


@pytest.mark.parametrize("is_journal", [True, False])
def test_the_journal_gets_each_line_with_its_level(tmp_path, is_journal):
    put(tmp_path / "models/bad.onnx", b"no model")
    put(tmp_path / "log")
    status = (tmp_path / "log").stat()
    environment = {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino + (not is_journal)}"}
    with serving(tmp_path / "models", tmp_path, "log.level=verbose", environment=environment) as daemon:
        first, *others = daemon.log.splitlines()
        refusal = next(line for line in others if "not an ONNX" in line or ("bad" in line and "refused" in line))
        assert (first.startswith("<6>inferd "), refusal[:3] in ("<3>", "<4>")) == (is_journal, is_journal)
