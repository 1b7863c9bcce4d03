"""The front process: starts the parts of the daemon, listens, and stops them again."""

import asyncio
import logging
import signal
import socket
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from inferd import __version__
from inferd.api.routes import make_application
from inferd.config import Address, Config
from inferd.errors import ConfigError
from inferd.repository import ModelRepository
from inferd.runtime.pool import WorkerPool
from inferd.runtime.processes import Spawner

_logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 10
_SECONDS_TO_FLUSH = 1


async def serve(root: Path, config: Config) -> None:
    """Until SIGTERM or SIGINT. Requests that are under way then get some time to finish."""
    async with AsyncExitStack() as stack:
        spawner = Spawner(config.log.level)
        stack.callback(spawner.close)
        pool = WorkerPool(spawner)
        stack.callback(pool.close)
        try:
            repository = ModelRepository(root, config, spawner, pool)
        except OSError as error:
            raise ConfigError(f"cannot read the model directory {root}: {error.strerror}") from None
        application = make_application(repository, pool, config.server.max_request_size)
        requests = _Requests()
        application.middlewares.insert(0, requests.follow)
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=_SECONDS_TO_FLUSH)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)

        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        address = await _listen(runner, config.server.listen, stack)
        _logger.info("inferd %s serves %s on %s", __version__, root, address)
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(repository.run())
            await stop.wait()
            _logger.info("stopping")
            for site in runner.sites:
                await site.stop()
            await requests.drain()
            following.cancel()  # only now: a load that is cut short takes the worker with it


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

    async def drain(self) -> None:
        self._is_draining = True
        if self._count:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), _DRAIN_SECONDS)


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
