"""Turns pairs of a model's plain inputs and outputs into state, which lasts for a sequence."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from inferd.config import StateOutput
from inferd.graph import Graph, GraphBuilder, Tensor, ops
from inferd.graph.builder import Evaluator
from inferd.graph.errors import ModelError, OperandError
from inferd.graph.model import InputAxis, KeptInput, Method, Model, Port, Signature, Vision
from inferd.graph.rewriting import replay
from inferd.graph.shapes import compatible

_MAX_NAMES_SHOWN = 8


class _Pair(NamedTuple):
    """An input and the output that feeds it, by their positions in the signature, and the config's entry for them."""

    input: int
    output: int
    entry: StateOutput


def keep_state(model: Model, table: Mapping[str, str | StateOutput], evaluate: Evaluator) -> Model:
    """`table` is the config's `state`. Methods share the state of inputs of one name. Raises `ModelError`."""
    entries = {pattern: StateOutput.of(value) for pattern, value in table.items()}
    names = [port.name for method in model.methods.values() for port in method.signature.inputs]
    for pattern in entries:
        if not any(_match(pattern, name) for name in names):
            raise ModelError(f"state: {pattern!r} matches no input; the model has {_listed(names)}")
    methods = {
        name: _with_state(method, _pairs(method.signature, entries), evaluate) for name, method in model.methods.items()
    }
    _check_shared(methods)
    return replace(model, methods=methods)


def _match(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch("(.*)".join(map(re.escape, pattern.split("*"))), name, re.DOTALL)


def _filled(pattern: str, texts: tuple[str, ...]) -> str:
    return "".join(part + text for part, text in zip(pattern.split("*"), (*texts, ""), strict=True))


def _listed(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:_MAX_NAMES_SHOWN]))
    more = len(names) - _MAX_NAMES_SHOWN
    if more > 0:
        return f"{shown} and {more} more"
    return shown or "none"


def _pairs(signature: Signature, entries: Mapping[str, StateOutput]) -> list[_Pair]:
    outputs = [port.name for port in signature.outputs]
    pairs = []
    for position, port in enumerate(signature.inputs):
        matches = {pattern: match for pattern in entries if (match := _match(pattern, port.name))}
        if len(matches) > 1:
            raise ModelError(f"state: the input {port.name!r} matches each of {_listed(list(matches))}")
        for pattern, match in matches.items():
            output = _filled(entries[pattern].output, match.groups())
            if output not in outputs:
                raise ModelError(
                    f"state: the input {port.name!r} would be fed from {output!r}, which is no output; "
                    f"the model has {_listed(outputs)}"
                )
            pairs.append(_Pair(position, outputs.index(output), entries[pattern]))
    return pairs


def _with_state(method: Method, pairs: list[_Pair], evaluate: Evaluator) -> Method:
    if not pairs:
        return method
    signature = method.signature
    graph = method.graph
    taken = {pair.input for pair in pairs}
    hidden = {pair.output for pair in pairs} - {pair.output for pair in pairs if pair.entry.publish}
    plain_inputs = [at for at in range(len(signature.inputs)) if at not in taken]
    plain_outputs = [at for at in range(len(signature.outputs)) if at not in hidden]
    request = tuple(signature.inputs[at] for at in plain_inputs)
    kept = tuple(_kept_input(method, pair, request) for pair in pairs)

    inputs = list(graph.inputs)
    for pair, each in zip(pairs, kept, strict=True):
        inputs[pair.input] = replace(inputs[pair.input], shape=each.port.shape, is_state=True)
    builder = GraphBuilder(evaluate)
    outputs = replay(graph, builder, inputs, lambda *_: None)
    input_order = [*plain_inputs, *range(len(signature.inputs), len(inputs)), *(pair.input for pair in pairs)]
    output_order = [*plain_outputs, *range(len(signature.outputs), len(outputs)), *(pair.output for pair in pairs)]
    graph = builder.finish([inputs[at] for at in input_order], [outputs[at] for at in output_order])

    changed = structs.replace(
        signature,
        inputs=request,
        outputs=tuple(signature.outputs[at] for at in plain_outputs),
        state=(*signature.state, *(each.port.name for each in kept)),
        kept=kept,
        vision=_renumbered(signature.vision, plain_outputs, graph),
    )
    return Method(changed, graph)


