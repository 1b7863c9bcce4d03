"""Times today's daemon beside an earlier release over HTTP, and checks that they agree."""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from exports import exported
from http_load import Question, require_wrk
from picture_cost import CLASSIFIER, camera_frame
from running import Running, running, wait_until
from servers import MODEL
from soak.models import TINY
from suite import SHARED
from timing import QUANTIZED_TOLERANCE, check_agreement, measure_in_turns, ratio_of

_RELEASE = "release"
_TODAY = "today"
#: At rest, a daemon has its front, its spawner and one worker.
_IDLE_PROCESSES = 3

_Side = TypeVar("_Side")
#: This has the interpreter of each side. None is the one that runs the benchmark.
_Pythons = Mapping[str, Path | None]


@contextmanager
def _settled(model: Path, question: Question, python: Path | None) -> Iterator[Running]:
    """Runs a daemon with default settings, which has answered the question and has tuned the model."""

    def fill(folder: Path) -> None:
        if model.is_dir():
            shutil.copytree(model, folder / MODEL)
        else:
            shutil.copy(model, folder / f"{MODEL}{model.suffix}")

    with running(fill, python=python) as daemon:
        question.first_reply(daemon.port)
        daemon.wait_until_settled(MODEL)
        yield daemon


@contextmanager
def _serving(pythons: _Pythons, model: Path, question: Question) -> Iterator[dict[str, int]]:
    """Gives the port of each side's daemon."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(_settled(model, question, python)).port for name, python in pythons.items()}


def _print_row(title: str, sides: Mapping[str, _Side], rounds: int, measure: Callable[[_Side], float]) -> None:
    figures = measure_in_turns(sides, measure, rounds)
    medians = " | ".join(f"{statistics.median(figures[name]):.4g}" for name in (_RELEASE, _TODAY))
    print(f"| {title} | {medians} | {ratio_of(figures[_TODAY], figures[_RELEASE])} |", flush=True)


def _print_speeds(title: str, question: Question, ports: Mapping[str, int], clients: int, rounds: int) -> None:
    def latency(port: int) -> float:
        return question.under_load(port, connections=1, seconds=2).median_ms

    def rate(port: int) -> float:
        return question.under_load(port, connections=clients, seconds=2).requests_per_second

    # Further workers start only under load, so the rate is measured last and after a round that does not count.
    _print_row(f"{title}, one client: median ms", ports, rounds, latency)
    measure_in_turns(ports, rate, 1)
    _print_row(f"{title}, {clients} clients: requests/s", ports, rounds, rate)


def _compare_tensors(title: str, pythons: _Pythons, file: Path, question: Question, clients: int, rounds: int) -> None:
    with _serving(pythons, file, question) as ports:
        check_agreement([question.first_answer(ports[_TODAY])], [question.first_answer(ports[_RELEASE])])
        _print_speeds(title, question, ports, clients, rounds)


def _compare_photo(pythons: _Pythons, frame: bytes, rounds: int) -> None:
    question = Question(f"/v1/models/{MODEL}/predict", frame)
    with _serving(pythons, SHARED / "corpus" / CLASSIFIER, question) as ports:
        ours, theirs = (question.first_reply(ports[name])[0]["predictions"][0] for name in (_TODAY, _RELEASE))
        # The model is quantised, and its scores are from 0 to 1.
        if ours["label"] != theirs["label"] or abs(ours["confidence"] - theirs["confidence"]) > QUANTIZED_TOLERANCE:
            raise RuntimeError(f"today's best prediction is {ours}, and the release's is {theirs}")
        _print_speeds("A 1080p photo", question, ports, 4, rounds)


def _idle_megabytes(file: Path, question: Question, python: Path | None) -> float:
    with _settled(file, question, python) as daemon:
        wait_until(lambda: len(daemon.processes()) == _IDLE_PROCESSES)
        return daemon.pss_alone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="the virtual environment in which the release is installed")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    rounds = arguments.rounds
    pythons = {_RELEASE: arguments.release.absolute() / "bin" / "python", _TODAY: None}

    require_wrk()
    frame = camera_frame(SHARED / "corpus")
    mobilenet = exported("mobilenet_v2.onnx")
    pixels = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    print("| Measure | The release | Today | Today over the release (quartiles) |")
    print("|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        TINY.save(tiny := Path(scratch, "tiny.onnx"))
        as_json = Question.of_tensor(MODEL, tiny, TINY.example(), is_binary=False)
        as_binary = Question.of_tensor(MODEL, mobilenet, pixels, is_binary=True)
        _compare_tensors("Tiny model", pythons, tiny, as_json, 16, rounds)
        _compare_tensors("MobileNetV2", pythons, mobilenet, as_binary, 4, rounds)
        _compare_photo(pythons, frame, rounds)
        _print_row("Idle with the tiny model: MB", pythons, rounds, partial(_idle_megabytes, tiny, as_json))


if __name__ == "__main__":
    main()
