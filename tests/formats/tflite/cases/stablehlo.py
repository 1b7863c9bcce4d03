import numpy as np

from formats.tflite.cases import CASES, case, fed, real, register, tensor
from formats.tflite.comparing import LiteRT
from formats.tflite.network import Net

for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
    case(f"STABLEHLO_{name}", real(2, 3), real(2, 3))
case("STABLEHLO_AND", tensor("int32", 2, 3), tensor("int32", 2, 3))
case("STABLEHLO_PAD", real(3, 4), 0.5, edgePaddingLow=[1, -2], edgePaddingHigh=[0, 3], interiorPadding=[0, 2])


def with_body(name, function, field, *operands, formula=None, **options):
    """With no function, the body takes the second element."""
    net = Net()
    body, first, second = net.subgraph(real(), real())
    body.returns(body.add(f"STABLEHLO_{function}", first, second) if function else second)
    register(name, net.returns(net.add(name, *operands, **options, **{field: body.index})), formula=formula)


for function, start, spread in (("MAXIMUM", -9.0, [1, 1, 1]), ("ADD", 0.5, [1, 2, 1])):
    options = {"windowDimensions": [1, 3, 2], "windowStrides": [1, 2, 1], "windowDilations": [1, 1, 2]}
    options |= {"baseDilations": spread, "padding": [0, 0, 1, 2, -1, 1]}
    with_body("STABLEHLO_REDUCE_WINDOW", function, "bodySubgraphIndex", real(2, 5, 6), start, **options)


def as_last_case(name):
    """A formula for the next case, whose indices lack their last axis of 1. LiteRT would read past their shape."""
    net = CASES[next(key for key in reversed(CASES) if key.startswith(name))].net
    return lambda x, indices, *rest: LiteRT(net).run([x, indices[..., None], *rest])


# The indices and their axis, then the window's axes, the dropped and the indexed axes, and the shape of all windows.
X = real(3, 5, 4, fixed=[0, 2])
for function, indices, axis, window, dropped, indexed, shape, lengths in (
    (None, [[3], [0]], 1, [0, 2], [1], [1], (3, 2, 4), [3, 1, 4]),
    ("ADD", [[1], [4], [1], [7], [-1]], 1, [1, 2], [1], [1], (5, 3, 4), [3, 1, 4]),
    ("ADD", [1, 4, 1, 7, -1], 1, [1, 2], [1], [1], (5, 3, 4), [3, 1, 4]),
    ("MAXIMUM", [[[0, 1, 2], [2, 4, 3]], [[1, 5, 0], [0, 1, 2]]], 2, [], [0, 1, 2], [0, 1, 2], (2, 2), [1, 1, 1]),
    ("MULTIPLY", [[3, 0, -1], [1, 2, 0]], 0, [0, 2], [0], [2, 0], (2, 3, 3), [1, 2, 3]),
):
    scatter, gather = (
        {"indexVectorDim": axis, "formula": as_last_case(name) if axis == np.ndim(indices) else None}
        for name in ("STABLEHLO_SCATTER", "STABLEHLO_GATHER")
    )
    scatter |= {"updateWindowDims": window, "insertedWindowDims": dropped, "scatterDimsToOperandDims": indexed}
    operands = X, fed(indices), real(*shape, fixed=[0, 2])
    with_body("STABLEHLO_SCATTER", function, "updateComputationSubgraphIndex", *operands, **scatter)
    gather |= {"offsetDims": window, "collapsedSliceDims": dropped, "startIndexMap": indexed, "sliceSizes": lengths}
    case("STABLEHLO_GATHER", X, fed(indices), out=real(*shape), **gather)

for index in (-1, 0, 1, 2, 3):
    net = Net()
    branches = [net.subgraph(real(2, 3)) for _ in range(3)]
    for factor, (branch, x) in enumerate(branches, 2):
        branch.returns(branch.add("MUL", x, float(factor), out=real(2, 3)))
    indices = [branch.index for branch, _ in branches]
    chosen = net.add("STABLEHLO_CASE", fed(index), real(2, 3), out=real(2, 3), branchSubgraphIndices=indices)
    register("STABLEHLO_CASE", net.returns(chosen))
