import pytest

from inferd.machine.cpus import Topology
from inferd.planning.plan import CpuLimits
from inferd.scheduling.cores import LONG_RUN_SECONDS, Cores, Run, level_of

BIG, LITTLE = (4, 5, 6, 7), (0, 1, 2, 3)
RK3588 = Topology((BIG, LITTLE), 8)
ANY = CpuLimits(None)


def take(cores, limits=ANY, priority=5, waiting=0, model="m", now=0):
    if grant := cores.offer(model, priority, limits, waiting, now):
        cores.runs.append(Run(model, level_of(priority), grant, now))
    return grant


def shape(grant):
    return grant and (len(grant.cores), grant.allowed)


@pytest.mark.parametrize(
    ("topology", "limits", "wanted"),
    [
        (RK3588, ANY, (4, BIG)),
        (RK3588, CpuLimits(3), (3, BIG)),
        (RK3588, CpuLimits(None, frozenset({0, 1, 2, 7})), (1, (7,))),
        (RK3588, CpuLimits(None, frozenset({0, 1})), (2, (0, 1))),
        (Topology((BIG, LITTLE), 2), ANY, (2, BIG)),
        (Topology((LITTLE,), 4), CpuLimits(None, frozenset(BIG)), (4, LITTLE)),
    ],
)
def test_a_lone_request_has_all_its_cores_of_the_fastest_type(topology, limits, wanted):
    assert shape(take(Cores(topology), limits)) == wanted
    assert limits.max_threads(topology) >= wanted[0]


def test_under_load_each_has_one_core_and_the_big_ones_fill_first():
    cores = Cores(RK3588)
    grants = [take(cores, waiting=20) for _ in range(9)]
    assert list(map(shape, grants)) == [(1, BIG)] * 4 + [(1, LITTLE)] * 4 + [None]
    assert len({grant.cores for grant in grants[:8]}) == 8


def test_two_steady_clients_come_to_share_the_big_cores():
    cores = Cores(RK3588)
    running = [take(cores), take(cores)]
    for _ in range(2):
        del running[0], cores.runs[0]
        running.append(take(cores))
    assert sorted(running[0].cores + running[1].cores) == list(BIG)


def test_urgent_work_waits_for_a_big_core():
    cores = Cores(RK3588)
    for _ in range(4):
        take(cores, priority=1, waiting=20)
    assert take(cores, priority=2) is None
    del cores.runs[2]
    assert shape(take(cores, priority=2)) == (1, BIG)


def test_urgent_work_gets_what_it_would_get_alone():
    cores = Cores(RK3588)
    for priority in (9, 5, 5, 5, 5, 5, 5, 2):
        take(cores, priority=priority, waiting=20)
    assert shape(take(cores, priority=1)) == (4, BIG)


def test_other_work_keeps_off_the_cores_that_urgent_work_has_borrowed():
    cores = Cores(RK3588)
    take(cores, priority=1)
    assert shape(take(cores))[1] == LITTLE


@pytest.mark.parametrize(
    ("holders", "asker", "priority", "age", "gets_one"),
    [
        ("aa", "b", 5, LONG_RUN_SECONDS, True),
        ("aa", "b", 9, LONG_RUN_SECONDS, True),
        ("aa", "b", 5, LONG_RUN_SECONDS / 2, False),
        ("aa", "a", 5, 9, False),
        ("ac", "b", 5, 9, False),
        ("a", "b", 5, 9, False),
    ],
)
def test_a_model_with_no_run_displaces_a_long_run_of_one_that_has_several(holders, asker, priority, age, gets_one):
    cores = Cores(RK3588, len(holders))
    for model in holders:
        take(cores, model=model, waiting=20)
    assert cores.has_room(asker, priority, age) is gets_one
    assert bool(take(cores, model=asker, priority=priority, now=age)) is gets_one


@pytest.mark.parametrize(("workers", "wanted"), [(1, [4]), (2, [2, 2]), (10, [1] * 10)])
def test_the_number_of_workers_can_be_set(workers, wanted):
    cores = Cores(RK3588, workers)
    assert [len(grant.cores) for grant in iter(lambda: take(cores, waiting=20), None)] == wanted
