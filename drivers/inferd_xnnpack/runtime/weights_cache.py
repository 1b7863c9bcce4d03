"""Shares packed weights between a model's runtimes and between processes, so that none repacks or doubles them.

XNNPACK asks for packed weights by the addresses of filter and bias. That is not enough: the packed bytes also hold the
scales and zero points of the whole operation, so two layers with tied weights would get each other's. Every distinct
layer therefore gets a bias array of its own, even if all zeros, and the address of that array is its identity.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from inferd.driver import PackedWeights
from inferd.graph import Array, Encoding, Node, Tensor, ops
from inferd_xnnpack.runtime.library import allocate, library

_NOT_FOUND = 2**64 - 1


@dataclass
class CachedLayer:
    """One layer's identity in XNNPACK's weights cache. Only `WeightsCache` adds to its packed weights."""

    #: The key is the same in every process.
    key: str
    bias: Array
    #: These are the packed weights that the plan did not bring, by name.
    packed: dict[str, Array] = field(default_factory=dict)

    def name(self, key: Any) -> str:
        """The name includes XNNPACK's seed and kernel fingerprint, since it may pack one layer in several ways."""
        return f"{self.key}-{key.seed:x}-{key.fingerprint:x}"


class WeightsCache:
    """XNNPACK's `xnn_weights_cache_provider` for one model. Only the thread that prepares the model uses it.

    It owns nothing: weights live for as long as a stage holds their layer, or what `take_used` gave it.
    """

    def __init__(self, stored: PackedWeights) -> None:
        self._stored = stored
        self._by_key: WeakValueDictionary[Hashable, CachedLayer] = WeakValueDictionary()
        self._by_address: WeakValueDictionary[int, CachedLayer] = WeakValueDictionary()
        self._for_own_kernels: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self._reserved = allocate((0,), np.dtype(np.uint8))
        self._used: list[Array] = []
        ffi = library().ffi
        # An offset is simply an address. A callback that raises returns its `error`, which XNNPACK takes as a failure.
        functions: dict[str, tuple[Callable[..., object], int | None]] = {
            "look_up": (self._look_up, _NOT_FOUND),
            "reserve_space": (self._reserve, None),
            "look_up_or_insert": (self._insert, _NOT_FOUND),
            "is_finalized": (lambda _: True, None),
            "offset_to_addr": (lambda _, offset: ffi.cast("void*", offset), None),
        }
        fields = dict(ffi.typeof("weights_provider*").item.fields)
        self._callbacks = {name: ffi.callback(fields[name].type, *entry) for name, entry in functions.items()}
        self.provider: Any = ffi.new("weights_provider*", self._callbacks)

    def layer(self, node: Node, make_bias: Callable[[], Array]) -> CachedLayer:
        what = (node.op, node.inputs[0].encoding, node.output.encoding)
        weights = node.inputs[1:]
        key = (what, weights)
        layer = self._by_key.get(key)
        if layer is None:
            values = make_bias()
            layer = CachedLayer(self._stored.key("xnnpack", *what, *weights), allocate(values.shape, values.dtype))
            layer.bias[...] = values
            self._by_key[key] = self._by_address[layer.bias.ctypes.data] = layer
        return layer

    def packed(
        self, what: tuple[str | int | Tensor | Encoding | ops.Operation, ...], pack: Callable[[], Array]
    ) -> Array:
        """Returns weights for our own kernels, as bytes. `what` holds all that they depend on."""
        key = self._stored.key("own", *what)
        if (packed := self._stored.get(key)) is not None:
            return packed
        if (packed := self._for_own_kernels.get(key)) is None:
            packed = self._for_own_kernels[key] = pack().reshape(-1).view(np.uint8)
            self._stored.offer(key, packed)
        return packed

    def take_used(self) -> list[Array]:
        """The packed weights handed out since the last call, which the new runtime must keep alive."""
        used = self._used
        self._used = []
        self._reserved = self._reserved[:0].copy()
        return used

    def _layer_of(self, key: Any) -> CachedLayer | None:
        return self._by_address.get(int(library().ffi.cast("uintptr_t", key.bias)))

    def _hand_out(self, packed: Array) -> int:
        self._used.append(packed)
        return packed.ctypes.data

    def _packed(self, layer: CachedLayer, key: Any) -> Array | None:
        stored = self._stored.get(layer.name(key))
        return layer.packed.get(layer.name(key)) if stored is None else stored

    def _look_up(self, _: Any, key: Any) -> int:
        layer = self._layer_of(key)
        packed = self._packed(layer, key) if layer else None
        return _NOT_FOUND if packed is None else self._hand_out(packed)

    def _reserve(self, _: Any, size: int) -> Any:
        try:
            self._reserved = allocate((size,), np.dtype(np.uint8))
        except MemoryError:  # XNNPACK then reports it
            return library().pointer(None)
        return library().pointer(self._reserved)

    def _insert(self, _: Any, key: Any, pointer: Any, size: int) -> int:
        if (layer := self._layer_of(key)) is None:
            return self._hand_out(self._reserved)
        # A transposed convolution packs without looking first, so its layer may have these bytes already.
        if (packed := self._packed(layer, key)) is None:
            packed = layer.packed[layer.name(key)] = self._reserved
            self._stored.offer(layer.name(key), packed)
        return self._hand_out(packed)
