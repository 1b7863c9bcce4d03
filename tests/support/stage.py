"""A real daemon whose models run on the puppet driver, so that a test decides when each request ends."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.daemon import Daemon, eventually, put, request_of, serving
from support.models import ROOT, adder


@dataclass
class Stage:
    daemon: Daemon
    folder: Path
    clients: ThreadPoolExecutor

    @property
    def runs(self):
        return [json.loads(line) for line in (self.folder / "runs").read_text().splitlines()]

    @property
    def values(self):
        return [run["values"] for run in self.runs]

    def order(self, value, what):
        (self.folder / str(value)).write_text(what)

    def release(self, value):
        (self.folder / str(value)).unlink()

    def send(self, model, *values, **parameters):
        return self.clients.submit(self.daemon.infer, model, request_of(*values, **parameters))

    def occupy(self, model, value, **parameters):
        """Returns the future of a request that has started, and runs until its value is released."""
        self.order(value, "wait")
        reply = self.send(model, value, **parameters)
        eventually(lambda: [value] in self.values)
        return reply

    def queue(self, model, *values, **parameters):
        """Returns the future of a request that is waiting."""
        before = self.daemon.metric("queue_length", model=model)
        reply = self.send(model, *values, **parameters)
        eventually(lambda: self.daemon.metric("queue_length", model=model) > before)
        return reply


@contextmanager
def staged(scratch, names, *settings, **options):
    """Each name becomes an `adder` of 1. There is one request at a time, unless the settings say otherwise."""
    for name in names:
        put(scratch / f"models/{name}.onnx", adder(1))
    put(scratch / "puppet/runs")
    put(scratch / "site/puppet-1.dist-info/METADATA", b"Name: puppet\nVersion: 1\n")
    put(scratch / "site/puppet-1.dist-info/entry_points.txt", b"[inferd.drivers]\npuppet = support.puppet:PuppetDriver")
    own = ('defaults.drivers=["puppet"]', f"drivers.puppet.folder={scratch}/puppet", "scheduler.workers=1")
    paths = filter(None, [f"{scratch}/site", f"{ROOT}/tests", os.environ.get("PYTHONPATH")])
    environment = options.pop("environment", {}) | {"PYTHONPATH": os.pathsep.join(paths)}
    with (
        ThreadPoolExecutor(32) as clients,
        serving(scratch / "models", scratch, *own, *settings, environment=environment, **options) as daemon,
    ):
        yield Stage(daemon, scratch / "puppet", clients)
