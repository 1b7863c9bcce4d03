"""Resizing of images, and Fourier transforms."""

import numpy as np

from inferd.graph import Node, Tensor, ops, sizes
from inferd_xnnpack.kernels.table import are_floats, kernel
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.stage import Stage

#: The Fourier kernel has one row in each SIMD lane, so longer rows would leave the cache.
_MAX_LENGTH = 2**14
#: These are the radices of that kernel. Each costs as much for every element as its size.
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)


def _can_resize(op: ops.Resize, node: Node) -> bool:
    x = node.inputs[0]
    y = node.output
    return are_floats(x, y) if op.interpolation is ops.Interpolation.LINEAR else x.encoding == y.encoding


@kernel(ops.Resize, takes=_can_resize, is_exact=False)
def resize(op: ops.Resize, builder: ProgramBuilder, node: Node) -> None:
    source = builder.with_even_pixels(node.inputs[0])
    output = builder.placed_result(node.output)
    y, x = (
        {"size": source.shape[axis], "output_size": output.shape[axis], "scale": scale}
        for axis, scale in enumerate(op.scales or (0, 0), 1)
    )
    stage = Stage("resampling", [node], has_resize=True).fill(
        input=source,
        output=output,
        images=source.shape[0],
        channels=source.shape[3],
        element_bytes=source.buffer.element_bytes,
        input_stride=source.pixel_stride,
        output_stride=output.pixel_stride,
        y=y,
        x=x,
        sampling=getattr(native(), f"SAMPLING_{op.sampling.name}"),
        is_linear=op.interpolation is ops.Interpolation.LINEAR,
    )
    builder.add(stage)


def _has_small_factors(op: ops.Fourier, node: Node) -> bool:
    length = node.output.shape[-2]
    if not (length and length <= _MAX_LENGTH and are_floats(*node.tensors)):
        return False
    for prime in _PRIMES:
        while length % prime == 0:
            length //= prime
    return length == 1


@kernel(ops.Fourier, takes=_has_small_factors)
def fourier(op: ops.Fourier, builder: ProgramBuilder, node: Node) -> None:
    add_fourier(builder, [node], node, node.inputs[0])


def add_fourier(builder: ProgramBuilder, nodes: list[Node], transform: Node, x: Tensor) -> None:
    """`x` is the transform's input, or else its real parts. The last node gives the first so many frequencies."""
    assert isinstance(transform.op, ops.Fourier)
    *outer, length, _ = builder.shapes.shape(transform.output)
    assert isinstance(length, int)
    source = builder.dense(x)
    output = builder.result(nodes[-1].output)
    stage = Stage("fourier", nodes, has_resize=True).fill(
        input=source,
        output=output,
        roots=np.exp(-2j * np.pi * np.arange(length) / length).astype(np.complex64),
        rows=sizes.product(outer),
        length=length,
        output_length=output.shape[-2],
        is_real=x is not transform.inputs[0],
        is_inverse=transform.op.inverse,
    )
    builder.add(stage)
