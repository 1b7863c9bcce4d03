"""Loads our C helper, whose sources are in `csrc`."""

from functools import cache
from typing import Any

from inferd.driver import DriverError
from inferd_xnnpack.library import LIBRARIES, library


def _open(variant: str) -> Any:
    try:
        return library().ffi.dlopen(str(LIBRARIES / f"libglue_{variant}.so"))
    except OSError as error:
        raise DriverError(f"cannot load the C helper: {error}") from None


@cache
def glue() -> Any:
    """The build with the widest vectors that this processor has."""
    base = _open("base")
    return _open("avx2") if base.has_avx2() else base
