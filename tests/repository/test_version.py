"""A version's life, as its listener hears of it."""

import random
from collections import Counter
from pathlib import Path

import pytest

from inferd.config import ModelSettings
from inferd.graph.errors import ModelError
from inferd.modelfiles.side_files import SideFiles
from inferd.modelfiles.triton_config import PortConfig, TritonConfig
from inferd.planning.verdict import Cause
from inferd.repository.history import CRASH_WINDOW_SECONDS
from inferd.repository.version import TRANSITIONS, Event, Version, VersionState
from support.plans import FASTER, ORDERED, description_of, version_of

LOADING, READY, PAUSED, DAMAGED, DRAINING, UNLOADED = VersionState


class Plan:
    """A version does no I/O, so its plans need no file."""

    def __init__(self, needs_device=False):
        self.description = description_of(needs_device=needs_device)


class Listener:
    def __init__(self):
        self.events = []
        self.dropped = []

    def __call__(self, version, event, dropped):
        self.events.append(event)
        self.dropped += dropped


WAYS_TO = {
    LOADING: [],
    READY: ["open"],
    PAUSED: ["open", "acquire", "pause"],
    DAMAGED: ["open", "acquire", "note_damage"],
    DRAINING: ["open", "acquire", "retire"],
    UNLOADED: ["open", "retire"],
}


def version_in(state, **settings):
    """Gives the version, and a listener that has heard nothing yet."""
    listener = Listener()
    version = version_of(Plan(), listener, settings=ModelSettings(**settings))
    for step in WAYS_TO[state]:
        getattr(version, step)()
    assert version.state is state
    listener.events.clear()
    listener.dropped.clear()
    return version, listener


def reachable_from(state):
    found = {state}
    while more := {after for before in found for after in TRANSITIONS[before].values()} - found:
        found |= more
    return found


def test_every_state_is_reachable_and_leads_to_unloaded_which_nothing_leaves():
    assert reachable_from(LOADING) == set(VersionState)
    assert all(UNLOADED in reachable_from(state) for state in VersionState)
    assert not TRANSITIONS[UNLOADED]


def test_a_version_that_has_left_service_never_returns():
    assert reachable_from(DRAINING) == {DRAINING, UNLOADED}


@pytest.mark.parametrize("state", VersionState, ids=lambda state: state.name)
def test_an_event_that_is_not_listed_is_refused_and_changes_nothing(state):
    version, listener = version_in(state)
    for event in set(Event) - TRANSITIONS[state].keys():
        with pytest.raises(AssertionError, match=f"is {state.name}, and got {event.name}"):
            version._apply(event)
    assert (version.state, listener.events) == (state, [])


def test_only_a_ready_version_gives_handles():
    for state in set(VersionState) - {READY}:
        with pytest.raises(AssertionError):
            version_in(state)[0].acquire()


def test_requests_find_a_version_that_is_ready_paused_or_damaged():
    assert {state for state in VersionState if version_in(state)[0].is_serving} == {READY, PAUSED, DAMAGED}


def test_a_retired_version_keeps_its_plan_until_the_last_handle_is_released():
    version, listener = version_in(READY)
    first, second = version.acquire(), version.acquire()
    version.retire()
    version.retire()
    first.release()
    assert (version.state, listener.dropped) == (DRAINING, [])
    second.release()
    assert (version.state, listener.events, listener.dropped) == (UNLOADED, [Event.RETIRE, Event.IDLE], [version.plan])


def test_a_paused_version_reports_its_last_handle_and_keeps_its_plan():
    version, listener = version_in(READY)
    handle = version.acquire()
    version.pause()
    handle.release()
    assert (version.state, listener.events, listener.dropped) == (PAUSED, [Event.PAUSE, Event.IDLE], [])


def test_a_handle_keeps_the_metadata_that_its_request_was_checked_against():
    version, _ = version_in(READY)
    before = version.acquire()
    version.renew(Path("moved"), SideFiles(triton=TritonConfig(inputs=(PortConfig("x", dims=(3,)),))))
    shapes = [handle.metadata.interfaces["forward"].signature.inputs[0].shape for handle in (before, version.acquire())]
    assert (shapes, version.path) == ([(None,), (3,)], Path("moved"))


def test_side_files_that_rule_the_model_out_change_nothing():
    version, _ = version_in(READY)
    before = (version.metadata, version.path)
    with pytest.raises(ModelError, match="does not fit the model"):
        version.renew(Path("moved"), SideFiles(triton=TritonConfig(inputs=(PortConfig("z", (1,), reshape=()),))))
    assert (version.metadata, version.path) == before


def test_new_settings_apply_at_once_but_for_those_that_need_a_load():
    version, _ = version_in(READY)
    assert version.reconfigure(ModelSettings(max_queue=3))
    assert not version.reconfigure(ModelSettings(max_queue=4, max_batch=8))
    assert version.settings == ModelSettings(max_queue=4)


