"""A part of a program that is one call in C."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferd.graph import ElementType, Node, SymInt, sizes
from inferd_xnnpack.runtime.library import library, readable
from inferd_xnnpack.runtime.native import native_for
from inferd_xnnpack.runtime.views import View

#: These are values for the fields of a C struct, by name.
Fields = dict[str, object]


class Stage:
    """A kernel and the struct that it takes, which are named alike in `interface.h` unless `struct` says otherwise.

    The kernel's Python fills the struct in before the program is linked. A field may be given an expression, or a view
    for a pointer. The program then sets that field for each request.
    """

    def __init__(
        self,
        kernel: str,
        nodes: Sequence[Node] = (),
        *,
        struct: str = "",
        has_resize: bool = False,
        algorithm: str = "",
        real_type: ElementType = ElementType.FLOAT32,
    ) -> None:
        kernels = native_for(real_type)
        self.kernel = kernel
        #: The stage computes these nodes, or a part of them.
        self.nodes = tuple(nodes)
        #: Profiles show this if there is more than one way to compute the nodes.
        self.algorithm = algorithm
        #: This is the message if the kernel rejects a run. The kernel reports its `{value}` and `{size}`.
        self.rejection = ""
        #: That rejection is blamed on this node.
        self.rejecting_node: Node | None = self.nodes[-1] if nodes else None
        self.run = getattr(kernels, f"run_{kernel}")
        self.resize = getattr(kernels, f"resize_{kernel}") if has_resize else library().ffi.NULL
        self.context = library().ffi.new(f"{struct or kernel}*")
        #: The struct's fields point into these.
        self.retained: list[object] = []
        #: The field at each of these addresses gets the value of its expression.
        self.sizes: list[tuple[int, SymInt]] = []
        #: The field at each of these addresses gets a pointer to its view.
        self.pointers: list[tuple[int, View]] = []

    def fill(self, **fields: object) -> "Stage":
        self._set_all(self.context, fields)
        return self

    def array(self, element: str, values: Sequence[object]) -> Any:
        """A C array that lives as long as the stage."""
        array = library().ffi.new(f"{element}[]", len(values))
        self.retained.append(array)
        self._set_all(array, values)
        return array

    def struct(self, name: str, fields: Mapping[str, object]) -> Any:
        """A pointer to a C struct that lives as long as the stage."""
        pointer = library().ffi.new(f"{name}*")
        self.retained.append(pointer)
        self._set_all(pointer, fields)
        return pointer

    def _set_all(self, parent: Any, values: Mapping[str, object] | Sequence[object]) -> None:
        entries = values.items() if isinstance(values, Mapping) else enumerate(values)
        for key, value in entries:
            self._set(parent, key, value)

    def _set(self, parent: Any, key: Any, value: object) -> None:
        is_field = isinstance(key, str)
        if isinstance(value, View):
            self.pointers.append((_address(parent, key), value))
        elif isinstance(value, sizes.Expression):
            self.sizes.append((_address(parent, key), value))
        elif isinstance(value, dict | tuple | list):
            self._set_all(getattr(parent, key) if is_field else parent[key], value)
        elif isinstance(value, np.ndarray):
            padded = readable(value)
            self.retained.append(padded)
            self._set(parent, key, library().pointer(padded))
        elif not is_field:
            parent[key] = value
        elif value is not None:
            setattr(parent, key, value)


def extents(shape: Sequence[SymInt]) -> Fields:
    return {"rank": len(shape), "sizes": tuple(shape)}


def strided(view: View) -> Fields:
    return {"data": view, "strides": view.strides}


def _address(parent: Any, key: str | int) -> int:
    ffi = library().ffi
    return int(ffi.cast("uintptr_t", ffi.addressof(parent, key)))
