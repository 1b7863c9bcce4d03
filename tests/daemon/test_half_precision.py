"""What one worker finds out about half precision holds for its version. The puppet's adds a thousandth."""

import os
import signal

from support.daemon import eventually, request_of
from support.stage import staged


def answer(daemon, value):
    return daemon.infer("m", request_of(value)).data[0]


def half_precision(daemon):
    return daemon.get("/v2/models/m/plan").json["half_precision"]


def test_it_is_off_by_default(tmp_path):
    with staged(tmp_path, ["m"]) as stage:
        assert [answer(stage.daemon, 10) for _ in range(5)] == [11] * 5
        assert half_precision(stage.daemon) is None


def test_an_overflow_ends_it_for_a_new_worker_too(tmp_path):
    with staged(tmp_path, ["m"], "drivers.puppet.halves=true", "drivers.puppet.seconds=0.02") as stage:
        daemon = stage.daemon
        assert [answer(daemon, 10) == 11 for _ in range(4)] == [True, True, True, False]
        assert half_precision(daemon)["in_use"]
        daemon.logged("m: version 1 is in half precision: 3 real requests agreed with float32")

        assert answer(daemon, 70_000) == 70_001
        daemon.logged("m: version 1 is not in half precision: a value overflowed")
        os.kill(stage.runs[-1]["pid"], signal.SIGKILL)
        eventually(lambda: daemon.infer("m", request_of(10)).status == 200)
        assert [answer(daemon, 10) for _ in range(6)] == [11] * 6
        assert half_precision(daemon) == {"in_use": False, "cause": "failed", "reason": "a value overflowed"}
