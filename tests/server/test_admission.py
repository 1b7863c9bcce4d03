"""Which version a `Call` ends up on while versions come and go, and what limits its wait."""

import asyncio
from contextlib import suppress

import pytest

from inferd.errors import BadRequestError, DeadlineError, DroppedError, NotFoundError, ProcessError
from inferd.ipc import messages
from inferd.repository.version import VersionState
from inferd.scheduling.sequences import SequenceRequest
from inferd.server.admission import Call
from support.plans import damage
from support.simulation import advance, settle, simulated, started
from support.workers import Front, failure_of

UNLOAD_FIRST = "defaults.unload_first=true"
START = SequenceRequest(7, start=True)
FOLLOW_UP = SequenceRequest(7)


async def deploy_or_refuse(front, version):
    with suppress(ProcessError):
        await front.deploy(version)


async def paused_for(front, number=2):
    """Gives version 1 once it is paused. The only busy worker then has the load of its successor."""
    old = await front.serve(1)
    new = await front.new_version(number)
    front.spawner.held_loads.add(new.plan.id)
    await started(deploy_or_refuse(front, new))
    assert old.state is VersionState.PAUSED
    return old


async def end_the_load(front):
    front.spawner.held_loads.clear()
    await front.worker.reply(messages.Holdings({}))


@pytest.mark.parametrize("number", [1, 2], ids=["in place", "beside"])
@simulated
async def test_parked_requests_reach_the_successor_in_their_order(tmp_path, number):
    front = Front(tmp_path, UNLOAD_FIRST)
    old = await paused_for(front, number)
    replies = [await front.send(value) for value in (1, 2, 3)]
    await end_the_load(front)
    assert front.worker.request.plan != old.plan.id
    assert await front.answer_all() == [[[1]], [[2]], [[3]]]
    assert [reply.result() for reply in replies] == [(number, [-value]) for value in (1, 2, 3)]


@simulated
async def test_parked_requests_go_back_to_the_old_version_if_its_successor_fails(tmp_path):
    front = Front(tmp_path, UNLOAD_FIRST)
    await paused_for(front)
    reply = await front.send(1)
    await front.worker.reply(messages.Failed("ours", "the warm-up failed"))
    await front.answer_all()
    assert reply.result() == (1, [-1])


@simulated
async def test_a_parked_request_that_named_the_old_version_never_gets_the_new_one(tmp_path):
    front = Front(tmp_path, UNLOAD_FIRST)
    await paused_for(front)
    reply = await front.send(1, number="1")
    await end_the_load(front)
    assert failure_of(reply) == (NotFoundError, "model 'm' is unavailable: superseded by version 2")


@simulated
async def test_parked_requests_obey_max_queue_and_one_that_is_cancelled_makes_room(tmp_path):
    front = Front(tmp_path, UNLOAD_FIRST, "defaults.max_queue=2")
    await paused_for(front)
    first, _, refused = [await front.send(value) for value in (1, 2, 3)]
    assert refused.exception().cause == "queue_full"
    with pytest.raises(DroppedError, match="max_queue"):
        Call(front.service, "m", None).check_room()
    first.cancel()
    await settle()
    await front.send(4)
    await end_the_load(front)
    assert await front.answer_all() == [[[2]], [[4]]]


@simulated
async def test_a_timeout_counts_the_time_parked_and_the_time_in_the_successor_s_queue_together(tmp_path):
    front = Front(tmp_path, UNLOAD_FIRST, "defaults.timeout=10")
    await paused_for(front)
    hasty, running, waiting = await front.send(1, timeout=2), await front.send(2), await front.send(3)
    await advance(6)
    assert type(hasty.exception()) is DeadlineError
    await end_the_load(front)
    await advance(3.9)
    assert not waiting.done()
    await advance(0.2)
    assert await front.answer_all() == [[[2]]]
    assert (running.result(), type(waiting.exception())) == ((2, [-2]), DeadlineError)


@simulated
async def test_of_parked_frames_only_the_newest_reaches_the_successor(tmp_path):
    front = Front(tmp_path, UNLOAD_FIRST, "defaults.queue=newest", "defaults.max_queue=1")
    await paused_for(front)
    *older, newest = [await front.send(value) for value in (1, 2, 3)]
    assert [reply.exception().cause for reply in older] == ["superseded"] * 2
    Call(front.service, "m", None).check_room()
    await end_the_load(front)
    assert (await front.answer_all(), newest.result()) == ([[[3]]], (2, [-3]))


