"""Random operators have LiteRT's types, shapes and distributions."""

import numpy as np
import pytest

from formats.tflite.cases.random import RANDOM
from formats.tflite.comparing import LiteRT, executor_of


@pytest.mark.parametrize("name", RANDOM)
def test_distributions(tmp_path, name):
    net = RANDOM[name]
    inputs, executor = [net.specs[index].values for index in net.inputs], executor_of(net.content(), tmp_path)
    (theirs,), (first,), (second,) = (
        LiteRT(net).run(inputs),
        *([*map(np.array, executor.run("forward", inputs))] for _ in range(2)),
    )
    assert (first.dtype, first.shape) == (theirs.dtype, theirs.shape)
    assert not np.array_equal(first, second)
    # The largest distance between the two distribution functions of a row; by chance, it is this large once in 10**6.
    for ours, wanted in zip(np.sort(first), np.sort(theirs), strict=True):
        assert np.abs(ours.searchsorted(wanted, "right") - wanted.searchsorted(wanted, "right")).max() < 0.06 * len(
            ours
        )
