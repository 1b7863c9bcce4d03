"""ONNX's own node cases, unmodified: each gives the recorded answer, or is in `refused_node_cases.txt`.

Three recorded answers are not what their graphs compute. Those cases have another judge, and do not count as passed.

`-s` prints each refusal, and the counts. `-k resize` picks cases by name.
"""

import re
import tempfile
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from inferd.graph.errors import UnsupportedError
from support.models import ROOT, assert_close, load
from support.node_cases import CASES, as_array

REFUSED = frozenset(Path(__file__).with_name("refused_node_cases.txt").read_text().split())


def assert_types_and_shapes(got, want):
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]


def assert_equal_within(case, got, want):
    assert_types_and_shapes(got, want)
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if "float" not in ours.dtype.name:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"output {index}")
        else:
            # ONNX's own runner allows bfloat16 two steps, since a case's rtol is less than one.
            rtol = max(case.rtol, 2**-6 * (ours.dtype.name == "bfloat16"))
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            np.testing.assert_allclose(ours, theirs, rtol, case.atol, err_msg=f"output {index}")


def assert_draws(draws, chances):
    """Each element is 0 or 1, and they are 1 as often as their chances say, to five standard deviations."""
    draws, chances = np.array(draws, np.float64), np.broadcast_to(chances, draws[0].shape).astype(np.float64)
    assert np.isin(draws, (0, 1)).all()
    assert (np.abs(draws.mean(0) - chances) <= 5 * np.sqrt(chances * (1 - chances) / len(draws))).all()


def as_recorded(case, run, inputs, want):
    assert_equal_within(case, run(), want)


def as_bernoulli(case, run, inputs, want):
    assert_types_and_shapes(run(), want)
    assert_draws([run()[0] for _ in range(300)], inputs[0])


def as_dropout(case, run, inputs, want):
    (x, ratio, _), runs = inputs, [run() for _ in range(300)]
    assert_types_and_shapes(runs[0], want)
    assert_draws([y != 0 for y, *_ in runs], 1 - ratio)
    for y, *mask in runs:
        np.testing.assert_allclose(y, x * (mask[0] if mask else y != 0) / (1 - ratio), 1e-6)


def as_spectrum(case, run, inputs, want):
    """Where the answer is 0, the recorded one is the noise of another FFT."""
    assert_close(run(), want, 1e-4)


def as_inverted_bernoulli(case, run, inputs, want):
    """The function in the schema gives 1 where a uniform number is above the chance."""
    as_bernoulli(case, run, [1 - inputs[0]], want)


#: The first pattern that matches a case's name gives its judge.
DISPUTED = {
    "bernoulli.*_expanded": as_inverted_bernoulli,
}
JUDGES = {
    **DISPUTED,
    "bernoulli.*": as_bernoulli,
    "training_dropout.*": as_dropout,
    "dft.*": as_spectrum,
    ".*": as_recorded,
}


@cache
def outcome(name):
    """One of "passed", "disputed" and "refused". A wrong answer raises."""
    case, judge = CASES[name], next(judge for pattern, judge in JUDGES.items() if re.fullmatch(pattern, name))
    with tempfile.NamedTemporaryFile(suffix=".onnx", buffering=0) as file:
        file.write(case.model.SerializeToString())
        try:
            executor = load(Path(file.name))
        except UnsupportedError as error:
            print(f"{name}: {error}")
            return "refused"

    def run(inputs):
        return [np.array(output) for output in executor.run("forward", inputs)]

    for data_set in case.data_sets:
        inputs, want = ([*map(as_array, side)] for side in data_set)
        judge(case, partial(run, inputs), inputs, want)
    return "disputed" if judge in DISPUTED.values() else "passed"


@pytest.mark.parametrize("name", CASES)
def test_is_right_or_refused(name):
    assert (outcome(name) == "refused") == (name in REFUSED)


def test_the_manual_has_the_counts():
    counts = Counter(map(outcome, CASES))
    print(f"of {len(CASES)} cases: {dict(counts)}")
    assert counts["refused"] == len(REFUSED)
    rows = re.findall(r"^\| ([\d,]+) \|", (ROOT / "docs" / "onnx.md").read_text(), re.MULTILINE)
    assert rows == [f"{counts[kind]:,}" for kind in ("passed", "refused", "disputed")]
