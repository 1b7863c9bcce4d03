import numpy as np

from formats.tflite.cases import case, drawn, fed, model, of_kind, real, tensor
from formats.tflite.network import constant

INT32, INT64 = tensor("int32"), tensor("int64")

for kind in ("float32", "int8", "int32"):
    x = of_kind(kind, 2, 4, 6, 4)

    def moves(name, *operands, x=x, **options):
        case(name, x, *operands, steps=0, **options)

    moves("RESHAPE", [4, -1, 3])
    moves("TRANSPOSE", [3, 0, -2, 1])
    moves("EXPAND_DIMS", -2)
    moves("CONCATENATION", of_kind(kind, 2, 1, 6, 4), x, axis=-3)
    moves("PACK", x, drawn(x), valuesCount=3, axis=-1)
    moves("UNPACK", out=[x.result] * 4, num=4, axis=1)
    moves("TILE", [2, 1, 1, 3])
    moves("REVERSE_V2", [1, 2])
    moves("PAD", [[0, 1], [2, 0], [1, 1], [0, 0]])
    moves("PADV2", [[0, 0], [1, 2], [0, 1], [3, 0]], drawn(of_kind(kind, 1)))
    moves("PADV2", fed([[1, 0], [1, 2], [0, 1], [0, 0]]), of_kind(kind))
    moves("MIRROR_PAD", [[0, 1], [3, 2], [0, 0], [1, 0]], mode=0)
    moves("MIRROR_PAD", fed([[2, 0], [4, 1], [0, 0], [0, 1]]), mode=1)
    moves("SPACE_TO_DEPTH", blockSize=2)
    moves("DEPTH_TO_SPACE", blockSize=2)
    moves("SPACE_TO_BATCH_ND", [3, 2], [[2, 0], [1, 1]])
    moves("BATCH_TO_SPACE_ND", [2, 3], [[0, 1], [2, 3]], x=of_kind(kind, 12, 2, 3, 2))
    moves("SLICE", [0, 1, 2, 0], [-1, 2, -1, 3])
    moves("STRIDED_SLICE", [0, 3, 1, 0], [2, 0, 99, -1], [1, -2, 2, 1])
    moves("BROADCAST_TO", [2, 3, 4], x=of_kind(kind, 3, 1))
    case("SPLIT", -2, x, out=[x.result] * 3, numSplits=3, steps=0)
    moves("SPLIT_V", [1, -1, 2], 2, out=[x.result] * 3, numSplits=3)
    case("FILL", [2, 3], of_kind(kind), out=x.result, steps=0)

case("RESHAPE", real(2, 6), newShape=[3, -1])
case("RESHAPE", real(1, 1), newShape=[0])
case("RESHAPE", real(1, 1), constant([], "int32"))
case("RESHAPE", real(2, 6), fed([4, 3]))
case("RESHAPE", real(2, 6), fed([4, -1]).but(fixed=()), out=real(4, 3))
case("RESHAPE", of_kind("uint8", 2, 6), [12], out=of_kind("uint8", wider=2), steps=0)
case(
    "RESHAPE",
    drawn(tensor("int8", 2, 3, scale=[0.1, 0.2])),
    [2, 1, 3],
    out=tensor("int8", 2, 1, 3, scale=[0.1, 0.2]),
    steps=0,
)
case("SQUEEZE", real(1, 3, 1, 2), squeezeDims=[-2])
case("SQUEEZE", real(2, 1, 3, 1, fixed=[1, 3]), out=real(2, 3))
case("SQUEEZE", real(1, 1, 3, fixed=[1, 2]), out=real(3))
case("SHAPE", real(2, 3, 4), out=INT32, outType=2)
case("SHAPE", real(), out=INT64, outType=4)
case("RANK", real(2, 3), out=INT32)
case("ZEROS_LIKE", real(2, 3))
case("ZEROS_LIKE", tensor("int64", 4))
case("FILL", fed([3, 1], "int64"), True, out=tensor("bool"))
case("BROADCAST_TO", real(), fed([2, 2]))
case("BROADCAST_ARGS", fed([3, 1, 0]), fed([5, 1]))
case("BROADCAST_ARGS", constant([], "int64"), fed([2], "int64"))
case("RANGE", fed(2), 11, 3)
case("RANGE", 1.0, fed(-1.2), fed(-0.5))
case("RANGE", *(constant(bound, "int64") for bound in (4, 4, -1)))
case("TRANSPOSE", real(2, 1, 3, 2, 2, 3), [5, 2, 0, 4, 1, 3])
case("CONCATENATION", of_kind("uint8", 2, 3), of_kind("uint8", 2, 4, wider=0.4, zero_point=9), axis=1)
case("CONCATENATION", real(0, 3), real(2, 3))
case("CONCATENATION", *[tensor("bool", 2)] * 7)
case("PACK", INT32, 3, valuesCount=2)
case("TILE", real(2, 3), fed([0, 2], "int64"))
case("PAD", real(3), constant([[1, 2]], "int64"))
case("PADV2", real(2, 2), [[1, 0], [0, 1]], -np.inf)
case("REVERSE_SEQUENCE", real(4, 2, 3), fed([4, 0, 2]), seqDim=0, batchDim=2)
case("SPACE_TO_BATCH_ND", real(2, 5, 3), [4], fed([[1, 2]]))
case("BATCH_TO_SPACE_ND", real(4, 3, 2), [2], fed([[1, 2]]))
case("DILATE", real(2, 3, 2), [2, 1, 3], real())
case("DILATE", tensor("int32", 4), [3], 7)

