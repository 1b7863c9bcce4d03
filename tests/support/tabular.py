"""Models of `ai.onnx.ml`, and their comparison with ONNX Runtime, which gives strings, maps and sequences."""

import numpy as np
from onnx import helper

from support.models import load, onnx_model
from support.onnx_graphs import onnx_runtime, saved

ML = "ai.onnx.ml"


def ml_node(kind, inputs, outputs, **attributes):
    return helper.make_node(kind, inputs, outputs, domain=ML, **attributes)


def ml_model(nodes, x, outputs, constants=None, version=3):
    """Its one input is `x`, with any number of rows. It imports the default domain only if it uses it."""
    declared = helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]]
    model = onnx_model(nodes, {"x": declared}, outputs, constants)
    if all(node.domain for node in nodes):
        del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid(ML, version))
    model.ir_version = 10
    return model


def one_ml_node(kind, x, version=3, **attributes):
    outputs = ["label", "scores"] if kind.endswith("Classifier") else ["y"]
    return ml_model([ml_node(kind, ["x"], outputs, **attributes)], x, outputs, version=version)


class Loaded:
    """A model in inferd, which gives names where ONNX Runtime gives strings."""

    def __init__(self, folder, model):
        self._executor = load(saved(folder, model))
        self.ports = self._executor.description.methods["forward"].outputs
        self.batching = self._executor.description.batching["forward"]

    def __call__(self, *inputs):
        outputs = zip(self.ports, self._executor.run("forward", inputs), strict=True)
        return [np.array(port.labels, object)[y] if port.labels_name_values else np.array(y) for port, y in outputs]


def assert_matches(folder, model, *inputs, tolerance=1e-5):
    """For all rows and for the first alone. The tolerance is a share of an output's largest magnitude."""
    ours, theirs = Loaded(folder, model), onnx_runtime(model)
    for request in (inputs, [x[:1] for x in inputs]):
        wanted = [part for y in theirs(request) for part in (y if _is_tensor_sequence(y) else [y])]
        for port, got, want in zip(ours.ports, ours(*request), wanted, strict=True):
            assert_equal(got, _columns(want, port.labels) if isinstance(want, list) else want, tolerance)
    return ours


def assert_equal(got, want, tolerance=1e-5):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want[np.isfinite(want)]).max(initial=0))
    else:
        np.testing.assert_array_equal(got, want)


def _is_tensor_sequence(output):
    return isinstance(output, list) and isinstance(output[0], np.ndarray)


def _columns(maps, labels):
    rows = [{str(label): score for label, score in row.items()} for row in maps]
    assert rows[0].keys() == set(labels)
    return np.array([[row[label] for label in labels] for row in rows], np.float32)
