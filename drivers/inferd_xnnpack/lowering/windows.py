"""The padding of convolutions and pools. XNNPACK fixes it when a node is defined, before any size is known."""

from collections.abc import Iterator

from inferd.graph import Node, SymbolicShapes, SymInt, ops, sizes

_SAME_PADDING = 0x4
#: Past the smallest sizes, most windows have one padding for all.
_TYPICAL_SIZE = 2**20


def padding_of(node: Node) -> tuple[ops.Padding, int]:
    """Returns the padding and XNNPACK's flags. For a free size they hold only under `padding_conditions`."""
    window, kernel = _window_of(node)
    image = node.inputs[0].shape[1:3]
    if None in image and window.fit is ops.Fit.SAME and window.strides != (1, 1):
        return ops.NO_PADDING, _SAME_PADDING
    resolved = window.resolve([_TYPICAL_SIZE if size is None else size for size in image], kernel)
    height, width = (
        (before, _padding_after(window, axis, kernel[axis], before) if image[axis] is None else after)
        for axis, (before, after) in enumerate(resolved)
    )
    return (height, width), 0


def _padding_after(window: ops.Window, axis: int, kernel: int, before: int) -> int:
    """Padding that no window reaches changes nothing. So this much gives the right windows for every size."""
    after = window.padding[axis][1]
    extent = window.extent(axis, kernel)
    if window.fit is ops.Fit.CEIL:
        return min(after + window.strides[axis], extent) - 1
    return after if window.fit is ops.Fit.FLOOR else extent - 1 - before


def padding_conditions(node: Node, shapes: SymbolicShapes) -> Iterator[SymInt]:
    """The windows must start where they should, and be as many."""
    if not isinstance(node.op, ops.Conv | ops.Pool) or node.inputs[0].is_fixed:
        return
    padding, flags = padding_of(node)
    if flags:
        return
    x = node.inputs[0]
    window, kernel = _window_of(node)
    for axis, (true_before, _) in enumerate(shapes.padding(x, window, kernel)):
        slack = shapes.shape(x)[axis + 1] + sum(padding[axis]) - window.extent(axis, kernel[axis])
        yield sizes.equal(padding[axis][0], true_before)
        yield sizes.equal(slack // window.strides[axis] + 1, shapes.shape(node.output)[axis + 1])


def sides(padding: ops.Padding) -> tuple[int, int, int, int]:
    """Lists the padding in XNNPACK's order."""
    (top, bottom), (left, right) = padding
    return top, right, bottom, left


def _window_of(node: Node) -> tuple[ops.Window, tuple[int, ...]]:
    op = node.op
    assert isinstance(op, ops.Convolution | ops.Pool)
    return op.window, op.kernel if isinstance(op, ops.Pool) else node.inputs[1].fixed_shape[1:3]
