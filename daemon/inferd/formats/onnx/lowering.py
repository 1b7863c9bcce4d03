"""Walks graphs, subgraphs and functions, and hands each node to its operator's lowering."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, zip_longest
from typing import NamedTuple

import onnx

from inferd.files import ModelFiles
from inferd.formats.common import error_context
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.choices import fork
from inferd.formats.onnx.functions import Function, expandable, expansion
from inferd.formats.onnx.node import OnnxNode, Subgraph
from inferd.formats.onnx.operators import OPERATORS
from inferd.formats.onnx.operators.experimental import EXPERIMENTAL
from inferd.formats.onnx.syntax import Attribute, ParsedGraph, ParsedNode, qualified_name, versions_of
from inferd.formats.onnx.values import Choice, Value, given
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.limits import MAX_NESTING, MAX_NODES
from inferd.graph.shapes import require

_OLDEST_OPSET = 7


class _BoundAttribute(NamedTuple):
    """An attribute, with the scope in which it was written: that is where a subgraph looks for outer names."""

    attribute: Attribute
    scope: "_Scope"


@dataclass(frozen=True)
class _Scope:
    """The names, opsets and function attributes that the nodes of one graph or function body can see."""

    builder: GraphBuilder
    opsets: Mapping[str, int]
    #: None is an optional input of a function that its caller left out.
    names: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    #: These are the attributes of the function whose body this is.
    arguments: Mapping[str, _BoundAttribute] = field(default_factory=dict)
    depth: int = 0
    #: This marks the expansion of a standard operator, whose names are not the file's.
    is_expansion: bool = False

    def find(self, name: str) -> Value | None:
        try:
            return self.names[name]
        except KeyError:
            raise ModelError(f"corrupt file: tensor '{name}' is read and never written") from None

    def value(self, name: str) -> Value:
        value = self.find(name)
        require(value, f"'{name}' is an input that was left out")
        assert value
        return value

    def bind(self, parsed: ParsedNode) -> dict[str, _BoundAttribute]:
        """Resolves a node's attributes. A reference to one that the function's caller left out is dropped."""
        bound = {}
        for name, attribute in parsed.attributes.items():
            if not (reference := attribute.proto.ref_attr_name):
                bound[name] = _BoundAttribute(attribute, self)
            elif reference in self.arguments:
                bound[name] = self.arguments[reference]
        return bound

    def version(self, domain: str) -> int:
        if domain not in self.opsets:
            raise ModelError(f"corrupt file: it imports no opset of the domain '{domain or 'ai.onnx'}'")
        return self.opsets[domain]


def _has_changed(name: str, version: int) -> bool:
    """Returns whether an operator has changed between that opset and the oldest one whose meanings we know."""
    if name in EXPERIMENTAL:
        return False
    return not onnx.defs.has(name, version) or onnx.defs.get_schema(name, _OLDEST_OPSET).since_version > version


class Lowering:
    """Lowers the graph of one model, with its subgraphs and functions, to our operations."""

    def __init__(self, model: onnx.ModelProto, files: ModelFiles) -> None:
        self.main = ParsedGraph(model.graph, files)
        self._opsets = versions_of(model.opset_import)
        self._files = files
        self._functions = {
            (qualified_name(proto.domain, proto.name), str(proto.overload)): Function(proto, files)
            for proto in model.functions
        }
        self._lowered = count(1)

    def missing(self) -> Iterator[str]:
        """Yields the opsets and operators that the model uses and that we lack."""
        newest = onnx.defs.onnx_opset_version()
        pending = [(self.main, self._opsets)]
        seen = set()
        while pending:
            graph, opsets = pending.pop()
            if not 0 < (version := opsets.get("", newest)) <= newest:
                yield f"ONNX opset {version} (we read {_OLDEST_OPSET} to {newest})"
                continue
            for parsed in graph.walk():
                if function := self._functions.get((parsed.name, parsed.overload)):
                    if function not in seen:
                        seen.add(function)
                        pending.append((function.graph, function.opsets))
                        pending += [(x.graph, function.opsets) for x in function.defaults.values() if x.graph]
                elif parsed.name not in OPERATORS and parsed.name not in expandable():
                    yield f"operator {parsed.name}"
                elif version < _OLDEST_OPSET and not parsed.domain and _has_changed(parsed.name, version):
                    yield f"operator {parsed.name} of opset {version} (we read it from {_OLDEST_OPSET} on)"

    def outputs(self, builder: GraphBuilder, inputs: Sequence[Value]) -> list[Value]:
        scope = self._run(self.main, _Scope(builder, self._opsets), inputs)
        return [*map(scope.value, self.main.outputs)]

    def _run(self, graph: ParsedGraph, outer: _Scope, inputs: Sequence[Value | None]) -> _Scope:
        """Lowers the nodes of a graph, and returns the scope that holds their results."""
        if outer.depth > MAX_NESTING:
            raise ModelError(f"subgraphs and functions are nested deeper than the limit of {MAX_NESTING}")
        own: dict[str, Value | None] = {**graph.constants, **dict(zip_longest(graph.inputs, inputs))}
        scope = replace(outer, names=outer.names.new_child(own), depth=outer.depth + 1)
        for parsed in graph.nodes:
            for name, value in zip(filter(None, parsed.outputs), self._lower(parsed, scope), strict=True):
                own[name] = value
                if isinstance(value, Tensor) and not scope.is_expansion:
                    scope.builder.name_tensor(value, str(name))
        return scope

    def _subgraph(
        self, bound: _BoundAttribute, depth: int, builder: GraphBuilder, inputs: Sequence[Value]
    ) -> list[Value]:
        graph = bound.attribute.graph
        assert graph
        require(len(inputs) == len(graph.inputs), f"its body takes {len(graph.inputs)} inputs, not {len(inputs)}")
        scope = self._run(graph, replace(bound.scope, builder=builder, depth=depth), inputs)
        return [*map(scope.value, graph.outputs)]

    def _lower(self, parsed: ParsedNode, scope: _Scope) -> Sequence[Value]:
        """Lowers one node, and returns a value for each output that has a name."""
        if next(self._lowered) > MAX_NODES:
            raise ModelError(f"the model has more operations than the limit of {MAX_NODES}")
        values = {name: scope.find(name) for name in parsed.reads}
        if choices := {name: value for name, value in values.items() if isinstance(value, Choice)}:
            return self._lower_each_side(parsed, scope, choices)
        inputs = [scope.find(name) if name else None for name in parsed.inputs]
        label = "" if scope.is_expansion else parsed.label
        with error_context(parsed.op_type, label), scope.builder.naming(label or scope.builder.node_name):
            function = self._functions.get((parsed.name, parsed.overload))
            if function or parsed.name not in OPERATORS:
                results = self._call_function(function, parsed, scope, inputs)
            else:
                results = self._call_operator(parsed, scope, inputs)
            wanted = [results.get(position) for position, name in enumerate(parsed.outputs) if name]
            if None in wanted:
                raise UnsupportedError(f"{len(parsed.outputs)} outputs")
        return [*filter(None, wanted)]

    def _lower_each_side(self, parsed: ParsedNode, scope: _Scope, choices: Mapping[str, Choice]) -> Sequence[Value]:
        first = next(iter(choices.values()))

        def side(holds: bool, builder: GraphBuilder) -> Sequence[Value]:
            decided: dict[str, Value | None] = {name: given(x, first.condition, holds) for name, x in choices.items()}
            return self._lower(parsed, replace(scope, builder=builder, names=scope.names.new_child(decided)))

        with scope.builder.naming(scope.builder.node_name if scope.is_expansion else parsed.label):
            return fork(scope.builder, first, partial(side, True), partial(side, False))

    def _call_operator(
        self, parsed: ParsedNode, scope: _Scope, inputs: Sequence[Value | None]
    ) -> dict[int, Value | None]:
        bound = scope.bind(parsed)
        subgraphs = {
            name: Subgraph(x.attribute.graph, partial(self._subgraph, x, scope.depth))
            for name, x in bound.items()
            if x.attribute.graph
        }
        attributes = {name: x.attribute for name, x in bound.items()}
        opset = scope.opsets.get("", _OLDEST_OPSET) if parsed.domain else scope.version("")
        node = OnnxNode(scope.builder, opset, inputs, parsed.outputs, attributes, subgraphs)
        results = OPERATORS[parsed.name](node)
        node.refuse_unread()
        listed = results if isinstance(results, Sequence) else [results]
        return dict(enumerate(x.tensor if isinstance(x, Expr) else x for x in listed))

    def _call_function(
        self, function: Function | None, parsed: ParsedNode, scope: _Scope, inputs: Sequence[Value | None]
    ) -> dict[int, Value | None]:
        """Inlines a function. If `function` is None, it inlines the one in the operator's schema."""
        bound = scope.bind(parsed)
        is_expansion = not function
        if not function:
            if parsed.name not in expandable():  # met inside another expansion
                raise UnsupportedError("no lowering")
            attributes = {name: x.attribute.proto for name, x in bound.items()}
            function = expansion(parsed, scope.version(parsed.domain), attributes, inputs, self._files)
        graph = function.graph
        require(not any(inputs[len(graph.inputs) :]), f"it takes {len(graph.inputs)} inputs, not {len(inputs)}")
        if unknown := bound.keys() - function.parameters:
            raise UnsupportedError(*(f"attribute {name}" for name in sorted(unknown)))
        inner = _Scope(scope.builder, {**scope.opsets, **function.opsets}, depth=scope.depth, is_expansion=is_expansion)
        arguments = {name: _BoundAttribute(default, inner) for name, default in function.defaults.items()} | bound
        inner = self._run(graph, replace(inner, arguments=arguments), inputs[: len(graph.inputs)])
        return {position: inner.names.get(name) for position, name in enumerate(graph.outputs)}
