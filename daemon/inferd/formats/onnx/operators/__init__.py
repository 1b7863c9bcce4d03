"""ONNX's operators as our operations. Each module here adds one family to the table."""

from importlib import import_module
from pkgutil import iter_modules

from inferd.formats.onnx.functions import expandable
from inferd.formats.onnx.table import OPERATORS

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

#: These operators have no lowering of ours, and run as the functions in their schemas.
EXPANDED = expandable() - OPERATORS.keys()

__all__ = ["EXPANDED", "OPERATORS"]