@pytest.mark.parametrize("state", [READY, DRAINING], ids=lambda state: state.name)
def test_too_many_crashes_within_the_window_set_a_version_aside(state):
    version, listener = version_in(state, max_crashes=2)
    version.note_crash("it is long ago", 0)
    version.note_crash("it crashed", CRASH_WINDOW_SECONDS + 1)
    assert not version.failure
    version.note_crash("it hung", CRASH_WINDOW_SECONDS + 2)
    assert (version.is_serving, listener.events[0]) == (False, Event.SET_ASIDE)
    assert version.failure == "set aside after it failed 2 workers in 300 s; the last time, it hung"


@pytest.mark.parametrize(("was_kill", "state"), [(True, READY), (False, UNLOADED)])
def test_a_success_excuses_a_kill_but_not_a_crash(was_kill, state):
    version, _ = version_in(READY, max_crashes=2)
    version.note_crash("it ended", 0, was_kill)
    version.note_success()
    version.note_crash("it ended", 10, was_kill)
    assert version.state is state


@pytest.mark.parametrize("state", [LOADING, DAMAGED, UNLOADED], ids=lambda state: state.name)
def test_a_version_that_runs_no_requests_ignores_reports_of_faults(state):
    version, listener = version_in(state, max_crashes=1)
    version.note_crash("it crashed", 0)
    version.note_damage()
    assert (version.state, listener.events) == (state, [])


@pytest.mark.parametrize("fault", [Version.note_damage, lambda version: version.note_crash("it crashed", 0)])
def test_even_a_version_that_has_failed_keeps_its_plan_until_the_last_handle_is_released(fault):
    version, listener = version_in(READY, max_crashes=1)
    handle = version.acquire()
    fault(version)
    version.retire()
    assert (bool(version.failure), version.state, listener.dropped) == (True, DRAINING, [])
    handle.release()
    assert (version.state, listener.dropped) == (UNLOADED, [version.plan])


def test_a_damaged_version_never_serves_again():
    assert READY not in reachable_from(DAMAGED)


def test_a_faster_device_is_preferred_only_once_it_has_proved_itself():
    version, _ = version_in(READY)
    version.place(FASTER, 0, on_device := Plan(needs_device=True))
    assert (version.preferred_plan, version.placement.shown.cause) == (version.plan, Cause.CHECKING)
    version.note_device_proof(True)
    assert (version.preferred_plan, version.main_plan) == (on_device, version.plan)


def test_a_device_s_fault_drops_only_its_plan_and_each_puts_off_the_next_try_further():
    version, listener = version_in(READY)
    for pause in (600, 1200):
        version.place(ORDERED, 0, on_device := Plan(needs_device=True))
        assert version.main_plan is on_device
        version.place(ORDERED.changed(Cause.CRASHED, "it crashed"), 50)
        assert (listener.dropped.pop(), listener.dropped, version.placement.retry_at) == (on_device, [], 50 + pause)
        assert (version.state, version.main_plan, version.can_do_without(on_device)) == (READY, version.plan, True)
    assert version.placement.fallbacks == {Cause.CRASHED: 2}


def test_a_version_cannot_do_without_its_only_plan():
    version = version_of(Plan(needs_device=True), Listener())
    assert not version.can_do_without(version.plan)


class Walk:
    """Does to one version whatever its callers may do in its state, and checks each plan that it drops."""

    def __init__(self):
        self.plans = []
        self.handles = []
        self.dropped = Counter()
        self.taken = set()
        self.version = version_of(self.new_plan(), self.listen, settings=ModelSettings(max_crashes=2))
        self.state = LOADING

    def new_plan(self, needs_device=False):
        self.plans.append(Plan(needs_device))
        return self.plans[-1]

    def listen(self, version, event, dropped):
        before, self.state = self.state, version.state
        self.dropped.update(dropped)
        if event:
            self.taken.add((before, event))
        if self.state is UNLOADED:
            assert not self.handles
        else:  # Those that hold handles go on with the plans that it has now.
            assert not set(dropped) & set(version.plans)

    def steps(self):
        version = self.version
        take_device = lambda: version.place(FASTER, 0, self.new_plan(needs_device=True))  # noqa: E731
        take_plan = lambda: version.replace_plan(self.new_plan())  # noqa: E731
        by_state = {
            LOADING: [version.open] * 8 + [version.abandon, take_device],
            READY: [lambda: self.handles.append(version.acquire())] * 5 + [version.pause, take_plan, take_device] * 2,
            PAUSED: [version.open],
        }
        return [
            *by_state.get(version.state, []),
            *[lambda: self.handles.pop().release()] * (3 if self.handles else 0),
            version.retire,
            version.note_damage,
            lambda: version.note_crash("it crashed", 0),
            lambda: version.place(FASTER.changed(Cause.FAILED, "it failed"), 0),
        ]


def test_on_any_walk_each_plan_is_dropped_once_and_nothing_is_unloaded_under_a_handle():
    choose = random.Random(0).choice
    taken = set()
    for _ in range(400):
        walk = Walk()
        version = walk.version
        while version.state is not UNLOADED or walk.handles:
            choose(walk.steps())()
            kept = [] if version.state is UNLOADED else version.plans
            assert walk.dropped + Counter(kept) == Counter(walk.plans)
            assert version.is_in_use == bool(walk.handles)
            assert walk.handles or version.state is not DRAINING
        taken |= walk.taken
    assert taken == {(state, event) for state, events in TRANSITIONS.items() for event in events}
