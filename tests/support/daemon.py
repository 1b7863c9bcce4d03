"""The real daemon, on a free loopback port."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

INFERD = str(Path(sys.executable).with_name("inferd"))


def eventually(condition, seconds=60):
    """Returns the first true result. The limit is there to end a hang, not to judge speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        assert self.headers["Content-Type"] == "application/json"
        return self.status, self.json["error"]


@dataclass
class Daemon:
    process: subprocess.Popen
    log_file: Path
    models: Path
    port: int = 0

    @property
    def log(self):
        return self.log_file.read_text()

    def request(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            data = json.dumps(body) if isinstance(body, dict | list) else body
            connection.request(method, quote(path), data, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def get(self, path):
        return self.request("GET", path)

    def infer(self, model, body, headers=None):
        return self.request("POST", f"/v2/models/{model}/infer", body, headers)

    def index(self):
        return self.request("POST", "/v2/repository/index").json

    def entry(self, model, state):
        """Waits until the model's highest version has that state."""

        def found():
            entries = [entry for entry in self.index() if entry["name"] == model]
            return entries and entries[0]["state"] == state and entries[0]

        return eventually(found)

    def amount(self, model):
        """What an `adder` adds, or None if it does not answer."""
        reply = self.infer(model, {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [0]}]})
        return reply.json["outputs"][0]["data"][0] if reply.status == 200 else None

    def children(self, role=""):
        """The ids of the daemon's own other processes."""
        found, pending = [], [self.process.pid]
        while pending:
            for listing in Path(f"/proc/{pending.pop()}/task").glob("*/children"):
                with suppress(OSError):
                    for child in map(int, listing.read_text().split()):
                        pending.append(child)
                        found += [child] * Path(f"/proc/{child}/comm").read_text().startswith(f"inferd-{role}")
        return found


@contextmanager
def serving(models, scratch, *settings, wait=True, command=INFERD, unprivileged=False):
    arguments = ["--listen", "127.0.0.1:0", "--cache-dir", scratch / "cache", *(f"--set={s}" for s in settings)]
    # Root reads any file, unless it gives that up.
    prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if unprivileged and os.geteuid() == 0 else []
    with (scratch / "log").open("w") as log:
        process = subprocess.Popen(
            [*prefix, command, "serve", models, *arguments],
            stderr=log,
            cwd=scratch,
            start_new_session=True,
        )
    daemon = Daemon(process, scratch / "log", models)
    try:
        eventually(lambda: " serves " in daemon.log or process.poll() is not None)
        assert process.poll() is None, daemon.log
        daemon.port = int(re.search(r"on 127.0.0.1:(\d+)", daemon.log)[1])
        if wait:
            eventually(lambda: daemon.get("/v2/health/ready").status == 200)
        yield daemon
        assert "Traceback" not in daemon.log
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        print(daemon.log)
