"""The scheduler and the table of sequences."""

import pytest

from inferd.errors import BadRequestError, UnavailableError
from inferd.runtime.scheduler import Scheduler
from inferd.runtime.sequences import SequenceRequest, Sequences


def test_models_take_turns_and_each_keeps_its_order():
    scheduler = Scheduler()
    for ticket in ("a1", "a2", "a3", "b1", "b2"):
        scheduler.push(ticket[0], ticket)
    assert (scheduler.waiting("a"), scheduler.waiting("c")) == (3, 0)
    assert list(iter(scheduler.pop, None)) == ["a1", "b1", "a2", "b2", "a3"]


def send(sequences, sequence, now=0, holder=(1, 1), **flags):
    turn = sequences.begin(SequenceRequest(sequence, **flags), holder, now)
    sequences.commit(turn, now)
    return turn


def test_a_sequence_starts_continues_restarts_and_ends():
    sequences = Sequences(9, 60)
    flags = ({}, {"start": False}, {"start": True}, {"end": True}, {})
    assert [send(sequences, 1, **each).is_first for each in flags] == [True, False, True, False, True]


def test_a_client_that_says_it_continues_needs_an_open_sequence():
    with pytest.raises(BadRequestError, match="sequence 'a' is not open"):
        send(Sequences(9, 60), "a", start=False)


def test_a_failed_first_request_opens_nothing():
    sequences = Sequences(9, 60)
    sequences.begin(SequenceRequest(1), (1, 1), 0)
    assert send(sequences, 1).is_first


@pytest.mark.parametrize(
    ("change", "cause"), [({"now": 61}, "idle for more than 60 s"), ({"holder": (1, 2)}, "replaced")]
)
def test_lost_state_is_an_error_until_the_sequence_starts_again(change, cause):
    sequences = Sequences(9, 60)
    send(sequences, 1)
    for _ in range(2):
        with pytest.raises(BadRequestError, match=cause):
            send(sequences, 1, **change)
    assert send(sequences, 1, start=True, **change).is_first
    assert not send(sequences, 1, **change).is_first


def test_sequences_are_bounded_and_expiry_makes_room():
    sequences = Sequences(2, 60)
    send(sequences, 1, now=0)
    send(sequences, 2, now=30)
    with pytest.raises(UnavailableError, match="2 sequences are open"):
        send(sequences, 3, now=31)
    assert send(sequences, 3, now=61).expired == [1]


def test_the_last_requests_of_an_old_version_do_not_cost_the_new_one_its_sequences():
    sequences, old, new = Sequences(9, 60), (1, 1), (1, 2)
    send(sequences, "fresh", holder=new)
    send(sequences, "late", holder=old)
    assert not send(sequences, "fresh", holder=new).is_first
    with pytest.raises(BadRequestError, match="replaced"):
        send(sequences, "late", holder=new)
