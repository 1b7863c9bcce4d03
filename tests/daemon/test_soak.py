"""Short forms of `make soak`, with none of its limits on time or size."""

from functools import partial

import pytest

from soak import on_demand, overload, resources, updates, urgency

SHORT_FORMS = {
    "swaps": partial(updates.swaps_and_kills, 6, 3),
    "overload": partial(overload.ten_times_capacity, 3),
    "frames": partial(overload.dropped_frames, 1),
    "loading": partial(updates.loading_beside_traffic, 1),
    "cycles": partial(updates.load_and_unload, 3),
    "idle": partial(resources.idle_and_steady, 2),
    "memory": resources.memory,
    "urgent": partial(urgency.cameras_beside_long_runs, 1, with_tuning=False),
    "on-demand": partial(on_demand.three_times_the_budget, 4, 2, tune=False),
}


@pytest.mark.parametrize("name", SHORT_FORMS)
def test_short_form(name):
    figures = [figure for figure in SHORT_FORMS[name]() if not figure.needs_quiet]
    assert [str(figure) for figure in figures if not figure.holds] == []
