"""A real daemon on loopback, and what the kernel knows of its processes."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families


def wait_until(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the daemon never got there")
        time.sleep(0.02)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Running:
    pid: int
    port: int
    models: Path
    #: Holds the models, the cache and the log.
    folder: Path

    def get(self, path: str) -> Any:
        with urlopen(f"http://127.0.0.1:{self.port}{path}") as reply:
            return json.load(reply)

    def answers(self, path: str) -> bool:
        with suppress(OSError):
            return bool(self.get(path))
        return False

    def wait_until_settled(self, model: str) -> None:
        """Until it is tuned and the devices are tried. The compilers for that take memory and time of their own."""

        def is_settled() -> bool:
            plan = self.get(f"/v2/models/{model}/plan")
            is_pending = plan["tuning"] == "due" or (plan["device"] and plan["device"]["cause"] == "pending")
            return not (is_pending or self.processes("compiler"))

        wait_until(is_settled)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        with urlopen(f"http://127.0.0.1:{self.port}/metrics") as reply:
            samples = [s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples]
        return sum(s.value for s in samples if s.name == f"inferd_{name}" and labels.items() <= s.labels.items())

    def processes(self, role: str = "") -> list[int]:
        """With no role, all of them."""
        found = [self.pid]
        for process in found:
            found += map(
                int, " ".join(_read(path) for path in Path(f"/proc/{process}/task").glob("*/children")).split()
            )
        return [pid for pid in found if not role or _read(Path(f"/proc/{pid}/comm")).strip() == f"inferd-{role}"]

    def total(self, file: str, field: str) -> int:
        """Of one field of a file in /proc, over all processes."""
        texts = (_read(Path(f"/proc/{pid}/{file}")) for pid in self.processes())
        return sum(int(number) for text in texts for number in re.findall(rf"(?m)^{field}:\s*(\d+)", text))

    def pss(self) -> float:
        """In MB."""
        return self.total("smaps_rollup", "Pss") * 1024 / 1e6

    def descriptors(self) -> list[str]:
        """What each refers to."""
        targets = []
        for link in (link for pid in self.processes() for link in Path(f"/proc/{pid}/fd").glob("*")):
            with suppress(OSError):
                targets.append(str(link.readlink()))
        return targets

    def cpu_seconds(self) -> float:
        files = (file for pid in self.processes() for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(_read(file).partition(" ")[0] or 0) for file in files) / 1e9


def _read(path: Path) -> str:
    """Empty for a process that has just ended."""
    with suppress(OSError):
        return path.read_text()
    return ""


@contextmanager
def running(fill: Callable[[Path], object], *settings: str) -> Iterator[Running]:
    """`fill` puts the first models into the directory."""
    port = free_port()
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w") as log:
        (models := Path(name, "models")).mkdir()
        fill(models)
        flags = [f"--listen=127.0.0.1:{port}", f"--cache-dir={name}/cache", *(f"--set={each}" for each in settings)]
        with subprocess.Popen([sys.executable, "-m", "inferd", "serve", models, *flags], stderr=log) as process:
            daemon = Running(process.pid, port, models, Path(name))
            try:
                wait_until(lambda: process.poll() is not None or daemon.answers("/v2/health/ready"))
                yield daemon
            except BaseException:
                sys.stderr.write(Path(name, "log").read_text()[-4000:])
                raise
            finally:
                process.terminate()
