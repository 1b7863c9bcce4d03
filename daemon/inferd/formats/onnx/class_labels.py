"""Rewrites what classifiers give besides tensors of numbers, before the graph is lowered.

- A string, which names a class, becomes its index in a list of names. Only operators that move elements may read it.
- A sequence of scores, which a classifier with several targets gives, becomes one output for each target.

The names go to the outputs' ports as labels, and so do the classes of each tensor of scores.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from msgspec.structs import replace
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from inferd.formats.onnx.operators.ml.common import DOMAIN
from inferd.formats.onnx.syntax import qualified_name
from inferd.graph.errors import UnsupportedError
from inferd.graph.model import Port

_ZIP_MAP = f"{DOMAIN}.ZipMap"
_EXTRACTOR = f"{DOMAIN}.ArrayFeatureExtractor"
_ENCODER = f"{DOMAIN}.LabelEncoder"
_SVM = f"{DOMAIN}.SVMClassifier"
#: Each classifier has its own name for the attribute that lists integer classes.
_INTEGER_CLASSES = {
    f"{DOMAIN}.LinearClassifier": "classlabels_ints",
    _SVM: "classlabels_ints",
    f"{DOMAIN}.TreeEnsembleClassifier": "classlabels_int64s",
    _ZIP_MAP: "classlabels_int64s",
}
_STRING_CLASSES = "classlabels_strings"
#: These only move the elements of their first input.
_MOVERS = frozenset(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", _EXTRACTOR))
#: These leave each class's score in the column that it has in their first input.
_COLUMN_KEEPERS = frozenset(("Identity", "Cast", "Mul", "Div", "Sigmoid", "Softmax", f"{DOMAIN}.Normalizer"))

_Names = tuple[str, ...]
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class ClassLabels:
    """The names of classes, by the tensor that they describe."""

    #: These label the tensors that hold indices in the place of strings.
    of_values: Mapping[str, _Names]
    #: These label the tensors that hold a score for each class.
    of_columns: Mapping[str, _Names]

    def attach(self, port: Port) -> Port:
        if port.name in self.of_values:
            return replace(port, labels=self.of_values[port.name], labels_name_values=True)
        names = self.of_columns.get(port.name, ())
        has_those_columns = len(port.shape) in (1, 2) and port.shape[-1] in (len(names), None)
        return replace(port, labels=names) if has_those_columns else port


def extract_class_labels(graph: GraphProto) -> ClassLabels:
    """Replaces class names by indices in the graph, in place.

    A graph with no operator of `ai.onnx.ml` stays as it is.
    """
    if not any(node.domain == DOMAIN for node in graph.node):
        return ClassLabels({}, {})
    _split_sequence_outputs(graph)
    nodes = [node for node in graph.node if node.input and node.output]
    constants = {constant.name: constant for constant in graph.initializer}
    of_columns = _spread(dict(_score_columns(nodes, constants)), _column_links(nodes))
    return ClassLabels(_index_strings(nodes, constants), of_columns)


def _split_sequence_outputs(graph: GraphProto) -> None:
    """The elements of `probabilities` become `probabilities.0`, `probabilities.1` and so on."""
    sequences = {name: node.input for node in graph.node if _kind(node) == "SequenceConstruct" for name in node.output}
    outputs = []
    for output in graph.output:
        if output.name not in sequences:
            outputs.append(output)
        for position, element in enumerate(sequences.get(output.name, ())):
            graph.node.append(helper.make_node("Identity", [element], [f"{output.name}.{position}"]))
            outputs.append(helper.make_empty_tensor_value_info(f"{output.name}.{position}"))
    del graph.output[:]
    graph.output.extend(outputs)


def _score_columns(nodes: Sequence[NodeProto], constants: Mapping[str, TensorProto]) -> Iterator[tuple[str, _Names]]:
    """Yields each tensor that the graph shows to have one column for each class, with the names of the classes."""
    producers = {node.output[0]: node for node in nodes}
    for node in nodes:
        kind = _kind(node)
        if kind == _ZIP_MAP:
            yield node.output[0], _listed_classes(node)
        elif kind in _INTEGER_CLASSES and len(node.output) == 2:
            # Without probabilities, the scores of an SVM are those of pairs of classes.
            if kind != _SVM or _attribute(node, "prob_a").floats:
                yield node.output[1], _listed_classes(node)
        elif kind == _EXTRACTOR and node.input[0] in constants:
            # Other classifiers are exported as plain operators, and end with `classes[argmax(scores)]`.
            best = producers.get(node.input[-1], NodeProto())
            if _kind(best) == "ArgMax" and _attribute(best, "axis").i in (1, -1):
                classes = constants[node.input[0]]
                integers = classes.int32_data or classes.int64_data
                yield best.input[0], _decoded(classes.string_data) or tuple(map(str, integers))


def _column_links(nodes: Sequence[NodeProto]) -> Iterator[tuple[str, str]]:
    return ((node.input[0], node.output[0]) for node in nodes if _kind(node) in _COLUMN_KEEPERS)


def _index_strings(nodes: Sequence[NodeProto], constants: Mapping[str, TensorProto]) -> dict[str, _Names]:
    """Gives the list of names for each tensor that held strings. Tensors that are joined share one list."""
    tables = {name: x for name, x in constants.items() if x.data_type == TensorProto.STRING}
    classifiers = {
        node.output[0]: node
        for node in nodes
        if _kind(node) in _INTEGER_CLASSES.keys() - {_ZIP_MAP} and _attribute(node, _STRING_CLASSES).strings
    }
    encoders = {
        node.output[0]: node for node in nodes if _kind(node) == _ENCODER and _attribute(node, "values_strings").strings
    }
    sources = {name: _decoded(table.string_data) for name, table in tables.items()}
    sources |= {name: _listed_classes(node) for name, node in classifiers.items()}
    sources |= {name: _encoded_strings(node) for name, node in encoders.items()}
    links = [(name, node.output[0]) for node in nodes for name in _moved_inputs(node)]
    groups = _spread({name: name for name in sources}, [*links, *((to, name) for name, to in links)])
    indices: dict[str, dict[str, int]] = defaultdict(dict)
    for source, names in sources.items():
        index = indices[groups[source]]
        values = [index.setdefault(name, len(index)) for name in names]
        if source in tables:
            _set_integer_elements(tables[source], values)
        elif source in encoders:
            integers: dict[str, int | list[int]] = {"values_int64s": values[:-1], "default_int64": values[-1]}
            _replace_attributes(encoders[source], ("values_strings", "default_string"), integers)
        else:
            classifier = classifiers[source]
            _replace_attributes(classifier, (_STRING_CLASSES,), {_INTEGER_CLASSES[_kind(classifier)]: values})
    strings = _spread(sources, links)
    _check_readers(nodes, strings)
    for node in nodes:
        if _kind(node) == "Cast" and node.input[0] in strings:
            node.op_type = "Identity"
            del node.attribute[:]
    lists = {group: tuple(index) for group, index in indices.items()}
    return {name: lists[groups[name]] for name in strings}


def _check_readers(nodes: Sequence[NodeProto], strings: Mapping[str, _Names]) -> None:
    """Refuses a node that would take an index for a number, or a number for an index."""
    for node in nodes:
        read = [name for name in chain(node.input, _read_in_subgraphs(node)) if name in strings]
        if read and read != _moved_inputs(node):
            raise UnsupportedError(f"{node.op_type} with strings")


def _read_in_subgraphs(node: NodeProto) -> Iterator[str]:
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from chain(inner.input, _read_in_subgraphs(inner))


def _moved_inputs(node: NodeProto) -> list[str]:
    kind = _kind(node)
    if kind in _MOVERS or (kind == "Cast" and _attribute(node, "to").i == TensorProto.STRING):
        return [node.input[0]]
    return list(node.input) if kind == "Concat" else []


def _spread(sources: Mapping[str, _Value], links: Iterable[tuple[str, str]]) -> dict[str, _Value]:
    """Gives each tensor the value of the first source from which links lead to it."""
    followers = defaultdict(list)
    for name, follower in links:
        followers[name].append(follower)
    reached: dict[str, _Value] = {}
    for source, value in sources.items():
        pending = [source]
        while pending:
            if (name := pending.pop()) not in reached:
                reached[name] = value
                pending += followers[name]
    return reached


def _listed_classes(node: NodeProto) -> _Names:
    integers = _attribute(node, _INTEGER_CLASSES[_kind(node)]).ints
    return _decoded(_attribute(node, _STRING_CLASSES).strings) or tuple(map(str, integers))


def _encoded_strings(node: NodeProto) -> _Names:
    """Returns the values of a `LabelEncoder`, and then its default."""
    return _decoded([*_attribute(node, "values_strings").strings, _attribute(node, "default_string").s or b"_Unused"])


def _replace_attributes(node: NodeProto, old: Sequence[str], new: Mapping[str, int | Sequence[int]]) -> None:
    for position in reversed(range(len(node.attribute))):
        if node.attribute[position].name in (*old, *new):
            del node.attribute[position]
    node.attribute.extend(helper.make_attribute(name, value) for name, value in new.items())


def _set_integer_elements(table: TensorProto, values: Sequence[int]) -> None:
    table.data_type = TensorProto.INT64
    table.int64_data[:] = values
    del table.string_data[:]


def _kind(node: NodeProto) -> str:
    return qualified_name(node.domain, node.op_type)


def _attribute(node: NodeProto, name: str) -> AttributeProto:
    """Returns the node's attribute of that name, or an empty one if it is left out."""
    return next((attribute for attribute in node.attribute if attribute.name == name), AttributeProto())


def _decoded(names: Iterable[bytes]) -> _Names:
    return tuple(name.decode(errors="replace") for name in names)
