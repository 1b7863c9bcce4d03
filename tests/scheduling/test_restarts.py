import pytest

from inferd.scheduling.restarts import RestartDelay


def test_the_pause_doubles_to_a_limit_and_a_healthy_life_ends_it():
    back_off, pauses = RestartDelay(), []
    for count, lifetime in enumerate([1] * 10 + [60, 1]):
        back_off.fail(now := 100 * count, lifetime)
        back_off.fail(now + 0.01, 1)  # one that died with it
        pauses.append(back_off.not_before - now)
    assert pauses == pytest.approx([0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 0, 0.05])
