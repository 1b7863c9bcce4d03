"""Shares packed weights between a model's runtimes, so that a new input shape neither repacks nor doubles them.

XNNPACK asks for packed weights by the addresses of filter and bias. That is not enough: the packed bytes also hold the
scales and zero points of the whole operation, so two layers with tied weights would get each other's. Every distinct
layer therefore gets a bias array of its own, even if all zeros, and the address of that array is its identity.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from inferd.graph import Array
from inferd_xnnpack.library import allocate, library

_NOT_FOUND = 2**64 - 1


@dataclass
class Layer:
    bias: Array
    #: By XNNPACK's seed and kernel fingerprint, since it may pack one layer in several ways.
    packed: dict[tuple[int, int], Array] = field(default_factory=dict)


class WeightsCache:
    """Holds nothing itself: weights live for as long as a runtime holds their layer, or what `take_used` gave it."""

    def __init__(self) -> None:
        self._by_key: WeakValueDictionary[Hashable, Layer] = WeakValueDictionary()
        self._by_address: WeakValueDictionary[int, Layer] = WeakValueDictionary()
        self._reserved = allocate((0,), np.dtype(np.uint8))
        self._used: list[Array] = []
        ffi = library().ffi
        # An offset is simply an address. A callback that raises returns its `error`, which XNNPACK takes as a failure.
        self._callbacks = {
            "look_up": ffi.callback("size_t(void*, weights_key*)", self._look_up, error=_NOT_FOUND),
            "reserve_space": ffi.callback("void*(void*, size_t)", self._reserve),
            "look_up_or_insert": ffi.callback(
                "size_t(void*, weights_key*, void*, size_t)", self._insert, error=_NOT_FOUND
            ),
            "is_finalized": ffi.callback("bool(void*)", lambda _: True),
            "offset_to_addr": ffi.callback("void*(void*, size_t)", lambda _, offset: ffi.cast("void*", offset)),
        }
        self.provider: Any = ffi.new("weights_provider*", self._callbacks)

    def layer(self, key: Hashable, make_bias: Callable[[], Array]) -> Layer:
        """`key` must hold all that the packed bytes depend on."""
        if (layer := self._by_key.get(key)) is None:
            values = make_bias()
            layer = Layer(allocate(values.shape, values.dtype))
            layer.bias[...] = values
            self._by_key[key] = self._by_address[layer.bias.ctypes.data] = layer
        return layer

    def take_used(self) -> list[Array]:
        """The packed weights handed out since the last call, which the new runtime must keep alive."""
        used, self._used, self._reserved = self._used, [], self._reserved[:0].copy()
        return used

    def _layer_of(self, key: Any) -> Layer | None:
        return self._by_address.get(int(library().ffi.cast("uintptr_t", key.bias)))

    def _hand_out(self, packed: Array) -> int:
        self._used.append(packed)
        return packed.ctypes.data

    def _look_up(self, _: Any, key: Any) -> int:
        layer = self._layer_of(key)
        packed = layer.packed.get((key.seed, key.fingerprint)) if layer else None
        return _NOT_FOUND if packed is None else self._hand_out(packed)

    def _reserve(self, _: Any, size: int) -> Any:
        self._reserved = allocate((size,), np.dtype(np.uint8))
        return library().pointer(self._reserved)

    def _insert(self, _: Any, key: Any, pointer: Any, size: int) -> int:
        # A transposed convolution packs without looking first, so its layer may have these bytes already.
        layer = self._layer_of(key)
        packed = layer.packed.setdefault((key.seed, key.fingerprint), self._reserved) if layer else self._reserved
        return self._hand_out(packed)
