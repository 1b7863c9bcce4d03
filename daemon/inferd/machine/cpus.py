"""The cores that this process may use, by type."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from inferd.machine.kernel_files import as_limit, own_cgroups, read_number, read_text

#: These bits of Arm's main ID register are the implementer and the part, without variant and revision.
_PART_BITS = 0xFF00FFF0


@dataclass(frozen=True)
class Topology:
    """The cores that this process may use, grouped by type, such as big and little."""

    #: The cores of each type, the fastest type first.
    types: tuple[tuple[int, ...], ...]
    #: How many threads can be busy at once: the number of cores, or less under a CPU quota.
    max_threads: int

    def within(self, cpus: Collection[int]) -> list[tuple[int, ...]]:
        """Gives the cores of each type that are among `cpus`. If none is, or `cpus` is empty, it gives all of them."""
        chosen = [tuple(cpu for cpu in cores if cpu in cpus) for cores in self.types]
        return [cores for cores in chosen if cores] or list(self.types)

    def __str__(self) -> str:
        types = ", then ".join(str(list(cores)) for cores in self.types)
        return types + (f", {self.max_threads} at a time" if self.max_threads < sum(map(len, self.types)) else "")


def read_topology(sysfs: Path, allowed: Iterable[int] | None = None) -> Topology:
    """`allowed` defaults to the process's affinity, which also reflects its cpuset.

    Cores are grouped by part and not by cluster: the four big cores of an RK3588 are two clusters, at clock rates that
    may differ a little.
    """
    cpus = sorted(os.sched_getaffinity(os.getpid()) if allowed is None else allowed)
    efficient = _cpu_list(read_text(sysfs / "devices/cpu_atom/cpus"))  # Only a hybrid Intel processor has these.
    by_part: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for cpu in cpus:
        register = read_number(_folder(sysfs, cpu) / "regs/identification/midr_el1", 16) or 0
        by_part[register & _PART_BITS, cpu in efficient].append(cpu)
    types = sorted(by_part.values(), key=lambda cores: max(_speed(sysfs, cpu) for cpu in cores), reverse=True)
    # The quota is rounded down: a thread past the quota would have all of them stopped for the rest of each period.
    return Topology(tuple(map(tuple, types)), max(1, int(min(len(cpus), _quota(sysfs)))))


class ClockDomain(NamedTuple):
    """Cores that share one clock, as a cpufreq policy describes them."""

    cpus: tuple[int, ...]
    megahertz: int
    governor: str
    #: Whether the governor never raises the clock.
    is_held_down: bool


def clock_domains(sysfs: Path) -> Iterator[ClockDomain]:
    for folder in sorted(sysfs.glob("devices/system/cpu/cpufreq/policy*"), key=lambda path: (len(path.name), path)):
        governor = read_text(folder / "scaling_governor")
        # Intel's and AMD's own drivers give that name to a governor that does follow the load.
        is_held_down = governor == "powersave" and "pstate" not in read_text(folder / "scaling_driver")
        cpus = tuple(sorted(_cpu_list(read_text(folder / "related_cpus"))))
        yield ClockDomain(cpus, (read_number(folder / "cpuinfo_max_freq") or 0) // 1000, governor, is_held_down)


def processor_identity() -> list[str]:
    """Gives lines that differ between any two machines on which a library might choose other kernels."""
    pattern = r"(?m)^(?:model name|flags|Features|CPU implementer|CPU part)\s*:.*"
    return [os.uname().machine, *sorted(set(re.findall(pattern, read_text(Path("/proc/cpuinfo")))))]


def confine_process(cpus: Collection[int]) -> None:
    """Moves every thread to these cores, which later threads inherit. A core that has just gone is no error."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            os.sched_setaffinity(int(thread.name), cpus)


def _folder(sysfs: Path, cpu: int) -> Path:
    return sysfs / f"devices/system/cpu/cpu{cpu}"


def _speed(sysfs: Path, cpu: int) -> list[int]:
    return [read_number(_folder(sysfs, cpu) / name) or 0 for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq")]


def _cpu_list(text: str) -> set[int]:
    """Parses a list such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _quota(sysfs: Path) -> float:
    """Gives the tightest CPU quota of this process's cgroups, in cores."""
    min_quota = math.inf
    for group in own_cgroups(sysfs, "cpu"):
        fields = read_text(group / "cpu.max").split()
        quota, period = fields or [read_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        if period.isdecimal():
            min_quota = min(min_quota, as_limit(quota) / int(period))
    return min_quota
