"""Models on demand in the real daemon. The soak has them under random traffic."""

import signal
from pathlib import Path

from support.daemon import eventually, put, serving
from support.models import adder


def mapped_plans(daemon):
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in daemon.children("worker"))
    return len({line.split()[-1] for line in maps.splitlines() if line.endswith(".plan")})


def in_memory(daemon):
    return [row["name"] for row in daemon.get("/v1/status").json["models"] if row["in_memory"]]


def test_a_model_is_ready_out_of_memory_and_comes_and_goes(models, tmp_path):
    put(models / "a.onnx", adder(1))
    put(models / "b.onnx", adder(2))
    with serving(models, tmp_path, "defaults.load=on_demand", "models.a.idle_unload=0.1") as daemon:
        assert (daemon.states("a"), daemon.get("/v2/models/a").status) == ({1: "READY"}, 200)
        assert (in_memory(daemon), mapped_plans(daemon)) == ([], 0)
        assert (daemon.amount("b"), daemon.amount("a")) == (2, 1)
        eventually(lambda: (in_memory(daemon), mapped_plans(daemon)) == (["b"], 1))
        assert daemon.metric("model_in_memory", model="a") == daemon.metric("model_memory_bytes", model="a") == 0
        assert daemon.get("/v2/models/a/plan").json["steps"]
        put(models / "a.onnx", adder(3))
        eventually(lambda: daemon.amount("a") == 3)


def test_a_reload_changes_how_a_model_is_loaded_and_fails_no_request(models, tmp_path):
    put(models / "m.onnx", adder(1))
    put(config := tmp_path / "inferd.toml")
    with serving(models, tmp_path, f"--config={config}") as daemon:
        with daemon.traffic("m") as seen:
            put(config, b'[defaults]\nload = "on_demand"\nidle_unload = 0.1')
            daemon.process.send_signal(signal.SIGHUP)
            daemon.logged("m: version 1 is ready", 2)
        eventually(lambda: not in_memory(daemon))
        put(config)
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: (in_memory(daemon), mapped_plans(daemon)) == (["m"], 1))
        assert seen == {1}
