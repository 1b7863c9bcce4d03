"""Whatever happens to the cache costs time, and nothing else."""

import os
import signal
import subprocess
import time

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from soak.models import save_large
from support.daemon import eventually, put, request_of, serving
from support.models import onnx_model

WIDTH = 256
ONES = request_of(*[1] * WIDTH, shape=[1, WIDTH])


@pytest.fixture
def layer(models):
    weights = {"w": np.ones((WIDTH, WIDTH), np.float32)}
    model = onnx_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": [1, WIDTH]}, ["y"], weights)
    put(models / "m.onnx", model.SerializeToString())
    return models


def is_right(daemon):
    return daemon.infer("m", ONES).data == [WIDTH] * WIDTH


def entry_in(scratch):
    (entry,) = (scratch / "cache").glob("*.plan")
    return entry


def flip_a_packed_weight(entry):
    with entry.open("r+b") as file:
        file.seek(file.read().rindex(np.float32(1).tobytes()) + 3)
        file.write(b"\x4f")


def test_a_flipped_weight_byte_is_found_before_first_use(layer, tmp_path):
    for how, then in (("compiled", flip_a_packed_weight), ("compiled", os.stat), ("from the cache", os.stat)):
        with serving(layer, tmp_path) as daemon:
            assert (is_right(daemon), f"is ready ({how}" in daemon.log) == (True, True)
        then(entry_in(tmp_path))


def test_an_entry_that_is_changed_cut_or_deleted_while_it_serves(layer, tmp_path):
    with serving(layer, tmp_path) as daemon:
        for damage in (flip_a_packed_weight, lambda entry: os.truncate(entry, 0), os.unlink):
            damage(entry_in(tmp_path))
            assert is_right(daemon)
        os.kill(daemon.children("worker")[0], signal.SIGKILL)
        assert is_right(daemon)
        assert daemon.log.count("its file in the cache has been written to") == 2


@pytest.mark.parametrize("fault", ["read-only", "unreadable", "full", "too small"])
def test_with_no_writable_cache_the_plan_travels_in_memory(layer, tmp_path, fault):
    (cache := tmp_path / "cache").mkdir(mode={"read-only": 0o500, "unreadable": 0}.get(fault, 0o700))
    prefix = []
    if fault == "full":
        script = f'mount -t tmpfs -o size=64k none {cache} && exec "$@"'
        prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode:
            pytest.skip("this user cannot have a mount namespace")
    settings = ["cache.max_size=1000"] * (fault == "too small")
    with serving(layer, tmp_path, *settings, unprivileged=not prefix, prefix=prefix) as daemon:
        os.kill(daemon.children("worker")[0], signal.SIGKILL)
        assert is_right(daemon)
        assert daemon.log.count("the plan stays in memory") == 1
        assert "/memfd:inferd-plan (deleted)" in daemon.kernel_view.descriptors()
    cache.chmod(0o700)


def test_a_compiler_that_is_short_of_memory_caches_no_worse_plan(models, tmp_path):
    save_large(models / "large.onnx")
    for mebibytes in range(160, 400, 40):
        with serving(models, tmp_path, f"repository.compile_memory={mebibytes}MiB") as daemon:
            if daemon.states("large") == {1: "READY"}:
                plan = daemon.get("/v2/models/large/plan").json
                break
    assert (mebibytes > 160, plan["passed_over"]) == (True, {})


def test_a_cache_full_of_nonsense(layer, tmp_path):
    with serving(layer, tmp_path):
        eventually(lambda: list((tmp_path / "cache").glob("*.served")))
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(np.random.default_rng(0).bytes(999))
    with serving(layer, tmp_path) as daemon:
        assert is_right(daemon)


def test_kill_9_while_an_entry_is_being_written(layer, tmp_path):
    def unfinished():
        return [path for path in (tmp_path / "cache").glob("*part") if os.path.getsize(path) > 2**20]  # noqa: PTH202

    with serving(layer, tmp_path) as daemon:
        eventually(lambda: list((tmp_path / "cache").glob("*.served")))
        save_large(layer / "large.onnx")
        while not unfinished():
            assert "large: version 1" not in daemon.log
            time.sleep(0.001)
        os.killpg(daemon.process.pid, signal.SIGKILL)
    with serving(layer, tmp_path) as daemon:
        assert (is_right(daemon), daemon.states("large"), unfinished()) == (True, {1: "READY"}, [])


def test_tied_quantised_weights_through_the_cache(models, tmp_path):
    """Four layers share their stored weights, and differ in the scales and zero points that are packed with them."""

    def on_grid(x, grid):
        parameters = [f"scale_{grid}", f"zero_{grid}"]
        nodes.append(helper.make_node("QuantizeLinear", [x, *parameters], [f"{x}_{grid}_stored"]))
        nodes.append(helper.make_node("DequantizeLinear", [f"{x}_{grid}_stored", *parameters], [f"{x}_{grid}"]))
        return f"{x}_{grid}"

    random, grids = np.random.default_rng(0), {"w": (0.01, 0), "a": (0.02, 3), "b": (0.02, -40), "c": (0.05, 0)}
    constants = {
        "stored": random.integers(-99, 99, (16, 16), np.int8),
        "scale_d": np.float32(0.11),
        "zero_d": np.int8(9),
    }
    for grid, (scale, zero) in grids.items():
        constants |= {f"scale_{grid}": np.float32(scale), f"zero_{grid}": np.int8(zero)}
    nodes, outputs = [helper.make_node("DequantizeLinear", ["stored", "scale_w", "zero_w"], ["w"])], []
    for x in [on_grid("x", grid) for grid in "ab"]:
        for grid in "cd":
            scaled = f"{x}_for_{grid}"
            nodes.append(helper.make_node("MatMul", [x if grid == "c" else outputs[-1], "w"], [scaled]))
            outputs.append(on_grid(scaled, grid))
    model = onnx_model(nodes, {"x": [1, 16]}, outputs, constants)
    model.ir_version = 10
    put(models / "m.onnx", model.SerializeToString())
    x = random.uniform(-1, 1, (1, 16)).astype(np.float32)
    exact = onnxruntime.SessionOptions()
    exact.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    wanted = onnxruntime.InferenceSession(model.SerializeToString(), exact).run(None, {"x": x})
    for how in ("compiled", "from the cache"):
        with serving(models, tmp_path, 'defaults.drivers=["xnnpack"]') as daemon:
            got = daemon.infer("m", request_of(*x.ravel().tolist(), shape=[1, 16])).json["outputs"]
            np.testing.assert_allclose([output["data"] for output in got], np.concatenate(wanted), atol=1e-6)
            assert f"is ready ({how}" in daemon.log
            assert 16 * 16 < daemon.get("/v2/models/m/plan").json["memory"]["packed_weights"] < 4 * 16 * 16 * 4
