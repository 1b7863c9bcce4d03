"""Operators that make, copy and rearrange tensors. The graph is logical, so memory formats mean nothing to it."""

from inferd.formats.pte.aten.table import Call, Int, Number, as_tensor, operator, size, sizes
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction
from inferd.graph.shapes import positive_axis, require


@operator("alias_copy.out", "detach_copy.out", "lift_fresh_copy.out")
def alias(call: Call, x: Tensor) -> Tensor:
    return x


@operator("clone.out")
def clone(call: Call, x: Tensor, memory_format: int | None) -> Tensor:
    return x


@operator("_to_copy.out", "dim_order_ops::_to_dim_order_copy.out", "dim_order_ops::_clone_dim_order.out")
def to_copy(call: Call, x: Tensor, non_blocking: bool, order: list[int] | int | None) -> Tensor:
    return call.cast(x)


@operator("copy.out", "copy_")
def copy(call: Call, target: Tensor | None, source: Tensor, non_blocking: bool) -> Tensor:
    if target:
        return call.builder.broadcast(source, call.builder.sizes(target))
    return source if call.outputs[0].is_dynamic else call.builder.broadcast(source, call.outputs[0].sizes)


@operator("scalar_tensor.out")
def scalar_tensor(call: Call, value: Number) -> Tensor:
    return call.cast(value)


@operator("full.out")
def full(call: Call, shape: list[Int], value: Number) -> Tensor:
    return call.builder.broadcast(call.cast(value), sizes(shape))


@operator("full_like.out")
def full_like(call: Call, x: Tensor, value: Number, memory_format: int | None) -> Tensor:
    return call.builder.broadcast(call.cast(value), call.builder.sizes(x))


@operator("empty.out", "dim_order_ops::_empty_dim_order.out")
def empty(call: Call, shape: list[Int], order: list[int] | int | None) -> Tensor:
    return full(call, shape, 0)


@operator("arange.start_out")
def arange(call: Call, start: Number, stop: Number, step: Number) -> Tensor:
    is_real = any(as_tensor(bound).dtype.is_float for bound in (start, stop, step))
    dtype = ElementType.FLOAT64 if is_real else ElementType.INT64
    return call.builder.add(ops.Range(), *(call.cast(bound, dtype) for bound in (start, stop, step)))


@operator("view_copy.out")
def view(call: Call, x: Tensor, shape: list[Int]) -> Tensor:
    return call.builder.reshape(x, sizes(shape))


@operator("unsqueeze_copy.out")
def unsqueeze(call: Call, x: Tensor, dim: int) -> Tensor:
    return call.builder.unsqueeze(x, [dim])


@operator("squeeze_copy.dim_out", "squeeze_copy.dims_out")
def squeeze(call: Call, x: Tensor, dims: list[int] | int) -> Tensor:
    """An axis that is not of size 1 stays; the result's rank shows whether the free ones go."""
    axes = [positive_axis(dim, x.rank) for dim in ([dims] if isinstance(dims, int) else dims)] if x.rank else []
    ones, free = ([axis for axis in axes if x.shape[axis] == dim] for dim in (1, None))
    require(call.outputs, "it has no out tensor")
    return call.builder.squeeze(x, ones if len(call.outputs[0].sizes) == x.rank - len(ones) else ones + free)


@operator("permute_copy.out")
def permute(call: Call, x: Tensor, dims: list[int]) -> Tensor:
    return call.builder.transpose(x, [positive_axis(dim, x.rank) for dim in dims])


@operator("expand_copy.out")
def expand(call: Call, x: Tensor, shape: list[Int], implicit: bool) -> Tensor:
    return call.builder.broadcast(x, [1 if wanted == -1 else size(wanted) for wanted in shape])


@operator("repeat.out")
def repeat(call: Call, x: Tensor, repeats: list[Int]) -> Tensor:
    builder = call.builder
    require(len(repeats) >= x.rank, "there are fewer repeats than axes")
    padded: list[Size] = [1] * (len(repeats) - x.rank)
    pairs = list(zip(sizes(repeats), padded + builder.sizes(x), strict=True))
    spaced = builder.reshape(x, [part for _, own in pairs for part in (1, own)])
    tiled = builder.broadcast(spaced, [part for pair in pairs for part in pair])
    return builder.reshape(tiled, [builder.product(pair) for pair in pairs])


@operator("cat.out")
def concatenate(call: Call, parts: list[Tensor], dim: int) -> Tensor:
    require(parts, "it has nothing to join")
    # PyTorch lets a tensor of shape [0] join one of any rank.
    parts = [part for part in parts if part.shape != (0,)] or parts
    return call.builder.add(ops.Concat(positive_axis(dim, parts[0].rank)), *map(call.cast, parts))


@operator("slice_copy.Tensor_out")
def take_slice(call: Call, x: Tensor, dim: int, start: Int | None, stop: Int | None, step: int) -> Tensor:
    require(step > 0, "the step must be positive")
    return call.builder.slice(x, dim, size(start or 0), TO_THE_END if stop is None else size(stop), step)


@operator("split_with_sizes_copy.out")
def split(call: Call, x: Tensor, lengths: list[Int], dim: int) -> list[Tensor]:
    parts: list[Tensor] = []
    start: Size = 0
    for length in sizes(lengths):
        stop = call.builder.compute_size(BinaryFunction.ADD, start, length)
        parts.append(call.builder.slice(x, dim, start, stop))
        start = stop
    return parts


@operator("constant_pad_nd.out")
def pad(call: Call, x: Tensor, amounts: list[Int], value: float) -> Tensor:
    """Amounts come in pairs, from the last axis backwards."""
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.rank, "the padding does not fit the rank")
    if any(isinstance(amount, int) and amount < 0 for amount in amounts):
        raise UnsupportedError("negative padding")
    every = sizes([*amounts, *[0] * (2 * x.rank - len(amounts))])
    return call.builder.add(ops.Pad(value), x, call.builder.pack(every[-2::-2] + every[::-2]))
