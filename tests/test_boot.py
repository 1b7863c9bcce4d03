"""The manual's commands and the shipped units, under a real systemd. The tests share one machine, in their order."""

import json
import re
from base64 import b64encode

import pytest

from support.daemon import eventually
from support.guest import booted
from support.heads import FORMS
from support.models import ROOT

pytestmark = [pytest.mark.on_demand, pytest.mark.timeout(7200)]

CONFIG = "/etc/inferd/inferd.toml"
ASK = "curl --silent --fail-with-body localhost:8000/v2/models/digits/infer -d @examples/seven.json"
DETECTOR = "/var/lib/inferd/models/yolo.onnx"
DETECT = """
with connected("tcp://127.0.0.1:5555", "yolo.onnx") as client:
    print(client.detect(np.zeros((1, 3, 64, 96), np.float32))[:, :2].tolist())
"""
DESCRIBE = """
with connected(10300) as client:
    print(client.describe().asr)
"""
ON_POCL = '[drivers.opencl]\nallow_cpu_device = true\n[defaults]\nplacement = "ordered"\n'


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    with booted(tmp_path_factory.mktemp("guest")) as machine:
        yield machine


def run_page(guest, page, heading="# ", until="\0"):
    text = (ROOT / page).read_text().partition(heading)[2].partition(until)[0]
    blocks = re.findall(r"(?s)```sh\n(.*?)```", text)
    return [guest.run(line) for block in blocks for line in block.splitlines()]


def unit(guest, name):
    return guest.run(f"systemctl show inferd --value --property {name}")


def digit(guest):
    return json.loads(guest.run(ASK))["outputs"][0]["data"]


def drivers(guest):
    return [step["driver"] for step in json.loads(guest.run("curl -s localhost:8000/v2/models/digits/plan"))["steps"]]


def test_the_readme(guest):
    printed = run_page(guest, "README.md", "## As a service")
    assert "READY" in printed[-1]
    assert not any("Warning" in text for text in printed)
    assert (digit(guest), drivers(guest)[0], unit(guest, "StatusText")) == ([7], "xnnpack", "Model versions: 1 ready")


def test_pocl_compiles_and_answers_in_the_sandbox(guest):
    guest.run(f"sudo cp {CONFIG} {CONFIG}.saved")
    guest.run(f"sudo tee {CONFIG} <<'END'\n[repository]\npath = '/var/lib/inferd/models'\n{ON_POCL}END")
    guest.run("sudo systemctl restart inferd")
    eventually(lambda: drivers(guest)[0] == "opencl", 600)

    def runs_on_opencl():
        assert digit(guest) == [7]
        return re.search(
            r'compute_duration_seconds_count\{driver="opencl"', guest.run("curl -s localhost:8000/metrics")
        )

    eventually(runs_on_opencl)
    guest.run(f"sudo mv {CONFIG}.saved {CONFIG}; sudo systemctl restart inferd")


def test_only_its_cache_is_writable_and_it_has_no_privilege(guest):
    pid = unit(guest, "MainPID")
    status = guest.run(f"sudo cat /proc/{pid}/status")
    assert re.search(r"(?s)Uid:\s+[1-9].*CapBnd:\s+0+\n.*NoNewPrivs:\s+1.*Seccomp:\s+2", status)
    guest.run("sudo chmod 777 /var/lib/inferd/models")
    inside = f"sudo nsenter --target {pid} --mount setpriv --reuid inferd"
    search = "find / '(' -path /proc -o -path /sys ')' -prune -o -type d -writable -print -prune 2>/dev/null || true"
    assert sorted(guest.run(f"{inside} {search}").split()) == ["/tmp", "/var/cache/inferd", "/var/tmp"]  # its own tmp
    assert guest.run("systemd-analyze verify inferd.service inferd.socket inferd-nvidia.service") == ""
    assert guest.run("systemctl list-units --failed --no-legend 'inferd*' 'modprobe@*'") == ""


