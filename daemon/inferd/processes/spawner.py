"""The spawner: a preloaded process with no threads, from which compilers and workers are forked.

The front asks for a child by sending its role and two sockets to standard input. The child talks on the first. The
second is its exit socket: the spawner writes the child's exit code to it, passes on each byte from the front as a
signal, and kills the child if the front closes it. When the front ends, in whatever way, the kernel kills the spawner,
and with that all its children.
"""

import ctypes
import gc
import logging
import os
import selectors
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from inferd.driver import DriverError
from inferd.graph.enums import LogLevel
from inferd.ipc.channel import Channel
from inferd.ipc.messages import OUT_OF_MEMORY, PING
from inferd.log import configure_logging
from inferd.machine.memory import kills_for_memory, trim_heap
from inferd.processes.compiler import run_compile_job
from inferd.processes.worker import run_worker
from inferd.registry import driver_type, installed_drivers

_ROLES: dict[str, Callable[[Channel], None]] = {"compiler": run_compile_job, "worker": run_worker, "device": run_worker}
#: When memory runs out, the kernel kills in this order, and the front last.
_OOM_SCORES = {"compiler": 1000, "device": 750, "worker": 500}
_PR_SET_PDEATHSIG = 1


class _Spawner:
    """Forks a child for each order from the front, and reports how each child ends."""

    def __init__(self, front: socket.socket) -> None:
        self._front = front
        self._exit_sockets: dict[int, socket.socket] = {}
        #: So many of the kernel's kills for memory are explained, or are too old to be those of a child.
        self._kills_for_memory = kills_for_memory()
        self._exits, self._exit_signal = socket.socketpair()
        self._exit_signal.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._exit_signal.fileno())
        self._selector = selectors.PollSelector()
        self._selector.register(front, selectors.EVENT_READ)
        self._selector.register(self._exits, selectors.EVENT_READ)

    def run(self) -> None:
        try:
            while True:
                (key, _), *_ = self._selector.select()
                if key.fileobj is self._exits:
                    self._reap()
                elif key.fileobj is not self._front:
                    self._pass_on_signal(key.data)
                elif not self._spawn():
                    return
        finally:
            for child in self._exit_sockets:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)

    def _pass_on_signal(self, child: int) -> None:
        """Of several signals that are waiting, only the last still matters."""
        exit_socket = self._exit_sockets[child]
        signals = b""
        with suppress(ConnectionError):
            signals = exit_socket.recv(4096)
        if not signals:
            self._selector.unregister(exit_socket)
        os.kill(child, signals[-1] if signals else signal.SIGKILL)

    def _spawn(self) -> bool:
        """Takes one order. Returns false once the front has gone."""
        try:
            order, descriptors, _, _ = socket.recv_fds(self._front, 64, 2)
            if order == PING:
                return bool(self._front.send(PING))
        except ConnectionError:
            return False
        if not order:
            return False
        sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        parent = os.getpid()
        self._kills_for_memory = kills_for_memory()
        try:
            connection, exit_socket = sockets
            child = os.fork()
        except (OSError, ValueError):  # The system has run out of something, and the front finds the child dead.
            for each in sockets:
                each.close()
            return True
        if child == 0:
            _die_with(parent)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self._front, self._exits, self._exit_signal, exit_socket, *self._exit_sockets.values()):
                inherited.close()
            _run_child(Channel(connection), *order.decode().split())
        connection.close()
        self._exit_sockets[child] = exit_socket
        self._selector.register(exit_socket, selectors.EVENT_READ, child)
        return True

    def _reap(self) -> None:
        self._exits.recv(4096)
        while self._exit_sockets and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with self._exit_sockets.pop(ended[0]) as exit_socket, suppress(KeyError, OSError):
                self._selector.unregister(exit_socket)
                exit_socket.send(self._report(os.waitstatus_to_exitcode(ended[1])))

    def _report(self, code: int) -> bytes:
        """The kernel only counts its kills, so each new one is taken for that of the next child that is killed."""
        if code == -signal.SIGKILL and kills_for_memory() > self._kills_for_memory:
            self._kills_for_memory += 1
            return b"%d" % code + OUT_OF_MEMORY
        return b"%d" % code


def _name_process(role: str) -> None:
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"inferd-{role}")


def _die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent ends, even if this one is stopped or hung."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def _run_child(channel: Channel, role: str, log_level: str) -> NoReturn:
    code = 0
    try:
        _name_process(role)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text(str(_OOM_SCORES[role]))
        configure_logging(LogLevel(log_level))
        with suppress(EOFError, ConnectionError):  # The front has gone.
            _ROLES[role](channel)
    except BaseException:
        logging.getLogger("inferd").exception("the %s failed", role)
        code = 1
    finally:
        os._exit(code)


def _main() -> None:
    # A terminal or a service manager signals the whole group; the front alone decides when the others end.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _name_process("spawner")
    _die_with(os.getppid())
    for name in installed_drivers():
        with suppress(DriverError):  # The compiler reports it.
            driver_type(name).preload()
    gc.collect()
    trim_heap()
    # A child's collector would otherwise write to the pages that it shares with this process, and so copy them.
    gc.freeze()
    front = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _Spawner(front).run()


if __name__ == "__main__":
    _main()
