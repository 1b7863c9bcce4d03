"""Swaps of versions and of plans, within a budget of 1000 bytes. Each test ends with a count of the open files."""

import shutil

import pytest

from inferd.errors import ProcessError
from inferd.planning.verdict import Cause
from inferd.repository.budget import OverBudgetError
from inferd.repository.version import VersionState
from support.plans import FASTER, ORDERED, is_open, open_plan_files
from support.repository import Repository
from support.simulation import cleanup, settle, simulated, started

LOADING, READY, PAUSED, DAMAGED, DRAINING, UNLOADED = VersionState
UNLOAD_FIRST = "defaults.unload_first=true"


def checked_repository(root, *settings):
    """At the end, only the plans of serving versions may be open or in a worker."""
    repository = Repository(root, *settings)

    async def check():
        await settle()
        serving = {plan for version in repository.catalog.all_versions() for plan in version.plans}
        assert all(map(is_open, serving))
        assert open_plan_files() == len(serving)
        assert repository.host.loaded <= serving

    cleanup().push_async_callback(check)
    return repository


@pytest.mark.parametrize("number", [1, 2], ids=["in place", "beside"])
@simulated
async def test_a_successor_takes_over_once_it_is_warm_and_the_old_version_goes_after_its_requests(tmp_path, number):
    repository = checked_repository(tmp_path)
    old = await repository.serve(1)
    new = await repository.new_version(number)
    repository.host.hold(new.plan)
    await started(repository.deploy(new))
    handle = repository.router.find("m").version.acquire()
    assert (handle.version, new.state) == (old, LOADING)

    await repository.host.let_go(new.plan)
    assert (repository.catalog.all_versions(), old.state, repository.freed) == ([new], DRAINING, [])
    assert repository.host.loaded == {old.plan, new.plan}
    handle.release()
    await settle()
    assert (repository.host.loaded, repository.freed) == ({new.plan}, [old])


@simulated
async def test_a_plan_stays_open_and_counts_as_held_until_the_workers_have_dropped_it(tmp_path):
    repository = checked_repository(tmp_path)
    old = await repository.serve(1)
    repository.host.hold(old.plan)
    await repository.serve(2)
    assert (old.state, is_open(old.plan), repository.freed) == (UNLOADED, True, [])
    await repository.host.let_go(old.plan)
    assert repository.freed == [old]


@simulated
async def test_a_successor_is_warmed_up_at_the_shapes_that_its_predecessor_has_seen(tmp_path):
    repository = checked_repository(tmp_path)
    (await repository.serve(1)).recent.add("forward", [(7,)], 0.1)
    assert (await repository.serve(2)).recent.shapes == {"forward": [(7,)]}


@simulated
async def test_a_load_that_fails_leaves_the_old_version_as_it_was(tmp_path):
    repository = checked_repository(tmp_path)
    old = await repository.serve(1)
    new = await repository.new_version(2)
    repository.host.failing.add(new.plan)
    with pytest.raises(ProcessError, match="the warm-up failed"):
        await repository.deploy(new)
    await settle()
    assert (old.state, new.state, repository.freed) == (READY, UNLOADED, [])
    assert repository.host.history == [("load", old.plan)]


@simulated
async def test_updates_that_come_fast_do_not_pile_up_in_memory(tmp_path):
    repository = checked_repository(tmp_path)
    first = await repository.serve(1)
    handle = first.acquire()
    await repository.serve(2)
    third = await repository.new_version(3)
    await started(repository.deploy(third))
    assert third.state is LOADING
    handle.release()
    await settle()
    assert repository.host.history[2:4] == [("evict", first.plan), ("load", third.plan)]


@simulated
async def test_unload_first_waits_for_the_old_requests_and_never_has_both_plans_loaded(tmp_path):
    repository = checked_repository(tmp_path, UNLOAD_FIRST)
    old = await repository.serve(1, size=900)
    handle = old.acquire()
    new = await repository.new_version(2, size=900)
    await started(repository.deploy(new))
    assert (old.state, repository.host.loaded) == (PAUSED, {old.plan})
    handle.release()
    await settle()
    assert repository.host.history[1:] == [("evict", old.plan), ("load", new.plan)]
    assert (repository.catalog.all_versions(), repository.freed) == ([new], [old])


