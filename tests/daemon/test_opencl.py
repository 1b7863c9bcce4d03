"""Placement on an OpenCL device, and each of its faults, in the real daemon."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

from support.daemon import INFERD, eventually, put, request_of, serving
from support.models import model_file, onnx_model
from support.opencl import tampered
from support.stage import staged

ALLOWED = "drivers.opencl.allow_cpu_device=true"
ORDERED = (ALLOWED, "defaults.placement=ordered")
#: The CPU is then certain to lose.
SLOW_CPU = (ALLOWED, 'defaults.drivers=["opencl", "puppet"]', "drivers.puppet.seconds=0.1")


def doubler(*more, rows=1):
    """The bytes of a model that doubles rows of two numbers in a layer, and then has these further operators."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y0"])]
    nodes += [helper.make_node(kind, [f"y{at}"], [f"y{at + 1}"]) for at, kind in enumerate(more)]
    weights = {"w": 2 * np.eye(2, dtype=np.float32)}
    return onnx_model(nodes, {"x": [rows, 2]}, [f"y{len(more)}"], weights).SerializeToString()


def doubles(daemon, value=3, rows=1):
    return daemon.infer("m", request_of(*[value, 1] * rows, shape=[rows, 2])).data == [2 * value, 2] * rows


def plan(daemon):
    return daemon.get("/v2/models/m/plan").json


def drivers(daemon):
    return [step["driver"] for step in plan(daemon)["steps"]]


def verdict(daemon, cause, traffic=None):
    """Waits for it, in the plan and in the metrics."""

    def found():
        assert traffic is None or doubles(daemon, traffic)
        return (device := plan(daemon)["device"])["cause"] == cause and device

    device = eventually(found)
    assert daemon.metric("model_on_device", cause=cause, reason=device["reason"]) == device["in_use"]
    assert f'cause="{cause}"' in daemon.get("/metrics").body.decode()
    return device


def runs(daemon, driver):
    return daemon.metric("compute_duration_seconds_count", driver=driver)


@pytest.fixture
def model(models):
    put(models / "m.onnx", doubler())
    return models


@pytest.mark.parametrize(
    ("environment", "reason"),
    [({"OCL_ICD_VENDORS": "none.icd"}, "there is no OpenCL on this machine"), ({}, "allow_cpu_device is not set")],
)
def test_with_no_gpu_all_works_and_one_line_says_so(model, tmp_path, environment, reason):
    put(model / "other.onnx", doubler("Relu"))
    with serving(model, tmp_path, "drivers.opencl.device=Portable", environment=environment) as daemon:
        assert reason in verdict(daemon, "unavailable", traffic=3)["reason"]
        eventually(lambda: daemon.get("/v2/models/other/plan").json["device"]["cause"] == "unavailable")
        assert (drivers(daemon), daemon.children("device")) == (["xnnpack"], [])
    assert [reason in line for line in daemon.log.splitlines() if "opencl" in line.lower()] == [True]


def test_ordered_obeys_the_list_and_a_second_start_builds_nothing(model, tmp_path):
    put(model / "m.onnx", doubler("NonZero"))
    for builds in (True, False):
        with serving(model, tmp_path, *ORDERED, "log.level=verbose") as daemon:
            assert daemon.infer("m", request_of(0, 2, shape=[1, 2])).data == [0, 1]
            assert (drivers(daemon), runs(daemon, "opencl")) == (["opencl", "reference", "opencl"], 1)
            assert "not on opencl: it has no non_zero" in plan(daemon)["steps"][1]["reason"]
            assert verdict(daemon, "ordered")["in_use"]
        assert ("building the OpenCL program" in daemon.log) == builds


def test_an_operation_with_no_driver_fails_the_load(model, tmp_path):
    put(model / "bad.onnx", doubler("NonZero"))
    with serving(model, tmp_path, *ORDERED, 'defaults.drivers=["opencl"]') as daemon:
        assert "it has no non_zero" in daemon.entry("bad", "UNAVAILABLE")["reason"]
        assert doubles(daemon)
        assert drivers(daemon) == ["opencl"]


