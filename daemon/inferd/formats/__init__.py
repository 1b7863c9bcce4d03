"""Readers: from the bytes of a model file to the one graph."""

from dataclasses import replace
from importlib import import_module

from inferd.files import MODEL_SUFFIXES, ModelFiles, is_model_file
from inferd.formats.holes import check_holes
from inferd.formats.port_quantization import with_port_quantization
from inferd.graph.builder import Evaluator
from inferd.graph.errors import ModelError, OperandError, UnsupportedError
from inferd.graph.model import Model
from inferd.graph.validation import validate


def read_model(files: ModelFiles, evaluate: Evaluator) -> Model:
    """Raises `ModelError` for any fault in the files. `evaluate` folds the constants that decide shapes."""
    if not is_model_file(files.path):
        raise ModelError(f"{files.path.name} is not a model file: its name must end in {', '.join(MODEL_SUFFIXES)}")
    # Each suffix has a package of its name. Only that one is imported, since `onnx` is slow to load.
    reader = import_module(f"{__name__}{files.path.suffix.lower()}.reader")
    try:
        model: Model = reader.read(files, evaluate)
    except OperandError as error:
        raise ModelError(f"invalid model: {error}") from error
    except ModelError as error:
        if isinstance(error, UnsupportedError) or not files.holes:
            raise
        name, holes = next(iter(files.holes.items()))
        raise ModelError(f"{error}; {name} has bytes that were never written, from offset {holes[0].start}") from error
    check_holes(files)
    for method in model.methods.values():
        validate(method.graph)
    return replace(model, methods={name: with_port_quantization(method) for name, method in model.methods.items()})
