"""Who gets memory, who waits for it, and who is refused. The limit of 400 MiB leaves a run about 300."""

from unittest import mock

import pytest

from inferd.errors import NoRoomError, TooLargeError
from inferd.ipc import messages
from inferd.repository.version import VersionState
from inferd.scheduling.memory.account import Use
from inferd.scheduling.memory.broker import PATIENCE_SECONDS
from inferd.scheduling.memory.held import MemoryReservation
from inferd.scheduling.sequences import SequenceRequest
from support.simulation import advance, settle, simulated
from support.workers import Front, failure_of

MIB = 2**20


async def small_board(tmp_path, *settings, cores=2, **traits):
    front = Front(tmp_path, "server.memory_limit=400MiB", "defaults.max_crashes=1", *settings, cores=cores)
    await front.serve(1, **traits)
    return front


def slow_reader(front, mebibytes):
    reservation = MemoryReservation(front.service.held, "another model")
    reservation.hold_reply(mebibytes * MIB)
    return reservation


@simulated
async def test_a_request_that_could_never_fit_is_refused_at_once_with_the_figures(tmp_path):
    front = await small_board(tmp_path)
    reply = await front.send(1)
    assert not await front.worker.take(320 * MIB)
    assert failure_of(reply) == (
        TooLargeError,
        "the request needs at least 320.0 MiB of memory, and 287.5 MiB is all that the daemon and its models leave of "
        "400.0 MiB (server.memory_limit)",
    )
    assert (front.catalog.versions("m")[1].state, front.scheduler.cpu_pool.deaths) == (VersionState.READY, {})


@simulated
async def test_of_two_runs_that_do_not_fit_together_one_waits_however_long_the_other_takes(tmp_path):
    front = await small_board(tmp_path)
    replies = [await front.send(value) for value in (1, 2)]
    assert await front.running(1).take(200 * MIB)
    assert not await front.running(2).take(200 * MIB)
    await advance(3 * PATIENCE_SECONDS)
    assert front.going == [1]
    await front.running(1).answer()
    await advance(0.1)
    assert front.running(2).control.allowance >= 200 * MIB
    assert front.scheduler.account.used <= 400 * MIB
    await front.running(2).answer()
    assert [reply.result() for reply in replies] == [(1, [-1]), (1, [-2])]


@simulated
async def test_small_requests_pass_one_that_waits_and_later_large_ones_do_not(tmp_path):
    front = await small_board(tmp_path, cores=3)
    for value in (1, 2):
        await front.send(value)
    await front.running(1).take(150 * MIB)
    await front.running(2).take(250 * MIB)
    small = await front.send(3)
    assert await front.running(3).take(5 * MIB)
    await front.running(3).answer()
    await advance(0.01)
    await front.send(4)
    assert not await front.running(4).take(80 * MIB)
    await front.running(1).answer()
    await advance(0.1)
    assert (small.result(), front.going) == ((1, [-3]), [2])


@pytest.mark.parametrize("reads_in_time", [True, False])
@simulated
async def test_memory_that_a_client_holds_is_waited_for_only_a_while(tmp_path, reads_in_time):
    front = await small_board(tmp_path)
    reader = slow_reader(front, 200)
    reply = await front.send(1)
    assert not await front.worker.take(150 * MIB)
    await advance(PATIENCE_SECONDS - 1)
    assert (reply.done(), front.busy) == (False, [])
    if reads_in_time:
        reader.release()
    await advance(2)
    await front.answer_all()
    if reads_in_time:
        assert reply.result() == (1, [-1])
    else:
        kind, text = failure_of(reply)
        assert (kind, "needs 150.0 MiB" in text, "200.0 MiB for requests" in text) == (NoRoomError, True, True)


@simulated
async def test_memory_that_other_programs_have_taken_is_not_given_out(tmp_path):
    front = await small_board(tmp_path)
    front.scheduler.account.note_available(100 * MIB)
    reply = await front.send(1)
    assert not await front.worker.take(150 * MIB)
    await advance(PATIENCE_SECONDS + 1)
    assert failure_of(reply)[1].endswith("which is not free now: other programs have taken it")


@simulated
async def test_urgent_work_may_use_the_margin_that_large_work_leaves(tmp_path):
    front = await small_board(tmp_path, "models.camera.priority=1")
    await front.serve(1, "camera")
    await front.send(1)
    assert await front.running(1).take(280 * MIB)
    await front.send(9, name="camera")
    assert await front.running(9).take(20 * MIB)


@simulated
async def test_a_sequence_waits_for_room_for_its_reply_and_keeps_its_order(tmp_path):
    front = await small_board(tmp_path, state=("sum",))
    await front.send(1, sequence=SequenceRequest(7, start=True))
    await front.answer_all()
    reader = slow_reader(front, 90)
    for value in (2, 3):
        await front.send(value, sequence=SequenceRequest(7))
    assert not await front.worker.ask(messages.ReserveReply([(10 * MIB, 4)]))
    await advance(1)
    assert not front.busy
    reader.release()
    await advance(0.1)
    assert front.scheduler.account.by_use[Use.REQUESTS] == 40 * MIB
    assert await front.answer_all() == [[[2]], [[3]]]


