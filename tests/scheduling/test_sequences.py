import pytest

from inferd.errors import BadRequestError, UnavailableError
from inferd.scheduling.sequences import SequenceRequest, Sequences


def send(table, sequence, now=0, model=1, limit=9, succeeds=True, **flags):
    turn = table.begin(model, SequenceRequest(sequence, **flags), "worker", limit)
    table.finish(model, turn, succeeds, now)
    return turn


def test_a_sequence_starts_continues_restarts_and_ends():
    table, flags = Sequences(), ({"start": True}, {}, {"start": True}, {"end": True})
    assert [send(table, 1, **each).is_first for each in flags] == [True, False, True, False]
    with pytest.raises(BadRequestError, match="sequence 1 is not open"):
        send(table, 1)


def test_only_sequence_start_opens_a_sequence():
    with pytest.raises(BadRequestError, match="sequence 'a' is not open"):
        send(Sequences(), "a")


def test_a_failed_request_changes_nothing():
    table = Sequences()
    send(table, 1, start=True, succeeds=False)
    with pytest.raises(BadRequestError, match="is not open"):
        send(table, 1)
    send(table, 1, start=True)
    send(table, 1, succeeds=False, end=True)
    assert not send(table, 1).is_first


def test_lost_state_is_an_error_until_the_sequence_starts_again():
    table = Sequences()
    send(table, 1, start=True)
    assert [each.id for each in table.expire(61, 60)] == [1]
    send(table, 1, start=True, succeeds=False)
    for _ in range(2):
        with pytest.raises(BadRequestError, match="idle for more than 60 s"):
            send(table, 1)
    assert [send(table, 1, start=True).is_first, send(table, 1).is_first] == [True, False]


def test_one_that_is_running_counts_towards_the_limit_and_does_not_expire():
    table = Sequences()
    table.begin(1, SequenceRequest(1, start=True), "worker", 1)
    assert not table.expire(999, 60)
    with pytest.raises(UnavailableError, match="1 sequences are open"):
        send(table, 2, limit=1, start=True)


def test_a_sequence_is_on_the_version_where_it_last_started():
    table = Sequences()
    send(table, 1, model=1, start=True)
    for old, new in ((1, 2), (2, 1)):
        with pytest.raises(BadRequestError, match="belongs to another version"):
            send(table, 1, model=new)
        send(table, 1, model=new, start=True, succeeds=False)
        assert not send(table, 1, model=old).is_first
        send(table, 1, model=new, start=True)
    assert len(table) == 1


def test_a_loss_that_has_been_forgotten_is_no_silent_reset():
    table = Sequences()
    for sequence in range(1, 5000):
        send(table, sequence, limit=5000, start=True)
    table.expire(61, 60)
    with pytest.raises(BadRequestError, match="must set sequence_start"):
        send(table, 1)
