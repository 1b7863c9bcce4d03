"""A part of a program that is one call in C."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferd.graph import Node, SymInt, sizes
from inferd_xnnpack.runtime.library import library, readable
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.views import View

#: Values for the fields of a C struct, by name.
Fields = dict[str, object]


class Stage:
    """A kernel and the struct that it takes, which are named alike in `interface.h` unless `struct` says otherwise.

    A field may be given an expression, or a view for a pointer. The program then sets it for each request.
    """

    def __init__(
        self, kernel: str, nodes: Sequence[Node] = (), *, struct: str = "", has_resize: bool = False, method: str = ""
    ) -> None:
        self.kernel = kernel
        #: What it computes, or helps to.
        self.nodes = tuple(nodes)
        #: For people, if there is more than one way to compute the nodes.
        self.method = method
        #: What it says when it rejects a run. `value` and `size` are what the kernel reports.
        self.rejection = ""
        self.run = getattr(native(), f"run_{kernel}")
        self.resize = getattr(native(), f"resize_{kernel}") if has_resize else library().ffi.NULL
        self.context = library().ffi.new(f"{struct or kernel}*")
        #: What its fields point into.
        self.retained: list[object] = []
        #: Each with the address of its field.
        self.sizes: list[tuple[int, SymInt]] = []
        self.pointers: list[tuple[int, View]] = []

    def fill(self, **fields: object) -> "Stage":
        self._set_all(self.context, fields)
        return self

    def array(self, element: str, values: Sequence[object]) -> Any:
        """A C array that lives as long as the stage."""
        self.retained.append(array := library().ffi.new(f"{element}[]", len(values)))
        self._set_all(array, values)
        return array

    def struct(self, name: str, fields: Mapping[str, object]) -> Any:
        """A pointer to a C struct that lives as long as the stage."""
        self.retained.append(pointer := library().ffi.new(f"{name}*"))
        self._set_all(pointer, fields)
        return pointer

    def _set_all(self, parent: Any, values: Mapping[str, object] | Sequence[object]) -> None:
        for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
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
            self.retained.append(kept := readable(value))
            self._set(parent, key, library().pointer(kept))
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
