"""Long runs in the real daemon: suspended for urgent work, and stopped when nobody wants them."""

import json
import socket
from pathlib import Path

import pytest

from support.daemon import eventually, put, request_of, serving
from support.models import adder, endless_counter
from support.stage import staged

FOR_EVER = request_of(1e9)


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


@pytest.mark.parametrize("driver", ["xnnpack", "reference"])
def test_an_endless_loop_ends_with_its_client_or_its_time_and_costs_no_worker(models, tmp_path, driver):
    for name in ("loop", "brief"):
        put(models / f"{name}.onnx", endless_counter().SerializeToString())
    put(models / "other.onnx", adder(1))
    settings = ("scheduler.workers=1", "defaults.hang_timeout=999", "models.brief.hang_timeout=0.5")
    drivers = json.dumps(list(dict.fromkeys([driver, "reference"])))
    with serving(models, tmp_path, *settings, f"defaults.drivers={drivers}", "defaults.max_crashes=1") as daemon:
        body = json.dumps(FOR_EVER).encode()
        with socket.create_connection(("127.0.0.1", daemon.port)) as client:
            client.sendall(
                b"POST /v2/models/loop/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
                % (len(body), body)
            )
            eventually(lambda: daemon.metric("held_bytes") and not daemon.metric("queue_length"))
        assert daemon.amount("other") == 1
        assert daemon.infer("brief", FOR_EVER).error == (500, "the run was stopped after 0.5 s (hang_timeout)")
        assert [daemon.infer(name, request_of(5)).data for name in ("loop", "brief")] == [[5], [5]]
        assert daemon.metric("worker_deaths_total") == 0


def test_the_kernel_stops_a_run_for_as_long_as_an_urgent_one_lasts(tmp_path):
    with staged(tmp_path, ["long", "camera"], "models.camera.priority=1") as stage:
        long = stage.occupy("long", 10)
        frame = stage.occupy("camera", 11)
        displaced, urgent = (run["pid"] for run in stage.runs)
        eventually(lambda: state_of(displaced) == "T")
        assert state_of(urgent) != "T"
        stage.release(11)
        assert frame.result().data == [12]
        stage.release(10)
        assert (long.result().data, stage.daemon.metric("suspensions_total") > 0) == ([11], True)
