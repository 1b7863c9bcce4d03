"""Recognising attention changes no answer of ONNX Runtime's, whatever is masked and whatever the scores are."""

import numpy as np
import pytest

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from support.graphs import labels
from support.models import assert_close, load
from support.onnx_graphs import EACH_DRIVER, noise, onnx_runtime, parsed, saved

MASKINGS = {
    "added": "bias = Where(keep, zero, fill) masked = Add(scores, bias)",
    "selected": "masked = Where(keep, scores, fill)",
}
GUARDS = {
    "none": "shares = Softmax(masked)",
    "of the result": "raw = Softmax(masked) empty = IsNaN(raw) shares = Where(empty, zero, raw)",
    "of the scores": """
        raw = Softmax(masked) gone = Equal(masked, lowest) left = Not(gone) any = ReduceMax(left, last)
        empty = Not(any) shares = Where(empty, zero, raw)""",
    "of the mask": """
        raw = Softmax(masked) top = ReduceMax(bias, last) empty = Equal(top, lowest)
        shares = Where(empty, zero, raw)""",
}
KINDS = [
    (masking, guard) for masking in MASKINGS for guard in GUARDS if (masking, guard) != ("selected", "of the mask")
]
#: The last key is masked for all queries but the first, and the last query has no key.
KEEP = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0], [0, 0, 0]], bool)


def attention(masking, guard, fill, gives_shares=False):
    return parsed(f"""
        g (float[4, 2] q, float[2, 3] k, float[3, 2] v, bool[4, 3] keep)
            => (float[4, 2] y {", float[4, 3] shares" * gives_shares})
        <float zero = {{0}}, float fill = {{{fill}}}, float lowest = {{-inf}}, int64[1] last = {{-1}}>
        {{ scores = MatMul(q, k) {MASKINGS[masking]} {GUARDS[guard]} y = MatMul(shares, v) }}""")


def requests():
    """Queries are positive, so that a key's scores have its sign."""
    q, k, v = abs(noise(4, 2)) + 1, noise(2, 3), noise(3, 2)
    yield [q, k, v, KEEP]
    for value in (np.nan, np.inf, -np.inf, 1e33):
        for key in (0, 2):
            odd = k.copy()
            odd[0, key] = value
            yield [q, odd, v, KEEP]
    yield [q, k, np.where([[0], [0], [1]], np.float32(np.nan), v), KEEP]


@pytest.mark.parametrize("gives_shares", [False, True])
@pytest.mark.parametrize("fill", ["-inf", "-3.4028234e38", "-10000.0"])
@pytest.mark.parametrize(("masking", "guard"), KINDS)
def test_the_answers_stay(masking, guard, fill, gives_shares, tmp_path):
    path = saved(tmp_path, model := attention(masking, guard, fill, gives_shares))
    theirs, plain = onnx_runtime(model), load(path, drivers=("reference",), optimization="none")
    executors = [load(path, drivers=drivers) for drivers in EACH_DRIVER]
    for request in requests():
        want = plain.run("forward", request)
        assert_close(want, theirs(request), 2e-3)  # beside -10000, a score keeps three decimals
        for executor in executors:
            assert_close(executor.run("forward", request), want, 2e-3)


@pytest.mark.parametrize(("masking", "guard"), KINDS)
def test_it_is_fused_and_masks_alone_keep_it_on_xnnpack(masking, guard, tmp_path):
    path = saved(tmp_path, attention(masking, guard, "-inf"))
    graph = Compiler(ModelFiles(path), ModelSettings()).model.methods["forward"].graph
    assert labels(graph)[-1] == "attention"
    assert not {"softmax", "matmul"} & set(labels(graph))
    executor, (q, k, v, keep) = load(path, drivers=("xnnpack", "reference")), next(requests())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("inferd.runtime.preparations.run_on_reference", lambda *_: pytest.fail("the run was declined"))
        executor.run("forward", [q, k, v, keep | [guard == "none", False, False]])
