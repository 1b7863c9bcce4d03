"""Branches and loops from functions that build their bodies. A body may read any tensor of the graphs around it."""

from collections.abc import Callable, Sequence

from inferd.formats.composites.arranging import stack
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, Graph, GraphBuilder, Tensor, ops
from inferd.graph.shapes import common_shape, require

#: This function adds one arm of a branch to the builder, and returns its results.
BranchBody = Callable[[GraphBuilder], Sequence[Tensor]]
#: This function adds one iteration. It takes the carried values, then a scan's rows. It returns the next carried
#: values, then the rows to stack. It is called again, with more free dimensions, until no carried shape changes.
LoopBody = Callable[[GraphBuilder, Sequence[Tensor]], Sequence[Tensor]]

#: A scan of at most this many iterations is unrolled, so that drivers run it in one piece.
_MAX_UNROLLED_ITERATIONS = 4


def branch(builder: GraphBuilder, condition: Tensor, if_true: BranchBody, if_false: BranchBody) -> Sequence[Tensor]:
    """Adds an `If` on a condition of one element. If the condition is constant, only the arm that it takes is built."""
    condition = builder.reshape(builder.convert(condition, ElementType.BOOL), [])
    if condition.is_constant:
        return (if_true if condition.value else if_false)(builder)
    bodies = []
    for arm in (if_true, if_false):
        inner = builder.nested()
        bodies.append(inner.finish(None, arm(inner)))
    return add_if(builder, condition, bodies)


def add_if(builder: GraphBuilder, condition: Tensor, bodies: Sequence[Graph]) -> Sequence[Tensor]:
    """Adds an `If` of two bodies, whose inputs are the outer tensors that each reads. The node gives all to both."""
    captured = tuple(dict.fromkeys(bodies[0].inputs + bodies[1].inputs))
    closed = [Graph(captured, body.nodes, body.outputs) for body in bodies]
    return builder.add_node(ops.If(), (condition, *captured), closed)


def loop(builder: GraphBuilder, carried: Sequence[Tensor], iteration: LoopBody) -> Sequence[Tensor]:
    """Loops while the first carried value, a bool scalar, is true. Returns the last carried values, then the stacks."""
    body, captured = _body_with_stable_shapes(builder, carried, (), iteration)
    return builder.add_node(ops.While(len(carried)), (*carried, *captured), [body])


def scan(
    builder: GraphBuilder, carried: Sequence[Tensor], sequences: Sequence[Tensor], iteration: LoopBody
) -> Sequence[Tensor]:
    """Loops over the rows along the sequences' first axis. Returns the last carried values, then the stacks."""
    require(sequences and all(x.rank for x in sequences), "it needs a sequence to scan")
    length, *others = {x.shape[0] for x in sequences}
    if others or not length or length > _MAX_UNROLLED_ITERATIONS:
        body, captured = _body_with_stable_shapes(
            builder, carried, [x.with_shape(x.shape[1:]) for x in sequences], iteration
        )
        return builder.add_node(ops.Scan(len(carried), len(sequences)), (*carried, *sequences, *captured), [body])
    iterations = []
    for index in range(length):
        results = iteration(builder, [*carried, *(Expr(builder, x).take(0, index).tensor for x in sequences)])
        carried, rows = results[: len(carried)], results[len(carried) :]
        iterations.append(rows)
    return [*carried, *(stack(builder, rows, 0) for rows in zip(*iterations, strict=True))]


def _body_with_stable_shapes(
    builder: GraphBuilder, initial: Sequence[Tensor], rows: Sequence[Tensor], iteration: LoopBody
) -> tuple[Graph, list[Tensor]]:
    """Returns a body whose inputs fit every iteration, and the outer tensors that it reads."""
    shapes = [x.shape for x in initial]
    while True:
        inner = builder.nested()
        own = [*(x.with_shape(shape) for x, shape in zip(initial, shapes, strict=True)), *rows]
        results = iteration(inner, own)
        require(len(results) >= len(initial), "the body gives fewer values than the loop carries")
        widened = [common_shape(shape, x.shape) for shape, x in zip(shapes, results, strict=False)]
        if widened == shapes:
            body = inner.finish(None, results)
            captured = [x for x in body.inputs if x not in own]
            return Graph((*own, *captured), body.nodes, body.outputs), captured
        shapes = widened
