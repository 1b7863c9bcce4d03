"""The table of kernels."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from inferd.graph import Array, ops

#: A kernel takes the operation, then an array for each operand. Kernels that only move data see stored elements;
#: the others see real values, with half precision widened to float32. None may write to its operands.
Kernel = Callable[..., Array | tuple[Array, ...]]
_Kernel = TypeVar("_Kernel", bound=Kernel)

KERNELS: dict[type[ops.Operation], Kernel] = {}

COMBINERS: dict[ops.Reduction, np.ufunc] = {
    ops.Reduction.SUM: np.add,
    ops.Reduction.PRODUCT: np.multiply,
    ops.Reduction.MAX: np.maximum,
    ops.Reduction.MIN: np.minimum,
}


def kernel(*kinds: type[ops.Operation]) -> Callable[[_Kernel], _Kernel]:
    def register(function: _Kernel) -> _Kernel:
        KERNELS.update(dict.fromkeys(kinds, function))
        return function

    return register