def test_auto_stays_on_a_cpu_that_is_faster_and_remembers(model, tmp_path):
    verdicts = []
    for _ in range(2):
        with serving(model, tmp_path, ALLOWED, "drivers.opencl.device=Portable") as daemon:
            verdicts.append(verdict(daemon, "slower"))
            assert (doubles(daemon), drivers(daemon), daemon.children("device")) == (True, ["xnnpack"], [])
    assert verdicts[0] == verdicts[1]
    assert verdicts[0]["seconds"].keys() == {"cpu", "opencl"}


def test_auto_keeps_a_quantised_model_on_the_cpu_whose_answers_it_has_given(models, tmp_path):
    put(models / "m.tflite", model_file("tflite_int8").read_bytes())
    with serving(models, tmp_path, ALLOWED) as daemon:
        assert "would change its answers" in verdict(daemon, "unsuited")["reason"]


def test_auto_switches_once_real_requests_agree(model, tmp_path):
    put(model / "m.onnx", doubler("Abs"))
    with staged(tmp_path, [], *SLOW_CPU) as stage:
        daemon = stage.daemon
        assert verdict(daemon, "checking")["seconds"].keys() == {"cpu", "opencl", "mixed"}
        assert drivers(daemon) == ["puppet"]
        verdict(daemon, "faster", traffic=3)
        on_cpu = runs(daemon, "puppet")
        assert (on_cpu >= 3, doubles(daemon), drivers(daemon), runs(daemon, "puppet")) == (
            True,
            True,
            ["opencl"],
            on_cpu,
        )


def test_under_load_the_cpu_and_the_device_serve_one_model(model, tmp_path):
    slow = "if (value.x > 20.0f) for (volatile int turn = 0; turn < 30000000; turn++);"
    settings = (
        *SLOW_CPU,
        "drivers.puppet.seconds=0.02",
        f"drivers.opencl.kernel_path={tampered(tmp_path / 'k', slow)}",
    )
    with staged(tmp_path, [], *settings, "defaults.max_queue=1000") as stage:
        daemon = stage.daemon
        verdict(daemon, "faster", traffic=3)
        seconds, before = plan(daemon)["device"]["seconds"], [runs(daemon, name) for name in ("puppet", "opencl")]
        # So many that the CPU would answer the last sooner.
        with ThreadPoolExecutor(count := round(seconds["cpu"] / seconds["opencl"]) + 20) as clients:
            assert all(clients.map(lambda _: doubles(daemon, 11), range(count)))
        assert all(runs(daemon, name) > count for name, count in zip(("puppet", "opencl"), before, strict=True))


def test_a_model_with_free_dimensions_is_timed_at_its_real_shapes(model, tmp_path):
    put(model / "m.onnx", doubler(rows="n"))
    with staged(tmp_path, [], *SLOW_CPU) as stage:
        daemon = stage.daemon
        eventually(lambda: "waits for a request" in verdict(daemon, "pending")["reason"])
        verdict(daemon, "faster", traffic=3)
        on_cpu = runs(daemon, "puppet")
        assert (doubles(daemon), doubles(daemon, rows=5), runs(daemon, "puppet")) == (True, True, on_cpu + 1)


def test_a_kernel_that_is_wrong_only_on_real_requests_never_answers_one(model, tmp_path):
    path = tampered(tmp_path / "kernels", "if (value.x > 5.0f) value.x += 1.0f;")
    for traffic in (3, None):
        with staged(tmp_path, [], *SLOW_CPU, f"drivers.opencl.kernel_path={path}") as stage:
            assert "it gave a wrong answer" in verdict(stage.daemon, "wrong", traffic)["reason"]
            assert runs(stage.daemon, "opencl") == 0
            eventually(lambda: not stage.daemon.children("device"))


@pytest.mark.parametrize("placement", ["auto", "ordered"])
@pytest.mark.parametrize(
    ("statement", "cause", "reason"),
    [("nonsense", "failed", "does not build"), ("value.y += 0.1f;", "wrong", "it gave a wrong answer")],
)
def test_a_bad_kernel_leaves_the_model_on_the_cpu(model, tmp_path, placement, statement, cause, reason):
    path = tampered(tmp_path / "kernels", statement)
    with serving(
        model, tmp_path, ALLOWED, f"defaults.placement={placement}", f"drivers.opencl.kernel_path={path}"
    ) as daemon:
        assert reason in verdict(daemon, cause, traffic=3)["reason"]
        assert (drivers(daemon), daemon.metric("fallbacks_total", cause=cause)) == (["xnnpack"], 1)
        assert reason in daemon.log


