"""The state that a run reads: a sequence's own, or else what a sequence starts from."""

from collections.abc import Mapping, Sequence

import numpy as np

from inferd.graph import Array, OperandError
from inferd.graph.model import Signature


def state_before(
    signature: Signature, inputs: Sequence[Array], state: Mapping[str, Array], initial: Mapping[str, Array]
) -> list[Array]:
    """In the signature's order. `initial` has the values that the model's file gives its own variables.

    Raises `OperandError` if the state of a kept input does not fit it. An output's shape may depend on a request.
    """
    values = {**initial, **state}
    for kept in signature.kept:
        port = kept.port
        if port.name not in state:
            values[port.name] = np.full(kept.first_shape([x.shape for x in inputs]), port.zero_point, port.dtype.numpy)
        try:
            port.check(values[port.name])
        except OperandError as error:
            raise OperandError(f"the sequence's state does not fit the model: {error}") from None
    return [values[name] for name in signature.state]
