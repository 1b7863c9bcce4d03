"""Which job runs when, and which may be cut short."""

import asyncio

import pytest

from inferd.errors import NoRoomError
from inferd.repository.jobs.queue import Job, JobKind, JobQueue
from support.simulation import advance, cleanup, settle, simulated, started

LOAD, TUNE, PLACE = JobKind


class Jobs:
    """A running queue. A job is due until it has been applied, and a step that is held lasts until it is let go."""

    def __init__(self, *held):
        self.due = []
        self.history = []
        self.done = []
        self._gates = {step: asyncio.Event() for step in held}
        self._queue = JobQueue(self._find_due, lambda job: self.done.append(job.key[1]))

    async def start(self, *due):
        self.due += due
        self.task = await started(self._queue.run())
        cleanup().callback(self.task.cancel)
        return self

    async def set_due(self, *due):
        self.due = list(due)
        self._queue.wake()
        await settle()

    async def let_go(self, step):
        self._gates[step].set()
        await settle()

    async def do(self, step):
        self.history.append(step)
        try:
            if step in self._gates:
                await self._gates[step].wait()
        except asyncio.CancelledError:
            await self.do(f"cancel {step}")
            raise

    async def _find_due(self):
        return [NotedJob(self, *key) for key in dict.fromkeys(self.due)]


class NotedJob(Job):
    def __init__(self, jobs, kind, subject):
        super().__init__(kind, subject)
        self._jobs = jobs

    async def measure(self):
        await self._jobs.do(f"measure {self.key[1]}")

    async def apply(self):
        self._jobs.due.remove(self.key)
        await self._jobs.do(f"apply {self.key[1]}")


@simulated
async def test_loads_go_first_then_tuning_and_then_devices():
    jobs = await Jobs().start((PLACE, "a"), (TUNE, "b"), (LOAD, "c"))
    assert jobs.history == ["apply c", "measure b", "apply b", "measure a", "apply a"]
    assert jobs.done == ["c", "b", "a"]


@simulated
async def test_jobs_of_one_kind_run_in_the_order_in_which_they_fell_due():
    jobs = await Jobs("apply a").start((LOAD, "a"), (LOAD, "c"))
    await jobs.set_due((LOAD, "b"), (LOAD, "c"))
    await jobs.let_go("apply a")
    assert jobs.done == ["a", "c", "b"]


@simulated
async def test_a_model_with_many_loads_takes_turns_with_the_others():
    jobs = await Jobs().start(*[(LOAD, "a")] * 3, *[(LOAD, "b")] * 2, (LOAD, "c"))
    assert "".join(jobs.done) == "abcaba"


@simulated
async def test_a_load_cancels_a_measurement_waits_for_its_end_and_has_it_begin_anew():
    jobs = await Jobs("measure a", "cancel measure a").start((TUNE, "a"))
    await jobs.set_due((TUNE, "a"), (LOAD, "b"))
    assert jobs.history == ["measure a", "cancel measure a"]
    await jobs.let_go("cancel measure a")
    await jobs.let_go("measure a")
    assert jobs.history[2:] == ["apply b", "measure a", "apply a"]


@simulated
async def test_only_a_load_cancels_a_measurement():
    jobs = await Jobs("measure a").start((PLACE, "a"))
    await jobs.set_due((PLACE, "a"), (TUNE, "b"))
    await jobs.let_go("measure a")
    assert jobs.history == ["measure a", "apply a", "measure b", "apply b"]


@simulated
async def test_a_job_that_is_no_longer_due_is_cancelled_or_never_begun():
    jobs = await Jobs("measure a").start((TUNE, "a"), (TUNE, "b"), (TUNE, "c"))
    await jobs.set_due((TUNE, "c"))
    assert (jobs.history, jobs.done) == (["measure a", "cancel measure a", "measure c", "apply c"], ["c"])


@pytest.mark.parametrize("kind", JobKind, ids=lambda kind: kind.name)
@simulated
async def test_applying_is_never_cut_short_and_nothing_runs_beside_it(kind):
    jobs = await Jobs("apply a").start((kind, "a"))
    await jobs.set_due((LOAD, "b"))
    await advance(60)
    assert (jobs.history[-1], jobs.done) == ("apply a", [])
    await jobs.let_go("apply a")
    assert jobs.done == ["a", "b"]


@simulated
async def test_a_job_that_falls_due_by_the_clock_needs_no_wake():
    jobs = await Jobs().start()
    jobs.due.append((PLACE, "a"))
    await advance(1)
    assert jobs.done == ["a"]


@simulated
async def test_a_queue_that_is_stopped_leaves_no_measurement_running():
    jobs = await Jobs("measure a").start((TUNE, "a"))
    jobs.task.cancel()
    await settle()
    assert (jobs.history, jobs.task.cancelled()) == (["measure a", "cancel measure a"], True)


@simulated
async def test_a_job_that_left_its_memory_to_requests_begins_again_after_a_pause_in_which_loads_go_on(monkeypatch):
    async def give_way(job):
        raise NoRoomError("memory", "a request needed its memory")

    with monkeypatch.context() as patch:
        patch.setattr(NotedJob, "measure", give_way)
        jobs = await Jobs().start((TUNE, "a"))
    await jobs.set_due((TUNE, "a"), (LOAD, "b"))
    await advance(29)
    assert jobs.done == ["b"]
    await advance(3)
    assert jobs.done == ["b", "a"]
