"""Operators that call subgraphs, and those on resource variables."""

from collections.abc import Sequence
from functools import partial

from inferd.formats.composites.control import branch, loop
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.scope import Caller, Value
from inferd.formats.tflite.variables import Handle
from inferd.graph import ElementType, GraphBuilder, Tensor
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.shapes import require


def _arguments(node: TfliteNode) -> list[Value]:
    require(all(node.values), "an input is left out")
    return [value for value in node.values if value]


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise UnsupportedError("a resource that the request chooses")
    return tensors


def _changed_variables(node: TfliteNode) -> list[str]:
    variables = node.scope.caller.context.variables
    names = set[str]().union(*(variables.written[callee] for callee in node.operator.callees))
    return sorted(names & variables.initial.keys())


def _all_outputs(node: TfliteNode, results: Sequence[Value]) -> Sequence[Value]:
    require(len(results) == len(node.operator.outputs), "a subgraph has another number of outputs")
    return results


@operator("STABLEHLO_COMPOSITE")
def _composite(node: TfliteNode) -> Sequence[Value]:
    return _all_outputs(node, node.scope.caller.invoke(node.options["decomposition"], _arguments(node)))


@operator("IF", "STABLEHLO_CASE")
def _choose(node: TfliteNode) -> Sequence[Value]:
    """A case whose index is out of range takes its last branch."""
    caller = node.scope.caller
    names = _changed_variables(node)
    count = len(node.operator.outputs)
    callees = node.operator.callees
    require(callees, "it has no branches")

    def arm(position: int, body: GraphBuilder) -> list[Tensor]:
        inner = caller.within(body)
        results = _tensors(_all_outputs(node, inner.invoke(callees[position], _arguments(node)[1:])))
        stored = (body.reinterpret(x, node.output(at).tensor.encoding) for at, x in enumerate(results))
        return [*stored, *(inner.state[name] for name in names)]

    def among(start: int, stop: int, body: GraphBuilder) -> Sequence[Tensor]:
        if stop - start == 1:
            return arm(start, body)
        index = Expr(body, node.input(0))
        middle = (start + stop) // 2
        is_early = index if node.operator.name == "IF" else (index >= 0) & (index < middle)
        return branch(body, is_early.tensor, partial(among, start, middle), partial(among, middle, stop))

    results = among(0, len(callees), node.builder)
    caller.state.written.update(zip(names, results[count:], strict=True))
    return results[:count]


@operator("WHILE")
def _while(node: TfliteNode) -> Sequence[Value]:
    caller = node.scope.caller
    arguments = _arguments(node)
    names = _changed_variables(node)
    condition_index, body_index = node.operator.callees
    body = caller.context.program.subgraphs[body_index]
    require(len(body.inputs) == len(body.outputs) == len(arguments), "the body must take and give each input")
    # What the body hands on untouched is not carried, so that weights stay constant and resources stay known.
    overwritten = {index for operator in body.operators for index in operator.outputs}
    changing = [
        at
        for at, (taken, given) in enumerate(zip(body.inputs, body.outputs, strict=True))
        if taken != given or taken in overwritten or body.tensors.is_variable(taken)
    ]
    start = _tensors([arguments[at] for at in changing])

    def carry(place: Caller, values: Sequence[Value]) -> list[Tensor]:
        results = _tensors(place.invoke(condition_index, values))
        require(len(results) == 1 and results[0].dtype is ElementType.BOOL, "the condition must give one bool")
        changed = zip(_tensors([values[at] for at in changing]), start, strict=True)
        return [
            place.builder.reshape(results[0], []),
            *(place.builder.reinterpret(x, first.encoding) for x, first in changed),
            *(place.state[name] for name in names),
        ]

    def unpack(place: Caller, carried: Sequence[Tensor]) -> list[Value]:
        place.state.written.update(zip(names, carried[1 + len(changing) :], strict=True))
        current = dict(zip(changing, carried[1:], strict=False))
        return [current.get(at, argument) for at, argument in enumerate(arguments)]

    def iteration(builder: GraphBuilder, carried: Sequence[Tensor]) -> list[Tensor]:
        inner = caller.within(builder)
        return carry(inner, inner.invoke(body_index, unpack(inner, carried)))

    return _all_outputs(node, unpack(caller, loop(node.builder, carry(caller, arguments), iteration)))


@operator("CALL_ONCE")
def _call_once(node: TfliteNode) -> Sequence[Value]:
    """The reader has run the subgraph already, which is the same unless something comes before it."""
    caller = node.scope.caller
    if caller.depth > 1 or caller.state.written:
        raise UnsupportedError("a place after an assignment, or in a branch or a loop")
    return []


@operator("VAR_HANDLE")
def _var_handle(node: TfliteNode) -> Handle:
    return Handle.of(node.operator)


def _variable(node: TfliteNode) -> str:
    if not (node.values and isinstance(handle := node.values[0], Handle)):
        raise ModelError(f"corrupt file: the first input of {node.operator.name} is no variable")
    return handle.name


@operator("READ_VARIABLE")
def _read_variable(node: TfliteNode) -> Tensor:
    return node.scope.caller.state[_variable(node)]


@operator("ASSIGN_VARIABLE")
def _assign_variable(node: TfliteNode) -> Sequence[Value]:
    node.scope.caller.assign(_variable(node), node.input(1))
    return []
