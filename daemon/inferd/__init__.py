"""An inference daemon for Linux edge boards.

The public Python surface is what `inferd.graph` and `inferd.driver` list in `__all__`: what a driver needs.
Every other module is private and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
