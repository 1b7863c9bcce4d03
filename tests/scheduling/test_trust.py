"""When a device may answer requests, and when it is checked."""

from inferd.scheduling.trust import CHECKS_BEFORE_USE, SECONDS_BETWEEN_CHECKS, Trust

SMALL, LARGE = ("forward", ((1,),)), ("forward", ((9,),))


def proved(trust, kind, cpu_seconds, device_seconds):
    speedups = []
    for _ in range(CHECKS_BEFORE_USE):
        trust.note_request(kind, cpu_seconds)
        trust.note_agreement(kind, device_seconds, 0)
        speedups.append(trust.speedup(kind))
    return speedups


def test_each_shape_must_prove_right_and_faster_by_itself():
    trust = Trust(4)
    assert (proved(trust, SMALL, 1, 2), trust.has_been_earned) == ([0, 0, 0], False)
    assert (proved(trust, LARGE, 8, 2), trust.has_been_earned) == ([0, 0, 4], True)
    assert trust.speedup(SMALL) == 0


def test_the_times_of_the_contest_beat_those_of_single_requests():
    (trust := Trust(4)).note_race(SMALL, 6, 2)
    assert proved(trust, SMALL, 1, 9) == [0, 0, 3]


def test_checks_begin_when_a_shape_comes_again_and_never_end():
    (trust := Trust(4)).note_request(SMALL, 8)
    assert not trust.wants_check(SMALL, 0)
    trust.note_request(SMALL, 8)
    assert trust.wants_check(SMALL, 0)
    proved(trust, SMALL, 8, 2)
    assert [trust.wants_check(SMALL, SECONDS_BETWEEN_CHECKS + offset) for offset in (-1, 0)] == [False, True]


def test_it_remembers_a_bounded_number_of_shapes():
    proved(trust := Trust(1), SMALL, 8, 2)
    trust.note_request(LARGE, 8)
    assert trust.speedup(SMALL) == 0
