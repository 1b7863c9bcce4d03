"""Workers that die or hang, the models that cause it, and signals to the front."""

import os
import resource
import signal
import time
from pathlib import Path

import pytest

from support.daemon import eventually, has_ended, put, request_of, serving
from support.models import adder, model_file
from support.stage import staged


def step(daemon, sequence=1, value=1, **flags):
    inputs = [
        {"name": "input_0", "datatype": "FP32", "shape": [1, 2], "data": [value, 2]},
        {"name": "input_1", "datatype": "INT64", "shape": [1], "data": [0]},
    ]
    return daemon.infer("state", {"inputs": inputs, "parameters": {"sequence_id": sequence, **flags}})


@pytest.fixture
def stateful(models):
    put(models / "state.pte", model_file("pte_state").read_bytes())
    return models


def test_kills_from_outside_fail_no_request_and_are_not_held_against_the_model(tmp_path):
    with staged(tmp_path, "m", "defaults.max_crashes=2") as stage:
        for value in (10, 20, 30):
            running, waiting = stage.occupy("m", value), stage.queue("m", value + 1)
            os.kill(stage.runs[-1]["pid"], signal.SIGKILL)
            eventually(lambda value=value: stage.values.count([value]) == 2)
            stage.release(value)
            assert (running.result().data, waiting.result().data) == ([value + 1], [value + 2])
        assert (stage.daemon.metric("worker_deaths_total", cause="killed"), stage.daemon.metric("retries_total")) == (
            3,
            3,
        )


@pytest.mark.parametrize("running", [1, 4])
def test_all_workers_killed_at_once(tmp_path, running):
    with staged(tmp_path, "m", "defaults.max_crashes=3", "scheduler.workers=4") as stage:
        replies = [stage.occupy("m", value) for value in range(10, 14)]
        for value in range(10 + running, 14):
            stage.release(value)
            replies[value - 10].result()
        os.kill(stage.daemon.children("spawner")[0], signal.SIGKILL)
        eventually(lambda: len(stage.runs) == 4 + running)
        for value in range(10, 10 + running):
            stage.release(value)
        assert [reply.result().data for reply in replies] == [[11], [12], [13], [14]]
        inherited = Path(f"/proc/{stage.daemon.children('spawner')[0]}/fd").iterdir()
        assert not [link for link in inherited if ".plan" in str(link.readlink())]


def test_a_spawner_that_cannot_start_a_child_spares_the_others(stateful, tmp_path):
    with serving(stateful, tmp_path) as daemon:
        (spawner,), first = daemon.children("spawner"), step(daemon, sequence_start=True).data
        usual = resource.prlimit(spawner, resource.RLIMIT_NOFILE)
        # Four leave no room for a child's two sockets, and let it go on polling those of two children.
        eventually(lambda: len(daemon.children()) == 2)
        resource.prlimit(spawner, resource.RLIMIT_NOFILE, (4, usual[1]))
        put(stateful / "m.onnx", adder(1))
        daemon.logged("it will be tried again")
        resource.prlimit(spawner, resource.RLIMIT_NOFILE, usual)
        eventually(lambda: daemon.amount("m") == 1)
        assert step(daemon).data != first


def test_a_front_that_has_stalled_does_not_take_its_worker_for_hung(tmp_path):
    with staged(tmp_path, "m", "defaults.hang_timeout=2") as stage:
        reply = stage.occupy("m", 10)
        stage.daemon.process.send_signal(signal.SIGSTOP)
        stage.release(10)
        time.sleep(2.2)
        stage.daemon.process.send_signal(signal.SIGCONT)
        assert (reply.result().data, stage.daemon.metric("worker_deaths_total")) == ([11], 0)


