"""The front process: starts the parts of the daemon, listens, and stops them again."""

import asyncio
import gc
import logging
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from inferd import __version__
from inferd.api.routes import make_application
from inferd.api.service import Service
from inferd.config import Address, Config
from inferd.errors import ConfigError
from inferd.machine.memory import trim_heap
from inferd.runtime.spawner import Spawner
from inferd.scheduling.upkeep import keep_up

_logger = logging.getLogger(__name__)

_SECONDS_TO_FLUSH = 1
#: For file system calls. A model directory that hangs takes two of them.
_THREADS = 3


async def serve(root: Path, config: Config, read_config: Callable[[], Config], spawner: Spawner) -> None:
    """Until SIGTERM or SIGINT. Requests that are under way then get some time to finish. SIGHUP reads the config."""
    asyncio.get_running_loop().set_default_executor(_started_threads())
    async with AsyncExitStack() as stack:
        service = Service(root, config, spawner)
        stack.push_async_callback(service.dispatcher.stop)
        application, requests = make_application(service), _Requests()
        application.middlewares.insert(0, requests.follow)
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        # A handler is cancelled when its client goes, which takes the request out of its queue.
        runner = web.AppRunner(
            application, access_log=None, shutdown_timeout=_SECONDS_TO_FLUSH, handler_cancellation=True
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)

        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGHUP, service.reload, read_config)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        address = await _listen(runner, config.server.listen, stack)
        _logger.info("inferd %s serves %s on %s", __version__, root, address)
        _logger.info("its cores are %s", service.dispatcher.cores.topology)
        gc.collect()
        gc.freeze()  # what has been imported stays, and need not lengthen the collector's pauses
        trim_heap()
        async with asyncio.TaskGroup() as tasks:
            # They go on during the drain, in which a worker may still have to be replaced.
            chores = [tasks.create_task(service.repository.run())]
            chores.append(tasks.create_task(keep_up(service.dispatcher, lambda: service.config)))
            await stop.wait()
            await _drain(service, runner, requests)
            for chore in chores:
                chore.cancel()


def _started_threads() -> ThreadPoolExecutor:
    """All at once, so that their number stays level."""
    threads, together = ThreadPoolExecutor(_THREADS), threading.Barrier(_THREADS)
    for _ in range(_THREADS):
        threads.submit(together.wait)
    return threads


async def _drain(service: Service, runner: web.AppRunner, requests: "_Requests") -> None:
    _logger.info("stopping")
    service.is_draining = True
    for site in runner.sites:
        await site.stop()
    await requests.drain(service.config.server.drain_timeout)
    service.dispatcher.give_up("the daemon had to stop before the request was done (server.drain_timeout)")


class _Requests:
    """Those under way. aiohttp's own shutdown stops reading, so it would cut off a body that is still arriving."""

    def __init__(self) -> None:
        self._count = 0
        self._is_draining = False
        self._drained = asyncio.Event()

    @web.middleware
    async def follow(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._count += 1
        try:
            response = await handler(request)
        finally:
            self._count -= 1
            if self._is_draining and not self._count:
                self._drained.set()
        if self._is_draining:
            response.force_close()
        return response

    async def drain(self, seconds: float) -> None:
        self._is_draining = True
        if self._count:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), seconds)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, with which one client could fill the disk."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


async def _listen(runner: web.AppRunner, address: Address, stack: AsyncExitStack) -> Address:
    """Returns the address with the port that was chosen, if it was 0."""
    try:
        if address.port is not None:
            await web.TCPSite(runner, address.host, address.port).start()
            return Address(address.host, runner.addresses[0][1])
        with socket.socket(socket.AF_UNIX) as probe:
            # The loop replaces whatever socket is at the path, also one that another daemon is answering on.
            if probe.connect_ex(address.host) == 0:
                raise ConfigError(f"cannot listen on {address}: another process does")
        await web.UnixSite(runner, address.host).start()
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {error.strerror or error}") from None
    stack.callback(Path(address.host).unlink, missing_ok=True)
    return address
