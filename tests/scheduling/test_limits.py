import math

import pytest

from inferd.config import load_config
from inferd.config.live import LiveConfig
from inferd.errors import DroppedError
from inferd.repository.history import CRASH_WINDOW_SECONDS, CrashRecord
from inferd.scheduling.heat import lowest_priority_served
from inferd.scheduling.restarts import RestartDelay
from inferd.server.reservation import HeldBytes


def test_a_flood_leaves_room_for_urgent_and_for_quiet_models():
    held = HeldBytes(LiveConfig(load_config(None, ["server.max_held_size=100"])))
    held.check("flood", False, 500)
    held.add("flood", 70)
    held.add("urgent", 5)
    held.check("urgent", True, 25)
    held.check("quiet", False, 25)
    for refused in (("flood", False, 1), ("urgent", True, 26), ("quiet", False, 26)):
        with pytest.raises(DroppedError, match="hold 75 bytes already, of 100"):
            held.check(*refused)


def test_heat_sheds_from_the_bottom_and_does_not_flap():
    lowest, seen = math.inf, []
    for celsius in (80, 81, 79, 86, 84, 82, 77, 79, None):
        seen.append(lowest := lowest_priority_served(celsius, 80, lowest))
    assert seen == [math.inf, 5, 5, 4, 4, 5, math.inf, math.inf, math.inf]


def test_the_pause_doubles_to_a_limit_and_a_healthy_life_ends_it():
    back_off, pauses = RestartDelay(), []
    for count, lifetime in enumerate([1] * 10 + [60, 1]):
        back_off.fail(now := 100 * count, lifetime)
        back_off.fail(now + 0.01, 1)  # one that died with it
        pauses.append(back_off.not_before - now)
    assert pauses == pytest.approx([0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 0, 0.05])


def test_old_crashes_do_not_count():
    record = CrashRecord()
    assert [record.add(now) for now in (0, 0, 20, CRASH_WINDOW_SECONDS + 5)] == [1, 2, 3, 2]


def test_kills_count_once_a_second_and_until_a_success_unless_one_request_was_killed_twice():
    record = CrashRecord()
    assert [record.add(now, was_kill=True) for now in (0, 0.1, 0.2, 5)] == [1, 1, 1, 2]
    assert record.add(5.1, was_kill=True, is_second=True) == 3
    record.note_success()
    assert record.add(9) == 2