def test_a_bad_kernel_fails_a_model_that_lists_no_other_driver(model, tmp_path):
    path = tampered(tmp_path / "kernels", "value.y += 0.1f;")
    with serving(
        model, tmp_path, ALLOWED, 'defaults.drivers=["opencl"]', f"drivers.opencl.kernel_path={path}"
    ) as daemon:
        assert "it gave a wrong answer" in daemon.entry("m", "UNAVAILABLE")["reason"]


@pytest.mark.parametrize(
    ("statement", "setting", "cause", "reason"),
    [
        ("", "drivers.opencl.precision=float16", "failed", "overflowed half precision"),
        ("for (volatile bool stuck = value.x > 99.0f; stuck;);", "defaults.hang_timeout=3", "hung", "no answer in 3 s"),
        ("if (value.x > 99.0f) result[-2000000000] = 1;", "log.level=info", "crashed", "SIGSEGV"),
    ],
)
def test_a_fault_under_a_request_moves_the_model_and_fails_nothing(model, tmp_path, statement, setting, cause, reason):
    path = tampered(tmp_path / "kernels", statement)
    with serving(model, tmp_path, *ORDERED, setting, f"drivers.opencl.kernel_path={path}") as daemon:
        assert (doubles(daemon), drivers(daemon)) == (True, ["opencl"])
        assert doubles(daemon, 50_000)
        assert reason in verdict(daemon, cause, traffic=3)["reason"]
        assert (drivers(daemon), daemon.metric("fallbacks_total", cause=cause)) == (["xnnpack"], 1)
        daemon.process.send_signal(signal.SIGHUP)
        verdict(daemon, "ordered", traffic=3)
        assert drivers(daemon) == ["opencl"]


def test_exhausted_device_memory_moves_the_model_and_fails_nothing(models, tmp_path):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["wide"]),
        helper.make_node("ReduceMax", ["wide"], ["y"], axes=[1]),
    ]
    model = onnx_model(nodes, {"x": ["n", 1, 1, 1]}, ["y"], {"w": np.full((2**16, 1, 1, 1), 2, np.float32)})
    put(models / "m.onnx", model.SerializeToString())
    with serving(
        models, tmp_path, *ORDERED, "drivers.opencl.device=Portable", environment={"POCL_MEMORY_LIMIT": "1"}
    ) as daemon:
        for rows, driver in ((2, "opencl"), (4100, "xnnpack")):  # just over that GiB
            assert daemon.infer("m", request_of(*[3] * rows, shape=[rows, 1, 1, 1])).data == [6] * rows
            assert drivers(daemon) == [driver]
        # Now that it is on the CPU it is tuned, which is no reason to trust the device again.
        daemon.logged("m: version 1 is tuned")
        assert "the device's memory is exhausted" in verdict(daemon, "failed")["reason"]
        assert (drivers(daemon), daemon.metric("fallbacks_total", cause="failed")) == (["xnnpack"], 1)


def test_a_killed_device_process_is_replaced_and_an_update_stays_on_the_device(model, tmp_path):
    with serving(model, tmp_path, *ORDERED) as daemon:
        os.kill(*daemon.children("device"), signal.SIGKILL)
        assert doubles(daemon)
        put(model / "m.onnx", doubler("Neg"))
        eventually(lambda: daemon.infer("m", request_of(1, 2, shape=[1, 2])).data == [-2, -4])
        assert (drivers(daemon), runs(daemon, "xnnpack")) == (["opencl"], 0)
        (model / "m.onnx").unlink()
        eventually(lambda: not daemon.children("device"))


def test_explain_gives_the_verdict_and_the_times(model, tmp_path):
    def explained(*settings):
        flags = [f"--set={setting}" for setting in (*settings, f"cache.dir={tmp_path}/cache")]
        return subprocess.check_output([INFERD, "explain", model / "m.onnx", *flags, "--json"], text=True)

    assert json.loads(explained(*ORDERED))["steps"][0]["driver"] == "opencl"
    device = json.loads(explained(ALLOWED, "drivers.opencl.device=Portable"))["device"]
    assert (device["cause"], list(device["seconds"])) == ("slower", ["cpu", "opencl"])
