"""Whether requests may be joined along their first axis."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from inferd.graph import Array, OperandError
from inferd.graph.model import Port
from inferd.runtime.executor import Executor
from inferd.runtime.trials import noise, trial_shapes

#: Of an output's range. Kernels may sum in another order for another number of rows.
_TOLERANCE = 1e-3
_ROWS = 3


def why_not_batched(executor: Executor, method: str) -> str | None:
    """A free first axis may be time, or the model may mix its rows. So some requests are tried, apart and joined."""
    signature = executor.description.methods[method]
    if executor.description.has_state:
        return "it has state"
    if not signature.inputs or any(port.shape[:1] != (None,) for port in signature.inputs):
        return "the first dimension of each input must be free"
    least, *larger = trial_shapes(signature.inputs)
    for shapes in (*larger, least):  # a size of 1 hides much: a softmax over it is always 1
        requests = [noise(signature.inputs, [(1, *shape[1:]) for shape in shapes], seed) for seed in range(_ROWS)]
        with suppress(OperandError, MemoryError):
            apart = [[*map(np.array, executor.try_out(method, inputs))] for inputs in requests]
            count = min([_ROWS, *(port.max_shape[0] for port in signature.inputs if port.max_shape)])
            joined = executor.try_out(method, [np.concatenate(parts) for parts in zip(*requests[:count], strict=True)])
            return _difference(signature.outputs, joined, apart[:count])
    return "it rejects invented input, so a batch cannot be tried"


def _difference(ports: Sequence[Port], joined: Sequence[Array], apart: Sequence[Sequence[Array]]) -> str | None:
    is_telling = False
    for port, together, *rows in zip(ports, joined, *apart, strict=True):
        if together.shape[:1] != (len(rows),) or any(row.shape != (1, *together.shape[1:]) for row in rows):
            return f"its output '{port.name}' does not have one row for each row of input"
        if not _agree(together, np.concatenate(rows)):
            return f"a row of its output '{port.name}' depends on the other rows in the batch"
        is_telling |= not all(_agree(row, rows[0]) for row in rows)
    return None if is_telling else "it gives one answer to all invented input, so a trial of a batch shows nothing"


def _agree(got: Array, wanted: Array) -> bool:
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    span = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.allclose(got, wanted, rtol=0, atol=_TOLERANCE * span, equal_nan=True)
