"""A runtime in a process of its own, which shares no threads, libraries or memory with another's."""

import gc
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from exports import FOLDER
from sizes.sessions import SESSIONS, Answer, Session, write_plan
from sizes.work import Work

_Result = TypeVar("_Result")


class Player:
    """Runs a work's requests on one runtime. It lives in the child process."""

    def __init__(self, runtime: str, work: Work, threads: int) -> None:
        self._runtime = runtime
        self._work = work
        self._threads = threads
        self._session: Session | None = None
        self._bare = _resident_bytes()

    def load(self) -> None:
        """Loads the model afresh, so that the runtime remembers no shape."""
        self._session = None
        gc.collect()
        self._session = SESSIONS[self._runtime](self._work, self._threads)

    def play(self, positions: range) -> list[tuple[float, Answer]]:
        """The seconds and the answer of each of those requests."""
        return [self._timed(position) for position in positions]

    def rehearse(self) -> None:
        """Runs every request, and keeps nothing."""
        for position in range(len(self._work.requests)):
            self._timed(position)

    def memory(self) -> int:
        """The resident bytes that the runtime has added, with its libraries and the mapped pages of its files."""
        return _resident_bytes() - self._bare

    def _timed(self, position: int) -> tuple[float, Answer]:
        assert self._session
        start = time.perf_counter()
        answer = self._session.run(self._work.requests[position])
        if self._work.is_decoder:
            answer = answer.reshape(-1, answer.shape[-1])[-1]
            answer.argmax()
        seconds = time.perf_counter() - start
        answer = answer.copy()
        self._session.tidy()
        return seconds, answer


class Apart:
    """The parent's handle on a child process that has a `Player`."""

    def __init__(self, process: ProcessPoolExecutor) -> None:
        self._process = process

    def call(self, method: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls a method of the `Player`."""
        result: _Result = self._process.submit(_call, method, *arguments).result()
        return result


@contextmanager
def apart(runtime: str, work: Work, threads: int) -> Iterator[Apart]:
    with ProcessPoolExecutor(1, get_context("spawn"), _begin, (runtime, work, threads)) as process:
        yield Apart(process)


@contextmanager
def planned(work: Work) -> Iterator[Work]:
    """Gives the same work with inferd's plan as its file, which another process has compiled."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=FOLDER) as folder:
        plan = Path(folder, "plan")
        with ProcessPoolExecutor(1, get_context("spawn")) as compiler:
            compiler.submit(write_plan, work, plan).result()
        yield replace(work, file=plan)


_player: Player


def _begin(runtime: str, work: Work, threads: int) -> None:
    global _player
    _player = Player(runtime, work, threads)


def _call(method: Callable[..., Any], *arguments: object) -> Any:
    return method(_player, *arguments)


def _resident_bytes() -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
