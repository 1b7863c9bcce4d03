"""Which runs are suspended for which, and which are stopped."""

from unittest import mock

from inferd.ipc import messages
from inferd.scheduling.sequences import SequenceRequest
from support.simulation import advance, settle, simulated
from support.workers import Front

QUICK = 0.0008


async def front_with(tmp_path, *settings, cores=2):
    front = Front(tmp_path, "models.camera.priority=1", *settings, cores=cores)
    for name in ("m", "camera", "other"):
        await front.serve(1, name, threads=None)
    return front


@simulated
async def test_urgent_work_has_every_core_at_once_and_gives_them_back(tmp_path):
    front = await front_with(tmp_path)
    replies = [await front.send(value) for value in (1, 2, 3)]
    await front.send(9, name="camera")
    assert (front.going, front.running(9).request.threads) == ([9], 2)
    await front.running(9).answer()
    assert (front.going, front.scheduler.preemptor.suspensions) == ([1, 2], 2)
    for value in (1, 2, 3):
        await front.running(value).answer()
    assert [reply.result() for reply in replies] == [(1, [-1]), (1, [-2]), (1, [-3])]


@simulated
async def test_a_request_s_own_priority_displaces_too_and_the_higher_of_two_urgent_ones_wins(tmp_path):
    front = await front_with(tmp_path, cores=1)
    await front.send(1)
    await front.send(2, priority=3)
    assert front.going == [2]
    await front.send(3, name="camera")
    assert front.going == [3]
    await front.running(3).answer()
    assert front.going == [2]


@simulated
async def test_an_urgent_model_keeps_a_worker_that_no_other_model_uses(tmp_path):
    front = await front_with(tmp_path, "scheduler.worker_idle_timeout=1")
    camera = front.catalog.versions("camera")[1].plan.id
    for value in (1, 2):
        await front.send(value)
    for value in (1, 2):
        await front.running(value).answer()
    for _ in range(3):
        await advance(10)
        front.scheduler.tidy()
        await settle()
    assert sorted((len(worker.plans), camera in worker.plans) for worker in front.spawner.workers) == [
        (1, True),
        (2, False),
    ]


@simulated
async def test_a_suspended_run_gets_a_turn_each_second_and_its_time_limit_waits(tmp_path):
    front = await front_with(tmp_path, "models.m.hang_timeout=0.5", cores=1)
    reply = await front.send(1)
    await front.send(9, name="camera")
    seen = []
    for seconds in (0.95, 0.1, 0.1, 0.9, 0.1):
        await advance(seconds)
        seen.append(front.going)
    assert seen == [[9], [1, 9], [9], [9], [1, 9]]
    await front.running(9).answer()
    assert not front.running(1).control.stop_flag[0]
    await front.running(1).answer()
    assert reply.result() == (1, [-1])


@simulated
async def test_a_quick_urgent_run_suspends_nothing_unless_it_turns_out_long(tmp_path):
    front = await front_with(tmp_path, cores=1)
    await front.send(8, name="camera")
    await front.answer_all(QUICK)
    await front.send(1)
    await front.send(9, name="camera")
    assert front.going == [1, 9]
    await advance(0.01)
    assert front.going == [9]


@simulated
async def test_no_model_holds_every_worker_while_another_waits(tmp_path):
    front = await front_with(tmp_path)
    for value in (1, 2, 3):
        await front.send(value)
    await front.send(7, name="other")
    await front.send(8, name="other")
    assert front.going == [1, 2]
    await advance(0.1)
    assert front.going == [1, 7]
    await front.running(7).answer()
    await front.running(8).answer()
    assert front.going == [1, 2]


@simulated
async def test_background_work_is_suspended_only_for_urgent_runs(tmp_path):
    front = await front_with(tmp_path)
    tuner = mock.Mock()
    with front.scheduler.compilers.giving_way(tuner, may_suspend=True, may_kill=True):
        await front.send(1)
        assert not tuner.mock_calls
        await front.send(9, name="camera")
        assert tuner.mock_calls == [mock.call.suspend()]
        await front.running(9).answer()
        assert tuner.mock_calls == [mock.call.suspend(), mock.call.resume()]


@simulated
async def test_a_batch_is_stopped_only_when_all_its_clients_have_gone(tmp_path):
    front = Front(tmp_path, "defaults.max_batch=2", "defaults.batch_delay=1")
    await front.serve(1, max_rows=2)
    clients = [await front.send(value) for value in (1, 2)]
    worker = front.worker
    flags = []
    for client in clients:
        client.cancel()
        await settle()
        flags.append(worker.control.stop_flag[0])
    await worker.reply(messages.Failed("stopped", ""))
    assert (flags, worker.control.stop_flag[0], front.busy) == ([False, True], False, [])


@simulated
async def test_a_sequence_goes_on_after_a_request_that_was_stopped(tmp_path):
    front = Front(tmp_path)
    await front.serve(1, state=("sum",))
    await front.send(1, sequence=SequenceRequest(7, start=True))
    await front.answer_all()
    (await front.send(2, sequence=SequenceRequest(7))).cancel()
    reply = await front.send(3, sequence=SequenceRequest(7))
    await front.worker.reply(messages.Failed("stopped", ""))
    assert (await front.answer_all(), reply.result()) == ([[[3]]], (1, [-3]))
