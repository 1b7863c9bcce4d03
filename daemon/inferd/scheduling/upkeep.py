"""What the scheduler does by the clock: it follows the machine's cores, memory and heat, and tidies up."""

import asyncio
import itertools
import logging
import math
from contextlib import suppress

from inferd.config.live import LiveConfig
from inferd.config.schema import Scheduler as SchedulerSettings
from inferd.high_water import PERIOD_SECONDS
from inferd.machine.cpus import Topology, read_topology
from inferd.machine.memory import available_memory
from inferd.machine.thermal import read_thermals
from inferd.scheduling.backlog import Backlog
from inferd.scheduling.heat import lowest_priority_served
from inferd.scheduling.scheduler import Scheduler

_logger = logging.getLogger(__name__)

_TICK_SECONDS = 1
_TICKS_IN_PERIOD = PERIOD_SECONDS // _TICK_SECONDS
#: A cpuset, a quota or a limit on memory can be changed on a running service.
_TICKS_BETWEEN_TOPOLOGIES = 10


async def keep_up(scheduler: Scheduler, config: LiveConfig) -> None:
    for tick in itertools.count(1):
        settings = config.current.scheduler
        with suppress(OSError):  # If the daemon is out of descriptors, the last readings stand.
            await _follow_heat(scheduler.backlog, settings)
            if tick % _TICKS_BETWEEN_TOPOLOGIES == 0:
                config.renew_memory_limits()
                follow_cores(scheduler, await asyncio.to_thread(read_topology, settings.sysfs))
        scheduler.tidy()
        if tick % _TICKS_IN_PERIOD == 0:
            scheduler.end_period()
            scheduler.account.note_available(available_memory())
        await asyncio.sleep(_TICK_SECONDS)


def follow_cores(scheduler: Scheduler, topology: Topology) -> None:
    if topology != scheduler.topology:
        _logger.info("the cores are now %s", topology)
    scheduler.reshape(topology)


async def _follow_heat(backlog: Backlog, settings: SchedulerSettings) -> None:
    celsius = None
    if settings.max_temperature is not None:
        thermals = await asyncio.to_thread(read_thermals, settings.sysfs)
        celsius = max(thermals.celsius.values(), default=None)
    before = backlog.lowest_priority_served
    lowest = lowest_priority_served(celsius, settings.max_temperature, before)
    if lowest == before:
        return
    if lowest == math.inf:
        _logger.info("requests of every priority are served again")
    else:
        _logger.warning("the board is at %.0f °C: requests with a priority past %d are refused", celsius, lowest)
    backlog.shed(lowest)
