"""An event loop whose clock moves only when a test says so, and which can tell when it has nothing left to do."""

import asyncio
import functools
import selectors
from contextlib import AsyncExitStack
from unittest import mock


class _Selector(selectors.DefaultSelector):
    """Where the loop would block, it calls `on_idle` with the seconds until the next timer."""

    def __init__(self, on_idle):
        super().__init__()
        self._on_idle = on_idle

    def select(self, timeout=None):
        events = super().select(0)
        if not events and timeout != 0:
            self._on_idle(timeout)
        return events


class _SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Selector(self._on_idle))
        self.now = 1000.0
        self.cleanup = AsyncExitStack()
        self.unhandled = []
        self.set_exception_handler(lambda _, context: self.unhandled.append(context))
        self._alarm = None
        self._alarm_at = 0

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *arguments):
        """A thread would still be at work when the loop looks quiet."""

        async def here():
            return function(*arguments)

        return self.create_task(here())

    def quiet_after(self, seconds):
        self._alarm = self.create_future()
        self._alarm_at = self.now + seconds
        return self._alarm

    def _on_idle(self, timeout):
        assert self._alarm, "the test waits for something that will never happen"
        if timeout is not None and self.now + timeout <= self._alarm_at:
            self.now += timeout
        else:
            self.now = self._alarm_at
            self._alarm.set_result(None)
            self._alarm = None


async def advance(seconds):
    """Moves the clock from timer to timer, and returns once all that follows from them has been done."""
    await asyncio.get_running_loop().quiet_after(seconds)


async def settle():
    """Returns once no task, callback or socket has anything to do. No time passes."""
    await advance(0)


async def started(coroutine):
    """Gives a task that has gone as far as it can."""
    task = asyncio.create_task(coroutine)
    await settle()
    return task


def cleanup():
    """Gives a stack that is unwound at the end of the test, while the loop still runs."""
    return asyncio.get_running_loop().cleanup


def simulated(test):
    """Runs an `async` test on such a loop. An error in a callback fails the test."""

    async def with_cleanup(arguments):
        async with cleanup():
            await test(**arguments)

    @functools.wraps(test)
    def run(**arguments):
        loop = _SimulatedLoop()
        with (
            mock.patch("time.monotonic", loop.time),
            mock.patch("inferd.server.admission.monotonic", loop.time),
            asyncio.Runner(loop_factory=lambda: loop) as runner,
        ):
            runner.run(with_cleanup(arguments))
        assert not loop.unhandled

    return run