@simulated
async def test_unload_first_brings_the_old_version_back_if_the_load_fails(tmp_path):
    repository = checked_repository(tmp_path, UNLOAD_FIRST)
    old = await repository.serve(1)
    new = await repository.new_version(2)
    repository.host.failing.add(new.plan)
    with pytest.raises(ProcessError):
        await repository.deploy(new)
    assert repository.host.history[1:] == [("evict", old.plan)]
    assert (old.state, new.state, repository.catalog.all_versions()) == (READY, UNLOADED, [old])


@simulated
async def test_a_paused_version_that_a_client_has_had_unloaded_is_not_brought_back(tmp_path):
    repository = checked_repository(tmp_path, UNLOAD_FIRST)
    old = await repository.serve(1)
    new = await repository.new_version(2)
    repository.host.hold(new.plan)
    repository.host.failing.add(new.plan)
    deploying = await started(repository.deploy(new))
    repository.catalog.set_unloaded("m", True)
    repository.deployer.retire_surplus("m")
    await repository.host.let_go(new.plan)
    assert (type(deploying.exception()), old.state, repository.freed) == (ProcessError, UNLOADED, [old])


@pytest.mark.parametrize("stage", ["making room", "loading"])
@simulated
async def test_a_swap_that_is_cancelled_is_undone(tmp_path, stage):
    repository = checked_repository(tmp_path, UNLOAD_FIRST)
    old = await repository.serve(1)
    if stage == "making room":
        old.acquire()
    new = await repository.new_version(2)
    repository.host.hold(new.plan)
    (await started(repository.deploy(new))).cancel()
    await repository.host.let_go(new.plan)
    assert (old.state, new.state) == (READY, UNLOADED)


@pytest.mark.parametrize(("size", "fits"), [(400, True), (401, False)])
@simulated
async def test_the_budget_counts_weights_once_and_activations_for_each_worker(tmp_path, size, fits):
    repository = checked_repository(tmp_path)
    await repository.serve(1, "other", size=300, activations=100)
    new = await repository.new_version(1, size=size, activations=50)
    assert repository.deployer.fits(new.key, new.plan, new.settings) == fits
    error = (await started(repository.deploy(new))).exception()
    assert (new.state, isinstance(error, OverBudgetError)) == (READY if fits else UNLOADED, not fits)


@pytest.mark.parametrize(("size", "would_fit"), [(600, True), (1001, False)])
@simulated
async def test_a_refusal_suggests_unload_first_only_if_that_would_help(tmp_path, size, would_fit):
    repository = checked_repository(tmp_path)
    old = await repository.serve(1, size=600)
    with pytest.raises(OverBudgetError, match=r"repository\.memory_budget") as refusal:
        await repository.serve(2, size=size)
    assert ("unload_first" in str(refusal.value), old.state) == (would_fit, READY)


@simulated
async def test_unload_first_spares_the_old_version_if_the_new_one_cannot_fit_anyway(tmp_path):
    repository = checked_repository(tmp_path, UNLOAD_FIRST)
    old = await repository.serve(1)
    with pytest.raises(OverBudgetError):
        await repository.serve(2, size=1001)
    assert repository.host.history == [("load", old.plan)]


@pytest.mark.parametrize(("size", "order"), [(400, ["load", "evict"]), (600, ["evict", "load"])])
@simulated
async def test_a_version_whose_files_are_gone_makes_way_only_if_it_has_to(tmp_path, size, order):
    repository = checked_repository(tmp_path, "repository.removal_delay=0")
    await repository.serve(1, size=600)
    shutil.rmtree(tmp_path / "m/1")
    await repository.serve(2, size=size)
    assert [what for what, _ in repository.host.history[1:]] == order


