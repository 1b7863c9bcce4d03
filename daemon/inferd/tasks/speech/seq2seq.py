"""Runs a model that has an encoder and a decoder."""

from collections.abc import Mapping, Sequence

import numpy as np

from inferd.graph import Array
from inferd.graph.model import Signature
from inferd.modelfiles.task_specs import DECODE, ENCODER_OUTPUT, PAST, PREFILL, PRESENT
from inferd.tasks.steps import Run, Steps

Methods = Mapping[str, Signature]


class Decoding:
    """The decoder's caches for one window of sound, after some tokens."""

    def __init__(self, methods: Methods, arrays: dict[str, Array], length: int, logits: Array) -> None:
        """`arrays` has the encoder's output and all caches, under the names of the decoder's inputs."""
        self._methods = methods
        self._arrays = arrays
        self._state = {name: arrays[name] for name in methods[DECODE].state}
        self.length = length
        #: This has a row for each of the last tokens that were read, with the logits of the one that follows it.
        self.logits = logits.reshape(-1, logits.shape[-1]).astype(np.float32)

    @classmethod
    def begin(cls, methods: Methods, encoded: Array, tokens: Sequence[int]) -> "Steps[Decoding]":
        arrays = {ENCODER_OUTPUT: encoded}
        signature = methods[PREFILL]
        logits, *caches = yield Run(PREFILL, _inputs(signature, arrays, tokens, 0), keeps_outputs=True)
        for port, cache in zip(signature.outputs[1:], caches, strict=True):
            arrays[PAST + port.name.removeprefix(PRESENT)] = cache
        return cls(methods, arrays, len(tokens), logits)

    def fork(self) -> "Decoding":
        """Gives a decoding that goes on by itself from here. This one must have read nothing since `begin`."""
        return Decoding(self._methods, self._arrays, self.length, self.logits)

    def read(self, token: int) -> Steps[None]:
        inputs = _inputs(self._methods[DECODE], self._arrays, [token], self.length)
        outputs = yield Run(DECODE, inputs, self._state)
        self.length += 1
        self.logits = outputs[0].reshape(1, -1).astype(np.float32)


def encode(methods: Methods, sound: Array) -> Steps[Array]:
    """`sound` has a batch of one. A further input of the encoder is its attention mask."""
    first, *masks = methods["forward"].inputs
    inputs = [sound.astype(first.dtype.numpy), *(np.ones((1, sound.shape[-1]), port.dtype.numpy) for port in masks)]
    outputs = yield Run("forward", inputs, keeps_outputs=True)
    return outputs[0]


def _inputs(signature: Signature, arrays: Mapping[str, Array], tokens: Sequence[int], start: int) -> list[Array]:
    values = {**arrays, "input_ids": [tokens], "cache_position": range(start, start + len(tokens))}
    return [np.asarray(values[port.name], port.dtype.numpy) for port in signature.inputs]
