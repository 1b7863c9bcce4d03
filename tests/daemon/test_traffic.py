"""A gradual rollout: `traffic` splits the requests that name no version."""

import shutil
import signal
from collections import Counter

import pytest

from support.daemon import eventually, put, request_of, serving
from support.models import adder
from support.onnx_graphs import parsed

#: It answers with the sum of all that its sequence has sent.
COUNTER = parsed(
    "g (float[1] x, float[1] sum) => (float[1] y, float[1] next) { next = Add(sum, x) y = Identity(next) }"
)


@pytest.fixture
def config(tmp_path):
    return tmp_path / "inferd.toml"


def reload(daemon, config, text):
    reloads = daemon.log.count("the config is reloaded")
    put(config, text.encode())
    daemon.process.send_signal(signal.SIGHUP)
    daemon.logged("the config is reloaded", reloads + 1)


def split_of(daemon, count=100):
    replies = [daemon.infer("m", request_of(0)) for _ in range(count)]
    assert all(reply.data == [int(reply.json["model_version"])] for reply in replies)
    return Counter(int(reply.json["model_version"]) for reply in replies)


def test_a_rollout_from_start_to_end(models, config, tmp_path):
    put(models / "m/1/model.onnx", adder(1))
    put(config, b"models.m.traffic = {1 = 90, 2 = 10}")
    with serving(models, tmp_path, f"--config={config}") as daemon:
        daemon.logged("models.m.traffic names version 2, which is not there")
        assert split_of(daemon, 20) == {1: 20}

        for number in (2, 3):
            put(models / f"m/{number}/model.onnx", adder(number))
        eventually(lambda: daemon.states("m") == {1: "READY", 2: "READY", 3: "UNAVAILABLE"})
        assert split_of(daemon) == pytest.approx({1: 90, 2: 10}, abs=2)
        assert daemon.amount("m/versions/2") == 2
        assert daemon.get("/v2/models/m/plan").json["version"] == "1"

        reload(daemon, config, "models.m.traffic = {1 = 0, 2 = 0.5}")
        assert (split_of(daemon, 20), daemon.amount("m/versions/1")) == ({2: 20}, 1)
        assert daemon.metric("model_loads_total", model="m") == 2

        with daemon.traffic("m") as seen:
            reload(daemon, config, "")
            eventually(lambda: 3 in seen)
        assert seen == {2, 3}
        assert daemon.states("m") == {1: "UNAVAILABLE", 2: "UNAVAILABLE", 3: "READY"}


def test_the_share_of_a_version_that_cannot_serve_goes_to_the_others(models, tmp_path):
    put(models / "m/1/model.onnx", adder(1))
    put(models / "m/2/model.onnx", adder(2))
    put(models / "m/3/model.onnx", b"broken")
    settings = ("models.m.traffic={1 = 0, 2 = 1, 3 = 99}", "repository.removal_delay=0")
    with serving(models, tmp_path, *settings) as daemon:
        assert split_of(daemon, 20) == {2: 20}
        shutil.rmtree(models / "m/2")
        eventually(lambda: daemon.amount("m") == 1)


def test_a_sequence_stays_on_its_version_when_the_split_changes(models, config, tmp_path):
    def step(sequence, **flags):
        reply = daemon.infer("m", request_of(1, sequence_id=sequence, **flags))
        return reply.json["model_version"], reply.data[0]

    table = '[models.m]\nstate = {sum = "next"}\ntraffic = '
    for number in (1, 2):
        put(models / f"m/{number}/model.onnx", COUNTER.SerializeToString())
    put(config, f"{table}{{1 = 50, 2 = 50}}".encode())
    with serving(models, tmp_path, f"--config={config}") as daemon:
        homes = {sequence: step(sequence, sequence_start=True)[0] for sequence in range(1, 21)}
        assert set(homes.values()) == {"1", "2"}
        assert [step(sequence) for sequence in homes] == [(home, 2) for home in homes.values()]

        reload(daemon, config, f"{table}{{1 = 0, 2 = 100}}")
        assert [step(sequence) for sequence in homes] == [(home, 3) for home in homes.values()]
        assert {step(sequence, sequence_start=True) for sequence in homes} == {("2", 1)}
        assert {step(sequence) for sequence in homes} == {("2", 2)}
        assert daemon.metric("sequences") == len(homes)
