"""A driver that tests steer from outside, installed through its entry point as a vendor's would be.

It computes as the reference driver does. The first number of its first input names a file in its folder, and what that
file says happens first: `wait` until the file is gone, `crash`, `crash once`, `reject`, or `fill` 1 GiB.
It logs each run.
"""

import json
import os
import resource
import signal
import time
from pathlib import Path

from inferd.driver import CpuOptions, DeclinedError, Driver, Executable
from inferd.graph import LATEST_FEATURE_LEVEL, OperandError
from inferd_reference import ReferenceDriver


class PuppetOptions(CpuOptions, frozen=True):
    folder: str = ""
    #: The processor time that each run wastes. Quicker ones would be bundled.
    seconds: float = 0.001
    #: Whether it offers a half precision, which adds a thousandth and wastes no time.
    halves: bool = False


class PuppetDriver(Driver):
    feature_level = LATEST_FEATURE_LEVEL
    options_type = PuppetOptions
    build = "1"

    def refusals(self, graph):
        return [None] * len(graph.nodes)

    def prepare(self, graph):
        return _Puppet(ReferenceDriver(self.options, self.host).prepare(graph), self)

    def prepare_in_half(self, graph):
        return _Half(ReferenceDriver(self.options, self.host).prepare(graph)) if self.options.halves else None


class _Half(Executable):
    def __init__(self, real):
        self._real = real

    def run(self, inputs):
        if abs(inputs[0]).max() > 65504:
            raise DeclinedError(inputs)
        return [y * 1.001 for y in self._real.run(inputs)]


class _Puppet(Executable):
    def __init__(self, real, driver):
        self._real, self._host, self._folder = real, driver.host, Path(driver.options.folder)
        self._seconds = driver.options.seconds

    def run(self, inputs):
        values = inputs[0].ravel().tolist()
        if values[0] >= 10:  # invented input is less
            run = {"values": values[:8], "pid": os.getpid(), "threads": self._host.threads}
            with (self._folder / "runs").open("a") as log:
                log.write(json.dumps(run | {"cpus": sorted(os.sched_getaffinity(0))}) + "\n")
        if Path("/proc/self/comm").read_text() == "inferd-worker\n":
            for value in values[:8]:
                self._obey(self._folder / f"{value:g}")
        end = time.thread_time() + self._seconds
        while time.thread_time() < end:
            pass
        return self._real.run(inputs)

    def _obey(self, file):
        while (order := _read(file)) == "wait":
            time.sleep(0.005)
        if order == "reject":
            raise OperandError(f"{file.name} is rejected")
        if order == "fill":
            self._filling = b"x" * 2**30
        if order == "crash once":
            file.unlink()
        if order.startswith("crash"):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)


def _read(file):
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""
