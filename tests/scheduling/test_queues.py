from hypothesis import given
from hypothesis import strategies as st

from inferd.scheduling.queues import STARVATION_SECONDS, Batchable, Queues, Ticket


def filled(*tickets):
    queues = Queues()
    for ticket in tickets:
        queues.push(ticket)
    return queues


def ticket(model, priority=5, **rest):
    return Ticket(version=model, priority=priority, **rest)


def start(queues, now=0):
    if batch := next(queues.candidates(now), None):
        queues.take(batch, now)
    return batch


def serve(queues, now=0):
    """The models of all batches, run one after the other."""
    order = ""
    while batch := start(queues, now):
        queues.finish(batch)
        order += batch[0].version
    return order


def test_equals_take_turns_after_the_higher_priorities():
    assert serve(filled(*map(ticket, "aaabb"), ticket("l", 9), ticket("u", 1), ticket("u", 1))) == "uuababal"


def test_a_slow_model_does_not_take_the_place_that_a_quick_one_frees():
    queues = filled(*map(ticket, "sssqqq"))
    assert start(queues)[0].version == "s"
    assert serve(queues) == "qqqss"


def test_a_sequence_that_waits_for_its_own_worker_is_not_passed_over_for_ever():
    pinned = ticket("s", sequence="b")
    queues = filled(ticket("s", sequence="a"), pinned, *map(ticket, "fff"))
    start(queues)
    queues.finish(start(queues, 0))
    assert next(queues.candidates(0))[0].version == "f"
    assert next(queues.candidates(STARVATION_SECONDS)) == [pinned]


def test_a_starving_queue_gets_one_turn_and_never_two_in_a_row():
    queues = filled(*(ticket("u", 1) for _ in range(5)), ticket("a", 8), ticket("a", 8), ticket("b", 9))
    queues.finish(start(queues, 0))
    assert next(queues.candidates(STARVATION_SECONDS * 0.9))[0].version == "u"
    assert serve(queues, STARVATION_SECONDS) == "aubuuua"


def test_a_long_queue_that_is_being_served_is_not_starving():
    queues = filled(*map(ticket, "bbb"))
    queues.finish(start(queues, 0))
    queues.push(ticket("u", 1))
    assert serve(queues, 99) == "ubb"


def test_a_newer_frame_takes_the_place_of_its_own_stream():
    first, other, newer = (ticket("m", stream=stream) for stream in "aba")
    queues = filled(first, other)
    assert (queues.supersede(newer), queues.supersede(ticket("m", stream="c"))) == (first, None)
    assert list(queues) == [newer, other]


def test_a_newer_frame_does_not_put_off_its_batch():
    queues = filled(ticket("m", stream="a", batchable=Batchable("x", 1, 4, 10)))
    queues.supersede(newer := ticket("m", stream="a", batchable=Batchable("x", 1, 4, 19)))
    assert start(queues, 10) == [newer]


def test_a_sequence_runs_one_request_at_a_time_and_others_pass_it():
    one, two, other = (ticket("m", sequence=sequence) for sequence in "aab")
    queues = filled(one, two, other)
    assert [start(queues), start(queues), start(queues)] == [[one], [other], None]
    queues.finish([one])
    assert start(queues) == [two]


def test_a_batch_takes_its_own_kind_up_to_its_rows_and_waits_only_while_it_could_grow():
    a, other, b, c = (ticket("m", batchable=Batchable(*own, 4, 10)) for own in zip("xyxx", (2, 1, 1, 2), strict=True))
    queues = filled(a, other, b, c)
    assert [start(queues, 0), start(queues, 9), start(queues, 10), start(queues, 10)] == [[a, b], None, [other], [c]]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 3), st.booleans(), st.floats(0, 2))))
def test_every_ticket_comes_out_once_and_in_the_order_of_its_lane(events):
    queues, pushed, served, now = Queues(), [], [], 0
    for model, priority, then_serve, seconds in events:
        pushed.append(ticket(model, priority))
        queues.push(pushed[-1])
        now += seconds
        served += start(queues, now) if then_serve else []
    while batch := start(queues, now):
        served += batch

    def by_lane(tickets):
        return sorted(tickets, key=lambda each: (each.version, each.priority))

    assert by_lane(served) == by_lane(pushed)
    assert not len(queues)
