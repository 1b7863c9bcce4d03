"""`inferd doctor`."""

import grp
import multiprocessing
import os
import platform
import pwd
import shutil
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from inferd import __version__
from inferd.config import Config
from inferd.config.memory_limits import MemoryLimits
from inferd.driver import DriverError, Finding
from inferd.errors import ConfigError
from inferd.log import printable
from inferd.machine.cpus import clock_domains, read_topology
from inferd.machine.memory import available_memory, format_size, memory_limit
from inferd.machine.thermal import read_thermals
from inferd.protocols.http.access import Gate
from inferd.protocols.optional import check_optional_protocols
from inferd.registry import driver_type, installed_drivers
from inferd.repository.source.side_files import DirectoryReader

_SECONDS_FOR_A_DRIVER = 60
_THROTTLING_FIXES = {"under_voltage": "use a stronger power supply"}


def doctor(config: Config) -> bool:
    """Prints what it finds. Returns False if any of it is a fault."""
    topics = {
        "system": [*_system()],
        "cores": [*_cores(config.scheduler.sysfs)],
        "heat": [*_heat(config.scheduler.sysfs)],
        "memory": [*_memory(config)],
        **{name: _of_driver(name, config) for name in sorted(installed_drivers(), reverse=True)},
        "access": [_access(config)],
        "models": [*_models(config.repository.path)],
        "cache": [*_cache(config.cache.dir, config.cache.max_size)],
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for topic, findings in topics.items():
        for index, finding in enumerate(findings):
            lines = [finding.text, f"Fix: {finding.fix}"] if finding.fix else [finding.text]
            table.add_row("" if index else topic, _mark(finding), "\n".join(map(printable, lines)))
    console = Console(markup=False, highlight=False, emoji=False)
    with console.capture() as capture:
        console.width = console.width if console.is_terminal else 10**4
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
    return not any(finding.is_fault for findings in topics.values() for finding in findings)


def _mark(finding: Finding) -> Text:
    if finding.is_fault:
        return Text("fault", "red")
    if finding.fix:
        return Text("note", "yellow")
    return Text("ok", "green")


def _system() -> Iterator[Finding]:
    libc = " ".join(platform.libc_ver())
    yield Finding(f"inferd {__version__}, Python {platform.python_version()}, {libc}, {platform.machine()}")
    user = str(os.geteuid())
    groups = []
    with suppress(KeyError):
        user = pwd.getpwuid(os.geteuid()).pw_name
        groups = [grp.getgrgid(group).gr_name for group in sorted({os.getegid(), *os.getgroups()})]
    fix = "root may open anything; to check the service's permissions, run this with `sudo -u inferd`"
    yield Finding(f"as the user {user}, in the groups {', '.join(groups) or '?'}", fix if user == "root" else "")


def _cores(sysfs: Path) -> Iterator[Finding]:
    yield Finding(f"{read_topology(sysfs)}, with the fastest type first")
    for domain in clock_domains(sysfs):
        fix = "that holds it at its lowest clock; choose another cpufreq governor" if domain.is_held_down else ""
        yield Finding(f"cluster {list(domain.cpus)}: up to {domain.megahertz} MHz, governor {domain.governor}", fix)


def _heat(sysfs: Path) -> Iterator[Finding]:
    thermals = read_thermals(sysfs)
    yield Finding(", ".join(f"{zone} {celsius:.0f} °C" for zone, celsius in thermals.celsius.items()) or "no sensor")
    for cause in (cause for cause, is_active in thermals.throttled.items() if is_active):
        yield Finding(f"the cores are being slowed ({cause})", _THROTTLING_FIXES.get(cause, "improve the cooling"))


def _memory(config: Config) -> Iterator[Finding]:
    limit = memory_limit(config.scheduler.sysfs)
    limits = MemoryLimits.of(config)
    free = format_size(min(limit, available_memory()))
    given = {"server.memory_limit": limits.total, "repository.memory_budget": config.repository.memory_budget or 0}
    too_high = " and ".join(key for key, size in given.items() if size > limit)
    shares = f"the daemon may hold {format_size(limits.total)}, and its models {format_size(limits.models)}"
    yield Finding(f"{format_size(limit)}, with {free} available; {shares}", too_high and f"lower {too_high}")


def _of_driver(name: str, config: Config) -> list[Finding]:
    """Diagnoses a driver in a child process, since a vendor's library may hang or crash."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_diagnose, args=(name, config, sender))
    process.start()
    sender.close()
    try:
        if receiver.poll(_SECONDS_FOR_A_DRIVER):
            findings: list[Finding] = receiver.recv()
            return findings
        what = "hangs"
    except EOFError:
        what = "crashes"
    finally:
        process.kill()
        process.join()
    return [Finding(f"it {what}", "update its system library, or take it out of defaults.drivers", is_fault=True)]


def _diagnose(name: str, config: Config, connection: Connection) -> None:
    try:
        kind = driver_type(name)
        findings = list(kind.diagnose(msgspec.convert(config.drivers.get(name, {}), kind.options_type)))
    except DriverError as error:
        findings = [Finding(str(error), "install its package again", is_fault=True)]
    connection.send(findings)


def _access(config: Config) -> Finding:
    try:
        gate = Gate(config.server)
        check_optional_protocols(config)
    except ConfigError as error:
        return Finding(str(error), is_fault=True)
    token = f"{'with a' if gate.wants_token else 'with no'} token{' and TLS' * bool(gate.tls)}"
    frigate = f"; {config.frigate.listen} for Frigate" if config.frigate.listen else ""
    wyoming = f"; {config.wyoming.listen} for Wyoming" if config.wyoming.listen else ""
    return Finding(f"{config.server.listen}, {token}{frigate}{wyoming}")


def _models(root: Path | None) -> Iterator[Finding]:
    if root is None:
        yield Finding("no directory is set", "give DIR, or --config with repository.path")
        return
    try:
        scan = DirectoryReader(root).read_first(Config()).scan
    except ConfigError as error:
        yield Finding(str(error), "make it, and let this user read it", is_fault=True)
        return
    yield Finding(f"{root} has {len(scan.models)}")
    yield from (Finding(problem, "it is not served until that is put right") for problem in scan.problems())
    for found in (found for versions in scan.models.values() for found in versions.values()):
        if not os.access(found.path, os.R_OK):
            yield Finding(f"this user cannot read {found.path}", "chmod a+r it", is_fault=True)


def _cache(folder: Path, max_size: int) -> Iterator[Finding]:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
        fix = "set cache.dir to a folder of this user's; until then, every start compiles every model"
        yield Finding(f"this user cannot write to {folder}", fix)
        return
    used = sum(path.lstat().st_size for path in folder.glob("*") if path.is_file())
    free = shutil.disk_usage(nearest).free
    fix = "lower cache.max_size, or it may fill the disk" if free + used < max_size else ""
    yield Finding(
        f"{folder} holds {format_size(used)} of {format_size(max_size)}; its disk has {format_size(free)} free", fix
    )
