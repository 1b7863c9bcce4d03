"""Operators that call subgraphs, and those on resource variables."""

from collections.abc import Sequence
from functools import partial

from inferd.formats.composites.control import branch, loop
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.call import Call
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.scope import Caller, Value
from inferd.formats.tflite.variables import Handle
from inferd.graph import ElementType, GraphBuilder, Tensor
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.shapes import require


def _arguments(call: Call) -> list[Value]:
    require(all(call.values), "an input is left out")
    return [value for value in call.values if value]


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise UnsupportedError("a resource that the request chooses")
    return tensors


def _changed_variables(call: Call) -> list[str]:
    variables = call.scope.caller.context.variables
    names = set[str]().union(*(variables.written[callee] for callee in call.operator.callees))
    return sorted(names & variables.initial.keys())


def _all_outputs(call: Call, results: Sequence[Value]) -> Sequence[Value]:
    require(len(results) == len(call.operator.outputs), "a subgraph has another number of outputs")
    return results


@operator("STABLEHLO_COMPOSITE")
def _composite(call: Call) -> Sequence[Value]:
    return _all_outputs(call, call.scope.caller.call(call.options["decomposition"], _arguments(call)))


@operator("IF", "STABLEHLO_CASE")
def _choose(call: Call) -> Sequence[Value]:
    """A case whose index is out of range takes its last branch."""
    caller = call.scope.caller
    names = _changed_variables(call)
    count = len(call.operator.outputs)
    callees = call.operator.callees
    require(callees, "it has no branches")

    def arm(position: int, body: GraphBuilder) -> list[Tensor]:
        inner = caller.within(body)
        results = _tensors(_all_outputs(call, inner.call(callees[position], _arguments(call)[1:])))
        stored = (body.reinterpret(x, call.output(at).tensor.encoding) for at, x in enumerate(results))
        return [*stored, *(inner.state[name] for name in names)]

    def among(start: int, stop: int, body: GraphBuilder) -> Sequence[Tensor]:
        if stop - start == 1:
            return arm(start, body)
        index = Expr(body, call.input(0))
        middle = (start + stop) // 2
        is_early = index if call.operator.name == "IF" else (index >= 0) & (index < middle)
        return branch(body, is_early.tensor, partial(among, start, middle), partial(among, middle, stop))

    results = among(0, len(callees), call.builder)
    caller.state.written.update(zip(names, results[count:], strict=True))
    return results[:count]


@operator("WHILE")
def _while(call: Call) -> Sequence[Value]:
    caller = call.scope.caller
    arguments = _arguments(call)
    names = _changed_variables(call)
    condition_index, body_index = call.operator.callees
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
        results = _tensors(place.call(condition_index, values))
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

    def turn(builder: GraphBuilder, carried: Sequence[Tensor]) -> list[Tensor]:
        inner = caller.within(builder)
        return carry(inner, inner.call(body_index, unpack(inner, carried)))

    return _all_outputs(call, unpack(caller, loop(call.builder, carry(caller, arguments), turn)))


@operator("CALL_ONCE")
def _call_once(call: Call) -> Sequence[Value]:
    """The reader has run the subgraph already, which is the same unless something comes before it."""
    caller = call.scope.caller
    if caller.depth > 1 or caller.state.written:
        raise UnsupportedError("a place after an assignment, or in a branch or a loop")
    return []


@operator("VAR_HANDLE")
def _var_handle(call: Call) -> Handle:
    return Handle.of(call.operator)


def _variable(call: Call) -> str:
    if not (call.values and isinstance(handle := call.values[0], Handle)):
        raise ModelError(f"corrupt file: the first input of {call.operator.name} is no variable")
    return handle.name


@operator("READ_VARIABLE")
def _read_variable(call: Call) -> Tensor:
    return call.scope.caller.state[_variable(call)]


@operator("ASSIGN_VARIABLE")
def _assign_variable(call: Call) -> Sequence[Value]:
    call.scope.caller.assign(_variable(call), call.input(1))
    return []
