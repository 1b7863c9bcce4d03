"""When a device may answer requests, and when it is checked."""

from inferd.scheduling.device.validation import CHECKS_BEFORE_USE, SECONDS_BETWEEN_CHECKS, ShadowValidation

SMALL, LARGE = ("forward", ((1,),)), ("forward", ((9,),))


def proved(validation, kind, cpu_seconds, device_seconds):
    speedups = []
    for _ in range(CHECKS_BEFORE_USE):
        validation.note_request(kind, cpu_seconds)
        validation.note_agreement(kind, device_seconds, 0)
        speedups.append(validation.speedup(kind))
    return speedups


def test_each_shape_must_prove_right_and_faster_by_itself():
    validation = ShadowValidation(4)
    assert (proved(validation, SMALL, 1, 2), validation.has_passed) == ([0, 0, 0], False)
    assert (proved(validation, LARGE, 8, 2), validation.has_passed) == ([0, 0, 4], True)
    assert validation.speedup(SMALL) == 0


def test_the_times_of_the_contest_beat_those_of_single_requests():
    (validation := ShadowValidation(4)).note_benchmark(SMALL, 6, 2)
    assert proved(validation, SMALL, 1, 9) == [0, 0, 3]


def test_checks_begin_when_a_shape_comes_again_and_never_end():
    (validation := ShadowValidation(4)).note_request(SMALL, 8)
    assert not validation.wants_check(SMALL, 0)
    validation.note_request(SMALL, 8)
    assert validation.wants_check(SMALL, 0)
    proved(validation, SMALL, 8, 2)
    assert [validation.wants_check(SMALL, SECONDS_BETWEEN_CHECKS + offset) for offset in (-1, 0)] == [False, True]


def test_it_remembers_a_bounded_number_of_shapes():
    proved(validation := ShadowValidation(1), SMALL, 8, 2)
    validation.note_request(LARGE, 8)
    assert validation.speedup(SMALL) == 0
