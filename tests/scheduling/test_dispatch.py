"""Which requests travel to a worker together, and which leave their queue without a run."""

import numpy as np
import pytest

from inferd.errors import BadRequestError, DeadlineError, DroppedError
from inferd.ipc import messages
from inferd.repository.version import VersionState
from support.plans import is_open
from support.simulation import advance, settle, simulated
from support.workers import Front, failure_of

QUICK = 0.0003
TINY = 0.00001


@pytest.mark.parametrize(
    ("seconds", "messages_sent"),
    [(QUICK, [[[1]], [[2], [3], [4]], [[5]]]), (0.001, [[[1]], [[2]], [[3]], [[4]], [[5]]])],
    ids=["quick", "slow"],
)
@simulated
async def test_waiting_requests_share_a_message_for_up_to_a_millisecond_of_runs(tmp_path, seconds, messages_sent):
    front = Front(tmp_path)
    await front.serve(1)
    await front.send(0)
    await front.answer_all(seconds)
    replies = [await front.send(value) for value in range(1, 6)]
    assert await front.answer_all(seconds) == messages_sent
    assert [reply.result() for reply in replies] == [(1, [-value]) for value in range(1, 6)]


@pytest.mark.parametrize(
    ("seconds", "priority", "pause", "runs_at_once"),
    [(TINY, 5, 0.004, 1), (TINY, 5, 0.01, 2), (TINY, 1, 0, 2), (QUICK, 5, 0, 2)],
    ids=["tiny", "behind one that stalls", "urgent", "worth a message"],
)
@simulated
async def test_only_tiny_requests_wait_for_the_message_before_theirs(tmp_path, seconds, priority, pause, runs_at_once):
    front = Front(tmp_path, cores=2)
    await front.serve(1)
    await front.send(0)
    await front.answer_all(seconds)
    replies = [await front.send(value, priority=priority) for value in (1, 2)]
    await advance(pause)
    assert len(front.busy) == runs_at_once
    while front.busy:
        await front.busy[0].answer(seconds)
    assert [reply.result() for reply in replies] == [(1, [-1]), (1, [-2])]


@simulated
async def test_a_bundle_has_a_run_for_each_request_and_takes_none_of_another_shape(tmp_path):
    front = Front(tmp_path)
    await front.serve(1)
    await front.send(0)
    await front.answer_all(QUICK)
    for values in ([1], [2], [3, 3], [4]):
        await front.send(*values)
    await front.worker.answer(QUICK)
    assert (front.worker.request.runs, await front.answer_all(QUICK)) == (2, [[[2], [4]], [[3, 3]]])


@pytest.mark.parametrize(("max_batch", "proved_rows"), [(4, 99), (99, 4)])
@simulated
async def test_a_batch_joins_rows_up_to_the_lower_limit_and_gives_each_request_its_own(
    tmp_path, max_batch, proved_rows
):
    front = Front(tmp_path, f"defaults.max_batch={max_batch}")
    await front.serve(1, max_rows=proved_rows)
    replies = [await front.send(*values) for values in ([1], [2, 3], [4], [5, 6])]
    assert await front.answer_all() == [[[1]], [[2, 3, 4]], [[5, 6]]]
    assert [reply.result()[1] for reply in replies] == [[-1], [-2, -3], [-4], [-5, -6]]


@simulated
async def test_a_batch_waits_for_its_delay_unless_it_is_full(tmp_path):
    front = Front(tmp_path, "defaults.max_batch=2", "defaults.batch_delay=5")
    await front.serve(1, max_rows=2)
    for value in (1, 2, 3):
        await front.send(value)
    await advance(4.9)
    assert await front.answer_all() == [[[1, 2]]]
    await advance(0.2)
    assert await front.answer_all() == [[[3]]]


@simulated
async def test_one_bad_request_does_not_fail_the_others_in_its_batch(tmp_path):
    front = Front(tmp_path, "defaults.max_batch=2", "defaults.batch_delay=5")
    await front.serve(1, max_rows=2)
    bad, good = await front.send(1), await front.send(2)
    for values in ([[1, 2]], [[1]]):
        assert front.worker.values == values
        await front.worker.reply(messages.Failed("request", "an index is out of range"))
    assert await front.answer_all() == [[[2]]]
    assert (failure_of(bad), good.result()) == ((BadRequestError, "an index is out of range"), (1, [-2]))


@simulated
async def test_a_batch_whose_output_lacks_its_rows_is_run_again_one_by_one(tmp_path):
    front = Front(tmp_path, "defaults.max_batch=2", "defaults.batch_delay=5")
    await front.serve(1, max_rows=2)
    replies = [await front.send(1), await front.send(2)]
    await front.worker.answer(outputs=[np.float32([7, 8, 9])])
    await front.answer_all()
    assert [reply.result() for reply in replies] == [(1, [-1]), (1, [-2])]


@simulated
async def test_a_timeout_ends_a_wait_and_never_a_run(tmp_path):
    front = Front(tmp_path, "defaults.timeout=5")
    await front.serve(1)
    running, waiting, patient = await front.send(1), await front.send(2), await front.send(3, timeout=9)
    await advance(6)
    assert await front.answer_all() == [[[1]], [[3]]]
    assert (running.result(), type(waiting.exception()), patient.result()) == ((1, [-1]), DeadlineError, (1, [-3]))


@simulated
async def test_a_cancelled_request_gives_up_its_place_in_the_queue(tmp_path):
    front = Front(tmp_path, "defaults.max_queue=1")
    await front.serve(1)
    _, waiting, refused = [await front.send(value) for value in (1, 2, 3)]
    assert failure_of(refused) == (DroppedError, "1 requests are waiting for 'm' (max_queue)")
    waiting.cancel()
    await settle()
    await front.send(4)
    assert await front.answer_all() == [[[1]], [[4]]]


@simulated
async def test_a_cancelled_request_releases_its_version(tmp_path):
    front = Front(tmp_path)
    await front.serve(1, "other")
    version = await front.serve(1)
    await front.send(1, name="other")
    waiting = await front.send(2)
    version.retire()
    assert version.state is VersionState.DRAINING
    waiting.cancel()
    await settle()
    assert (version.state, await front.answer_all(), front.freed) == (VersionState.UNLOADED, [[[1]]], [version])


@simulated
async def test_a_run_whose_client_has_gone_keeps_its_worker_and_its_plan_until_it_ends(tmp_path):
    front = Front(tmp_path)
    old = await front.serve(1)
    running = await front.send(1)
    await front.serve(2)
    running.cancel()
    later = await front.send(2)
    assert (old.state, is_open(old.plan)) == (VersionState.UNLOADED, True)
    assert await front.answer_all() == [[[1]], [[2]]]
    assert (later.result(), is_open(old.plan), front.scheduler.cpu_pool.deaths) == ((2, [-2]), False, {})


@simulated
async def test_heat_turns_away_low_priorities_that_wait_or_come_later(tmp_path):
    front = Front(tmp_path)
    await front.serve(1)
    await front.send(1, priority=6)
    waiting = await front.send(2, priority=6)
    await front.send(3)
    front.scheduler.backlog.shed(5)
    later = await front.send(4, priority=6)
    assert (waiting.exception().cause, later.exception().cause) == ("heat", "heat")
    assert await front.answer_all() == [[[1]], [[3]]]
