"""The real scheduler, with children that the test answers by hand over real sockets and shared memory."""

import asyncio
import os
import signal
import socket
from collections import defaultdict
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest import mock

import numpy as np

from inferd.ipc import messages
from inferd.ipc.channel import Channel
from inferd.ipc.child import Child
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.ipc.shared_memory import ControlBlock, TensorBuffer
from inferd.machine.cpus import Topology
from inferd.machine.memory import Usage
from inferd.scheduling.requests import RequestOptions
from inferd.scheduling.scheduler import Scheduler
from inferd.server.admission import Call
from inferd.server.series import Series
from support.repository import Repository
from support.simulation import advance, cleanup, settle, started


class FakeWorker:
    """It answers control messages at once. A run, a check, and what the spawner holds wait for the test."""

    def __init__(self, spawner, process, connection):
        self._spawner = spawner
        self._process = process
        self._channel = Channel(connection)
        self._buffers = []
        self.role = process.role
        self.plans = set()
        #: This is the request that it has yet to answer.
        self.request = None
        process.workers.append(self)
        spawner.workers.append(self)
        asyncio.get_running_loop().add_reader(connection, self._read)

    @property
    def values(self):
        """Gives each input of its request as a list."""
        return [array.tolist() for array in self._buffers[0].read(self.request.inputs)]

    async def answer(self, seconds=1.0, outputs=None):
        """Ends a run as a model would that negates its input."""
        arrays = [-np.float32(each) for each in self.values] if outputs is None else outputs
        await self.reply(messages.Inferred(self._buffers[1].write(arrays), {"reference": seconds}))

    async def reply(self, message):
        self.request = None
        self._channel.send(message)
        await settle()

    async def ask(self, request):
        """Asks for memory during a run, and returns whether it was granted. A run that is refused gives all back."""
        self._channel.send(request)
        await settle()
        is_granted = isinstance(self.verdict, messages.Done)
        if not is_granted:
            self.control.held = 0
            await self.reply(messages.Failed("refused", ""))
        elif isinstance(request, messages.Reserve):
            self.control.held = request.total
        return is_granted

    async def take(self, size):
        return await self.ask(messages.Reserve(size, size))

    @property
    def is_suspended(self):
        return self._process.last_signal() == signal.SIGSTOP

    def begin_task(self):
        """Begins to decode a picture, until `end_task`."""
        self._task = self.control.outside_model()
        self._task.__enter__()

    def end_task(self):
        self._task.__exit__(None, None, None)

    async def die(self, cause=signal.SIGSEGV, is_decoding=False, note=b""):
        """Ends its process, and lets the pause before the next one pass."""
        if is_decoding:
            self.begin_task()
        self._process.exit_socket.send(b"%d" % -cause + note)
        self._process.close()
        await advance(0.5)

    def close(self):
        self._spawner.workers.remove(self)
        asyncio.get_running_loop().remove_reader(self._channel.socket)
        self._channel.socket.close()
        for buffer in self._buffers:
            os.close(buffer.descriptor)  # The mapping stays, since a task that is cut short leaves its mark.

    def _read(self):
        try:
            request, descriptors = self._channel.receive()
        except EOFError:
            self._process.close()
            return
        match request:
            case messages.Attach():
                self._buffers = [TensorBuffer(descriptor) for descriptor in descriptors[:2]]
                self.control = ControlBlock(descriptors[0])
                for sibling in descriptors[2:]:
                    FakeWorker(self._spawner, self._process, socket.socket(fileno=sibling))
            case messages.Load():
                os.close(*descriptors)
                self.plans.add(request.plan)
            case messages.Tidy(is_pressing=True):
                self.control.held = 0
            case messages.Unload():
                self.plans.remove(request.plan)
            case messages.Infer() | messages.Check():
                assert request.plan in self.plans
        is_held = isinstance(request, messages.Load) and request.plan in self._spawner.held_loads
        is_held |= isinstance(request, messages.Ping) and self._spawner.holds_pings
        if is_held or isinstance(request, messages.Infer | messages.Check):
            self.request = request
        elif isinstance(request, messages.Done | messages.Failed):
            self.verdict = request
        elif isinstance(request, messages.Load | messages.Tidy):
            self._channel.send(messages.Holdings({}))
        else:
            self._channel.send(messages.Done())