@simulated
async def test_a_tuned_plan_takes_over_once_it_is_warm(tmp_path):
    repository = checked_repository(tmp_path)
    version = await repository.serve(1)
    plain, tuned = version.plan, repository.plan()
    repository.host.hold(tuned)
    await started(repository.deployer.replace_plan(version, tuned))
    assert version.plan is plain
    await repository.host.let_go(tuned)
    assert repository.host.history[1:] == [("load", tuned), ("evict", plain)]
    assert (version.plan, version.state, repository.freed) == (tuned, READY, [])


@pytest.mark.parametrize(("size", "error"), [(401, OverBudgetError), (400, ProcessError)])
@simulated
async def test_a_tuned_plan_that_does_not_fit_or_load_leaves_the_plain_one(tmp_path, size, error):
    repository = checked_repository(tmp_path)
    version = await repository.serve(1, size=600)
    plain, tuned = version.plan, repository.plan(size)
    repository.host.failing.add(tuned)
    with pytest.raises(error):
        await repository.deployer.replace_plan(version, tuned)
    assert (version.plan, version.state) == (plain, READY)


@simulated
async def test_a_tuned_plan_does_not_bring_back_a_version_that_was_retired_meanwhile(tmp_path):
    repository = checked_repository(tmp_path)
    version = await repository.serve(1)
    repository.host.hold(tuned := repository.plan())
    replacing = await started(repository.deployer.replace_plan(version, tuned))
    version.retire()
    await repository.host.let_go(tuned)
    assert ("stopped serving" in str(replacing.exception()), version.state) == (True, UNLOADED)


@simulated
async def test_new_files_take_the_room_of_a_damaged_version_without_waiting_for_its_requests(tmp_path):
    repository = checked_repository(tmp_path)
    old = await repository.serve(1, size=900)
    handle = old.acquire()
    old.note_damage()
    new = await repository.serve(1, size=900)
    assert repository.host.history[1:] == [("evict", old.plan), ("load", new.plan)]
    handle.release()
    assert (old.state, repository.catalog.all_versions()) == (UNLOADED, [new])


@pytest.mark.parametrize("does_load", [True, False])
@simulated
async def test_a_version_that_is_ordered_onto_a_device_loads_its_cpu_plan_only_in_need(tmp_path, does_load):
    repository = checked_repository(tmp_path)
    version = await repository.new_version(1, size=900)
    version.place(ORDERED, 0)
    on_device = repository.plan(900, needs_device=True)
    if not does_load:
        repository.host.failing.add(on_device)
    await repository.deploy(version, on_device)
    expected = (on_device, Cause.ORDERED) if does_load else (version.plan, Cause.FAILED)
    assert (*repository.host.loaded, version.placement.verdict.cause) == expected
    assert repository.budget.room(is_on_demand=False) == 100


@simulated
async def test_a_version_that_does_not_fit_closes_its_device_plan_too(tmp_path):
    repository = checked_repository(tmp_path)
    version = await repository.new_version(1)
    version.place(ORDERED, 0)
    with pytest.raises(OverBudgetError):
        await repository.deploy(version, on_device := repository.plan(1001, needs_device=True))
    assert not is_open(on_device)


@simulated
async def test_a_device_plan_counts_beside_the_cpu_s_and_goes_with_its_version(tmp_path):
    repository = checked_repository(tmp_path)
    version = await repository.serve(1)
    assert await repository.deployer.add_device_plan(version, FASTER, repository.plan(200, needs_device=True))
    assert repository.budget.room(is_on_demand=False) == 700
    version.retire()
    await settle()
    assert (repository.budget.room(is_on_demand=False), repository.freed) == (1000, [version])


@simulated
async def test_a_device_plan_is_discarded_if_its_version_was_retired_meanwhile(tmp_path):
    repository = checked_repository(tmp_path)
    version = await repository.serve(1)
    repository.host.hold(on_device := repository.plan(needs_device=True))
    adding = await started(repository.deployer.add_device_plan(version, FASTER, on_device))
    version.retire()
    await repository.host.let_go(on_device)
    assert (adding.result(), version.device_plan) == (False, None)
