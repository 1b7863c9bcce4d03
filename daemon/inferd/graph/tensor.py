"""A value in a graph."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from inferd.graph.enums import ElementType
from inferd.graph.errors import OperandError
from inferd.graph.limits import MAX_ELEMENTS, MAX_RANK
from inferd.graph.quantization import Array, Encoding, Quantization
from inferd.graph.shapes import Dim, Shape, element_count, format_shape, min_element_count

#: Integer tensors up to this size are tracked element by element, since they may hold shapes.
MAX_TRACKED_ELEMENTS = 2 * MAX_RANK


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Tensor:
    """A value in a graph: an input, a constant or a node's result.

    It is immutable, and equal only to itself. Its data is row-major.
    """

    dtype: ElementType
    shape: Shape
    quantization: Quantization | None = None
    #: A constant has its stored elements here. Nothing may write to them.
    data: Array | None = None
    #: A small integer tensor that is not constant may have some elements that are known all the same. The rest are
    #: None.
    known: tuple[Dim, ...] | None = None
    #: This marks an input that persists between the requests of a sequence.
    is_state: bool = False
    #: This is the file's name for it, if any. Only messages use it: it need not be unique, and nothing may depend on
    #: it.
    name: str = ""

    @classmethod
    def constant(cls, data: ArrayLike, quantization: Quantization | None = None, name: str = "") -> "Tensor":
        array = np.asarray(data)
        return cls(ElementType.of(array.dtype), array.shape, quantization, array, name=name)

    def __repr__(self) -> str:
        return f"{self.encoding}{format_shape(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.dtype, self.quantization)

    @property
    def real_type(self) -> ElementType:
        """Returns the type of the values that operations see: float32 for a quantised tensor."""
        return ElementType.FLOAT32 if self.quantization else self.dtype

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_fixed(self) -> bool:
        return None not in self.shape

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        if not self.is_fixed:
            raise ValueError(f"{self} has a free dimension")
        return cast("tuple[int, ...]", self.shape)

    @property
    def value(self) -> Array:
        """Returns the stored elements of a tensor that must be constant."""
        if self.data is None:
            raise ValueError(f"{self} is not constant")
        return self.data

    def real_value(self) -> Array:
        return self.quantization.dequantize(self.value) if self.quantization else self.value

    def integers(self) -> tuple[Dim, ...] | None:
        """Returns the flattened elements of a small integer tensor, each None if unknown; None for other tensors."""
        count = element_count(self.shape)
        if not self.real_type.is_integer or count is None or count > MAX_TRACKED_ELEMENTS:
            return None
        if self.data is not None:
            return tuple(self.data.ravel().tolist())
        return self.known or (None,) * count

    def with_shape(self, shape: Shape, known: tuple[Dim, ...] | None = None) -> "Tensor":
        """Returns a new variable of the same encoding, which has no name."""
        return Tensor(self.dtype, shape, self.quantization, known=known)

    def check(self) -> None:
        """Raises `OperandError` unless the fields agree with each other and with the limits."""
        if self.rank > MAX_RANK:
            raise OperandError(f"rank {self.rank} is over the limit of {MAX_RANK}")
        if min_element_count([dim or 1 for dim in self.shape]) > MAX_ELEMENTS:
            raise OperandError(f"{self} is over the limit of {MAX_ELEMENTS} elements")
        if any(dim is not None and dim < 0 for dim in self.shape):
            raise OperandError(f"{self} has a negative size")
        if self.quantization:
            self.quantization.check(self.dtype, self.shape)
        if self.data is not None and (self.data.shape, self.data.dtype) != (self.shape, self.dtype.numpy):
            raise OperandError(f"{self} holds {self.data.dtype}{list(self.data.shape)}")


def to_bytes(array: Array) -> memoryview:
    """Returns the row-major bytes, with no copy if the array is row-major.

    Unlike `memoryview`, it takes `ml_dtypes`.
    """
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
