from formats.tflite.cases import KINDS, case, fed, of_kind, real, tensor
from formats.tflite.network import constant

for kind in KINDS:
    x = of_kind(kind, 2, 3, 4, 2)
    case("MEAN", x, [1, 2], out=of_kind(kind, wider=0.5), keepDims=True)
    case("SUM", x, [-1, 0, 3], out=of_kind(kind, wider=3))
    case("REDUCE_MAX", x, 1, steps=0)
    case("REDUCE_MIN", x, [0, 2], keepDims=True, steps=0)
for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
    case(name, tensor("int32", 3, 4), [1])
    case(name, real(2, 3), constant([], "int32"))
    case(name, real(2, 3), [0, 1])
case("REDUCE_MAX", of_kind("int8", 3, 4), [1], out=of_kind("int8", 3, wider=2), delegated=True, steps=0)
case("SUM", real(), [0])
case("SUM", real(0, 3), [0])
case("REDUCE_PROD", of_kind("int8", 6, 2), [1], out=of_kind("int8", wider=3))
for name in ("REDUCE_ALL", "REDUCE_ANY"):
    case(name, tensor("bool", 9, 2), [1], keepDims=True)

for name in ("ARG_MAX", "ARG_MIN"):
    case(name, real(2, 5, 3), 1, out=tensor("int64"), outputType=4)
    case(name, of_kind("uint8", 6, 9, bounds=(0, 2)), constant([-1], "int64"), out=tensor("int32"), outputType=2)
    case(name, tensor("bool", 6, 3), 1, out=tensor("int32"), outputType=2)
for exclusive in (False, True):
    for reverse in (False, True):
        case("CUMSUM", real(2, 4, 3), -2, exclusive=exclusive, reverse=reverse)
case("CUMSUM", tensor("int64", 5), 0, exclusive=True)
for dtype in ("float32", "float64", "int32"):
    case("BUCKETIZE", tensor(dtype, 3, 9), out=tensor("int32"), boundaries=[-1.0, 0.0, 0.0, 0.5, 3.0])
for function, dtype, start in (
    (1, "float32", 0),
    (2, "int32", 1),
    (3, "int8", 2),
    (4, "float32", 0.5),
    (5, "bool", 1),
    (6, "bool", 0),
):
    windows = (constant(values, "int64") for values in ([2, 2], [1, 3], [2, 1]))
    case("REDUCE_WINDOW", tensor(dtype, 5, 7), constant(start, dtype), *windows, reduceFunction=function)

case("SOFTMAX", real(2, 3, 5), beta=1.0)
case("SOFTMAX", real(7), beta=0.3)
case("LOG_SOFTMAX", real(3, 5, bounds=(-90, 90)))
for kind, lowest in (("int8", -128), ("uint8", 0)):
    case("SOFTMAX", of_kind(kind, 3, 5), out=of_kind(kind, scale=2**-8, zero_point=lowest), beta=2.0)
    case("LOG_SOFTMAX", of_kind(kind, 3, 5), out=of_kind(kind, scale=2**-4, zero_point=lowest + 255))
    case("L2_NORMALIZATION", of_kind(kind, 3, 5), out=of_kind(kind, scale=2**-7, zero_point=lowest + 128))
# LiteRT takes the powers and the reciprocal from tables of 513 entries.
case("SOFTMAX", of_kind("int16", 3, 5), out=of_kind("int16", scale=2**-15), beta=1.0, steps=8)
case("L2_NORMALIZATION", real(2, 3, 5))
case("L2_NORMALIZATION", fed([[0.0, 0.0], [3e-7, 4e-7], [3.0, 4.0]]))
for radius in (0, 2, 20):
    case("LOCAL_RESPONSE_NORMALIZATION", real(1, 2, 3, 7), radius=radius, bias=1.5, alpha=0.4, beta=0.75)
