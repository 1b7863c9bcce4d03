"""Loads our C helper, whose sources are in `csrc`."""

from functools import cache
from typing import Any

from inferd.driver import DriverError
from inferd_xnnpack.library import LIBRARIES, library

#: The widest first.
VARIANTS = ("avx512", "avx2", "dotprod", "base")


def open_variant(variant: str) -> Any:
    try:
        return library().ffi.dlopen(str(LIBRARIES / f"libglue_{variant}.so"))
    except OSError as error:
        raise DriverError(f"cannot load the C helper: {error}") from None


@cache
def glue() -> Any:
    """The build with the widest vectors that this processor has."""
    base = open_variant("base")
    return open_variant(next(variant for variant in VARIANTS if base.can_run(variant.encode())))
