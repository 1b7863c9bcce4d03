"""Times inferd over HTTP beside other servers, and checks that they agree. The load comes from `wrk`."""

import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
import onnx
from numpy.typing import NDArray

from compare_runtimes import THREADS
from exports import exported
from peers import INFERD
from running import wait_until
from servers import MLSERVER, MODEL, SERVERS, TRITON, Server
from soak.models import TINY
from timing import check_agreement, ratio_of

_JSON_LENGTH = "Inference-Header-Content-Length"
_SCRIPT = """
wrk.method, wrk.body = "POST", io.open("%s", "rb"):read("*a")
function done(summary, latency)
    local errors = summary.errors
    local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
    print(latency:percentile(50) / 1e3, summary.requests / summary.duration * 1e6, failed)
end
"""


@dataclass(frozen=True)
class _Question:
    body: bytes
    headers: dict[str, str]

    @classmethod
    def of(cls, file: Path, x: NDArray[Any], is_binary: bool) -> "_Question":
        tensor: dict[str, object] = {"name": onnx.load(file).graph.input[0].name, "datatype": "FP32", "shape": x.shape}
        if not is_binary:
            body = {"inputs": [tensor | {"data": x.ravel().tolist()}]}
            return cls(json.dumps(body).encode(), {"Content-Type": "application/json"})
        tensor["parameters"] = {"binary_data_size": x.nbytes}
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        return cls(head + x.tobytes(), {_JSON_LENGTH: str(len(head))})

    def first_answer(self, server: Server) -> NDArray[Any]:
        """Asks until there is one."""
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            with suppress(OSError), urlopen(Request(_address(server, "infer"), self.body, self.headers)) as reply:
                if length := reply.headers[_JSON_LENGTH]:
                    return np.frombuffer(reply.read()[int(length) :], np.float32)
                return np.array(json.load(reply)["outputs"][0]["data"], np.float32)
            time.sleep(0.01)
        raise TimeoutError("the server never answered")

    def under_load(self, server: Server, connections: int, seconds: int) -> tuple[float, float]:
        """The median latency in ms, and the requests a second."""
        (body := server.folder / "body").write_bytes(self.body)
        (script := server.folder / "load.lua").write_text(_SCRIPT % body)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", f"-s{script}", _address(server, "infer")]
        command += [f"-H{name}: {value}" for name, value in self.headers.items()]
        median, rate, failed = map(float, subprocess.check_output(command, text=True).splitlines()[-1].split())
        if failed:
            raise RuntimeError(f"{failed:g} requests failed")
        return median, rate


def _address(server: Server, route: str) -> str:
    return f"http://127.0.0.1:{server.port}/v2/models/{MODEL}/{route}"


def _is_tuned(server: Server) -> bool:
    with urlopen(_address(server, "plan")) as reply:
        return bool(json.load(reply)["tuning"] != "due")


@contextmanager
def _serving(servers: Mapping[str, Server], question: _Question) -> Iterator[None]:
    with ExitStack() as stack:
        for server in servers.values():
            stack.enter_context(server.started())
            question.first_answer(server)
        wait_until(partial(_is_tuned, servers[INFERD]))
        for server in servers.values():
            check_agreement([question.first_answer(servers[INFERD])], [question.first_answer(server)])
        yield


def _seconds_to_answer(question: _Question, server: Server) -> float:
    start = time.perf_counter()
    with server.started():
        question.first_answer(server)
        return time.perf_counter() - start


def _compare(title: str, servers: Mapping[str, Server], rounds: int, measure: Callable[[Server], float]) -> None:
    turns = [{name: measure(server) for name, server in servers.items()} for _ in range(rounds)]
    figures = {name: [turn[name] for turn in turns] for name in servers}
    medians = [f"{statistics.median(figures[name]):.4g}" if name in figures else "" for name in SERVERS]
    print(f"| {title} | {' | '.join(medians)} | {ratio_of(figures[INFERD], figures[TRITON])} |", flush=True)


def _set_up(names: Sequence[str], file: Path, threads: int, scratch: Path) -> dict[str, Server]:
    return {name: SERVERS[name](file, threads, Path(tempfile.mkdtemp(dir=scratch))) for name in names}


def _compare_tiny(threads: int, rounds: int, scratch: Path) -> None:
    TINY.save(file := scratch / "tiny.onnx")
    servers = _set_up([INFERD, TRITON, MLSERVER], file, threads, scratch)
    question = _Question.of(file, TINY.example(), False)
    with _serving(servers, question):
        _compare(
            f"Tiny model, one connection: median ms | {threads}",
            servers,
            rounds,
            lambda each: question.under_load(each, 1, 1)[0],
        )
        _compare(
            f"Tiny model, 16 connections: requests/s | {threads}",
            servers,
            rounds,
            lambda each: question.under_load(each, 16, 1)[1],
        )


def _compare_mobilenet(threads: int, rounds: int, scratch: Path) -> None:
    """MLServer has no binary tensors."""
    file = exported("mobilenet_v2.onnx")
    picture = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    servers = _set_up([INFERD, TRITON], file, threads, scratch)
    question = _Question.of(file, picture, True)
    with _serving(servers, question):
        _compare(
            f"MobileNetV2, four clients: requests/s | {threads}",
            servers,
            rounds,
            lambda each: question.under_load(each, 4, 2)[1],
        )
    _compare(
        f"MobileNetV2, start to first answer: s | {threads}", servers, rounds, partial(_seconds_to_answer, question)
    )


def compare_servers(rounds: int) -> None:
    if not shutil.which("wrk"):
        raise SystemExit("comparing servers needs `wrk`: apt install wrk")
    print("\n| Measure | Threads | inferd | Triton (Python backend) | MLServer | Over Triton (quartiles) |")
    print("|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for compare in (_compare_tiny, _compare_mobilenet):
            for threads in THREADS:
                compare(threads, rounds, Path(scratch))
