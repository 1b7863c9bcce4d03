"""These have no one answer, so they are not among the cases."""

from formats.tflite.cases import fed, real, tensor
from formats.tflite.network import Net

RANDOM = {}
for name, operands, result in (
    ("RANDOM_UNIFORM", [[2, 4000]], real()),
    ("RANDOM_STANDARD_NORMAL", [fed([2, 4000])], real()),
    ("MULTINOMIAL", [fed([[0.0, 1, -99, 2], [90, 90, 89, 0]]), 4000], tensor("int64")),
):
    RANDOM[name] = net = Net()
    net.returns(net.add(name, *operands, out=result, seed=1, seed2=2))
