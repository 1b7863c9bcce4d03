"""What the scheduler does by the clock: following the machine's cores and heat, and tidying up."""

import asyncio
import itertools
import logging
import math
from collections.abc import Callable
from contextlib import suppress

from inferd.config import Config
from inferd.machine.cpus import Topology, read_topology
from inferd.machine.thermal import read_thermals
from inferd.scheduling.dispatcher import Dispatcher
from inferd.scheduling.limits import lowest_priority_served

_logger = logging.getLogger(__name__)

_TICK_SECONDS = 1
#: A cpuset or a quota can be changed on a running service.
_TICKS_BETWEEN_TOPOLOGIES = 10


async def keep_up(dispatcher: Dispatcher, current_config: Callable[[], Config]) -> None:
    for tick in itertools.count(1):
        config = current_config()
        sysfs = config.scheduler.sysfs
        celsius = None
        with suppress(OSError):  # out of descriptors: the last readings stand
            if config.scheduler.max_temperature is not None:
                celsius = max((await asyncio.to_thread(read_thermals, sysfs)).celsius.values(), default=None)
            _follow_heat(dispatcher, celsius, config)
            if tick % _TICKS_BETWEEN_TOPOLOGIES == 0:
                follow_cores(dispatcher, await asyncio.to_thread(read_topology, sysfs), current_config())
        dispatcher.tidy()
        await asyncio.sleep(_TICK_SECONDS)


def follow_cores(dispatcher: Dispatcher, topology: Topology, config: Config) -> None:
    if topology != dispatcher.cores.topology:
        _logger.info("the cores are now %s", topology)
    dispatcher.cores.reshape(topology, config.scheduler.worker_count)
    dispatcher.on_room()


def _follow_heat(dispatcher: Dispatcher, celsius: float | None, config: Config) -> None:
    before = dispatcher.lowest_priority_served
    if (lowest := lowest_priority_served(celsius, config.scheduler.max_temperature, before)) == before:
        return
    if lowest == math.inf:
        _logger.info("requests of every priority are served again")
    else:
        _logger.warning("the board is at %.0f °C: requests with a priority past %d are refused", celsius, lowest)
    dispatcher.shed(lowest)
