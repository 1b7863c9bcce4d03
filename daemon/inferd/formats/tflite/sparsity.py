"""Sparse constants, which are made dense when they are read."""

import math

import numpy as np

from inferd.formats.flatbuffer import Table
from inferd.graph import Array
from inferd.graph.errors import ModelError

_INDEX_CODES = {1: "i", 2: "H", 3: "B"}


def stored_positions(sparsity: Table, shape: tuple[int, ...]) -> Array:
    """Returns, for each stored element, its row-major position in the dense tensor.

    Elements lie at the leaves of a tree with one level for each axis, then one for each axis within a block. A level
    is dense, or it lists the children that each of its parents has.
    """
    order = sparsity.integers(0)
    blocked = sparsity.integers(1)
    levels = sparsity.tables(2)
    rank = len(shape)
    _expect(sorted(order) == [*range(rank + len(blocked))] and len(levels) == len(order))
    _expect(len(set(blocked)) == len(blocked) and set(blocked) <= set(range(rank)))
    sizes = [*shape]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        block = levels[order.index(inner)].integer(1, "i")
        _expect(block > 0 and shape[axis] % block == 0)
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] = shape[axis] // block
        strides[axis] = strides[axis] * block
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if not level.integer(0, "b"):
            _expect(level.integer(1, "i") == sizes[axis])
            positions = np.add.outer(positions, np.arange(sizes[axis]) * strides[axis]).ravel()
            continue
        edges = _indices(level, 2)
        children = _indices(level, 4)
        counts = np.diff(edges)
        _expect(len(counts) == len(positions) and np.all(counts >= 0) and counts.sum() == len(children))
        _expect(np.all((children >= 0) & (children < sizes[axis])))
        positions = positions.repeat(counts) + children * strides[axis]
    return positions


def _indices(level: Table, slot: int) -> Array:
    kind, table = level.union(slot, "an index list of a sparse tensor")
    _expect(kind in _INDEX_CODES)
    return table.array(0, _INDEX_CODES[kind]).astype(np.int64)


def _expect(condition: object) -> None:
    if not condition:
        raise ModelError("corrupt file: the indices of a sparse tensor do not fit its shape")
