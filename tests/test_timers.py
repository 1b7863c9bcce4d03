import asyncio

import pytest

from inferd.timers import is_set_within


def test_a_wait_tells_whether_the_event_came():
    async def both():
        never, soon = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().call_soon(soon.set)
        return await is_set_within(soon, 60), await is_set_within(never, 0)

    assert asyncio.run(both()) == (True, False)


@pytest.mark.parametrize("turns_between", range(3))
def test_a_cancellation_that_comes_with_the_event_is_not_lost(turns_between):
    async def chore(event):
        await is_set_within(event, 60)
        await asyncio.sleep(0.1)

    async def stop():
        task = asyncio.create_task(chore(event := asyncio.Event()))
        await asyncio.sleep(0.01)
        event.set()
        for _ in range(turns_between):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(stop())
