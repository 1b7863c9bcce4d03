"""Lets blocks that are never alive together share a buffer. Pure logic.

Whole buffers are shared, and no large one is cut up: a device limits the size of each.
"""

import bisect
from collections.abc import Iterable, Sequence

from inferd_opencl.runtime.lowered_graph import Block


def share_buffers(uses: Sequence[Iterable[Block]]) -> list[list[Block]]:
    """Takes the blocks of each launch, and returns those of each buffer, with its largest first."""
    lives: dict[Block, tuple[int, int]] = {}
    for position, blocks in enumerate(uses):
        for block in blocks:
            lives[block] = lives.get(block, (position,))[0], position
    buffers: list[tuple[list[Block], list[tuple[int, int]]]] = []
    for block in sorted(lives, key=lambda block: -block.size):
        life = lives[block]
        buffer = next((buffer for buffer in reversed(buffers) if _is_free(buffer[1], life)), None)
        if buffer is None:
            buffers.append(buffer := ([], []))
        buffer[0].append(block)
        bisect.insort(buffer[1], life)
    return [blocks for blocks, _ in buffers]


def _is_free(taken: list[tuple[int, int]], life: tuple[int, int]) -> bool:
    after = bisect.bisect(taken, life)
    return (after == 0 or taken[after - 1][1] < life[0]) and (after == len(taken) or life[1] < taken[after][0])