@simulated
async def test_when_state_has_filled_the_memory_open_sequences_go_on_and_new_ones_are_refused(tmp_path):
    front = await small_board(tmp_path, cores=1, state=("sum",))
    await front.send(1, sequence=SequenceRequest(7, start=True))
    await front.answer_all()
    slow_reader(front, 300)
    await front.send(2, sequence=SequenceRequest(7))
    assert await front.worker.take(5 * MIB)
    await front.answer_all()
    await front.send(3, sequence=SequenceRequest(8, start=True))
    assert not await front.worker.ask(messages.Reserve(10 * MIB, 5 * MIB))


@simulated
async def test_a_batch_that_does_not_fit_runs_one_by_one(tmp_path):
    front = await small_board(tmp_path, "defaults.max_batch=2", "defaults.batch_delay=1", cores=1, max_rows=2)
    replies = [await front.send(value) for value in (1, 2)]
    assert not await front.worker.take(500 * MIB)
    assert await front.answer_all() == [[[1]], [[2]]]
    assert [reply.result() for reply in replies] == [(1, [-1]), (1, [-2])]


@simulated
async def test_tuning_leaves_its_memory_to_a_request(tmp_path):
    front = await small_board(tmp_path)
    compilers = front.scheduler.compilers
    tuner = mock.Mock()
    async with compilers.memory(0, 250 * MIB, 2**40, may_wait=False):
        with compilers.giving_way(tuner, may_suspend=True, may_kill=True):
            await front.send(1)
            assert not await front.worker.take(100 * MIB)
            await advance(0.1)
            assert isinstance(tuner.abort.call_args.args[0], NoRoomError)
    await advance(0.1)
    assert front.going == [1]


@simulated
async def test_the_account_is_as_before_once_a_model_and_its_workers_have_gone(tmp_path):
    front = await small_board(tmp_path, "defaults.max_crashes=2")
    account = front.scheduler.account
    await front.send(1)
    await front.worker.take(100 * MIB)
    await front.worker.die()
    await front.answer_all()
    front.catalog.versions("m")[1].retire()
    await settle()
    await front.scheduler.stop()
    assert {use for use, size in account.by_use.items() if size} == {Use.DAEMON}


@simulated
async def test_a_request_that_only_clients_can_make_room_for_keeps_no_other_out(tmp_path):
    front = await small_board(tmp_path)
    slow_reader(front, 100)
    await front.send(1)
    assert not await front.worker.take(250 * MIB)
    await advance(0.1)
    await front.send(2)
    assert await front.worker.take(100 * MIB)


@simulated
async def test_a_model_on_demand_is_not_kept_out_for_ever_by_what_requests_hold(tmp_path):
    front = Front(tmp_path, "server.memory_limit=400MiB", "repository.memory_budget=1GiB", "defaults.load=on_demand")
    await front.serve(1, size=240 * MIB, is_on_disk=True)
    slow_reader(front, 75)
    reply = await front.send(1)
    await advance(PATIENCE_SECONDS + 1)
    await front.answer_all()
    assert reply.result() == (1, [-1])


@simulated
async def test_nothing_stays_reserved_for_the_reply_of_a_client_that_has_gone(tmp_path):
    front = await small_board(tmp_path)
    (await front.send(1)).cancel()
    await settle()
    await front.worker.ask(messages.ReserveReply([(10 * MIB, 4)]))
    await front.answer_all()
    assert (front.service.held.total, front.service.held.replies) == (0, 0)


@simulated
async def test_a_load_that_is_refused_memory_is_tried_again_and_is_no_crash(tmp_path):
    front = await small_board(tmp_path, "defaults.load=on_demand", is_on_disk=True)
    front.spawner.held_loads.add(front.catalog.versions("m")[1].plan.id)
    reply = await front.send(1)
    front.spawner.held_loads.clear()
    assert not await front.worker.take(500 * MIB)
    await advance(1)
    await front.answer_all()
    assert reply.result() == (1, [-1])


@simulated
async def test_a_model_on_demand_is_not_sent_out_to_make_room_for_itself(tmp_path):
    settings = ("server.memory_limit=400MiB", "repository.memory_budget=1GiB", "defaults.priority=1")
    front = Front(tmp_path, *settings, "defaults.load=on_demand")
    version = await front.serve(1, size=240 * MIB, is_on_disk=True)
    reader = slow_reader(front, 120)
    with mock.patch.object(front.scheduler.cpu_pool, "evict", side_effect=AssertionError):
        reply = await front.send(1, priority=9)
        await advance(1)
    assert (version in front.scheduler.residency, front.busy) == (True, [])
    reader.release()
    await advance(0.1)
    await front.answer_all()
    assert reply.result() == (1, [-1])