@simulated
async def test_requests_that_were_queued_before_the_pause_finish_on_the_old_version(tmp_path):
    front = Front(tmp_path, UNLOAD_FIRST)
    await front.serve(1)
    replies = [await front.send(1), await front.send(2)]
    await started(front.deploy(await front.new_version(2)))
    replies.append(await front.send(3))
    await front.answer_all()
    assert [reply.result() for reply in replies] == [(1, [-1]), (1, [-2]), (2, [-3])]


@simulated
async def test_a_client_that_is_slow_to_send_holds_no_version_and_gets_the_successor(tmp_path):
    front = Front(tmp_path)
    old = await front.serve(1)
    reply = await front.send(1, body=(body := asyncio.Event()))
    new = await front.serve(2)
    assert front.freed == [old]
    body.set()
    await settle()
    await front.answer_all()
    assert (reply.result(), new.is_in_use) == ((2, [-1]), False)


@pytest.mark.parametrize("start", ["waiting", "running", "answered"])
@simulated
async def test_a_follow_up_goes_to_the_version_of_its_start_though_the_split_has_changed(tmp_path, start):
    front = Front(tmp_path, "models.m.traffic={1 = 1, 2 = 0}")
    for number in (1, 2):
        await front.serve(number, state=("sum",))
    if start == "waiting":
        await front.send(0, sequence=SequenceRequest("ahead", start=True))
    first = await front.send(1, sequence=START)
    if start == "answered":
        await front.answer_all()
    front.reload("models.m.traffic={1 = 0, 2 = 1}")
    second = await front.send(2, sequence=FOLLOW_UP)
    await front.answer_all()
    assert (first.result(), second.result()) == ((1, [-1]), (1, [-2]))


@simulated
async def test_a_follow_up_goes_with_a_restart_that_is_waiting_and_not_to_the_old_state(tmp_path):
    front = Front(tmp_path, "defaults.versions=all")
    for number in (1, 2):
        await front.serve(number, state=("sum",))
    await front.send(1, number="2", sequence=START)
    await front.answer_all()
    await front.send(0, sequence=SequenceRequest("ahead", start=True))
    restart, follow_up = await front.send(2, number="1", sequence=START), await front.send(3, sequence=FOLLOW_UP)
    await front.answer_all()
    assert (restart.result(), follow_up.result()) == ((1, [-2]), (1, [-3]))


@simulated
async def test_a_follow_up_learns_that_its_state_has_gone_with_the_old_version(tmp_path):
    front = Front(tmp_path)
    await front.serve(1, state=("sum",))
    await front.send(1, sequence=START)
    await front.answer_all()
    await front.serve(2, state=("sum",))
    lost = "the state of sequence 7 is gone: the model was replaced; send sequence_start to begin again"
    assert failure_of(await front.send(2, sequence=FOLLOW_UP)) == (BadRequestError, lost)


@simulated
async def test_a_paused_version_that_is_damaged_holds_up_neither_its_requests_nor_its_successor(tmp_path):
    front = Front(tmp_path, UNLOAD_FIRST)
    old = await front.serve(1)
    replies = [await front.send(value) for value in (1, 2)]
    swap = await started(front.deploy(await front.new_version(2)))
    replies.append(await front.send(3))
    damage(old.plan)
    await front.answer_all()
    assert (swap.done(), sorted(reply.result() for reply in replies)) == (True, [(2, [-3]), (2, [-2]), (2, [-1])])


@simulated
async def test_a_full_queue_refuses_no_request_early_that_the_split_may_send_elsewhere(tmp_path):
    front = Front(tmp_path, "defaults.max_queue=1", "models.m.traffic={1 = 10, 2 = 90}")
    await front.serve(1)
    await front.serve(2)
    for value in (1, 2):
        await front.send(value, number="2")
    Call(front.service, "m", None).check_room()
    with pytest.raises(DroppedError, match="max_queue"):
        Call(front.service, "m", "2").check_room()
