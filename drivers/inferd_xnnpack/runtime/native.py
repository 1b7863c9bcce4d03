"""Loads our own kernels, whose sources are in `kernels/csrc`."""

from functools import cache
from typing import Any

from inferd.driver import DriverError
from inferd.graph import ElementType
from inferd_xnnpack.runtime.library import LIBRARIES, library

#: The builds with the widest vectors come first.
VARIANTS = ("vnni", "avx512", "avx2", "dotprod", "base")
#: This build has only the layers, and computes in float16.
_HALF = "half"


@cache
def open_variant(variant: str) -> Any:
    """The library is kept for good, since CFFI would unload it under the pointers to its functions."""
    try:
        return library().ffi.dlopen(str(LIBRARIES / f"libkernels_{variant}.so"))
    except OSError as error:
        raise DriverError(f"cannot load inferd's own kernels: {error}") from None


def widest_variant() -> str:
    """The widest of the builds that this processor can run."""
    base = open_variant("base")
    return next(variant for variant in VARIANTS if base.can_run(variant.encode()))


@cache
def native() -> Any:
    return open_variant(widest_variant())


def multiplies_halves() -> bool:
    return bool(open_variant("base").can_run(_HALF.encode()))


def native_for(real_type: ElementType) -> Any:
    """The build whose layers compute in that type."""
    return open_variant(_HALF) if real_type is ElementType.FLOAT16 else native()
