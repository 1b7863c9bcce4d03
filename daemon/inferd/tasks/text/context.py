"""The tokens that a language model has read, and its cache of them."""

from collections.abc import Sequence

import numpy as np

from inferd.graph import Array
from inferd.graph.model import Signature
from inferd.modelfiles.task_specs import GenerationSpec, Role
from inferd.tasks.steps import Run, Steps

#: A prompt is read in runs of so many tokens. That bounds their memory, and how long other work waits.
_TOKENS_PER_RUN = 64


class Context:
    """It belongs to one task at a time. After a task that has failed, it must not be used again."""

    def __init__(self, spec: GenerationSpec, signature: Signature) -> None:
        self._spec = spec
        self._signature = signature
        self.tokens: list[int] = []
        self._state: dict[str, Array] = {}
        port = signature.inputs[spec.roles.index("input_ids")]
        stated = port.shape[-1] or (port.max_shape[-1] if port.max_shape else _TOKENS_PER_RUN)
        self._tokens_per_run = min(stated, _TOKENS_PER_RUN)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._state.values())

    def keep_start_of(self, prompt: Sequence[int]) -> None:
        """Forgets all but what the prompt starts with. Its last token is read again, since its logits are needed."""
        pairs = zip(self.tokens, prompt[:-1], strict=False)
        count = next((at for at, (own, other) in enumerate(pairs) if own != other), None)
        if count is None:
            count = min(len(self.tokens), len(prompt) - 1)
        if count == len(self.tokens):
            return
        if not (count and self._spec.can_rewind):
            self.tokens = []
            self._state = {}
            return
        del self.tokens[count:]
        # A cache of a fixed size needs no change, since its model reads only up to the position that it is given.
        for kept in self._signature.kept:
            name = kept.port.name
            self._state[name] = self._state[name][(*[slice(None)] * kept.start.index(0), slice(count))]

    def read(self, tokens: Sequence[int]) -> Steps[Array]:
        """Gives the logits of the token that follows these. They are valid until the next yield."""
        for start in range(0, len(tokens), self._tokens_per_run):
            part = tokens[start : start + self._tokens_per_run]
            ports = zip(self._spec.roles, self._signature.inputs, strict=True)
            inputs = [np.asarray(self._value(role, part), port.dtype.numpy) for role, port in ports]
            outputs = yield Run(self._spec.method, inputs, self._state)
            self.tokens += part
        logits = outputs[0]
        return np.asarray(logits.reshape(-1, logits.shape[-1])[-1])

    def _value(self, role: Role, tokens: Sequence[int]) -> Array:
        start = len(self.tokens)
        stop = start + len(tokens)
        match role:
            case "input_ids":
                return np.array([tokens])
            case "attention_mask":
                return np.ones((1, stop), np.int64)
            case "token_type_ids":
                return np.zeros((1, len(tokens)), np.int64)
            case "position_ids":
                return np.arange(start, stop)[None]
            case "cache_position":
                return np.arange(start, stop)
            case "start_position":
                return np.array([start])
