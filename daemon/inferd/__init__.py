"""An inference daemon for Linux edge boards.

The public Python surface is what this module, `inferd.graph` and `inferd.driver` list in `__all__`. The last two are
for drivers. Every other module is private and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferd.embedded import Model, TensorInfo
    from inferd.graph import InferdError
else:

    def __getattr__(name: str) -> object:
        """Imports a name on first use, since the daemon's front process must not load the readers."""
        if name not in __all__:
            raise AttributeError(f"module 'inferd' has no attribute {name!r}")
        module = "inferd.graph" if name == "InferdError" else "inferd.embedded"
        return getattr(import_module(module), name)


__version__ = "0.1.0"
__all__ = ["InferdError", "Model", "TensorInfo", "__version__"]
