"""What each process may do, and what happens when one dies."""

import json
import os
import resource
import signal
import socket
import time
from pathlib import Path

import pytest

from support.daemon import eventually, has_ended, serving
from support.models import adder, model_file

STEP = [
    {"name": "input_0", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]},
    {"name": "input_1", "datatype": "INT64", "shape": [1], "data": [0]},
]


@pytest.fixture
def live(models, tmp_path):
    (models / "m.onnx").write_bytes(adder(1))
    (models / "state.pte").write_bytes(model_file("pte_state").read_bytes())
    with serving(models, tmp_path) as daemon:
        yield daemon


def maps(process):
    return Path(f"/proc/{process}/maps").read_text()


def test_only_workers_load_xnnpack_and_they_map_plans_and_not_model_files(daemon):
    (spawner,), (worker, *_) = daemon.children("spawner"), daemon.children("worker")
    for process in (daemon.process.pid, spawner):
        assert "libexecutorch" not in maps(process)
    for process in (daemon.process.pid, spawner, worker):
        assert "onnx_cpp2py" not in maps(process)
    assert "libexecutorch_backend_xnnpack" in maps(worker)
    assert ".plan" in maps(worker)
    assert str(daemon.models) not in maps(worker)
    assert len(list(Path(f"/proc/{spawner}/task").iterdir())) == 1


def test_a_load_that_fails_for_want_of_descriptors_is_tried_again(models, tmp_path):
    with serving(models, tmp_path, "repository.rescan_interval=0.1", "scheduler.max_temperature=150") as daemon:
        front = daemon.process.pid
        usual = resource.prlimit(front, resource.RLIMIT_NOFILE)
        resource.prlimit(front, resource.RLIMIT_NOFILE, (len(list(Path(f"/proc/{front}/fd").iterdir())) + 2, usual[1]))
        (models / "m.onnx").write_bytes(adder(1))
        eventually(lambda: "it will be tried again" in daemon.log)
        resource.prlimit(front, resource.RLIMIT_NOFILE, (1, usual[1]))
        time.sleep(1.5)  # for everything that the front does by the clock
        resource.prlimit(front, resource.RLIMIT_NOFILE, usual)
        eventually(lambda: daemon.amount("m") == 1)


def test_a_request_that_is_still_arriving_at_sigterm_is_answered(live):
    body = json.dumps({"inputs": STEP}).encode()
    with socket.create_connection(("127.0.0.1", live.port)) as client:
        head = "POST /v2/models/state/infer HTTP/1.1\r\nHost: localhost\r\n"
        head += "Expect: 100-continue\r\nContent-Length: %d\r\n\r\n"
        client.sendall(head.encode() % len(body))
        assert b"100 Continue" in client.recv(100)
        live.process.terminate()
        eventually(lambda: "stopping" in live.log)
        client.sendall(body)
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200")
    assert live.process.wait(60) == 0


def test_a_dead_spawner_takes_its_children_with_it_and_is_replaced(live):
    for _ in range(2):
        (spawner,), workers = live.children("spawner"), live.children("worker")
        with live.traffic("m") as seen:
            os.kill(spawner, signal.SIGKILL)
            eventually(lambda workers=workers: all(map(has_ended, workers)))
            assert live.amount("m") == 1
        assert seen == {1}
    (live.models / "new.onnx").write_bytes(adder(2))
    eventually(lambda: live.amount("new") == 2)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_no_process_or_shared_memory_outlives_the_front(live, number, code):
    for name in ("m", "state"):
        live.kernel_view.wait_until_settled(name)  # or a compiler could end while its maps are read
    children = live.children()
    mapped = {line.split(maxsplit=5)[-1] for pid in children for line in maps(pid).splitlines() if " rw-s " in line}
    assert mapped == {"/memfd:inferd-tensors (deleted)"}  # with no name, it goes with its last process
    os.kill(live.children("worker")[0], signal.SIGSTOP)
    if number == signal.SIGKILL:
        os.kill(live.children("spawner")[0], signal.SIGSTOP)
    live.process.send_signal(number)
    assert live.process.wait(60) == code
    eventually(lambda: all(map(has_ended, children)))


@pytest.mark.parametrize(
    ("limit", "reason"),
    [("compile_timeout=0.001", "took more than 0.001 s"), ("compile_memory=200MiB", "more than 200 MiB")],
)
def test_a_compiler_past_its_limit_costs_only_that_model(models, tmp_path, limit, reason):
    with (models / "huge.tflite").open("wb") as file:
        file.truncate(2**28)
    with serving(models, tmp_path, f"repository.{limit}") as daemon:
        assert reason in daemon.entry("huge", "UNAVAILABLE")["reason"]
