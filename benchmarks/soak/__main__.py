"""Runs the scenarios that are named, or all of them, and fails if a figure misses its bar."""

import sys
from collections.abc import Callable
from functools import partial

from soak import on_demand, overload, resources, small_board, updates, urgency, whole_board
from soak.figures import Figure

SCENARIOS: dict[str, Callable[[], list[Figure]]] = {
    "swaps": updates.swaps_and_kills,
    "overload": overload.ten_times_capacity,
    "frames": overload.dropped_frames,
    "loading": updates.loading_beside_traffic,
    "cycles": updates.load_and_unload,
    "idle": resources.idle_and_steady,
    "memory": resources.memory,
    "urgent": urgency.cameras_beside_long_runs,
    "on-demand": on_demand.three_times_the_budget,
    "512MiB": partial(small_board.in_cgroup, 512),
    "1GiB": partial(small_board.in_cgroup, 1024),
    "whole-board": whole_board.camera_voice_and_embeddings,
}


def main(names: list[str]) -> int:
    if unknown := set(names) - SCENARIOS.keys():
        sys.exit(f"unknown scenario {unknown.pop()}; there are {', '.join(SCENARIOS)}")
    print("| Scenario | Figure | Measured | Bar |\n|---|---|--:|---|")
    missed = False
    for name in names or SCENARIOS:
        for position, figure in enumerate(SCENARIOS[name]()):
            print(f"| {'' if position else name} {figure}", flush=True)
            missed |= not figure.holds
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
