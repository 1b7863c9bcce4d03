"""Whether requests may be joined along their first axis."""

import numpy as np

from inferd.graph import Array, OperandError
from inferd.runtime.executor import Executor
from inferd.runtime.trials import noise

#: Of an output's range. Kernels may sum in another order for another number of rows.
_TOLERANCE = 1e-3


def why_not_batched(executor: Executor, method: str) -> str | None:
    """A free first axis may be time, or the model may mix its rows. So two requests are tried, apart and joined."""
    signature, shapes = executor.description.methods[method], executor.warm_shapes.get(method)
    if executor.description.has_state:
        return "it has state"
    if not signature.inputs or any(port.shape[:1] != (None,) for port in signature.inputs):
        return "the first dimension of each input must be free"
    if shapes is None:
        return "it rejects invented input, so a batch cannot be tried"
    first, second = (noise(signature.inputs, [(1, *shape[1:]) for shape in shapes], seed) for seed in (1, 2))
    # With another range, to which a scale that is shared between rows would answer.
    second = [value * 4 if port.dtype.is_float else value for port, value in zip(signature.inputs, second, strict=True)]
    try:
        apart = [[*map(np.array, executor.try_out(method, inputs))] for inputs in (first, second)]
        joined = executor.try_out(method, [np.concatenate(pair) for pair in zip(first, second, strict=True)])
    except OperandError as error:
        return f"it rejects a batch of invented input: {error}"
    for port, together, *rows in zip(signature.outputs, joined, *apart, strict=True):
        if together.shape[:1] != (2,) or any(row.shape != (1, *together.shape[1:]) for row in rows):
            return f"its output '{port.name}' does not have one row for each row of input"
        if not _agree(together, np.concatenate(rows)):
            return f"a row of its output '{port.name}' depends on the other rows in the batch"
    return None


def _agree(got: Array, wanted: Array) -> bool:
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    span = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.allclose(got, wanted, rtol=0, atol=_TOLERANCE * span, equal_nan=True)