def test_a_gpu_node_can_be_opened_and_another_device_cannot(guest):
    """These have no driver behind them: ENXIO comes only after both the mode and the unit have let the call through."""
    guest.run("sudo mknod /dev/mali0 c 240 0; sudo mknod /dev/other c 240 1; sudo chmod 660 /dev/mali0 /dev/other")
    assert "no access to the device node /dev/mali0" in guest.run("sudo -u inferd inferd doctor")
    probe = "[Service]\nExecStartPre=-/bin/cat /dev/mali0 /dev/other\n"
    guest.run("sudo chgrp video /dev/mali0 /dev/other; sudo mkdir /run/systemd/system/inferd.service.d")
    guest.run(f"sudo tee /run/systemd/system/inferd.service.d/probe.conf <<'END'\n{probe}END")
    guest.run("sudo systemctl daemon-reload; sudo systemctl restart inferd")
    log = guest.run("sudo journalctl --unit inferd --output cat --grep cat:")
    assert sorted(log.splitlines()) == [
        "/bin/cat: /dev/mali0: No such device or address",
        "/bin/cat: /dev/other: Operation not permitted",
    ]
    guest.run("sudo rm -r /dev/mali0 /dev/other /run/systemd/system/inferd.service.d; sudo systemctl daemon-reload")


def test_restarts_refuse_no_request(guest):
    restarts = "(for _ in 1 2 3; do sudo systemctl restart inferd; done; touch /tmp/done) &"
    replies = guest.run(f"{restarts} while [ ! -e /tmp/done ]; do {ASK}; echo; done").splitlines()
    assert len(replies) > 3
    assert {json.loads(reply)["outputs"][0]["data"][0] for reply in replies} == {7}


def test_a_worker_that_is_killed_for_memory_does_not_stop_the_unit(guest):
    front = unit(guest, "MainPID")
    assert digit(guest) == [7]
    kill_one = "echo f | sudo tee /proc/sysrq-trigger; sleep 5; sudo dmesg | grep 'Killed process' || true"
    eventually(lambda: "(inferd-worker)" in guest.run(kill_one))  # the kernel chooses, and takes a compiler first
    assert (digit(guest), unit(guest, "MainPID"), unit(guest, "ActiveState")) == ([7], front, "active")


def test_a_reload_fails_on_a_bad_config_and_the_journal_has_levels(guest):
    guest.run(f"sudo cp {CONFIG} {CONFIG}.saved; echo nonsense | sudo tee --append {CONFIG}")
    assert guest.attempt("sudo systemctl reload inferd")[0]
    guest.run(f"sudo kill -HUP {unit(guest, 'MainPID')}")
    errors = "sudo journalctl --identifier inferd --priority err --output cat"
    assert eventually(lambda: guest.run(errors)).startswith("the config is not reloaded")
    guest.run(f"sudo mv {CONFIG}.saved {CONFIG}; sudo systemctl reload inferd")
    assert digit(guest) == [7]


def test_the_watchdog_restarts_a_front_that_hangs(guest):
    front = unit(guest, "MainPID")
    guest.run(f"sudo kill -STOP {front}")
    assert digit(guest) == [7]  # from the next daemon
    assert unit(guest, "MainPID") != front
    assert "Watchdog timeout" in guest.run("sudo journalctl --unit inferd --output cat")


def test_frigate_s_page(guest):
    guest.run(f"echo {b64encode(FORMS['v8'][1]).decode()} | base64 -d | sudo tee {DETECTOR} > /dev/null")
    assert not any("Warning" in text for text in run_page(guest, "docs/frigate.md"))
    client = (ROOT / "tests/support/frigate.py").read_text() + DETECT
    for _ in range(2):
        assert guest.run(f"/opt/inferd/bin/python - <<'END'\n{client}END") == "[[1.0, 0.75]]"
        assert digit(guest) == [7]
        guest.run("sudo systemctl restart inferd")
    assert guest.run("systemd-analyze verify inferd.service inferd-frigate.socket") == ""
    guest.run(f"sudo rm {DETECTOR}")


def test_wyoming_s_page(guest):
    guest.run("sudo /opt/inferd/bin/pip install wyoming")
    assert not any("Warning" in text for text in run_page(guest, "docs/wyoming.md", "### Turning it on"))
    client = (ROOT / "tests/support/wyoming_client.py").read_text() + DESCRIBE
    assert guest.run(f"/opt/inferd/bin/python -W ignore - <<'END'\n{client}END") == "[]"
    assert guest.run("systemd-analyze verify inferd.service inferd-wyoming.socket") == ""


def test_the_install_page(guest):
    assert not any("Warning" in text for text in run_page(guest, "docs/install.md", until="## Commands"))
    assert guest.run("systemctl list-unit-files --no-legend 'inferd*' || true") == ""
    assert guest.attempt("pgrep --uid inferd")[0] == 1
    assert guest.run("ls /var/lib/inferd/models") == "digits.onnx"
    assert "aarch64" in guest.run("ls dist")
