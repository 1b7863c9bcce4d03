"""Finds the work that is too light for a device, so that a mixed plan can leave it on the CPU. Pure logic."""

from collections.abc import Collection, Iterable

from inferd.graph import Node
from inferd.planning.plan import Plan

#: A step stays on a device only if it has this share of its method's multiply-adds.
_MIN_SHARE = 0.1


def light_work(plans: Iterable[Plan], devices: Collection[str]) -> dict[Node, str]:
    """The nodes to take from the devices, each with the reason."""
    light: dict[Node, str] = {}
    for plan in plans:
        macs_by_step = {step: sum(node.multiply_adds for node in step.graph.nodes) for step in plan.all_steps()}
        for step, macs in macs_by_step.items():
            if step.driver not in devices:
                continue
            nodes = step.graph.nodes
            if not macs or macs < _MIN_SHARE * sum(macs_by_step.values()):
                light |= dict.fromkeys(nodes, "its step there has too little work to pay for the transfers")
                continue
            heavy = [position for position, node in enumerate(nodes) if node.multiply_adds]
            ends = nodes[: heavy[0]] + nodes[heavy[-1] + 1 :]
            light |= dict.fromkeys(ends, "it is light work before the first layer or after the last")
    return light
