"""The corpus's float models in half precision. `test_arm.py` runs this on an emulated Cortex-A76."""

import json
import sys

import numpy as np
import pytest

from inferd.runtime.half_precision import HalfProbation, HalfRun, Precision
from inferd_xnnpack.runtime.native import multiplies_halves
from support.corpus import CHECKER, needs_corpus
from support.models import SHARED, load

pytestmark = [needs_corpus, pytest.mark.skipif(not multiplies_halves(), reason="this processor has no half precision")]


def plain_models():
    for file in sorted(SHARED.glob("corpus/*/about.json")):
        is_quantized = any(word in file.parent.name for word in ("int8", "dq", "8da4w"))
        if not is_quantized and json.loads(file.read_text()).keys().isdisjoint(("refuse", "stateful", "case_methods")):
            yield file.parent.name


@pytest.mark.parametrize("name", list(plain_models()))
def test_answers_are_within_a_hundredth_of_their_range(monkeypatch, name):
    monkeypatch.syspath_prepend(CHECKER.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import check_corpus

    folder = SHARED / "corpus" / name
    path = next(path for path in folder.glob("model.*") if path.suffix != ".ptd")
    executor = load(path, options={"xnnpack": {"precision": "float16"}})
    if not executor.half_precision:
        pytest.skip("it has no layer in float32")
    # Times mean nothing under emulation, so half precision is not left to prove itself.
    monkeypatch.setattr(HalfProbation, "begin", lambda *_: HalfRun(Precision.HALF))
    errors = []
    for case in sorted(folder.glob("case*.npz")):
        inputs, wanted = check_corpus.load_case(case)
        outputs = executor.run(executor.description.method(None), inputs)
        errors += [np.abs(got - right).max() / np.ptp(right) for got, right in zip(outputs, wanted, strict=True)]
    print(f"{name}: {max(errors):.2%}")
    assert not executor.half_precision.is_final, executor.half_precision
    assert 0 < max(errors) <= 0.01
