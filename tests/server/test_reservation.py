import pytest

from inferd.config import load_config
from inferd.config.live import LiveConfig
from inferd.errors import DroppedError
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
