"""Which version of a model to serve: the highest that loads. Pure logic."""

import enum
from collections.abc import Mapping


class Standing(enum.Enum):
    """Of a version, as its files are now."""

    UNTRIED = enum.auto()
    LOADED = enum.auto()
    REFUSED = enum.auto()


def wanted_version(versions: Mapping[int, Standing], serving: int | None) -> int | None:
    """None if nothing can be served. If the files of the serving version turn bad, what was loaded from them stays."""
    usable = (
        version for version, standing in versions.items() if standing is not Standing.REFUSED or version == serving
    )
    return max(usable, default=None)
