"""`inferd doctor`."""

import os
import re
import subprocess

import pytest

from support import sysfs
from support.daemon import INFERD, WITHOUT_PRIVILEGES, put
from support.models import adder
from support.opencl import in_own_process

NO_ICD, CPU_ONLY, NO_ACCESS = "there is no ICD", "the only device is the CPU", "no access to the device node"
NO_LOADER, BROKEN_ICD = "there is no OpenCL loader", "does not load"


def doctor(tmp_path, *arguments, **environment):
    command = [*WITHOUT_PRIVILEGES, INFERD, "doctor", f"--set=cache.dir={tmp_path}/cache", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stdout


def causes(text):
    return {cause for cause in (NO_LOADER, NO_ICD, BROKEN_ICD, NO_ACCESS, CPU_ONLY) if cause in text}


def test_it_reports_the_machine(tmp_path):
    put(tmp_path / "models/a.onnx", adder(1))
    put(tmp_path / "cache/some.plan", bytes(2**20))
    cpus, policy = sorted(os.sched_getaffinity(0)), "devices/system/cpu/cpufreq/policy4"
    files = sysfs.core(cpus[-1], sysfs.A76, 1024) | sysfs.zone(0, "soc", 71.2) | sysfs.cooling(0, "cpufreq-cpu4", 1)
    files |= sysfs.voltage_alarm(1, "rpi_volt", True)
    files |= {
        f"{policy}/related_cpus": "4 5",
        f"{policy}/cpuinfo_max_freq": 2400000,
        f"{policy}/scaling_governor": "powersave",
    }
    status, text = doctor(
        tmp_path, tmp_path / "models", f"--set=scheduler.sysfs={sysfs.write(tmp_path / 'sys', files)}"
    )
    assert status == 0
    for pattern in (
        rf"cores +ok +\[{cpus[-1]}\]",
        r"cluster \[4, 5\]: up to 2400 MHz, governor powersave\n +Fix: .*lowest clock",
        r"soc 71 °C\n +note +the cores are being slowed \(kernel\)\n +Fix: improve the cooling",
        r"note +the cores are being slowed \(under_voltage\)\n +Fix: use a stronger power supply",
        r"memory +ok +[\d.]+ [MG]iB",
        r"xnnpack +ok +XNNPACK build [0-9a-f]{16}, with the \w+ build",
        r"models +ok .*models has 1",
        r"cache .*holds 1.0 MiB of 2.0 GiB",
    ):
        assert re.search(pattern, text), text


def test_permissions(tmp_path):
    put(tmp_path / "models/a.onnx", adder(1))
    (tmp_path / "models/a.onnx").chmod(0)
    (tmp_path / "cache").mkdir(0o500)
    status, text = doctor(tmp_path, tmp_path / "models")
    assert status == 1
    assert re.search(r"fault +this user cannot read .*a.onnx\n +Fix: chmod", text)
    assert re.search(r"note +this user cannot write to .*cache\n +Fix: set cache.dir", text)
    assert doctor(tmp_path, tmp_path / "nowhere")[0] == 1


@pytest.mark.parametrize(
    ("code", "status", "pattern"),
    [
        ("raise ImportError('libOpenCL.so.1: cannot open')", 0, f"{NO_LOADER}.*\n +Fix: install ocl-icd-libopencl1"),
        ("import os; os.abort()", 1, "opencl +fault +it crashes"),
    ],
)
def test_a_loader_that_is_missing_or_crashes(tmp_path, code, status, pattern):
    put(tmp_path / "site/pyopencl.py", code.encode())
    found, text = doctor(tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert (found, bool(re.search(pattern, text)), "cache" in text) == (status, True, True)


def diagnosis(tmp_path, hides_platforms, options="", **environment):
    """With a made-up /dev. PyOpenCL's loader has a folder of its own for ICDs, so an empty one is not enough."""
    code = f"""
from pathlib import Path
from inferd_opencl import diagnosis, options
from inferd_opencl.runtime import device
if {hides_platforms}:
    device.platforms = list
print(*diagnosis.diagnose(options.OpenclOptions({options}), Path("{tmp_path}/dev")), sep="\\n")"""
    vendors = {"OCL_ICD_VENDORS": str(tmp_path / "vendors")} if hides_platforms else {}
    return in_own_process(code, *WITHOUT_PRIVILEGES, **vendors, **environment)


def test_each_cause_of_no_gpu_is_told_apart_and_has_its_fix(tmp_path):
    assert causes(text := diagnosis(tmp_path, True)) == {NO_ICD}
    assert "if the board has no GPU" in text

    put(tmp_path / "dev/mali0")
    assert causes(text := diagnosis(tmp_path, True)) == {NO_ICD}
    assert "libmali" in text

    put(tmp_path / "vendors/mali.icd", b"libmali-is-not-here.so\n")
    assert causes(text := diagnosis(tmp_path, True)) == {BROKEN_ICD}
    assert "libmali-is-not-here.so" in text

    put(tmp_path / "vendors/mali.icd", b"libm.so.6\n")
    assert "it shows no device" in diagnosis(tmp_path, True, XDG_CACHE_HOME=str(tmp_path / "new"))
    (home := tmp_path / "home").mkdir(0o500)
    assert f"cannot write to {home}/.cache" in diagnosis(tmp_path, True, HOME=str(home), XDG_CACHE_HOME="")

    (tmp_path / "dev/mali0").chmod(0)
    assert causes(text := diagnosis(tmp_path, True)) == {NO_ACCESS}
    assert 'KERNEL=="mali0"' in text


def test_a_cpu_device_is_told_from_a_gpu(tmp_path):
    assert "models are tried on" in (allowed := diagnosis(tmp_path, False, "allow_cpu_device=True"))
    assert "no OpenCL device matches" in diagnosis(tmp_path, False, "allow_cpu_device=True, device='nonesuch'")
    plain = diagnosis(tmp_path, False)
    assert causes(plain) == {CPU_ONLY} or plain == allowed  # the second, on a machine with a GPU


def test_nvidia_s_missing_node_is_named(tmp_path):
    put(tmp_path / "dev/nvidiactl")
    assert "dev/nvidia-uvm, which does not exist" in diagnosis(tmp_path, True)
    put(tmp_path / "dev/nvidia-uvm")
    assert "nvidia-uvm" not in diagnosis(tmp_path, True)
