"""Queues, priorities, deadlines, cores, batches and heat."""

import json
import os
import socket

import numpy as np
import pytest
from onnx import helper

from support.daemon import eventually, put, request_of, serving
from support.models import adder, onnx_model
from support.stage import staged
from support.sysfs import A55, A76, cooling, core, write, zone

CPUS = sorted(os.sched_getaffinity(0))[:2]
ON_TWO_CORES = ["taskset", "--cpu-list", ",".join(map(str, CPUS))]
needs_two_cores = pytest.mark.skipif(len(CPUS) < 2, reason="it needs two cores")


def begin_request(daemon, model, body, length=None):
    client = socket.create_connection(("127.0.0.1", daemon.port))
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    client.sendall(head.encode() + body)
    return client


def test_a_full_queue_refuses_before_the_body_and_only_its_own_model(tmp_path):
    with staged(tmp_path, "ab", "models.a.max_queue=2") as stage:
        replies = [stage.occupy("a", 10), stage.queue("a", 11), stage.queue("a", 12), stage.queue("b", 13)]
        assert stage.send("a", 14).result().error == (503, "2 requests are waiting for 'a' (max_queue)")
        with begin_request(stage.daemon, "a", b"", 10**6) as client:
            assert client.recv(99).startswith(b"HTTP/1.1 503")
        stage.release(10)
        assert [reply.result().data for reply in replies] == [[11], [12], [13], [14]]
        assert stage.daemon.metric("requests_dropped_total", model="a", cause="queue_full") == 2


def test_the_bytes_that_requests_hold_are_bounded_and_given_back(tmp_path):
    with staged(tmp_path, ["bulk", "urgent"], "server.max_held_size=1MB", "models.urgent.priority=1") as stage:
        daemon = stage.daemon
        with begin_request(daemon, "bulk", bytes(700_000), 700_001):
            eventually(lambda: daemon.metric("held_bytes") == 700_000)
            status, error = stage.send("bulk", *[10] * 20_000).result().error
            assert (status, "server.max_held_size" in error) == (503, True)
            assert stage.send("urgent", *[10] * 20_000).result().data == [11] * 20_000
        eventually(lambda: daemon.metric("held_bytes") == 0)
        assert stage.send("bulk", *[10] * 400_000).result().data == [11] * 400_000
        eventually(lambda: daemon.metric("held_bytes") == 0)


def test_higher_priorities_go_first(tmp_path):
    with staged(tmp_path, ["low", "normal", "high"], "models.low.priority=9", "models.high.priority=2") as stage:
        replies = [stage.occupy("high", 10, priority=1), stage.queue("low", 14), stage.queue("normal", 13)]
        replies += [stage.queue("high", 12), stage.queue("normal", 11, priority=1)]
        stage.release(10)
        assert {reply.result().status for reply in replies} == {200}
        assert stage.values[:2] == [[10], [11]]
        assert stage.values.index([12]) < stage.values.index([13])


def test_a_low_priority_is_served_under_an_endless_stream_of_high_ones(tmp_path):
    with staged(tmp_path, ["low", "high"], "models.low.priority=9", "models.high.priority=1") as stage:
        stage.occupy("high", 100)
        low = stage.queue("low", 10)
        for value in range(101, 5000):  # another is always waiting when one ends
            stage.order(value, "wait")
            stage.queue("high", value)
            stage.release(value - 1)
            eventually(lambda value=value: [value] in stage.values)
            if [10] in stage.values:
                break
        assert (low.result(5).data, value > 101) == ([11], True)
        stage.release(value)


def test_deadlines_fire_while_the_worker_is_busy_and_cut_no_run_short(tmp_path):
    with staged(tmp_path, "ab", "models.b.timeout=0.05") as stage:
        running = stage.occupy("b", 10)
        assert stage.send("b", 11).result().error == (504, "the request could not start within its timeout of 0.05 s")
        assert stage.send("a", 12, timeout=20_000).result().status == 504
        patient = stage.queue("b", 13, timeout=10**9)
        stage.release(10)
        assert (running.result().data, patient.result().data, stage.values) == ([11], [14], [[10], [13]])


def test_the_newest_frame_of_each_camera_wins(tmp_path):
    with staged(tmp_path, "m", "defaults.queue=newest", "defaults.max_queue=2") as stage:
        stage.occupy("m", 10)
        stale, door = stage.queue("m", 11), stage.queue("m", 20, sequence_id="door")
        for value in (12, 13):
            newer = stage.send("m", value)
            assert stale.result().error == (503, 'a newer frame has taken its place (queue = "newest")')
            stale = newer
        stage.release(10)
        assert (newer.result().data, door.result().data, stage.values) == ([14], [21], [[10], [13], [20]])


