"""The front process: starts the parts of the daemon, listens, and stops them again."""

import asyncio
import gc
import logging
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from inferd import __version__
from inferd.api.routes import make_handler
from inferd.api.service import Service
from inferd.api.supervision import Supervision
from inferd.config import Address, Config
from inferd.http.connection import Clients
from inferd.http.server import HttpServer
from inferd.machine.memory import trim_heap
from inferd.restarting import keep_running
from inferd.runtime.spawner import Spawner
from inferd.scheduling.timers import is_set_within
from inferd.scheduling.upkeep import keep_up
from inferd.systemd import Manager

_logger = logging.getLogger(__name__)

_SECONDS_TO_FLUSH, _SECONDS_TO_HOLD = 1, 10
#: For file system calls. A model directory that hangs takes two of them.
_THREADS = 3


async def serve(
    root: Path, config: Config, read_config: Callable[[], Config], spawner: Spawner, manager: Manager
) -> None:
    """Until SIGTERM or SIGINT. Requests that are under way then get some time to finish. SIGHUP reads the config."""
    asyncio.get_running_loop().set_default_executor(_started_threads())
    async with AsyncExitStack() as stack:
        service = Service(root, config, spawner, [*map(Address.of, manager.sockets)])
        stack.push_async_callback(service.dispatcher.stop)
        server = HttpServer(Clients(make_handler(service), config.server.client_timeout, config.server.max_connections))
        stack.callback(server.close)
        supervision = Supervision(manager, service, spawner)

        def reload() -> None:
            with supervision.reloading():
                service.reload(read_config)
            limits = service.config.server
            server.clients.timeout, server.clients.limit = limits.client_timeout, limits.max_connections

        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGHUP, reload)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        addresses = service.passed_addresses or [await server.listen(config.server.listen, service.gate.tls)]
        _logger.info("inferd %s serves %s on %s", __version__, root, " and ".join(map(str, addresses)))
        _logger.info("its cores are %s", service.dispatcher.cores.topology)
        gc.collect()
        gc.freeze()  # what has been imported stays, and need not lengthen the collector's pauses
        trim_heap()
        async with asyncio.TaskGroup() as tasks:
            # They go on during the drain, in which a worker may still have to be replaced.
            upkeep = partial(keep_up, service.dispatcher, lambda: service.config)
            chores = [
                tasks.create_task(service.repository.run()),
                tasks.create_task(keep_running("reporting to systemd", supervision.run)),
                tasks.create_task(keep_running("the scheduler's upkeep", upkeep)),
            ]
            adoption = tasks.create_task(_adopt(manager.sockets, service, server))
            await stop.wait()
            adoption.cancel()
            stop.clear()
            await _drain(service, server, supervision, stop)
            for chore in chores:
                chore.cancel()


async def _adopt(sockets: Sequence[socket.socket], service: Service, server: HttpServer) -> None:
    """Clients that came during a restart wait a little longer, rather than hear that their model is loading."""
    await service.repository.wait_until_ready(_SECONDS_TO_HOLD)
    for each in sockets:
        await server.adopt(each, service.gate.tls)


def _started_threads() -> ThreadPoolExecutor:
    """All at once, so that their number stays level."""
    threads, together = ThreadPoolExecutor(_THREADS), threading.Barrier(_THREADS)
    for _ in range(_THREADS):
        threads.submit(together.wait)
    return threads


async def _drain(service: Service, server: HttpServer, supervision: Supervision, stop_again: asyncio.Event) -> None:
    _logger.info("stopping")
    settings = service.config.server
    service.is_draining = server.clients.is_draining = True
    supervision.stopping(settings.drain_delay + settings.drain_timeout)
    await is_set_within(stop_again, settings.drain_delay)
    await server.drain(settings.drain_timeout)
    service.dispatcher.give_up("the daemon had to stop before the request was done (server.drain_timeout)")
    await server.drain(_SECONDS_TO_FLUSH)
