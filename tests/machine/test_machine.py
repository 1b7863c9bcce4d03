"""On made-up sysfs trees."""

import pytest

from inferd.machine import kernel_files
from inferd.machine.cpus import Topology, read_topology
from inferd.machine.memory import memory_limit
from inferd.machine.thermal import Thermals, read_thermals
from support.sysfs import A55, A76, cooling, core, voltage_alarm, write, zone


@pytest.fixture
def rk3588(tmp_path):
    """Its two big clusters differ in clock rate, and so in capacity."""
    for cpus, *rest in (((0, 1, 2, 3), A55, 414), ((4, 5), A76, 1002, 2_256_000), ((6, 7), A76, 1024, 2_304_000)):
        for cpu in cpus:
            write(tmp_path, core(cpu, *rest))
    return tmp_path


def member_of(tmp_path, monkeypatch, text):
    monkeypatch.setattr(kernel_files, "_MEMBERSHIP", write(tmp_path, {"membership": text}) / "membership")


def test_an_rk3588_has_four_equal_big_cores(rk3588):
    assert read_topology(rk3588, range(8)) == Topology(((4, 5, 6, 7), (0, 1, 2, 3)), 8)
    assert read_topology(rk3588, [0, 1, 5]) == Topology(((5,), (0, 1)), 3)


def test_a_hybrid_intel_processor_and_one_that_tells_nothing(tmp_path):
    assert read_topology(tmp_path, range(3)).types == ((0, 1, 2),)
    rates = {f"devices/system/cpu/cpu{cpu}/cpufreq/cpuinfo_max_freq": rate for cpu, rate in enumerate((47, 44, 33, 33))}
    assert read_topology(write(tmp_path, rates | {"devices/cpu_atom/cpus": "2-3"}), range(4)).types == ((0, 1), (2, 3))


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": 300, "cpu,cpuacct/a/cpu.cfs_period_us": 100}, 3),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": -1, "cpu/a/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_a_cpu_quota(rk3588, monkeypatch, membership, files, threads):
    member_of(rk3588, monkeypatch, membership)
    write(rk3588 / "fs/cgroup", files)
    assert read_topology(rk3588, range(8)).max_threads == threads


def test_a_memory_limit(tmp_path, monkeypatch):
    member_of(tmp_path, monkeypatch, "0::/a/b")
    write(tmp_path / "fs/cgroup", {"a/b/memory.max": "max", "a/memory.max": 2**26})
    assert memory_limit(tmp_path) == 2**26


def test_temperatures_and_throttling(tmp_path):
    assert read_thermals(tmp_path) == Thermals({}, {})
    write(tmp_path, zone(0, "soc", 61.5) | zone(1, "soc", 50) | zone(2, "gpu", -3) | cooling(0, "pwm-fan", 3))
    write(tmp_path, cooling(1, "cpufreq-cpu4", 0) | {"class/thermal/thermal_zone3/type": "asleep"})
    assert read_thermals(tmp_path) == Thermals({"soc": 61.5, "gpu": -3}, {"kernel": False})
    write(tmp_path, cooling(1, "cpufreq-cpu4", 2) | {"devices/platform/soc/soc:firmware/get_throttled": "50001"})
    assert read_thermals(tmp_path).throttled == {"kernel": True, "firmware": False, "under_voltage": True}


def test_a_pi_s_under_voltage_comes_from_its_own_sensor(tmp_path):
    write(tmp_path, voltage_alarm(0, "ina226", True))
    assert read_thermals(tmp_path).throttled == {}
    write(tmp_path, voltage_alarm(3, "rpi_volt", False))
    assert read_thermals(tmp_path).throttled == {"under_voltage": False}
    write(tmp_path, voltage_alarm(3, "rpi_volt", True))
    assert read_thermals(tmp_path).throttled == {"under_voltage": True}
    # A dip that is over shows only in the sensor.
    write(tmp_path, {"devices/platform/soc/soc:firmware/get_throttled": "50000"})
    assert read_thermals(tmp_path).throttled == {"firmware": False, "under_voltage": True}