class _FakeProcess:
    def __init__(self, role, exit_socket):
        self.role = role
        self.exit_socket = exit_socket
        self.workers = []
        self._signals = bytes([signal.SIGCONT])

    def last_signal(self):
        with suppress(BlockingIOError):
            self._signals += self.exit_socket.recv(4096, socket.MSG_DONTWAIT)
        return self._signals[-1]

    def close(self):
        self.exit_socket.close()
        while self.workers:
            self.workers.pop().close()


class FakeSpawner:
    def __init__(self):
        #: These are the ones that are alive.
        self.workers = []
        #: These are ids of plans.
        self.held_loads = set()
        self.holds_pings = False
        self._processes = cleanup().enter_context(ExitStack())

    def spawn(self, role, on_death):
        (near, far), (near_exit, far_exit) = socket.socketpair(), socket.socketpair()
        process = _FakeProcess(role, far_exit)
        self._processes.callback(process.close)
        FakeWorker(self, process, far)
        return Child(role, near, near_exit, on_death)


class Front(Repository):
    """All that a `Call` needs. By default, one request runs at a time on the CPU."""

    def __init__(self, root, *settings, cores=1):
        # The test's own process may have any size, which would count as the front's.
        process = mock.Mock(start=Usage(0, 0), **{"read.return_value": Usage(0, 0)})
        cleanup().enter_context(mock.patch("inferd.scheduling.memory.front.PrivateMemory", return_value=process))
        self.spawner = FakeSpawner()
        topology = Topology((tuple(range(cores)),), cores)
        super().__init__(root, *settings, make_host=lambda config: Scheduler(self.spawner, config, topology))
        self.scheduler = self.host
        series = defaultdict(Series)
        self.service = SimpleNamespace(
            router=self.router,
            catalog=self.catalog,
            scheduler=self.scheduler,
            held=self.scheduler.front_memory.held,
            series_of=series.__getitem__,
        )
        self._clients = []
        cleanup().push_async_callback(self._stop)

    @property
    def busy(self):
        return [worker for worker in self.spawner.workers if worker.request]

    @property
    def worker(self):
        """The only worker that owes an answer."""
        (worker,) = self.busy
        return worker

    def running(self, value):
        """Gives the worker that has the request with this value."""
        (worker,) = (worker for worker in self.busy if worker.values == [[value]])
        return worker

    @property
    def going(self):
        """Gives the values of the requests that are running and not suspended."""
        return sorted(worker.values[0][0] for worker in self.busy if not worker.is_suspended)

    async def send(self, *values, name="m", number=None, body=None, **options):
        """Gives the task of a request. Its result is the number of the version that answered, and the output.

        If `body` is an event, the request is whole only once that is set.
        """

        async def request():
            with Call(self.service, name, number) as call, ExitStack() as sent:
                sent.callback(call.reservation.release)
                if body:
                    await body.wait()
                await call.bind(RequestOptions(**options))
                (output,) = await call.infer([ChunkedTensor.of(np.float32(values))])
                return call.version.number, output.tolist()

        self._clients.append(await started(request()))
        return self._clients[-1]

    async def answer_all(self, seconds=1.0):
        """Gives the inputs of each message, in their order."""
        seen = []
        while self.busy:
            seen.append(self.worker.values)
            await self.worker.answer(seconds)
        return seen

    async def _stop(self):
        for client in self._clients:
            client.cancel()
        await settle()
        await self.scheduler.stop()


def failure_of(task):
    error = task.exception()
    return type(error), str(error)
