"""The node cases that the `onnx` package generates, by name."""

import warnings

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # their generators overflow and divide by zero on purpose
    CASES = {case.name.removeprefix("test_"): case for case in collect_testcases(None)}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
