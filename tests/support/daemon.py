"""The real daemon, on a free loopback port."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from running import Running

INFERD = str(Path(sys.executable).with_name("inferd"))
#: Root reads any file, unless it gives that up.
WITHOUT_PRIVILEGES = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") * (os.geteuid() == 0)


def eventually(condition, seconds=60):
    """Returns the first true result. The limit is there to end a hang, not to judge speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def put(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def request_of(*data, shape=None, **parameters):
    """For an `adder`."""
    tensor = {"name": "x", "datatype": "FP32", "shape": shape or [len(data)], "data": data}
    return {"inputs": [tensor], "parameters": parameters}


def has_ended(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def data(self):
        assert self.status == 200, self.body
        return self.json["outputs"][0]["data"]

    @property
    def predictions(self):
        assert self.status == 200, self.body
        return self.json["predictions"]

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
            connection.request(method, quote(path, "/?=&%"), data, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def get(self, path):
        return self.request("GET", path)

    def infer(self, model, body, headers=None):
        return self.request("POST", f"/v2/models/{model}/infer", body, headers)

    def predict(self, model, picture, query=""):
        return self.request("POST", f"/v1/models/{model}/predict{query}", picture)

    def index(self):
        return self.request("POST", "/v2/repository/index").json

    def entry(self, model, state):
        """Waits until the model's highest version has that state."""

        def found():
            entries = [entry for entry in self.index() if entry["name"] == model]
            return entries and entries[0]["state"] == state and entries[0]

        return eventually(found)

    def states(self, model):
        return {int(entry["version"]): entry["state"] for entry in self.index() if entry["name"] == model}

    @contextmanager
    def traffic(self, model, clients=2):
        """Gives the set of what an `adder` adds meanwhile, with None for a failure."""
        seen, done = set(), threading.Event()

        def ask():
            while not done.wait(0.005):
                seen.add(self.amount(model))

        with ThreadPoolExecutor(clients) as pool:
            askers = [pool.submit(ask) for _ in range(clients)]
            try:
                eventually(lambda: seen)
                yield seen
            finally:
                done.set()
                for asker in askers:
                    asker.result()

    def amount(self, model):
        """What an `adder` adds, or None if it does not answer."""
        reply = self.infer(model, request_of(0))
        return reply.json["outputs"][0]["data"][0] if reply.status == 200 else None

    @property
    def kernel_view(self):
        return Running(self.process.pid, self.port, self.models, self.log_file.parent)

    def metric(self, name, **labels):
        return self.kernel_view.metric(name, **labels)

    def logged(self, text, times=1):
        eventually(lambda: self.log.count(text) >= times)

    def children(self, role=""):
        """The ids of the daemon's own other processes."""
        found = [pid for pid in self.kernel_view.processes(role) if pid != self.process.pid]
        return found[:1] if role == "spawner" else found  # its forks have its name for a moment


@contextmanager
def serving(models, scratch, *settings, wait=True, command=INFERD, unprivileged=False, prefix=(), environment=None):
    """A setting is a `--set`, unless it is a flag."""
    arguments = [
        "--listen",
        "127.0.0.1:0",
        "--cache-dir",
        scratch / "cache",
        *(s if s[0] == "-" else f"--set={s}" for s in settings),
    ]
    if unprivileged:
        prefix = [*WITHOUT_PRIVILEGES, *prefix]
    with (scratch / "log").open("w") as log:
        process = subprocess.Popen(
            [*prefix, command, "serve", models, *arguments],
            stderr=log,
            cwd=scratch,
            env=os.environ | (environment or {}),
            start_new_session=True,
        )
    daemon = Daemon(process, scratch / "log", models)
    try:
        eventually(lambda: " serves " in daemon.log or process.poll() is not None)
        assert process.poll() is None, daemon.log
        daemon.port = int(re.search(r" on [\d.]+:(\d+)", daemon.log)[1])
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
    assert process.returncode is not None, "it did not stop"