def _renumbered(vision: Vision, outputs: list[int], graph: Graph) -> Vision:
    if not set(vision.outputs) <= set(outputs):
        return Vision.of(graph)
    return structs.replace(vision, outputs=tuple(map(outputs.index, vision.outputs)))


def _kept_input(method: Method, pair: _Pair, request: tuple[Port, ...]) -> KeptInput:
    port = method.signature.inputs[pair.input]
    result = method.signature.outputs[pair.output]
    before = method.graph.inputs[pair.input]
    after = method.graph.outputs[pair.output]
    if before.encoding != after.encoding or not compatible(before.shape, after.shape):
        scales = "" if str(before) != str(after) else ", with another scale or zero point"
        raise ModelError(
            f"state: the input {port.name!r} is {before}, and cannot be fed from {result.name!r}, "
            f"which is {after}{scales}"
        )
    given = _given_sizes(port, pair.entry)
    start = tuple(_first_size(method, pair, axis, request) if size is None else size for axis, size in enumerate(given))
    try:
        before.with_shape(tuple(size if isinstance(size, int) else None for size in start)).check()
    except OperandError as error:
        raise ModelError(f"state: the input {port.name!r} cannot start at that shape: {error}") from None
    # An axis that starts at the only size that the output can have never has another.
    sizes = zip(port.shape, start, after.shape, strict=True)
    shape = tuple(later if first == later else own for own, first, later in sizes)
    return KeptInput(structs.replace(port, shape=shape), start)


def _given_sizes(port: Port, entry: StateOutput) -> tuple[int | None, ...]:
    """Gives the sizes that the config or the model's file fixes, and None for the others."""
    if entry.shape is None:
        return port.shape
    given = tuple(None if size == -1 else size for size in entry.shape)
    if not compatible(port.shape, given):
        raise ModelError(
            f"state: the input {port.name!r} has the shape {port.published_shape}, "
            f"and cannot start as {list(entry.shape)}"
        )
    return tuple(own if size is None else size for own, size in zip(port.shape, given, strict=True))


def _first_size(method: Method, pair: _Pair, axis: int, request: tuple[Port, ...]) -> int | InputAxis:
    """The size of a free axis when a sequence starts."""
    port = method.signature.inputs[pair.input]
    result = method.signature.outputs[pair.output]
    name = port.dim_names[axis]
    later_name = result.dim_names[axis]
    # The graph comes first, since some exporters give a cache's length one name before and after it has grown.
    if _is_appended_to(method.graph, method.graph.inputs[pair.input], method.graph.outputs[pair.output], axis):
        return 0
    for position, other in enumerate(request):
        if name and name in other.dim_names:
            return InputAxis(position, other.dim_names.index(name))
    if name and later_name and name != later_name:
        return 0
    if (later := result.shape[axis]) is not None:
        return later
    example = [1 if at == axis else size for at, size in enumerate(port.published_shape)]
    raise ModelError(
        f"state: the model does not say what size {port.axis_name(axis)} of the input {port.name!r} has when a "
        f'sequence starts; give it, as in {{output = "{pair.entry.output}", shape = {example}}}'
    )


def _is_appended_to(graph: Graph, before: Tensor, after: Tensor, axis: int) -> bool:
    node = graph.producers.get(after)
    return node is not None and node.op == ops.Concat(axis) and before in node.inputs


def _check_shared(methods: Mapping[str, Method]) -> None:
    """Checks that methods which share a state agree on its type and shape."""
    first: dict[str, tuple[str, Tensor]] = {}
    for method_name, method in methods.items():
        signature = method.signature
        kept = {each.port.name for each in signature.kept}
        for name, tensor in zip(signature.state, method.graph.inputs[len(signature.inputs) :], strict=True):
            owner, other = first.setdefault(name, (method_name, tensor))
            is_other_kept = any(each.port.name == name for each in methods[owner].signature.kept)
            if signature.state.count(name) > 1 or is_other_kept != (name in kept):
                raise ModelError(f"state: the model has a variable of the same name as the input {name!r}")
            if name in kept and (tensor.encoding != other.encoding or not compatible(tensor.shape, other.shape)):
                raise ModelError(
                    f"state: the input {name!r} is {other} in the method {owner!r}, and {tensor} in {method_name!r}"
                )
