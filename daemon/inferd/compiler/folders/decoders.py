"""Makes the methods that a decoding loop runs out of an exporter's decoder, whose caches are plain inputs and outputs.

They are made from the optimised graph, and so share its weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from inferd.compiler.folders.documents import FolderError
from inferd.graph import ElementType, Graph, GraphBuilder, Node, Tensor, ops
from inferd.graph.errors import ModelError
from inferd.graph.model import Method, Model, Port
from inferd.graph.rewriting import replay
from inferd.modelfiles.kept_state import keep_state
from inferd.modelfiles.task_specs import DECODE, PAST, PREFILL_LOGITS, PRESENT
from inferd.registry import evaluate

#: This input of a merged decoder is false for the first run of a sequence, and true for the later ones.
BRANCH = "use_cache_branch"
LOGITS = "logits"

_END = 2**31 - 1

Optimize = Callable[[Graph], Graph]


def has_cache(method: Method) -> bool:
    return any(port.name.startswith(PAST) for port in method.signature.inputs)


def first_run(method: Method, optimize: Optimize) -> Method:
    """Gives the decoder for a sequence's first tokens, which has the logits and then the caches as its outputs."""
    names = [port.name for port in method.signature.outputs if port.name.startswith(PRESENT)]
    narrowed = _narrowed(method, False, [LOGITS, *names], PREFILL_LOGITS)
    return replace(narrowed, graph=optimize(narrowed.graph))


def later_runs(method: Method, optimize: Optimize, result: str = LOGITS) -> Method:
    """Gives the decoder with its own caches as state. Those of an encoder's output stay plain inputs."""
    caches = [port.name for port in method.signature.inputs if port.name.startswith(PAST)]
    table = {name: PRESENT + name.removeprefix(PAST) for name in caches if ".encoder." not in name}
    narrowed = _narrowed(method, True, [result, *table.values()], 1)
    try:
        kept = keep_state(Model("", {DECODE: narrowed}), table, evaluate).methods[DECODE]
    except ModelError as error:
        raise FolderError(f"its cache cannot be kept: {error}") from None
    return replace(kept, graph=optimize(kept.graph))


def _narrowed(method: Method, uses_cache: bool, wanted: Sequence[str], rows: int) -> Method:
    """Keeps one branch, the wanted outputs, and the inputs that those need. Only the last `rows` tokens get logits."""
    signature = method.signature
    positions = {port.name: at for at, port in enumerate(signature.outputs)}
    if missing := [name for name in wanted if name not in positions]:
        raise FolderError(f"its decoder has no output {missing[0]!r}")
    builder = GraphBuilder(evaluate)
    inputs = [
        Tensor.constant(np.full([1] * x.rank, uses_cache)) if port.name == BRANCH else x
        for port, x in zip(signature.inputs, method.graph.inputs, strict=True)
    ]

    def take_branch(node: Node, operands: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
        if isinstance(node.op, ops.If) and operands[0].is_constant:
            return replay(node.bodies[0 if operands[0].value.item() else 1], builder, operands[1:], take_branch)
        return None

    results = replay(method.graph, builder, inputs, take_branch)
    outputs = {name: results[positions[name]] for name in wanted}
    if LOGITS in outputs:
        outputs[LOGITS] = _of_last_tokens(builder, outputs[LOGITS], rows)
    graph = builder.finish([x for x in inputs if not x.is_constant], outputs.values())
    used = {port: x for port, x in zip(signature.inputs, inputs, strict=True) if x in graph.use_counts}
    used = {port: x for port, x in used.items() if not x.is_constant}
    ports = _output_ports(signature.outputs, outputs)
    changed = structs.replace(signature, inputs=tuple(used), outputs=ports)
    return Method(changed, builder.finish(used.values(), outputs.values()))


def _output_ports(declared: Sequence[Port], outputs: Mapping[str, Tensor]) -> tuple[Port, ...]:
    dim_names = {port.name: port.dim_names for port in declared}
    return tuple(Port.of(name, x, dim_names[name]) for name, x in outputs.items())


def _of_last_tokens(builder: GraphBuilder, logits: Tensor, rows: int) -> Tensor:
    """Where the last operation is the layer over the vocabulary, it gets only those tokens."""
    if logits.rank != 3:
        return logits
    head = builder.producer(logits)
    if head and isinstance(head.op, ops.FullyConnected) and _treats_rows_alone(head.op):
        x, *weights = head.inputs
        return builder.add(head.op, _last_rows(builder, x, rows), *weights, encoding=logits.encoding)
    return _last_rows(builder, logits, rows)


def _treats_rows_alone(layer: ops.FullyConnected) -> bool:
    return not layer.quantize_input or layer.input_grid in (ops.InputGrid.ROWS, ops.InputGrid.BLOCKS)


def _last_rows(builder: GraphBuilder, x: Tensor, rows: int) -> Tensor:
    bounds = (Tensor.constant(np.array([bound], ElementType.INT64.numpy)) for bound in (-rows, _END))
    return builder.add(ops.Slice((1,), (1,)), x, *bounds)
