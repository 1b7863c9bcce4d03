import json
import re
import socket
import subprocess

import numpy as np
import pytest

from support.daemon import INFERD, eventually
from support.models import ROOT, assert_close, model_file, recorded_cases


def inferd(*arguments, cwd=None):
    return subprocess.run([INFERD, *arguments], capture_output=True, text=True, check=False, cwd=cwd, timeout=120)


def test_the_readme_shows_a_real_request_and_its_answer(daemon):
    pattern = r"(?s)/v2/models/digits/infer -d @(\S+).*?```json\n(.*?)```"
    request, answer = re.search(pattern, (ROOT / "README.md").read_text()).groups()
    assert daemon.infer("digits", (ROOT / request).read_bytes()).json == json.loads(answer)
    assert json.loads(inferd("run", ROOT / "examples/models/digits.onnx", ROOT / request).stdout) == json.loads(answer)


def test_the_commands_after_make_run_work_as_written(daemon):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text().partition("\n## ")[0])
    opening, *commands = [line.partition("#")[0].split() for block in blocks for line in block.splitlines()]
    assert (opening, commands.pop(0)) == (["make", "run"], ["make", "test"])
    assert {command[0] for command in commands} == {"curl", ".venv/bin/inferd"}
    for program, *arguments in commands:
        address = [f"127.0.0.1:{daemon.port}"] * (arguments == ["status"])
        assert program == "curl" or inferd(*arguments, *address, cwd=ROOT).returncode == 0


@pytest.mark.parametrize("inputs", [["a.npy", "b.npy"], ["input_1=b.npy", "a.npy"], ["both.npz"]])
def test_run_takes_arrays_by_position_or_by_name(tmp_path, inputs):
    tolerance, (*_, (method, (a, b), want)) = recorded_cases("pte_loops")
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    np.savez(tmp_path / "both.npz", input_1=b, input_0=a)
    result = inferd("run", model_file("pte_loops"), *inputs, "--method", method, "--output", "out.npz", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    with np.load(tmp_path / "out.npz") as saved:
        assert_close(list(saved.values()), want, tolerance)


def test_explain_says_what_runs_where_and_why():
    arguments = [
        "explain",
        model_file("pte_conv_int8"),
        "--set",
        "models.pte_conv_int8.options.xnnpack.feature_level=1",
    ]
    assert re.search(r"input +input_0: float32\[2, 3, 9, 8\](.|\n)*1 +reference +[\d,]+ ", inferd(*arguments).stdout)
    (step,) = json.loads(inferd(*arguments, "--json").stdout)["steps"]
    assert step["reason"] == "not on xnnpack: 8-bit quantisation needs feature level 2, and it is at level 1"


def test_explain_starts_with_each_drivers_share():
    arguments = ["explain", ROOT / "examples/models/digits.onnx", ROOT / "examples/seven.json"]
    steps = json.loads(inferd(*arguments, "--json").stdout)["steps"]
    _, plan, first, second, *_ = inferd(*arguments).stdout.splitlines()
    operations = sum(step["operations"] for step in steps)
    assert plan == f"plan: {operations} operations in {len(steps)} steps, with {64 * 64 + 64 * 10:,} multiply-adds"
    assert re.fullmatch(r"  xnnpack: \d+ operations in 1 step, with 100.0% of the multiply-adds", first)
    assert second == "  reference: 1 operation in 1 step, with 0.0% of the multiply-adds"


def test_a_profile_has_every_operation_once_with_its_work():
    arguments = ["explain", ROOT / "examples/models/digits.onnx", ROOT / "examples/seven.json", "--profile"]
    view = json.loads(inferd(*arguments, "--json").stdout)
    assert sum(len(row["operations"]) for row in view["profile"]) == sum(step["operations"] for step in view["steps"])
    assert [row["macs"] for row in view["profile"] if row["macs"]] == [64 * 64, 64 * 10]
    # A reshape only gives a new view of its input.
    assert [row["operations"] for row in view["profile"] if not row["seconds"]] == [["reshape"]]
    assert re.search(r"reference +arg_max +\[1\] +[\d.]+ +[\d.]+%", inferd(*arguments).stdout)


def test_bench_measures_each_driver_or_says_why_not():
    arguments = ["bench", ROOT / "examples/models/digits.onnx", "--seconds=0.05", "--set=drivers.opencl.device=no such"]
    opencl, xnnpack, reference = json.loads(inferd(*arguments, "--json").stdout)["drivers"]
    assert set(opencl) == {"driver", "reason"}
    assert 0 < xnnpack["share"] < reference["share"] == 1
    assert 0 < xnnpack["seconds"]["p50"] <= xnnpack["seconds"]["p90"] <= xnnpack["seconds"]["p99"]
    assert re.search(r"p99 ms(.|\n)*xnnpack(.|\n)*without opencl", inferd(*arguments).stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve"], "no model directory"),
        (["serve", "missing"], "cannot read the model directory"),
        (["serve", ".", "--set", "cache.size=1"], "unknown key 'cache.size'; did you mean 'cache.max_size'?"),
        (["serve", ".", "--config", "missing.toml"], "cannot read missing.toml"),
        (["explain", "missing.pte"], "missing.pte does not exist"),
        (["run", model_file("pte_conv")], "the model takes the inputs ['input_0']"),
        (["run", model_file("pte_conv"), "missing.npy"], "missing.npy: No such file"),
        (["run", model_file("pte_conv"), model_file("pte_conv")], "takes no picture"),
        (["bench", model_file("pte_conv"), model_file("pte_conv")], "is not a .npy or .npz file"),
    ],
)
def test_errors_are_one_line(tmp_path, arguments, message):
    result = inferd(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("place", "table", "name", "version"),
    [("a/3/model.onnx", "b", "a", "3"), ("a/net.onnx", "a", "a", "1"), ("a/2024/net.onnx", "b", "net", "1")],
)
def test_run_calls_a_model_what_a_daemon_would(tmp_path, place, table, name, version):
    (tmp_path / place).parent.mkdir(parents=True)
    (tmp_path / place).symlink_to(ROOT / "examples/models/digits.onnx")
    reply = json.loads(
        inferd("run", place, ROOT / "examples/seven.json", f"--set=models.{table}.max_shapes=1", cwd=tmp_path).stdout
    )
    assert (reply["model_name"], reply["model_version"]) == (name, version)


def test_a_port_in_use_is_named(daemon, tmp_path):
    result = inferd("serve", tmp_path, "--listen", f"127.0.0.1:{daemon.port}")
    assert f"cannot listen on 127.0.0.1:{daemon.port}" in result.stderr


def test_a_unix_socket_is_served_not_taken_over_and_removed(tmp_path):
    arguments = ["serve", ".", "--listen", "unix:api.sock"]
    with subprocess.Popen([INFERD, *arguments], cwd=tmp_path) as process, socket.socket(socket.AF_UNIX) as client:
        try:
            eventually(lambda: client.connect_ex(str(tmp_path / "api.sock")) == 0)
            assert "another process does" in inferd(*arguments, cwd=tmp_path).stderr
            client.sendall(b"GET /v2/health/live HTTP/1.0\r\n\r\n")
            assert client.makefile().read().endswith('{"live":true}')
        finally:
            process.terminate()
    assert not (tmp_path / "api.sock").exists()