def test_a_request_is_tried_twice_and_no_more(tmp_path):
    with staged(tmp_path, "m", "defaults.hang_timeout=1", "defaults.max_crashes=9") as stage:
        for value, order in ((10, "crash once"), (20, "crash"), (30, "wait")):
            stage.order(value, order)
        assert stage.send("m", 10).result().data == [11]
        assert stage.send("m", 20).result().error == (500, "the worker process was killed by SIGSEGV")
        assert stage.send("m", 30).result().error == (500, "the worker process gave no answer in 1 s")
        assert stage.send("m", 40).result().data == [41]
        assert stage.values == [[10], [10], [20], [20], [30], [30], [40]]
        eventually(lambda: all(has_ended(run["pid"]) for run in stage.runs[4:6]))


def test_a_stopped_worker_is_replaced(models, tmp_path):
    put(models / "m.onnx", adder(1))
    with serving(models, tmp_path, "defaults.hang_timeout=1") as daemon:
        os.kill(daemon.children("worker")[0], signal.SIGSTOP)
        assert (daemon.amount("m"), daemon.metric("worker_deaths_total", cause="hung")) == (1, 1)


def test_a_model_that_keeps_killing_workers_is_set_aside_while_the_others_serve(tmp_path):
    with staged(tmp_path, ["bad", "good"], "defaults.max_crashes=3") as stage, stage.daemon.traffic("good") as seen:
        daemon = stage.daemon
        stage.order(66, "crash")
        assert stage.send("bad", 66).result().status == 500
        status, error = stage.send("bad", 66).result().error
        reason = "set aside after it failed 3 workers in 300 s; the last time, the worker process was killed by SIGSEGV"
        assert (status, error) == (503, f"model 'bad' is unavailable: {reason}")
        assert daemon.entry("bad", "UNAVAILABLE")["reason"] == reason
        assert (daemon.log.count(reason), daemon.metric("model_failed", model="bad")) == (1, 1)
        put(daemon.models / "bad.onnx", adder(2))
        eventually(lambda: daemon.amount("bad") == 2)
    assert seen == {1}


def test_the_version_before_one_that_is_set_aside_takes_over(tmp_path):
    with staged(tmp_path, ["m/1/model", "m/2/model"], "defaults.max_crashes=1") as stage:
        stage.order(66, "crash once")
        stage.send("m", 66).result()
        eventually(lambda: stage.daemon.states("m") == {1: "READY", 2: "UNAVAILABLE"})


def test_a_version_that_kills_the_worker_which_loads_it_is_refused_once_and_tried_again(tmp_path):
    with staged(tmp_path, ["m/1/model"]) as stage:
        daemon = stage.daemon
        assert stage.send("m", 10).result().data == [11]
        stage.order(0, "crash")
        put(daemon.models / "m/2/model.onnx", adder(2))

        def deaths_while_serving():
            """A quiet worker would be given the load, and the order also crashes the old version's warm-up."""
            deaths = daemon.metric("worker_deaths_total")
            assert stage.send("m", 10).result().data == [11]
            return deaths

        eventually(lambda: deaths_while_serving() >= 4)
        stage.release(0)
        eventually(lambda: daemon.states("m")[2] == "READY")
        assert daemon.log.count("version 2 is refused: the worker process was killed by SIGSEGV") == 1


def test_a_sequence_is_never_tried_again_or_silently_reset(stateful, tmp_path):
    with staged(tmp_path, []) as stage:
        daemon, first = stage.daemon, step(stage.daemon, sequence_start=True).json
        assert step(daemon).json != first
        stage.order(66, "crash once")
        assert step(daemon, 2, 66, sequence_start=True).status == 500
        status, error = step(daemon).error
        assert (status, "sequence 1 is gone: the worker process was killed by SIGSEGV" in error) == (400, True)
        assert step(daemon, sequence_start=True).json == first

        put(stateful / "state/2/model.pte", model_file("pte_state").read_bytes())
        eventually(lambda: daemon.states("state").get(2) == "READY")
        assert step(daemon).status == 400


def test_a_restart_resets_no_sequence_silently(stateful, tmp_path):
    with serving(stateful, tmp_path) as daemon:
        first = step(daemon, sequence_start=True).data
        assert step(daemon).data != first
    with serving(stateful, tmp_path) as daemon:
        status, error = step(daemon).error
        assert (status, "must set sequence_start" in error) == (400, True)
        assert step(daemon, sequence_start=True).data == first


