"""Walks graphs, subgraphs and functions, and hands each node to its operator's lowering."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, zip_longest
from typing import NamedTuple

import onnx

from inferd.files import ModelFiles
from inferd.formats.common import blaming
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call, Subgraph
from inferd.formats.onnx.choices import fork
from inferd.formats.onnx.functions import Function, expandable, expansion
from inferd.formats.onnx.operators import OPERATORS
from inferd.formats.onnx.operators.retired import EXPERIMENTAL
from inferd.formats.onnx.syntax import Attribute, Block, Statement, qualified_name, versions_of
from inferd.formats.onnx.values import Choice, Value, given
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.limits import MAX_NESTING, MAX_NODES
from inferd.graph.shapes import require

_OLDEST_OPSET = 7


class _Bound(NamedTuple):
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
    arguments: Mapping[str, _Bound] = field(default_factory=dict)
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

    def bind(self, statement: Statement) -> dict[str, _Bound]:
        """Resolves a node's attributes.

        One that refers to an attribute that the function's caller left out is left out.
        """
        bound = {}
        for name, attribute in statement.attributes.items():
            if not (reference := attribute.proto.ref_attr_name):
                bound[name] = _Bound(attribute, self)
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
        self.main = Block(model.graph, files)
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
            block, opsets = pending.pop()
            if not 0 < (version := opsets.get("", newest)) <= newest:
                yield f"ONNX opset {version} (we read {_OLDEST_OPSET} to {newest})"
                continue
            for statement in block.walk():
                if function := self._functions.get((statement.name, statement.overload)):
                    if function not in seen:
                        seen.add(function)
                        pending.append((function.block, function.opsets))
                        pending += [(x.block, function.opsets) for x in function.defaults.values() if x.block]
                elif statement.name not in OPERATORS and statement.name not in expandable():
                    yield f"operator {statement.name}"
                elif version < _OLDEST_OPSET and not statement.domain and _has_changed(statement.name, version):
                    yield f"operator {statement.name} of opset {version} (we read it from {_OLDEST_OPSET} on)"

    def outputs(self, builder: GraphBuilder, inputs: Sequence[Value]) -> list[Value]:
        scope = self._run(self.main, _Scope(builder, self._opsets), inputs)
        return [*map(scope.value, self.main.outputs)]

    def _run(self, block: Block, outer: _Scope, inputs: Sequence[Value | None]) -> _Scope:
        """Lowers the nodes of a graph, and returns the scope that holds their results."""
        if outer.depth > MAX_NESTING:
            raise ModelError(f"subgraphs and functions are nested deeper than the limit of {MAX_NESTING}")
        own: dict[str, Value | None] = {**block.constants, **dict(zip_longest(block.inputs, inputs))}
        scope = replace(outer, names=outer.names.new_child(own), depth=outer.depth + 1)
        for statement in block.statements:
            for name, value in zip(filter(None, statement.outputs), self._lower(statement, scope), strict=True):
                own[name] = value
                if isinstance(value, Tensor) and not scope.is_expansion:
                    scope.builder.name_tensor(value, str(name))
        return scope

    def _subgraph(self, bound: _Bound, depth: int, builder: GraphBuilder, inputs: Sequence[Value]) -> list[Value]:
        block = bound.attribute.block
        assert block
        require(len(inputs) == len(block.inputs), f"its body takes {len(block.inputs)} inputs, not {len(inputs)}")
        scope = self._run(block, replace(bound.scope, builder=builder, depth=depth), inputs)
        return [*map(scope.value, block.outputs)]

    def _lower(self, statement: Statement, scope: _Scope) -> Sequence[Value]:
        """Lowers one node, and returns a value for each output that has a name."""
        if next(self._lowered) > MAX_NODES:
            raise ModelError(f"the model has more operations than the limit of {MAX_NODES}")
        values = {name: scope.find(name) for name in statement.reads}
        if choices := {name: value for name, value in values.items() if isinstance(value, Choice)}:
            return self._lower_each_side(statement, scope, choices)
        inputs = [scope.find(name) if name else None for name in statement.inputs]
        label = "" if scope.is_expansion else statement.label
        with blaming(statement.op_type, label), scope.builder.naming(label or scope.builder.node_name):
            function = self._functions.get((statement.name, statement.overload))
            if function or statement.name not in OPERATORS:
                results = self._call_function(function, statement, scope, inputs)
            else:
                results = self._call_operator(statement, scope, inputs)
            wanted = [results.get(position) for position, name in enumerate(statement.outputs) if name]
            if None in wanted:
                raise UnsupportedError(f"{len(statement.outputs)} outputs")
        return [*filter(None, wanted)]

    def _lower_each_side(self, statement: Statement, scope: _Scope, choices: Mapping[str, Choice]) -> Sequence[Value]:
        first = next(iter(choices.values()))

        def side(holds: bool, builder: GraphBuilder) -> Sequence[Value]:
            decided: dict[str, Value | None] = {name: given(x, first.condition, holds) for name, x in choices.items()}
            return self._lower(statement, replace(scope, builder=builder, names=scope.names.new_child(decided)))

        with scope.builder.naming(scope.builder.node_name if scope.is_expansion else statement.label):
            return fork(scope.builder, first, partial(side, True), partial(side, False))

    def _call_operator(
        self, statement: Statement, scope: _Scope, inputs: Sequence[Value | None]
    ) -> dict[int, Value | None]:
        bound = scope.bind(statement)
        subgraphs = {
            name: Subgraph(x.attribute.block, partial(self._subgraph, x, scope.depth))
            for name, x in bound.items()
            if x.attribute.block
        }
        attributes = {name: x.attribute for name, x in bound.items()}
        opset = scope.opsets.get("", _OLDEST_OPSET) if statement.domain else scope.version("")
        node = Call(scope.builder, opset, inputs, statement.outputs, attributes, subgraphs)
        results = OPERATORS[statement.name](node)
        node.refuse_the_unread()
        listed = results if isinstance(results, Sequence) else [results]
        return dict(enumerate(x.tensor if isinstance(x, Expr) else x for x in listed))

    def _call_function(
        self, function: Function | None, statement: Statement, scope: _Scope, inputs: Sequence[Value | None]
    ) -> dict[int, Value | None]:
        """Inlines a function. If `function` is None, it inlines the one in the operator's schema."""
        bound = scope.bind(statement)
        is_expansion = not function
        if not function:
            if statement.name not in expandable():  # met inside another expansion
                raise UnsupportedError("no lowering")
            attributes = {name: x.attribute.proto for name, x in bound.items()}
            function = expansion(statement, scope.version(statement.domain), attributes, inputs, self._files)
        block = function.block
        require(not any(inputs[len(block.inputs) :]), f"it takes {len(block.inputs)} inputs, not {len(inputs)}")
        if unknown := bound.keys() - function.parameters:
            raise UnsupportedError(*(f"attribute {name}" for name in sorted(unknown)))
        inner = _Scope(scope.builder, {**scope.opsets, **function.opsets}, depth=scope.depth, is_expansion=is_expansion)
        arguments = {name: _Bound(default, inner) for name, default in function.defaults.items()} | bound
        inner = self._run(block, replace(inner, arguments=arguments), inputs[: len(block.inputs)])
        return {position: inner.names.get(name) for position, name in enumerate(block.outputs)}
