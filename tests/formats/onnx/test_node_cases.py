"""ONNX's own node cases, unmodified: each gives the right answer, or is refused by name.

`-s` prints each refusal, and the counts. `-k resize` picks cases by name.
"""

import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from inferd.graph.errors import UnsupportedError
from support.models import assert_close, load

#: How many cases must give the right answer. The others may be refused.
FLOOR = 1650

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # their generators overflow and divide by zero on purpose
    CASES = {case.name.removeprefix("test_"): case for case in collect_testcases(None)}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def assert_types_and_shapes(got, want):
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]


def assert_equal_within(case, got, want):
    assert_types_and_shapes(got, want)
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if "float" not in ours.dtype.name:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"output {index}")
        else:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            np.testing.assert_allclose(ours, theirs, case.rtol, case.atol, err_msg=f"output {index}")


def assert_draws(draws, chances):
    """Each element is 0 or 1, and they are 1 as often as their chances say, to five standard deviations."""
    draws, chances = np.array(draws, np.float64), np.broadcast_to(chances, draws[0].shape).astype(np.float64)
    assert np.isin(draws, (0, 1)).all()
    assert (np.abs(draws.mean(0) - chances) <= 5 * np.sqrt(chances * (1 - chances) / len(draws))).all()


def check_bernoulli(run, inputs):
    assert_draws([run()[0] for _ in range(300)], inputs[0])


def check_training_dropout(run, inputs):
    x, ratio, _ = inputs
    runs = [run() for _ in range(300)]
    assert_draws([y != 0 for y, *_ in runs], 1 - ratio)
    for y, *mask in runs:
        np.testing.assert_allclose(y, x * (mask[0] if mask else y != 0) / (1 - ratio), 1e-6)


def check(name, executor, inputs, want):
    def run():
        return [np.array(output) for output in executor.run("forward", inputs)]

    if name.startswith(("bernoulli", "training_dropout")):
        assert_types_and_shapes(run(), want)
        (check_bernoulli if name.startswith("bernoulli") else check_training_dropout)(run, inputs)
    elif name.startswith("dft"):  # where the answer is 0, the recorded one is the noise of another FFT
        assert_close(run(), want, 1e-4)
    else:
        assert_equal_within(CASES[name], run(), want)


@cache
def refusal(name):
    """None if the case gives the right answer."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(CASES[name].model.SerializeToString())
        try:
            executor = load(path)
        except UnsupportedError as error:
            return error
    for inputs, want in CASES[name].data_sets:
        check(name, executor, [*map(as_array, inputs)], [*map(as_array, want)])
    return None


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    if error := refusal(name):
        print(f"{name}: {error}")
        assert error.features


def test_enough_are_right():
    right = sum(refusal(name) is None for name in CASES)
    print(f"{right} of {len(CASES)} are right, and {len(CASES) - right} are refused")
    assert right >= FLOOR