def test_no_work_is_done_for_a_client_that_has_gone(tmp_path):
    with staged(tmp_path, "m") as stage:
        daemon = stage.daemon
        stage.order(10, "wait")
        with begin_request(daemon, "m", json.dumps(request_of(10)).encode()):
            eventually(lambda: stage.runs)
            with begin_request(daemon, "m", json.dumps(request_of(11)).encode()):
                eventually(lambda: daemon.metric("queue_length") == 1)
        eventually(lambda: daemon.metric("requests_total", status="499") == 2)
        assert daemon.metric("queue_length") == 0
        stage.release(10)
        assert (stage.send("m", 12).result().data, stage.values) == ([13], [[10], [12]])
        assert len({run["pid"] for run in stage.runs}) == 1


@needs_two_cores
def test_a_lone_request_has_every_core_and_under_load_each_has_one(tmp_path):
    settings = ("scheduler.workers=auto", "scheduler.worker_idle_timeout=0.1", f"scheduler.sysfs={tmp_path}")
    with staged(tmp_path, "m", *settings, prefix=ON_TWO_CORES) as stage:
        replies = [stage.occupy("m", 10), stage.occupy("m", 11), stage.queue("m", 12), stage.queue("m", 13)]
        stage.release(10)
        replies[3].result()
        stage.release(11)
        replies[1].result()
        stage.send("m", 14).result()
        assert [run["threads"] for run in stage.runs] == [2, 1, 1, 1, 2]
        assert len({run["pid"] for run in stage.runs}) == 2
        eventually(lambda: len(stage.daemon.children("worker")) == 1)


@needs_two_cores
def test_core_types_are_never_mixed_and_urgent_work_gets_the_big_one(tmp_path):
    little, big = CPUS
    write(tmp_path / "sys", core(little, A55, 400) | core(big, A76, 1024))
    settings = ("scheduler.workers=auto", f"scheduler.sysfs={tmp_path}/sys")
    with staged(tmp_path, "m", *settings, prefix=ON_TWO_CORES) as stage:
        stage.occupy("m", 10, priority=1)
        urgent = stage.queue("m", 11, priority=1)
        stage.send("m", 12).result()
        stage.release(10)
        urgent.result()
        runs = [(run["values"], run["threads"], run["cpus"]) for run in stage.runs]
        assert runs == [([10], 1, [big]), ([12], 1, [little]), ([11], 1, [big])]


@needs_two_cores
@pytest.mark.parametrize("limit", ["affinity", "quota", "cpus"])
def test_threads_follow_the_limits(tmp_path, limit):
    quota = {"cpu.max": "150000 100000", "cpu/cpu.cfs_quota_us": 150, "cpu/cpu.cfs_period_us": 100}
    write(tmp_path / "sys/fs/cgroup", quota if limit == "quota" else {})
    settings = [f"scheduler.sysfs={tmp_path}/sys", f"drivers.puppet.cpus={CPUS[1:] if limit == 'cpus' else []}"]
    prefix = ["taskset", "--cpu-list", str(CPUS[1])] if limit == "affinity" else ON_TWO_CORES
    with staged(tmp_path, "m", "scheduler.workers=auto", *settings, prefix=prefix) as stage:
        stage.send("m", 10).result()
        assert [(run["threads"], run["cpus"]) for run in stage.runs] == [(1, CPUS if limit == "quota" else CPUS[1:])]


def test_waiting_requests_run_as_one_batch_and_a_bad_one_fails_alone(tmp_path):
    with staged(tmp_path, ["m", "plain"], "models.m.max_batch=4") as stage:
        stage.occupy("plain", 10)
        rows = [(11,), (12, 13), (14,), (15,), (66,)]
        replies = [stage.queue("m", *values) for values in rows] + [stage.queue("plain", value) for value in (20, 21)]
        stage.order(66, "reject")
        stage.release(10)
        assert replies.pop(4).result().error == (400, "66 is rejected")
        assert [reply.result().data for reply in replies] == [[12], [13, 14], [15], [16], [21], [22]]
        assert sorted(stage.values) == [[10], [11, 12, 13, 14], [15], [15, 66], [20], [21], [66]]


def test_quick_requests_travel_together_and_each_gets_its_own_answer_or_error(tmp_path):
    put(tmp_path / "site/sitecustomize.py", b"from inferd.scheduling import tickets; tickets._BUNDLE_SECONDS = 999")
    with staged(tmp_path, ["quick", "other"]) as stage:
        stage.send("quick", 10, 10).result()
        stage.order(66, "reject")
        for first, last in ((20, 23), (30, 66)):
            stage.occupy("other", first)
            replies = [stage.queue("quick", value, 0) for value in (first + 1, first + 2, last)]
            rival = stage.queue("other", first + 9, 0, 0)
            stage.release(first)
            assert [reply.result().data for reply in replies[:2]] == [[first + 2, 1], [first + 3, 1]]
            assert (replies[2].result().status, rival.result().status) == (400 if last == 66 else 200, 200)
        # Were they to go one by one, the other model would have its turn after the first.
        assert [values[0] for values in stage.values[:6]] == [10, 20, 21, 22, 23, 29]


