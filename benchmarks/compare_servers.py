"""Times inferd over HTTP beside other servers, and checks that they agree."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from compare_runtimes import THREADS
from exports import exported
from http_load import Question, require_wrk
from peers import INFERD
from running import Running
from servers import MLSERVER, MODEL, SERVERS, TRITON, Server
from soak.models import TINY
from timing import check_agreement, measure_in_turns, ratio_of


@contextmanager
def _serving(servers: Mapping[str, Server], question: Question) -> Iterator[None]:
    with ExitStack() as stack:
        pids = {}
        for name, server in servers.items():
            pids[name] = stack.enter_context(server.started())
            question.first_answer(server.port)
        ours = servers[INFERD]
        Running(pids[INFERD], ours.port, ours.folder / "models", ours.folder).wait_until_settled(MODEL)
        for server in servers.values():
            check_agreement([question.first_answer(ours.port)], [question.first_answer(server.port)])
        yield


def _seconds_to_answer(question: Question, server: Server) -> float:
    start = time.perf_counter()
    with server.started():
        question.first_answer(server.port)
        return time.perf_counter() - start


def _compare(title: str, servers: Mapping[str, Server], rounds: int, measure: Callable[[Server], float]) -> None:
    figures = measure_in_turns(servers, measure, rounds)
    medians = [f"{statistics.median(figures[name]):.4g}" if name in figures else "" for name in SERVERS]
    print(f"| {title} | {' | '.join(medians)} | {ratio_of(figures[INFERD], figures[TRITON])} |", flush=True)


def _set_up(names: Sequence[str], file: Path, threads: int, scratch: Path) -> dict[str, Server]:
    return {name: SERVERS[name](file, threads, Path(tempfile.mkdtemp(dir=scratch))) for name in names}


def _compare_tiny(threads: int, rounds: int, scratch: Path) -> None:
    TINY.save(file := scratch / "tiny.onnx")
    servers = _set_up([INFERD, TRITON, MLSERVER], file, threads, scratch)
    question = Question.of_tensor(MODEL, file, TINY.example(), is_binary=False)
    with _serving(servers, question):
        _compare(
            f"Tiny model, one connection: median ms | {threads}",
            servers,
            rounds,
            lambda each: question.under_load(each.port, connections=1, seconds=1).median_ms,
        )
        _compare(
            f"Tiny model, 16 connections: requests/s | {threads}",
            servers,
            rounds,
            lambda each: question.under_load(each.port, connections=16, seconds=1).requests_per_second,
        )


def _compare_mobilenet(threads: int, rounds: int, scratch: Path) -> None:
    """MLServer is left out, since it has no binary tensors."""
    file = exported("mobilenet_v2.onnx")
    picture = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    servers = _set_up([INFERD, TRITON], file, threads, scratch)
    question = Question.of_tensor(MODEL, file, picture, is_binary=True)
    with _serving(servers, question):
        _compare(
            f"MobileNetV2, four clients: requests/s | {threads}",
            servers,
            rounds,
            lambda each: question.under_load(each.port, connections=4, seconds=2).requests_per_second,
        )
    _compare(
        f"MobileNetV2, start to first answer: s | {threads}", servers, rounds, partial(_seconds_to_answer, question)
    )


def compare_servers(rounds: int) -> None:
    require_wrk()
    print("\n| Measure | Threads | inferd | Triton (Python backend) | MLServer | Over Triton (quartiles) |")
    print("|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for compare in (_compare_tiny, _compare_mobilenet):
            for threads in THREADS:
                compare(threads, rounds, Path(scratch))
