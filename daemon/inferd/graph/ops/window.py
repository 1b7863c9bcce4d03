"""How a kernel slides over the height and width of an NHWC tensor."""

import enum
from collections.abc import Sequence

import msgspec

from inferd.graph.shapes import Dim, require
from inferd.graph.sizes import SymInt, at_least, less, maximum, select

Pair = tuple[int, int]
#: Padding is ((top, bottom), (left, right)).
Padding = tuple[Pair, Pair]
NO_PADDING: Padding = ((0, 0), (0, 0))


class Fit(enum.StrEnum):
    """What happens when the last window does not end where the padded input does."""

    FLOOR = "floor"  # it is dropped
    CEIL = "ceil"  # it is kept, unless it would start past the input's end
    SAME = "same"  # padding is chosen for ceil(size / stride) outputs, and an odd pixel goes last
    SAME_LOWER = "same_lower"  # likewise, and an odd pixel goes first


class Window(msgspec.Struct, frozen=True, omit_defaults=True):
    """The strides, dilations and padding with which a convolution or a pool moves its kernel."""

    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    padding: Padding = NO_PADDING
    fit: Fit = Fit.FLOOR
    #: This lets the kernel be wider than the padded input. If it overhangs by less than a stride, there is one
    #: window. If by less than two strides, there is none, and the output is empty.
    may_overhang: bool = False

    def check(self, kernel: Sequence[int]) -> None:
        require(min(*self.strides, *self.dilations, *kernel) > 0, "strides, dilations and kernel must be positive")
        require(min(*self.padding[0], *self.padding[1]) >= 0, "padding must not be negative")
        require(self.fit in (Fit.FLOOR, Fit.CEIL) or self.padding == NO_PADDING, "SAME chooses the padding itself")

    def extent(self, axis: int, kernel: int) -> int:
        """Returns how many pixels the dilated kernel spans along the height (0) or the width (1)."""
        return (kernel - 1) * self.dilations[axis] + 1

    def resolve(self, sizes: Sequence[int], kernel: Sequence[int]) -> Padding:
        """Returns the padding that gives the same windows under `Fit.FLOOR`."""
        return self._pads(0, sizes[0], kernel[0]), self._pads(1, sizes[1], kernel[1])

    def output_sizes(self, sizes: Sequence[Dim], kernel: Sequence[int]) -> tuple[Dim, Dim]:
        self.check(kernel)
        return self._output_size(0, sizes[0], kernel[0]), self._output_size(1, sizes[1], kernel[1])

    def _output_size(self, axis: int, size: Dim, kernel: int) -> Dim:
        if size is None:
            return None
        slack = size + sum(self._pads(axis, size, kernel)) - self.extent(axis, kernel)
        if self.may_overhang and size > 0 and -2 * self.strides[axis] < slack < 0:
            return 0
        fits = slack >= 0 and (size > 0 or self.fit is Fit.FLOOR)  # explicit padding may be all that there is
        require(fits, f"a size of {size} is too small for a window of {self.extent(axis, kernel)}")
        return slack // self.strides[axis] + 1

    def _pads(self, axis: int, size: int, kernel: int) -> Pair:
        before, after = axis_padding(self, axis, int(size), int(kernel))
        assert isinstance(before, int)
        assert isinstance(after, int)
        return before, after


def axis_padding(window: Window, axis: int, size: SymInt, kernel: int) -> tuple[SymInt, SymInt]:
    """Returns the padding before and after one axis that gives the same windows under `Fit.FLOOR`.

    The size may be symbolic. If it is a number, so are the results.
    """
    before, after = window.padding[axis]
    stride = window.strides[axis]
    extent = window.extent(axis, kernel)
    if window.fit is Fit.FLOOR:
        if not window.may_overhang:
            return before, after
        overhang = extent - (before + size + after)
        return before, after + select(less(0, overhang) * less(overhang, stride), overhang, 0)
    if window.fit is Fit.CEIL:
        last_start = -(-(size + before + after - extent) // stride) * stride
        last_start -= stride * at_least(last_start, size + before)
        return before, select(at_least(last_start, 0), maximum(last_start + extent - size - before, 0), after)
    total = maximum((size - 1) // stride * stride + extent - size, 0)
    return (total // 2, total - total // 2) if window.fit is Fit.SAME else (total - total // 2, total // 2)
