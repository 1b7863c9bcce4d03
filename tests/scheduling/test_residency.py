"""Models on demand, in a budget of 1000 bytes that has room for two of them."""

import random

import pytest

from inferd.repository.budget import OverBudgetError
from inferd.scheduling.sequences import SequenceRequest
from support.simulation import advance, settle, simulated
from support.workers import Front


async def on_demand(tmp_path, names, *settings, cores=1, **traits):
    front = Front(tmp_path, "defaults.load=on_demand", *settings, cores=cores)
    for name in names:
        await front.serve(1, name, size=400, is_on_disk=True, **traits)
    return front


def in_workers(front):
    loaded = {plan for worker in front.spawner.workers for plan in worker.plans}
    return "".join(sorted(version.name for version in front.catalog.all_versions() if version.plan.id in loaded))


async def use(front, name, **options):
    reply = await front.send(1, name=name, **options)
    await front.answer_all()
    await advance(1)
    assert reply.result() == (1, [-1])


@simulated
async def test_a_model_enters_at_its_first_request_and_the_one_used_longest_ago_leaves(tmp_path):
    front = await on_demand(tmp_path, "abc")
    assert (in_workers(front), front.index("a")) == ("", {"1": ("READY", None)})
    seen = []
    for name in "abacb":
        await use(front, name)
        seen.append(in_workers(front))
    assert seen == ["a", "ab", "ab", "ac", "bc"]


@simulated
async def test_an_idle_model_leaves_unless_it_has_an_open_sequence(tmp_path):
    front = await on_demand(tmp_path, "ab", "defaults.idle_unload=10", state=("sum",))
    await use(front, "a", sequence=SequenceRequest(7, start=True))
    await use(front, "b")
    seen = []
    for _ in range(2):
        await advance(6)
        front.scheduler.tidy()
        await settle()
        seen.append(in_workers(front))
    assert seen == ["ab", "a"]


@simulated
async def test_a_request_waits_for_a_sequence_to_end_if_nothing_else_can_leave(tmp_path):
    front = await on_demand(tmp_path, "abc", state=("sum",))
    for name in "ab":
        await use(front, name, sequence=SequenceRequest(7, start=True))
    waiting = await front.send(3, name="c")
    await advance(60)
    assert (waiting.done(), front.busy) == (False, [])
    await use(front, "a", sequence=SequenceRequest(7, end=True))
    assert (waiting.result(), in_workers(front)) == ((1, [-3]), "bc")


@pytest.mark.parametrize("seed", range(5))
@simulated
async def test_under_random_traffic_every_request_is_answered_within_the_budget(tmp_path, seed):
    chance = random.Random(seed)
    front = await on_demand(tmp_path, "abcdef", cores=3)
    replies = []
    for value in range(1, 101):
        replies.append(await front.send(value, name=chance.choice("aaabbcdef"), priority=chance.choice([0, 0, 1, 9])))
        for _ in range(chance.randrange(3)):
            if front.busy:
                await chance.choice(front.busy).answer()
        await advance(0.01)
        assert len(in_workers(front)) <= 2
    while front.busy:
        await front.busy[0].answer()
    assert [reply.result() for reply in replies] == [(1, [-value]) for value in range(1, 101)]


@simulated
async def test_steady_traffic_to_the_models_in_memory_does_not_starve_another(tmp_path):
    front = await on_demand(tmp_path, "abc")
    for name in "ab":
        await use(front, name)
    for name in "ab":
        await front.send(1, name=name)
    cold = await front.send(2, name="c")
    for name in "abab":
        await advance(0.01)
        await front.send(1, name=name)
        await front.worker.answer()
    assert cold.result() == (1, [-2])


@simulated
async def test_a_model_that_is_always_loaded_sends_others_out_and_must_leave_room_for_one(tmp_path):
    front = await on_demand(tmp_path, "ab", "models.x.load=always", "models.y.load=always")
    for name in "ab":
        await use(front, name)
    await front.serve(1, "x", size=500)
    assert in_workers(front) == "bx"
    with pytest.raises(OverBudgetError):
        await front.serve(1, "y", size=200)
    with pytest.raises(OverBudgetError):
        await front.serve(1, "c", size=600, is_on_disk=True)


@simulated
async def test_an_update_of_a_model_on_demand_fails_no_request(tmp_path):
    front = await on_demand(tmp_path, "abc")
    replies = [await front.send(1, name=name) for name in "abc"]
    await front.serve(2, "c", size=400, is_on_disk=True)
    replies.append(await front.send(1, name="c"))
    await front.answer_all()
    assert [reply.result()[0] for reply in replies] == [1, 1, 1, 2]


@simulated
async def test_a_plan_that_is_in_no_cache_stays_loaded(tmp_path):
    front = Front(tmp_path, "defaults.load=on_demand")
    await front.serve(1)
    assert in_workers(front) == "m"


@simulated
async def test_models_that_a_lower_budget_has_no_room_for_are_served_one_at_a_time(tmp_path):
    front = await on_demand(tmp_path, "ab")
    await use(front, "a")
    front.reload("defaults.load=on_demand", "repository.memory_budget=300")
    for name in "ba":
        await use(front, name)
        assert in_workers(front) == name
