"""Slices, transposes and concatenations as views of one buffer."""

import math
import random

import pytest

from inferd.graph import ElementType, ops
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.passes.pipeline import run_pass
from inferd.passes.split_parts import rejoin_split_parts
from inferd.registry import evaluate
from support.graphs import build, constant, integers, random_inputs, real, run
from support.models import assert_close
from support.opencl import agrees, kernels, opencl

ADD = ops.Binary(BinaryFunction.ADD)


def pointwise(builder, x, channels):
    return builder.add(ops.Conv(), x, constant(channels, 1, 1, x.shape[3], seed=channels))


def split_and_joined(half):
    """The block of a YOLO: two halves, a residual layer on the second, and all three joined."""

    def block(builder, x):
        y = pointwise(builder, x, 2 * half)
        first, second = (builder.slice(y, 3, start, start + half) for start in (0, half))
        third = builder.add(ADD, pointwise(builder, second, half), second)
        return pointwise(builder, builder.add(ops.Concat(3), first, second, third), 5)

    return run_pass(rejoin_split_parts, build(block, real(2, 3, 5, 3)), evaluate)


def test_a_split_and_a_concatenation_of_whole_slices_launch_nothing():
    graph = split_and_joined(8)
    assert kernels(graph) == ["convolve"] * 3
    agrees(graph)


def test_parts_that_share_a_slice_are_copied():
    graph = split_and_joined(3)
    assert "place" in kernels(graph)
    agrees(graph)


def test_pools_resizes_and_inner_concatenations_are_written_in_place():
    def block(builder, x):
        y = pointwise(builder, x, 4)
        pooled = builder.add(ops.MaxPool((3, 3), ops.Window(padding=((1, 1), (1, 1)))), y)
        larger = builder.add(ops.Resize(ops.Interpolation.LINEAR, ops.Sampling.HALF_PIXEL), pooled, integers(3, 5))
        inner = builder.add(ops.Concat(3), pooled, larger)
        return builder.add(ops.Concat(3), y, inner, pointwise(builder, inner, 3))

    graph = build(block, real(2, 3, 5, 3))
    assert kernels(graph) == ["convolve", "pool", "resize", "convolve"]
    agrees(graph)


def test_attention_reads_its_heads_from_one_tensor():
    def block(builder, x):
        heads = builder.transpose(builder.reshape(x, [5, 3, 2, 4]), (1, 2, 0, 3))
        return builder.add(ops.Attention(0.4), *(builder.slice(heads, 0, at, at + 1) for at in range(3)))

    graph = build(block, real(5, 24))
    assert kernels(graph) == ["multiply_matrices", "softmax", "multiply_matrices"]
    agrees(graph)


def random_step(builder, draw, tensors):
    x = draw.choice(tensors[-4:])
    axis = draw.randrange(x.rank)
    size = x.shape[axis]
    match draw.randrange(9):
        case 0:
            return builder.transpose(x, draw.sample(range(x.rank), x.rank))
        case 1:
            start = draw.choice([0, 4 % size, draw.randrange(size)])
            step = draw.choice([1, 1, 2, -1])
            stop = draw.choice([start + 4, size]) if step > 0 else -size - 1
            return builder.add(ops.Slice((axis,), (step,)), x, integers(start), integers(stop))
        case 2:
            count = math.prod(x.shape)
            width = draw.choice([x.shape[-1], *(each for each in (1, 2, 3, 4, 8) if count % each == 0)])
            return builder.reshape(x, draw.choice([[1, count // width, width], [count // width, 1, width]]))
        case 3 | 4:
            others = [
                y for y in tensors if y.shape[:axis] + y.shape[axis + 1 :] == x.shape[:axis] + x.shape[axis + 1 :]
            ]
            return builder.add(ops.Concat(axis), x, *draw.choices(others, k=draw.randint(1, 2)))
        case 5:
            cut = draw.choice([4 % size, size // 2])
            pieces = builder.slice(x, axis, 0, cut), builder.slice(x, axis, cut, size)
            return builder.add(ops.Concat(axis), *pieces[:: draw.choice([1, 1, -1])], x)
        case 6:
            shape = [3 if each == 1 else each for each in x.shape]
            return builder.broadcast(x, shape)
        case 7 if x.dtype.is_float:
            return builder.add(ops.FullyConnected(), x, constant(draw.choice([3, 4, 8]), x.shape[-1]))
        case 8 if x.dtype.is_float:
            return builder.add(ADD, builder.add(ops.Unary(UnaryFunction.ABS), x), x)
    return builder.add(ops.Gather(axis), x, integers(*draw.choices(range(-size, size), k=draw.randint(1, 2))))


def random_graph(seed, dtype):
    def steps(builder, x):
        draw = random.Random(seed)
        tensors = [x]
        for _ in range(8):
            if math.prod((y := random_step(builder, draw, tensors)).shape) < 2000 and y not in tensors:
                tensors.append(y)
        return tuple(dict.fromkeys([draw.choice(tensors[1:]), *tensors[-2:]]))

    return build(steps, real(2, 3, 8, dtype=dtype))


@pytest.mark.parametrize("dtype", [ElementType.FLOAT32, ElementType.INT32])
def test_any_chain_of_views(dtype):
    driver = opencl()
    for seed in range(150):
        graph = random_graph(seed, dtype)
        inputs = random_inputs(graph)
        assert_close(driver.prepare(graph).run(inputs), run(graph, inputs), 1e-5 if dtype.is_float else 0)