def test_only_requests_that_differ_in_nothing_but_their_rows_are_joined(tmp_path):
    summer = onnx_model([helper.make_node("Add", ["x", "z"], ["y"])], {"x": ["n", "m"], "z": ["n", "m"]}, ["y"])
    put(tmp_path / "models/m.onnx", summer.SerializeToString())

    def send(x, z):
        inputs = [
            {"name": name, "datatype": "FP32", "shape": value.shape, "data": value.ravel().tolist()}
            for name, value in (("x", x), ("z", z))
        ]
        waiting = stage.daemon.metric("queue_length", model="m")
        reply = stage.clients.submit(stage.daemon.infer, "m", {"inputs": inputs})
        eventually(lambda: stage.daemon.metric("queue_length", model="m") > waiting)
        return reply

    # Joined, the third and the fourth would have three rows in each input, and pair one's x with the other's z.
    shapes = [((1, 1), (1, 1)), ((1, 2), (1, 2)), ((2, 1), (1, 1)), ((1, 1), (2, 1)), ((2, 1), (2, 1))]
    requests = [(np.full(x, 20 + at), np.full(z, 100 * at)) for at, (x, z) in enumerate(shapes)]
    with staged(tmp_path, ["other"], "models.m.max_batch=16") as stage:
        stage.occupy("other", 10)
        replies = [send(*request) for request in requests]
        stage.release(10)
        assert [reply.result().data for reply in replies] == [(x + z).ravel().tolist() for x, z in requests]
        assert stage.values == [[10], [20, 24, 24], [21, 21], [22, 22], [23]]


def test_an_empty_request_waits_for_no_batch(models, tmp_path):
    put(models / "m.onnx", adder(1))
    with serving(models, tmp_path, "defaults.max_batch=2", "defaults.batch_delay=999") as daemon:
        assert daemon.infer("m", request_of(shape=[0])).data == []


def test_a_request_waits_for_its_batch_to_fill_but_no_longer_than_it_may(tmp_path):
    settings = ("defaults.max_batch=2", "models.patient.batch_delay=999", "models.brief.batch_delay=0.05")
    with staged(tmp_path, ["patient", "brief"], *settings) as stage:
        first = stage.queue("patient", 10)
        assert (stage.send("brief", 30).result().data, stage.send("patient", 20).result().data) == ([31], [21])
        assert (first.result().data, stage.values) == ([11], [[30], [10, 20]])


def test_a_model_whose_rows_are_not_independent_is_never_batched(models, tmp_path):
    node = helper.make_node
    over_time = [node("CumSum", ["x", "zero"], ["sums"], "so_far"), node("Softmax", ["sums"], ["y"])]
    cases = {
        "mixes": ([node("Softmax", ["x"], ["y"], axis=0)], ["n", 3], "the operation softmax"),
        "timed": (over_time, ["time", 1], "the operation cumulative_sum in node 'so_far' works across the rows"),
        "turned": ([node("Transpose", ["x"], ["y"])], ["n", 3], "its output 'y' does not have one row"),
        "fixed": ([node("Relu", ["x"], ["y"])], [1, 3], "the first dimension of each input must be free"),
    }
    for name, (nodes, shape, _) in cases.items():
        put(models / f"{name}.onnx", onnx_model(nodes, {"x": shape}, ["y"], {"zero": 0}).SerializeToString())
    with serving(models, tmp_path, "defaults.max_batch=2", "defaults.batch_delay=999") as daemon:
        for name, (*_, why) in cases.items():
            assert f"{name}: requests for forward are not batched: {why}" in daemon.log
        np.testing.assert_allclose(daemon.infer("mixes", request_of(1, 2, 3, shape=[1, 3])).data, 1)


def test_heat_shows_in_the_metrics_and_sheds_the_lowest_priorities_first(tmp_path):
    def served_at(celsius, line, times=1):
        write(tmp_path / "sys", zone(0, "soc-thermal", celsius))
        daemon.logged(line, times)
        return [priority for priority in (1, 5, 9) if stage.send("m", 20, priority=priority).result().status == 200]

    write(tmp_path / "sys", zone(0, "soc-thermal", 60) | cooling(0, "cpufreq-cpu0", 1))
    with staged(tmp_path, "m", "scheduler.max_temperature=80", f"scheduler.sysfs={tmp_path}/sys") as stage:
        daemon = stage.daemon
        assert daemon.metric("temperature_celsius", zone="soc-thermal") == 60
        assert (daemon.metric("throttled", by="kernel"), daemon.metric("shedding")) == (1, 0)
        stage.occupy("m", 10)
        low, normal = stage.queue("m", 11, priority=9), stage.queue("m", 12)
        write(tmp_path / "sys", zone(0, "soc-thermal", 81))
        assert low.result().error == (503, "the board is too hot for priorities past 5 (scheduler.max_temperature)")
        stage.release(10)
        assert (normal.result().data, daemon.metric("shedding")) == ([13], 1)
        assert served_at(81, "past 5") == [1, 5]
        assert served_at(90, "past 4") == [1]
        assert served_at(70, "served again") == [1, 5, 9]