X = real(4, 5, 3)
case("SLICE", X, fed([1, 0, 2]), fed([2, -1, 0]))
case("SLICE", X, fed([1, 2, 0], "int64"), constant([3, 1, -1], "int64"))
case("STRIDED_SLICE", X, [1, -1, 0], [3, 0, 0], [1, -1, 1], beginMask=1, endMask=6)
case("STRIDED_SLICE", X, [1, 3, -1], [0, 1, 0], [-1, -1, 1], beginMask=2, endMask=1, shrinkAxisMask=4)
case("STRIDED_SLICE", X, [2], [3], [1], shrinkAxisMask=1)
case("STRIDED_SLICE", X, [0, 1], [0, 2], [1, 1], ellipsisMask=1, shrinkAxisMask=2)
case("STRIDED_SLICE", X, [0, 1, 0, 0, 0], [0, 2, 0, 0, 2], [1] * 5, newAxisMask=9, shrinkAxisMask=2, ellipsisMask=4)
case("STRIDED_SLICE", X, [1, 0, 0], [3, 0, 0], [1, 1, 1], newAxisMask=4, ellipsisMask=2)
case("STRIDED_SLICE", X, [3, -99], [1, 99], [1, 3])
case("STRIDED_SLICE", X, fed([-3, 1, 2]), fed([4, 5, 3]), [1, 2, 1], shrinkAxisMask=4)
case("STRIDED_SLICE", X, fed([-3, 4, 0]), [2, -3, 3], [1, -1, 2], offset=True)
case("SPLIT_V", X, fed([2, 0, -1]), 1, out=[real()] * 3, numSplits=3)
case("SPLIT", 0, X, out=[real()], numSplits=1)
case("UNPACK", tensor("int32", 3), out=[INT32] * 3, num=3, axis=-1)
case("DYNAMIC_UPDATE_SLICE", X, real(4, 2, 3), fed([0, 2, 0]))
case("DYNAMIC_UPDATE_SLICE", of_kind("int8", 4, 5, 3), of_kind("int8", 2, 5, 1), fed([9, 1, -2], "int64"), steps=0)
case("DYNAMIC_UPDATE_SLICE", X, X, [1, 1, 1])


@model()
def shape_arithmetic(net):
    """How converters flatten a tensor whose batch is free."""
    x = net.input(real(2, 3, 4))
    shape = net.add("SHAPE", x, out=INT32, outType=2)
    batch = net.add("STRIDED_SLICE", shape, [0], [1], [1], shrinkAxisMask=1)
    rest = net.add("REDUCE_PROD", net.add("GATHER", shape, [1, 2]), [0])
    rows = net.add("RESHAPE", x, net.add("PACK", batch, rest, valuesCount=2))
    net.returns(net.add("FULLY_CONNECTED", rows, drawn(real(5, 12)), None), x, shape)


@model()
def rows_that_pass_a_test(net):
    """A squeeze of a list whose length the data decides. The file gives no rank for it."""
    positions = net.add("WHERE", fed([True, False, True]), out=INT64)
    net.returns(net.add("GATHER", real(3, 2), net.add("SQUEEZE", positions)))


@model(steps=0)
def zeros_in_a_16x8_model(net):
    """Converters give a tensor of zeros the scale 0."""
    x, zero = of_kind("int16", 2, 3), tensor("int16", scale=0.0)
    zeros = net.add("FILL", fed([1, 3]), zero.but(data=np.int16(0)), out=zero)
    net.returns(net.add("CONCATENATION", x, net.add("QUANTIZE", zeros, out=x.result)))
