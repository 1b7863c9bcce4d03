"""Exported models give their makers' recorded answers."""

from itertools import product

import pytest

from inferd.formats.pte import xnn_nodes
from inferd.graph.enums import OptimizationLevel
from support.models import RUNNABLE, assert_close, load, model_file, recorded_cases


def check(name, **settings):
    executor, (tolerance, cases) = load(model_file(name), **settings), recorded_cases(name)
    for _ in range(2):  # the second pass shows what leaks from one run into the next
        state = {}
        for number, (method, inputs, outputs) in enumerate(cases):
            try:
                assert_close(executor.run(method, inputs, state), outputs, tolerance)
            except Exception as error:
                error.add_note(f"in case {number} of {name}, method {method}")
                raise
    return executor


def settings_to_test():
    """Passes do not depend on the driver, so the large operator fixtures run on the reference alone at one level."""
    for name, drivers, level in product(RUNNABLE, [("xnnpack", "reference"), ("reference",)], OptimizationLevel):
        if "xnnpack" in drivers or level is OptimizationLevel.NONE or not name.startswith("pte_aten_"):
            yield pytest.param(name, drivers, level, id=f"{name}-{'+'.join(drivers)}-{level}")


@pytest.mark.parametrize(("name", "drivers", "level"), list(settings_to_test()))
def test_answers(name, drivers, level):
    check(name, drivers=drivers, optimization=level)


@pytest.mark.parametrize("name", RUNNABLE)
def test_all_heavy_arithmetic_is_on_xnnpack(name):
    executor = check(name, placement="ordered")
    steps = [step for method in executor.description.methods for step in executor.report(method)]
    assert not [step for step in steps if step.macs and step.driver != "xnnpack"]


@pytest.mark.parametrize(
    ("name", "needed", "feature"),
    [
        ("pte_conv", 1, None),
        ("pte_conv_fp16", 2, "float16"),
        ("pte_conv_int8", 2, "8-bit quantisation"),
        ("pte_dynamic_int8", 3, "dynamic quantisation"),
        ("pte_blockwise_int4", 3, "block-wise quantisation"),
        ("pte_free_dimensions", 3, "a free dimension"),
        ("pte_state", 4, "state"),
    ],
)
@pytest.mark.parametrize("cap", [1, 2, 3, 4])
def test_a_capped_driver_gives_way_and_the_plan_names_the_level(name, needed, feature, cap):
    steps = check(name, options={"xnnpack": {"feature_level": cap}}).report("forward")
    reasons = "; ".join(step.reason for step in steps if step.driver == "reference")
    if cap < needed:
        assert f"not on xnnpack: {feature} needs feature level {needed}, and it is at level {cap}" in reasons
    else:
        assert "feature level" not in reasons


def test_the_fixtures_use_every_xnnpack_node(monkeypatch):
    used = set()
    for key, lower in xnn_nodes.NODES.items():
        monkeypatch.setitem(xnn_nodes.NODES, key, lambda node, key=key, lower=lower: used.add(key) or lower(node))
    for name in RUNNABLE:
        if name.startswith("pte_") and not name.startswith("pte_aten_"):  # the others have no delegate
            load(model_file(name))
    assert xnn_nodes.NODES.keys() - used == {21, 29}  # the exporter left these out; see test_pte_by_hand.py
