"""Gives each node to a driver, and cuts the graph into few steps. Pure logic: the drivers' answers come as values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from inferd.graph import Graph, Node, Tensor
from inferd.graph.errors import ModelError
from inferd.graph.shapes import min_element_count
from inferd.planning.plan import Placement, Plan, Step
from inferd.planning.shapes import shape_arithmetic

#: The drivers' answers, in the order of preference. Each has, for every node, None or why the driver refuses it.
Refusals = Mapping[str, Sequence[str | None]]

#: A step costs about what this many small operations cost on a slower driver.
_OPERATIONS_A_STEP_COSTS = 2
#: The limit keeps loading linear where a driver, as XNNPACK does, takes quadratic time to plan a step's memory.
_MAX_STEP_NODES = 2000


class NoDriverError(ModelError):
    """Some operation is refused by every driver that was asked."""


@dataclass(frozen=True)
class _Choice:
    """The driver that a node is given to, and why."""

    #: It is None for control flow, which the executor runs.
    driver: str | None
    reason: str


#: A driver, and the nodes that will be one of its steps.
_Group = tuple[str | None, list[Node]]


def partition(graph: Graph, ask: Callable[[Graph, set[Node]], Refusals], merge_islands: bool) -> Plan:
    """Makes the plan for a graph. Raises `NoDriverError` if no driver takes some node.

    `ask` is called for the graph and for each body in it, with the nodes of that graph that are shape arithmetic.
    """
    arithmetic = shape_arithmetic(graph)
    answers = ask(graph, arithmetic)
    refusals = {
        node: {driver: reasons[index] for driver, reasons in answers.items()}
        for index, node in enumerate(graph.nodes)
        if node not in arithmetic
    }
    choices = _first_supporting(refusals)
    groups = _group(graph, choices)
    if merge_islands and (moved := _small_islands(graph, groups, refusals)):
        choices |= moved
        groups = _group(graph, choices)

    def plan_body(body: Graph) -> Plan:
        return partition(body, ask, merge_islands)

    return Plan(graph.inputs, _Assembler(graph, arithmetic, choices, plan_body).steps(groups), graph.outputs)


def _first_supporting(refusals: Mapping[Node, Mapping[str, str | None]]) -> dict[Node, _Choice]:
    choices: dict[Node, _Choice] = {}
    unsupported: dict[str, None] = {}
    for node, answers in refusals.items():
        if node.bodies:
            choices[node] = _Choice(None, "control flow")
            continue
        refused: list[str] = []
        for driver, refusal in answers.items():
            if refusal is None:
                choices[node] = _Choice(driver, "; ".join(refused) or "the first driver that supports it")
                break
            refused.append(f"not on {driver}: {refusal}")
        else:
            unsupported[f"{node.op.label} ({'; '.join(refused)})"] = None
    if unsupported:
        raise NoDriverError(f"no listed driver runs {', '.join(unsupported)}")
    return choices


def _group(graph: Graph, choices: Mapping[Node, _Choice]) -> list[_Group]:
    """Groups the nodes in an order in which they can run. A group grows while its driver has a node that is ready."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    waits_for = {node: {graph.producers[x] for x in node.inputs if x in graph.producers} for node in graph.nodes}
    consumers: dict[Node, list[Node]] = defaultdict(list)
    for node, producers in waits_for.items():
        for producer in producers:
            consumers[producer].append(node)
    ready: dict[str | None, list[Node]] = defaultdict(list)

    def release(nodes: list[Node]) -> None:
        """Marks nodes as ready. Shape arithmetic is in no group, so it counts as done at once."""
        while nodes:
            if (node := nodes.pop()) in choices:
                ready[choices[node].driver].append(node)
            else:
                nodes += finish(node)

    def finish(node: Node) -> list[Node]:
        for consumer in consumers[node]:
            waits_for[consumer].remove(node)
        return [consumer for consumer in consumers[node] if not waits_for[consumer]]

    release([node for node in graph.nodes if not waits_for[node]])
    groups: list[_Group] = []
    while waiting := [driver for driver, nodes in ready.items() if nodes]:
        driver = min(waiting, key=lambda driver: min(map(order.__getitem__, ready[driver])))
        members: list[Node] = []
        max_members = _MAX_STEP_NODES if driver else 1  # Control flow is a step by itself.
        while ready[driver] and len(members) < max_members:
            members.append(ready[driver].pop())
            release(finish(members[-1]))
        groups.append((driver, sorted(members, key=order.__getitem__)))
    return groups


