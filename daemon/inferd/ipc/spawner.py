"""The front's side of the spawner, whose program is `inferd.processes.spawner`."""

import gc
import os
import runpy
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from inferd.graph.enums import LogLevel
from inferd.ipc.child import Child, ChildEndedError
from inferd.ipc.messages import PING

_MODULE = "inferd.processes.spawner"
# The spawner must have no threads, and cores are XNNPACK's to share out.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_SECONDS_TO_EXIT = 5


class Spawner:
    """Starts child processes through the spawner, and replaces the spawner if it has died.

    Make it before the protocols are imported, and before any thread starts. The spawner is then a fork of this process,
    and the two share the interpreter's and NumPy's memory. One that replaces it has to be a new interpreter.
    """

    def __init__(self, log_level: LogLevel) -> None:
        #: The children that start from now on get this level.
        self.log_level = log_level
        self._is_new = True
        self._start(by_fork=len(list(Path("/proc/self/task").iterdir())) == 1)

    def spawn(self, role: str, on_death: Callable[[ChildEndedError], None] = lambda error: None) -> Child:
        """Starts a child, or raises `OSError`. `on_death` is not called for a child that the front has closed."""
        if self._has_ended():
            self._socket.close()
            self._start(by_fork=False)
        with ExitStack() as theirs, ExitStack() as ours:
            near = []
            far = []
            for _ in ("connection", "exit socket"):
                one, other = socket.socketpair()
                near.append(ours.enter_context(one))
                far.append(theirs.enter_context(other).fileno())
            with suppress(ConnectionError):  # The child is then found dead.
                socket.send_fds(self._socket, [f"{role} {self.log_level}".encode()], far)
            ours.pop_all()
        return Child(role, near[0], near[1], on_death)

    def has_answered(self) -> bool:
        """Asks whether it is alive, and tells whether it has answered since the last call. A dead one is no fault."""
        has_answered = self._is_new
        self._is_new = False
        with suppress(OSError):
            while self._socket.recv(len(PING)):
                has_answered = True
        with suppress(OSError):
            self._socket.send(PING)
        return has_answered or self._has_ended()

    def close(self) -> None:
        """Returns once every child has ended."""
        self._socket.close()
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while not self._has_ended():
            if self._pid and time.monotonic() > deadline:
                os.kill(self._pid, signal.SIGKILL)
            time.sleep(0.01)

    def _start(self, by_fork: bool) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._pid: int | None
            if by_fork:
                # Each collector would otherwise write to the pages that the two share, and so copy them.
                gc.freeze()
                if not (pid := os.fork()):
                    ours.close()
                    _become_spawner(theirs)
                self._pid = pid
            else:
                command = [sys.executable, "-P", "-m", _MODULE]
                as_input = (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)
                self._pid = os.posix_spawn(sys.executable, command, os.environ | _ENVIRONMENT, file_actions=[as_input])
        ours.setblocking(False)
        self._socket = ours
        self._is_new = True

    def _has_ended(self) -> bool:
        try:
            if self._pid and os.waitpid(self._pid, os.WNOHANG)[0]:
                self._pid = None
        except ChildProcessError:  # Whoever started us ignores SIGCHLD, so the kernel has reaped it.
            self._pid = None
        return self._pid is None


def _become_spawner(connection: socket.socket) -> NoReturn:
    """Does what `python -m` would do, with the connection as standard input."""
    try:
        os.dup2(connection.fileno(), 0)
        connection.close()
        os.environ.update(_ENVIRONMENT)
        runpy.run_module(_MODULE, run_name="__main__")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