def test_sequences_are_dealt_out_to_the_workers_and_keep_their_state(stateful, tmp_path):
    with staged(tmp_path, [], "scheduler.workers=3") as stage:

        def run(sequence, turns=range(1, 20)):
            return [step(stage.daemon, sequence, 10 + turn, sequence_start=not turn).data for turn in turns]

        firsts = [run(sequence, [0]) for sequence in range(1, 7)]
        assert len({each["pid"] for each in stage.runs}) == 3
        answers = [first + rest for first, rest in zip(firsts, stage.clients.map(run, range(1, 7)), strict=True)]
        assert answers == [run("alone", range(20))] * 6


def test_sequences_are_bounded_and_expire_with_no_request_to_prompt_it(stateful, tmp_path):
    config = tmp_path / "inferd.toml"
    config.touch()
    with serving(stateful, tmp_path, "defaults.max_sequences=2", f"--config={config}") as daemon:
        statuses = [step(daemon, sequence, sequence_start=True).status for sequence in (1, 2, 3, 1)]
        assert statuses == [200, 200, 503, 200]
        config.write_text("defaults.sequence_timeout = 0.1")
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: daemon.metric("sequences") == 0)
        assert "it was idle for more than 0.1 s" in step(daemon, 1).error[1]
        assert step(daemon, 3, sequence_start=True).status == 200


def test_sigterm_drains_also_through_the_death_of_a_worker(tmp_path):
    with staged(tmp_path, "m") as stage:
        replies = [stage.occupy("m", 10), stage.queue("m", 11), stage.queue("m", 12)]
        os.killpg(stage.daemon.process.pid, signal.SIGTERM)  # as systemd does
        stage.daemon.logged("stopping")
        os.kill(stage.runs[0]["pid"], signal.SIGKILL)
        stage.release(10)
        assert [reply.result().data for reply in replies] == [[11], [12], [13]]
        assert stage.daemon.process.wait(60) == 0


def test_a_drain_has_an_end(tmp_path):
    with staged(tmp_path, "m", "server.drain_timeout=0.1") as stage:
        running, waiting = stage.occupy("m", 10), stage.queue("m", 11)
        stage.daemon.process.terminate()
        for reply in (running, waiting):
            status, error = reply.result().error
            assert (status, "server.drain_timeout" in error) == (503, True)
        assert stage.daemon.process.wait(60) == 0


def test_sighup_applies_a_new_config_under_load_and_a_bad_one_changes_nothing(models, tmp_path):
    def reload(text, line):
        config.write_text(text)
        count = daemon.log.count(line)
        os.killpg(daemon.process.pid, signal.SIGHUP)
        daemon.logged(line, count + 1)

    def drivers():
        return [each["driver"] for each in daemon.get("/v2/models/m/plan").json["steps"]]

    for version in (1, 2):
        put(models / f"m/{version}/model.onnx", adder(version))
    (config := tmp_path / "inferd.toml").touch()
    with serving(models, tmp_path, f"--config={config}") as daemon, daemon.traffic("m") as seen:
        reload("defaults.priority = 2\nserver.max_request_size = 200", "is reloaded")
        assert (daemon.infer("m", request_of(*[0] * 99)).status, drivers()) == (413, ["xnnpack"])

        reload("server.max_request_size = 9999\ndefaults.prority = 1", "did you mean 'defaults.priority'?")
        assert (daemon.infer("m", request_of(*[0] * 99)).status, daemon.metric("config_current")) == (413, 0)
        assert daemon.metric("model_loads_total") == 1

        reload('models.m.drivers = ["reference"]', "is reloaded")
        eventually(lambda: drivers() == ["reference"])
        reload("models.m.versions = [1]", "is reloaded")
        eventually(lambda: 1 in seen)
        assert (daemon.infer("m", request_of(*[0] * 99)).status, daemon.metric("config_current")) == (200, 1)
    assert seen == {1, 2}
