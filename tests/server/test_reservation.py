from unittest import mock

import pytest

from inferd.config import load_config
from inferd.config.live import LiveConfig
from inferd.errors import DroppedError
from inferd.server.reservation import HeldBytes, MemoryReservation


def test_a_flood_leaves_room_for_urgent_and_for_quiet_models():
    held = HeldBytes(LiveConfig(load_config(None, ["server.max_held_size=100"])), mock.Mock())
    held.check("flood", False, 500)
    held.add("flood", 70, own=0)
    held.add("urgent", 5, own=0)
    held.check("urgent", True, 25)
    held.check("quiet", False, 25)
    for refused in (("flood", False, 1), ("urgent", True, 26), ("quiet", False, 26)):
        with pytest.raises(DroppedError, match="hold 75 bytes already, of 100"):
            held.check(*refused)


def holding(held, size):
    reservation = MemoryReservation(held, "m", is_urgent=False)
    for _ in range(4):
        reservation.grow(size // 4)
    return reservation


def test_a_burst_is_reported_once_when_its_last_request_has_gone():
    after_burst = mock.Mock()
    held = HeldBytes(LiveConfig(load_config(None, [])), after_burst)
    *others, last = [holding(held, 400_000) for _ in range(16)]
    for each in others:
        each.release()
    after_burst.assert_not_called()
    last.release()
    holding(held, 400_000).release()
    after_burst.assert_called_once_with()


@pytest.mark.parametrize("sizes", [[6_000_000], [600_000] * 4], ids=["one large frame", "a few small ones"])
def test_steady_frames_are_no_burst(sizes):
    after_burst = mock.Mock()
    held = HeldBytes(LiveConfig(load_config(None, [])), after_burst)
    for _ in range(3):
        for each in [holding(held, size) for size in sizes]:
            each.release()
    assert held.total == 0
    after_burst.assert_not_called()
