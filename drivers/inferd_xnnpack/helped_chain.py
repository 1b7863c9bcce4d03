"""A depthwise convolution and its neighbours as one stage, which passes single lines between them."""

from collections.abc import Mapping
from typing import Any

from inferd.graph import Tensor
from inferd_xnnpack.fusion import Chain
from inferd_xnnpack.helped_layer import HelpedLayer
from inferd_xnnpack.library import library
from inferd_xnnpack.methods import Method
from inferd_xnnpack.stage import Resources, Stage


class HelpedChain(Stage):
    method = "by-lines"

    def __init__(self, chain: Chain, resources: Resources) -> None:
        super().__init__()
        self.nodes, self.tensors = chain.graph.nodes, chain.graph.inputs + chain.graph.outputs
        before, after = (
            layer and HelpedLayer(layer, Method.IM2COL, resources, by_lines=True)
            for layer in (chain.before, chain.after)
        )
        middle = HelpedLayer(chain.depthwise, Method.DEPTHWISE, resources)
        self.function, self.context = middle.function, middle.context
        self.context.before, self.context.after = (x.context if x else library().ffi.NULL for x in (before, after))
        self._parts = [part for part in (before, middle, after) if part]
        self._unstored = [layer.output for layer in chain.layers[:-1]]
        self.scratch_bytes = sum(part.scratch_bytes for part in self._parts)

    def bind(self, pointers: Mapping[Tensor | Stage, Any]) -> None:
        own: dict[Tensor | Stage, Any] = {x: pointers[x] for x in self.tensors}
        own.update((x, library().ffi.NULL) for x in self._unstored)
        scratch = pointers[self]
        for part in self._parts:
            part.bind(own | {part: scratch})
            scratch += part.scratch_bytes
