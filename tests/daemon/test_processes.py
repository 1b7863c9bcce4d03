"""What each process may do, and what happens when one dies."""

import json
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.daemon import eventually, serving
from support.models import adder, model_file

STEP = [
    {"name": "input_0", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]},
    {"name": "input_1", "datatype": "INT64", "shape": [1], "data": [0]},
]


@pytest.fixture
def live(models, tmp_path):
    (models / "m.onnx").write_bytes(adder(1))
    (models / "state.pte").write_bytes(model_file("pte_state").read_bytes())
    with serving(models, tmp_path, "models.m.max_queue=2") as daemon:
        yield daemon


def maps(process):
    return Path(f"/proc/{process}/maps").read_text()


def has_unread_request(worker):
    """Whether the front has put the input of a first request into the worker's memory."""
    buffers = [link for link in Path(f"/proc/{worker}/fd").iterdir() if "inferd-tensors" in str(link.readlink())]
    return any(link.stat().st_blocks for link in buffers)


def has_ended(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_only_workers_load_xnnpack_and_they_map_plans_and_not_model_files(daemon):
    ((spawner,), (worker,)) = daemon.children("spawner"), daemon.children("worker")
    for process in (daemon.process.pid, spawner):
        assert "libexecutorch" not in maps(process)
    for process in (daemon.process.pid, spawner, worker):
        assert "onnx_cpp2py" not in maps(process)
    assert "libexecutorch_backend_xnnpack" in maps(worker)
    assert ".plan" in maps(worker)
    assert str(daemon.models) not in maps(worker)
    assert len(list(Path(f"/proc/{spawner}/task").iterdir())) == 1


def test_a_dead_worker_is_replaced_and_its_sequences_get_an_error(live):
    def step(**flags):
        return live.infer("state", {"inputs": STEP, "parameters": {"sequence_id": 1, **flags}})

    first = step().json
    assert step().json != first
    (worker,) = live.children("worker")
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: live.amount("m") == 1)
    status, error = step().error
    assert status == 400
    assert "the state of sequence 1 is gone" in error
    assert step(sequence_start=True).json == first


def test_a_full_queue_is_a_503_and_a_worker_that_dies_under_a_request_a_500(live):
    (worker,) = live.children("worker")
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [0]}]}
    os.kill(worker, signal.SIGSTOP)
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(live.infer, "m", request) for _ in range(3)]
        eventually(lambda: b'inferd_queue_length{model="m",version="1"} 2' in live.get("/metrics").body)
        assert live.infer("m", request).error == (503, "2 requests are waiting for 'm' (max_queue)")
        os.kill(worker, signal.SIGKILL)
    replies = sorted((reply.result() for reply in replies), key=lambda reply: reply.status)
    assert [reply.status for reply in replies] == [200, 200, 500]
    assert replies[2].json == {"error": "the worker process was killed by SIGKILL"}


def test_a_model_can_be_removed_after_its_worker_died_under_a_request(live):
    (worker,) = live.children("worker")
    os.kill(worker, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(live.amount, "m")
        eventually(lambda: has_unread_request(worker))
        os.kill(worker, signal.SIGKILL)
    assert reply.result() is None
    (live.models / "m.onnx").unlink()
    eventually(lambda: b'model="m"' not in live.get("/metrics").body)
    assert live.infer("state", {"inputs": STEP}).status == 200


def test_a_load_that_fails_for_want_of_descriptors_is_tried_again(models, tmp_path):
    with serving(models, tmp_path, "repository.rescan_interval=0.1") as daemon:
        front = daemon.process.pid
        usual = resource.prlimit(front, resource.RLIMIT_NOFILE)
        resource.prlimit(front, resource.RLIMIT_NOFILE, (len(list(Path(f"/proc/{front}/fd").iterdir())) + 2, usual[1]))
        (models / "m.onnx").write_bytes(adder(1))
        eventually(lambda: "it will be tried again" in daemon.log)
        resource.prlimit(front, resource.RLIMIT_NOFILE, usual)
        eventually(lambda: daemon.amount("m") == 1)


def test_a_request_that_is_still_arriving_at_sigterm_is_answered(live):
    body = json.dumps({"inputs": STEP}).encode()
    with socket.create_connection(("127.0.0.1", live.port)) as client:
        head = "POST /v2/models/state/infer HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
        client.sendall(head.encode() % len(body))
        assert b"100 Continue" in client.recv(100)
        live.process.terminate()
        eventually(lambda: "stopping" in live.log)
        client.sendall(body)
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200")
    assert live.process.wait(60) == 0


def test_a_dead_spawner_is_replaced(live):
    (spawner,) = live.children("spawner")
    (worker,) = live.children("worker")
    os.kill(spawner, signal.SIGKILL)
    (live.models / "new.onnx").write_bytes(adder(2))
    eventually(lambda: live.amount("new") == 2)
    live.process.terminate()
    eventually(lambda: has_ended(worker))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_front(live, number, code):
    children = live.children()
    os.kill(live.children("worker")[0], signal.SIGSTOP)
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
