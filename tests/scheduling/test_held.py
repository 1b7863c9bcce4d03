"""The bound on the bytes that bodies and replies hold in the front."""

from unittest import mock

import pytest

from inferd.config import load_config
from inferd.config.live import LiveConfig
from inferd.errors import NoRoomError
from inferd.scheduling.memory.account import MemoryAccount, Use
from inferd.scheduling.memory.broker import MemoryBroker
from inferd.scheduling.memory.front import FrontMemory
from inferd.scheduling.memory.held import MemoryReservation


def front_of(*settings):
    config = LiveConfig(load_config(None, settings))
    return FrontMemory(config, MemoryBroker(MemoryAccount(config), lambda: 2**30, mock.Mock(), mock.Mock()))


def holding(held, size, model="flood", priority=5):
    reservation = MemoryReservation(held, model, priority)
    reservation.grow(size)
    return reservation


def test_a_flood_leaves_room_for_urgent_and_for_quiet_models():
    held = front_of("server.max_held_size=100").held
    holding(held, 70)
    holding(held, 5, "urgent", 1)
    for size, model, priority in ((25, "urgent", 1), (18, "quiet", 5)):
        holding(held, size, model, priority).release()
    for refused in ((1, "flood", 5), (26, "urgent", 1), (19, "quiet", 5)):
        with pytest.raises(NoRoomError, match="hold 75 bytes already, of 100"):
            holding(held, *refused)


def test_a_model_that_holds_little_gets_in_beside_its_own_requests():
    held = front_of("server.max_held_size=160").held
    holding(held, 120)
    holding(held, 30, "quiet")
    for _ in range(10):
        holding(held, 1, "listener")
    assert held.total == 160


@pytest.mark.parametrize(("replies", "each"), [(7, 8), (1, 100)])
def test_slow_readers_leave_their_own_model_to_small_requests(replies, each):
    held = front_of("server.max_held_size=64MiB").held
    for _ in range(replies):
        holding(held, 0).hold_reply(each * 2**20)
    with pytest.raises(NoRoomError):
        holding(held, 2**20)

    first, *_ = (holding(held, 2**19) for _ in range(8))
    with pytest.raises(NoRoomError):
        holding(held, 1)
    first.reserve_reply(2**19)
    first.release()
    holding(held, 2**19)


def test_a_flood_of_small_requests_stops_where_large_ones_do():
    held = front_of("server.max_held_size=64MiB").held
    holding(held, 8 * 2**20).release()
    for _ in range(96):
        holding(held, 2**19)
    with pytest.raises(NoRoomError):
        holding(held, 2**19)


def test_a_request_that_is_alone_may_pass_the_bound_and_shuts_out_no_other_model():
    held = front_of("server.max_held_size=100").held
    holding(held, 500)
    holding(held, 6, "quiet")
    with pytest.raises(NoRoomError):
        holding(held, 1)
    assert held.broker.account.by_use[Use.REQUESTS] == 506


def test_a_full_queue_leaves_room_for_replies_and_those_stop_short_of_the_bound():
    held = front_of("server.max_held_size=80").held
    first, second, third, *_ = (holding(held, 10) for _ in range(6))
    first.reserve_reply(15)
    first.hold_reply(15)
    second.reserve_reply(15)
    second.hold_reply(15)
    with pytest.raises(NoRoomError):
        third.reserve_reply(15)
    first.release()
    third.reserve_reply(15)
    assert held.total == 70


def test_one_reply_may_always_be_under_way():
    held = front_of("server.max_held_size=80").held
    first, *_ = (holding(held, 10) for _ in range(6))
    first.reserve_reply(1000)
    assert held.total == 1060


@pytest.mark.parametrize(
    ("periods", "trims"),
    [([40, 0], 1), ([40, 1, 1, 1], 1), ([40, 30, 25, 40], 0), ([1, 0, 0], 0)],
    ids=["a burst", "a burst in steady traffic", "steady frames", "little"],
)
def test_the_heap_is_trimmed_once_a_period_has_needed_far_less(periods, trims):
    front = front_of()
    with mock.patch("inferd.scheduling.memory.front.trim_heap") as trim:
        for mebibytes in periods:
            holding(front.held, mebibytes * 2**20).release()
            front.end_period()
    assert trim.call_count == trims
