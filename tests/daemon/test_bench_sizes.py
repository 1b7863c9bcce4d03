"""`inferd bench` at the sizes that its flags give."""

import json
import subprocess

import numpy as np
import pytest

from inferd.cli.sizes import SizedInputs, SizeFlags
from inferd.cli.workload import workload_for
from inferd.errors import ConfigError
from inferd.graph import OperandError
from support.daemon import INFERD
from support.models import load
from support.onnx_graphs import parsed, saved

#: It has positions for at most 16 tokens.
TEXT = """text (float[batch, tokens] ids, float[batch, tokens] mask, int64[batch] lengths) => (float[batch, tokens] y)
<float[1, 16] table = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, int64[1] zero = {0}, int64[1] one = {1}> {
    count = Shape<start = 1>(ids)
    positions = Slice(table, zero, count, one)
    masked = Mul(ids, mask)
    y = Add(masked, positions)
}"""
PICTURE = "picture (float[?, 3, ?, ?] x) => (float[?, 3, ?, ?] y) { y = Relu(x) }"
PAIRS = "pairs (float[1, n] x) => (float[n, n] y) { column = Transpose(x) y = Sub(column, x) }"
DECODER = """decoder (float[1, new] x, float[1, past] cache, float[1, "past + new"] mask) => (float[1, ?] y) {
    joined = Concat<axis = 1>(cache, x)
    y = Mul(joined, mask)
}"""


def workload(folder, text, files=(), **flags):
    return workload_for(load(saved(folder, parsed(text))), "forward", files, SizeFlags(**flags))


def shapes_of(runs):
    return [tuple(x.shape for x in inputs) for inputs in runs]


def test_bench_runs_each_shape_of_a_range_once(tmp_path):
    command = [INFERD, "bench", saved(tmp_path, parsed(TEXT)), "--size", "tokens=4..12", "--seconds=60"]
    command += ["--set=drivers.opencl.device=no such"]
    view = json.loads(subprocess.check_output([*command, "--json"], timeout=50))
    assert [view[key][0] for key in ("smallest_shapes", "shapes", "largest_shapes")] == [[1, 4], [1, 8], [1, 12]]
    assert [result["runs"] for result in view["drivers"] if "runs" in result] == [8, 8]


@pytest.mark.parametrize(
    "flags",
    [
        {"sizes": ["tokens=2..10:2"]},
        {"shapes": ["ids=1,2..10:2"]},
        {"shapes": ["ids=[1, 2..11:2]", "mask = 1x2..10:2"]},
    ],
)
def test_axes_of_one_name_change_together_and_the_warm_up_is_not_timed(tmp_path, flags):
    work = workload(tmp_path, TEXT, **flags)
    assert work.shapes == [(1, 6), (1, 6), (1,)]
    assert str(work) == "[1, 2..10], [1, 2..10], [1], with no shape repeated"
    assert sorted(runs := shapes_of(work.timed())) == [((1, n), (1, n), (1,)) for n in (2, 4, 8, 10)]
    assert shapes_of(work.timed()) == runs != sorted(runs)


def test_only_equal_ranges_change_together(tmp_path):
    def pictures(shape):
        work = workload(tmp_path, PICTURE, shapes=[shape])
        return sorted(x[2:] for (x,) in shapes_of([work.first, *work.timed()]))

    assert pictures("x=1,3,4..6,4..6") == [(4, 4), (5, 5), (6, 6)]
    assert pictures("x=1,3,4..5,7..8") == [(4, 7), (4, 8), (5, 7), (5, 8)]


def test_one_size_is_repeated_and_a_name_may_be_a_sum(tmp_path):
    runs = workload(tmp_path, DECODER, sizes=["new=1", "past=40"]).timed()
    assert shapes_of([next(runs), next(runs)]) == [((1, 1), (1, 40), (1, 41))] * 2


def test_values_are_numbers_or_sizes(tmp_path):
    ports = load(saved(tmp_path, parsed(TEXT))).description.methods["forward"].inputs
    sized = SizedInputs(ports, SizeFlags(["tokens=3..5", "batch=2"], [], ["mask=0.5", "lengths=tokens, 2"]))
    _, mask, lengths = sized.inputs(sized.largest)
    np.testing.assert_array_equal(mask, np.full((2, 5), 0.5, np.float32), strict=True)
    np.testing.assert_array_equal(lengths, np.array([5, 2]), strict=True)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (TEXT, {"sizes": ["token=4"]}, "no free dimension named 'token'; its names are: batch, tokens"),
        (TEXT, {"sizes": ["4"]}, "expected a name and '='"),
        (TEXT, {"sizes": ["tokens=4", "tokens=5"]}, "tokens is given twice"),
        (TEXT, {"sizes": ["tokens=9..4"]}, "a rising range such as 5..64"),
        (TEXT, {"sizes": ["tokens=4-9"]}, "a rising range such as 5..64"),
        (TEXT, {"sizes": ["tokens=4..9:0"]}, "a rising range such as 5..64"),
        (TEXT, {"sizes": ["batch=2"]}, "axis 1 of the input 'ids' needs a size: give --size tokens=N"),
        (TEXT, {"sizes": ["tokens=4..17"]}, r"rejects \[1, 17\].*tokens is 17, and this model takes at most 16"),
        (TEXT, {"sizes": ["tokens=4"], "shapes": ["ids=1,5"]}, "--size tokens and --shape ids disagree"),
        (TEXT, {"sizes": ["tokens=4"], "values": ["lengths=1.5"]}, "expected int64 numbers"),
        (TEXT, {"sizes": ["tokens=4"], "values": ["mask=1,0"]}, r"2 numbers do not fill \[1, 4\]"),
        (TEXT, {"sizes": ["tokens=4"], "files": ["ids.npy"]}, "not both"),
        (PICTURE, {"values": ["x=1"]}, "give --shape x=N,3,N,N"),
        (PICTURE, {"shapes": ["x=3,8,8"]}, r"expected shape \[-1, 3, -1, -1\], got \[3, 8, 8\]"),
        (PICTURE, {"shapes": ["x=1,3..4,8,8"]}, r"expected shape \[-1, 3, -1, -1\], got \[1, 4, 8, 8\]"),
        (PICTURE, {"shapes": ["x=1,3,8..999999,8..999999"]}, "has more than 4294967296 elements"),
    ],
    ids=lambda value: value.split()[0] if value in (TEXT, PICTURE) else None,
)
def test_a_flag_that_does_not_fit_is_named(tmp_path, text, flags, message):
    with pytest.raises((ConfigError, OperandError), match=message):
        workload(tmp_path, text, **flags)


@pytest.mark.parametrize("size", [4000, 10**7], ids=["activations", "inputs"])
def test_sizes_beyond_the_free_memory_are_refused_before_they_run(tmp_path, monkeypatch, size):
    monkeypatch.setattr("inferd.cli.workload.available_memory", lambda: 2**25)
    with pytest.raises(ConfigError, match=rf"a run on \[1, {size}\] needs more than the 32.0 MiB that are free"):
        workload(tmp_path, PAIRS, sizes=[f"n=1..{size}"])
