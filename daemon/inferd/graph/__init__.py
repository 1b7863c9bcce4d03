"""The one graph that all formats are read into. It knows no format, no driver and no server."""

from inferd.graph import ops, sizes
from inferd.graph.builder import GraphBuilder
from inferd.graph.enums import ElementType
from inferd.graph.errors import InferdError, OperandError
from inferd.graph.graph import Graph, Node
from inferd.graph.levels import LATEST_FEATURE_LEVEL
from inferd.graph.limits import MAX_ELEMENTS
from inferd.graph.quantization import Array, Encoding, Quantization
from inferd.graph.sizes import SymInt
from inferd.graph.symbolic import SymbolicShapes
from inferd.graph.tensor import Tensor
from inferd.graph.whole_numbers import whole_ranges

__all__ = [
    "LATEST_FEATURE_LEVEL",
    "MAX_ELEMENTS",
    "Array",
    "ElementType",
    "Encoding",
    "Graph",
    "GraphBuilder",
    "InferdError",
    "Node",
    "OperandError",
    "Quantization",
    "SymInt",
    "SymbolicShapes",
    "Tensor",
    "ops",
    "sizes",
    "whole_ranges",
]
