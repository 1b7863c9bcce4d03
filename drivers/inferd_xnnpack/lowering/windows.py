"""The padding of convolutions and pools. XNNPACK fixes it when a node is defined, before any size is known."""

from collections.abc import Iterator

from inferd.graph import Node, SymbolicShapes, SymInt, ops, sizes

_SAME_PADDING = 0x4
#: Past the smallest sizes, most windows have one padding for all.
_TYPICAL_SIZE = 2**20


def padding_of(node: Node) -> tuple[ops.Padding, int]:
    """Gives XNNPACK's flags too. For a free size it holds only under `padding_conditions`."""
    window, kernel = _window_of(node)
    image = node.inputs[0].shape[1:3]
    if None in image and window.fit is ops.Fit.SAME and window.strides != (1, 1):
        return ops.NO_PADDING, _SAME_PADDING
    return window.resolve([_TYPICAL_SIZE if size is None else size for size in image], kernel), 0


def padding_conditions(node: Node, shapes: SymbolicShapes) -> Iterator[SymInt]:
    if not isinstance(node.op, ops.Conv | ops.Pool) or node.inputs[0].is_fixed:
        return
    padding, flags = padding_of(node)
    for fixed, true in zip(padding, shapes.padding(node.inputs[0], *_window_of(node)), strict=True):
        yield from () if flags else map(sizes.equal, fixed, true)


def sides(padding: ops.Padding) -> tuple[int, int, int, int]:
    """In XNNPACK's order."""
    (top, bottom), (left, right) = padding
    return top, right, bottom, left


def _window_of(node: Node) -> tuple[ops.Window, tuple[int, ...]]:
    op = node.op
    assert isinstance(op, ops.Convolution | ops.Pool)
    return op.window, op.kernel if isinstance(op, ops.Pool) else node.inputs[1].fixed_shape[1:3]