def _small_islands(
    graph: Graph, groups: Sequence[_Group], refusals: Mapping[Node, Mapping[str, str | None]]
) -> dict[Node, _Choice]:
    """Moves a step to the driver on both sides of it, if crossing its boundaries costs more than its own work."""
    moved: dict[Node, _Choice] = {}
    for index, (driver, nodes) in enumerate(groups):
        neighbours = [*groups[max(index - 1, 0) : index], *groups[index + 1 : index + 2]]
        surrounding = {neighbour for neighbour, _ in neighbours}
        if driver is None or len(surrounding) != 1:
            continue
        (neighbour,) = surrounding
        if neighbour is None or neighbour == driver:
            continue
        if any(theirs[0] in moved for _, theirs in neighbours) or any(refusals[node][neighbour] for node in nodes):
            continue
        if _is_small(graph, nodes):
            reason = f"not on {driver}: an island there would cost more to enter and leave than it saves"
            moved.update(dict.fromkeys(nodes, _Choice(neighbour, reason)))
    return moved


def _is_small(graph: Graph, nodes: Sequence[Node]) -> bool:
    work = [node.op.work(node) for node in nodes]
    inner_uses = Counter(tensor for node in nodes for tensor in node.inputs)
    leaving = [x for node in nodes for x in node.outputs if graph.use_counts.get(x, 0) > inner_uses[x]]
    crossing = sum(min_element_count(tensor.shape) for tensor in (*Graph.around(nodes, ()).inputs, *leaving))
    return (
        not any(node.multiply_adds for node in nodes)
        and sum(map(bool, work)) <= _OPERATIONS_A_STEP_COSTS
        and sum(work) <= crossing
    )


class _Assembler:
    """Makes runnable steps of groups of nodes."""

    def __init__(
        self, graph: Graph, arithmetic: set[Node], choices: Mapping[Node, _Choice], plan_body: Callable[[Graph], Plan]
    ) -> None:
        self._graph = graph
        self._arithmetic = arithmetic
        self._choices = choices
        self._plan_body = plan_body
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._needed: set[Tensor] = set(graph.outputs)

    def steps(self, groups: Sequence[_Group]) -> tuple[Step, ...]:
        """Builds the steps from the last to the first, so that each knows which of its results a later one reads."""
        steps = self._arithmetic_step(self._graph.outputs)
        for driver, nodes in reversed(groups):
            if driver:
                outputs = [tensor for node in nodes for tensor in node.outputs if tensor in self._needed]
                counts = Counter((node.op.label, self._choices[node].reason) for node in nodes)
                placements = tuple(Placement(label, count, reason) for (label, reason), count in counts.items())
                operands = (tensor for node in nodes for tensor in node.inputs)
                graph = self._subgraph([*nodes, *self._arithmetic_of(operands)], outputs)
                steps.append(Step(driver, graph, placements))
            else:
                (node,) = nodes
                graph = self._subgraph(nodes, node.outputs)
                steps.append(Step(None, graph, bodies=tuple(map(self._plan_body, node.bodies))))
                steps += self._arithmetic_step(node.inputs)
        return tuple(reversed(steps))

    def _arithmetic_step(self, tensors: Iterable[Tensor]) -> list[Step]:
        """A step for those of the tensors that come from shape arithmetic, where no driver's step will fold them."""
        wanted = [tensor for tensor in dict.fromkeys(tensors) if self._graph.producers.get(tensor) in self._arithmetic]
        return [Step(None, self._subgraph(self._arithmetic_of(wanted), wanted))] if wanted else []

    def _arithmetic_of(self, tensors: Iterable[Tensor]) -> set[Node]:
        found: set[Node] = set()
        pending = list(tensors)
        while pending:
            node = self._graph.producers.get(pending.pop())
            if node and node in self._arithmetic and node not in found:
                found.add(node)
                pending += node.inputs
        return found

    def _subgraph(self, nodes: Iterable[Node], outputs: Iterable[Tensor]) -> Graph:
        """Makes a step's graph, and notes that earlier steps must give its inputs."""
        graph = Graph.around(sorted(nodes, key=self._order.__getitem__), outputs)
        self._needed.update(graph.inputs)
        return graph
