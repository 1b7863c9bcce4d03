"""The state that a run reads: a sequence's own, or else what a sequence starts from."""

from collections.abc import Mapping, Sequence

import numpy as np

from inferd.graph import Array, OperandError, Tensor
from inferd.graph.model import Port, Signature


def state_before(
    signature: Signature, inputs: Sequence[Array], state: Mapping[str, Array], initial: Mapping[str, Array]
) -> list[Array]:
    """Gives the state in the signature's order. `initial` has the values that the model's file gives its variables.

    Raises `OperandError` if the state of a kept input does not fit it. An output's shape may depend on a request.
    """
    values = {**initial, **state}
    for kept in signature.kept:
        port = kept.port
        if port.name not in state:
            values[port.name] = np.full(kept.first_shape([x.shape for x in inputs]), port.zero_point, port.dtype.numpy)
        check_state(port, values[port.name])
    return [values[name] for name in signature.state]


def variables_of(signature: Signature, inputs: Sequence[Tensor]) -> list[Port]:
    """The state that the model's file declares. `inputs` are those of the method's graph."""
    count = len(signature.state) - len(signature.kept)
    return [*map(Port.of, signature.state[:count], inputs[len(signature.inputs) :])]


def check_state(port: Port, value: Array) -> None:
    try:
        port.check(value)
    except OperandError as error:
        raise OperandError(f"the sequence's state does not fit the model: {error}") from None
