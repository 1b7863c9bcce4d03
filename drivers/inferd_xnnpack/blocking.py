"""Cuts a dense layer's rows into blocks that stay in a core's cache. Pure logic."""

from typing import NamedTuple

#: Of a block's left matrices and sums together.
_OWN_BYTES, _SHARED_BYTES = 96 * 2**10, 4 * 2**20
#: Less, since the lines around it need the cache too.
_LINE_BLOCK_BYTES = _OWN_BYTES // 2
#: Each block reads all the weights. Past this size those come from afar, and a block needs enough rows to pay for that.
_NEAR_WEIGHT_BYTES = 256 * 2**10
_ROWS_FOR_FAR_WEIGHTS = 48
#: Two tiles of the matrix product.
_ROW_MULTIPLE = 12
_BLOCKS_PER_THREAD = 2


class Blocking(NamedTuple):
    rows: int
    is_shared: bool


def choose_blocking(rows: int, row_bytes: int, weight_bytes: int, threads: int) -> Blocking:
    fewest = _ROWS_FOR_FAR_WEIGHTS if weight_bytes > _NEAR_WEIGHT_BYTES else _ROW_MULTIPLE
    wanted = _BLOCKS_PER_THREAD * threads
    if rows < fewest * wanted:
        return Blocking(_even(rows, max(fewest, _SHARED_BYTES // row_bytes), 1), True)
    return Blocking(_even(rows, max(fewest, min(_OWN_BYTES // row_bytes, rows // wanted)), threads), False)


def blocking_of_line(pixels: int, row_bytes: int) -> Blocking:
    return Blocking(_even(pixels, max(_ROW_MULTIPLE, _LINE_BLOCK_BYTES // row_bytes), 1), False)


def _even(rows: int, about: int, threads: int) -> int:
    """So that all threads get as many blocks, and the last block is not a small one."""
    blocks = max(1, round(rows / about / threads)) * threads
    return min(rows, -(-rows // (blocks * _ROW_MULTIPLE)) * _ROW_MULTIPLE)
