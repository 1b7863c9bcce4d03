import numpy as np

from formats.tflite.cases import (
    KINDS,
    QPARAMS,
    RELU,
    RELU6,
    RELU_N1_TO_1,
    case,
    drawn,
    fed,
    model,
    of_kind,
    real,
    tensor,
)
from formats.tflite.network import constant

BOOL = tensor("bool")

for name in (
    "ABS",
    "CEIL",
    "COS",
    "ELU",
    "EXP",
    "FLOOR",
    "HARD_SWISH",
    "LOGISTIC",
    "NEG",
    "SIGN",
    "SIN",
    "SQUARE",
    "TANH",
):
    case(name, real(2, 3, 5, bounds=(-4, 4)))
for name in ("LOG", "RSQRT", "SQRT"):
    case(name, real(7, bounds=(0.1, 9)))
    case(name, of_kind("int8", 40, bounds=(10, 127)))
for name in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"):
    case(name, real(3, 9, bounds=(-8, 8)))
    case(name, of_kind("int8", 40, wider=3), out=of_kind("int8", wider=2))
for name in ("ABS", "NEG", "SIGN"):
    case(name, tensor("int32", 9))
case("ROUND", fed([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.4, 2.6]))
case("LOGICAL_NOT", tensor("bool", 2, 5))
case("ABS", of_kind("int16", 30))
case("NEG", of_kind("int8", 30, bounds=(-127, 127)), steps=0)
case("EXP", of_kind("int8", 30), out=of_kind("int8", wider=7))
case("HARD_SWISH", of_kind("uint8", 50))
case("ELU", of_kind("int8", 50))
for kind, zero_point in (("int8", 0), ("uint8", 128)):
    case("LOGISTIC", of_kind(kind, 50), out=of_kind(kind, scale=2**-8, zero_point=zero_point - 128))
    case("TANH", of_kind(kind, 50), out=of_kind(kind, scale=2**-7, zero_point=zero_point))
for name, function in (("LOGISTIC", lambda x: 1 / (1 + np.exp(-x))), ("TANH", np.tanh)):
    x, unit = of_kind("int16", 50, scale=2**-12), of_kind("int16", scale=2**-15)
    # We give the nearest step to the true value. LiteRT's fixed-point series are up to 12 steps from that.
    case(
        name,
        x,
        out=unit,
        formula=lambda x, f=function: [np.rint(f(x / 2**12) * 2**15).clip(max=32767).astype(np.int16)],
    )
    case(name, x, out=unit, steps=12)
for kind in KINDS:
    case("LEAKY_RELU", of_kind(kind, 4, 9), alpha=0.3)
for approximate in (False, True):
    case("GELU", real(40), approximate=approximate)
case("GELU", of_kind("int8", 40))

for kind in KINDS:
    case("ADD", of_kind(kind, 2, 1, 5), of_kind(kind, 3, 1, wider=0.7), out=of_kind(kind, wider=2))
    case("SUB", drawn(of_kind(kind, 5)), of_kind(kind, 3, 5), fusedActivationFunction=RELU)
    case(
        "MUL", of_kind(kind, 2, 3, 1, 2), of_kind(kind, 4, 1), out=of_kind(kind, wider=3), fusedActivationFunction=RELU6
    )
    case("MAXIMUM", of_kind(kind, 3, 4), of_kind(kind, 4))
    case("MINIMUM", of_kind(kind, 3, 4), drawn(of_kind(kind)))
for kind in ("float32", "int8", "uint8"):
    case("PRELU", of_kind(kind, 1, 2, 3, 4), drawn(of_kind(kind, 1, 1, 4, wider=0.2)))
case("PRELU", of_kind("int16", 2, 3, 4), drawn(of_kind("int8", 4, wider=0.2)))
for kind in ("float32", "int8", "int32"):
    case("SQUARED_DIFFERENCE", of_kind(kind, 3, 4), of_kind(kind, 3, 1), out=of_kind(kind, wider=8))
for dtype in ("int32", "int64"):
    case("ADD", tensor(dtype, 3, 4), tensor(dtype), fusedActivationFunction=RELU6)
    case("SUB", tensor(dtype, 3, 4), tensor(dtype, 4), fusedActivationFunction=RELU)
    case("MUL", tensor(dtype, 3, 4), tensor(dtype, 3, 1))
    case("MAXIMUM", tensor(dtype, 6), tensor(dtype, 6))
case("ADD", real(), real())
case("ADD", real(2, 1, 2, 1, 2, 3), real(2, 1, 3, 1, 1))
case("ADD", tensor("float16", 3, 4), tensor("float16", 4), tolerance=1e-3)
case("ADD", tensor("int32", 9, scale=0.5), tensor("int32", 9, scale=2.0, bounds=(0, 9)), steps=0)
case("DIV", real(3, 4), real(4, bounds=(0.5, 2)), fusedActivationFunction=RELU_N1_TO_1)
case("DIV", of_kind("uint8", 3, 4), of_kind("uint8", 3, 4, bounds=(160, 255)))
for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
    case(name, tensor("int32", 5, 4), fed([3, -3, 2, -4]))
    case(name, real(5, 4, bounds=(-9, 9)), fed([3.0, -3.0, 0.7, -0.4]))
case("POW", real(3, 4, bounds=(0.1, 3)), real(4))
case("POW", real(3, 4), 2.0)
case("POW", tensor("int32", 3, 4), fed([0, 1, 2, 3]))
case("ATAN2", real(3, 4), real(3, 4))
case("ADD_N", real(2, 3), real(2, 3), real(2, 3))
case("ADD_N", tensor("int32", 4), tensor("int32", 4))
for name in ("LOGICAL_AND", "LOGICAL_OR"):
    case(name, tensor("bool", 3, 4), tensor("bool", 4))
for dtype in ("int8", "uint16", "int32"):
    case("BITWISE_XOR", tensor(dtype, 3, 4), tensor(dtype, 4))
    case("RIGHT_SHIFT", tensor(dtype, 3, 5, bounds=(0, np.iinfo(dtype).max)), fed([0, 1, 3, 7, 40], dtype))
case("RIGHT_SHIFT", fed([-100, -100, 100, -7]), fed([-1, 40, -3, 1]))

for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(name, tensor("int32", 4, 6, bounds=(0, 2)), tensor("int32", 6, bounds=(0, 2)), out=BOOL)
    case(name, fed([[1.0], [2.0], [3.0]]), [2.0, 3.0], out=BOOL)
case("LESS", of_kind("int8", 30), of_kind("int8", 30, wider=0.5, zero_point=20), out=BOOL)
case("EQUAL", tensor("bool", 9), tensor("bool", 9), out=BOOL)
for kind in ("float32", "int8", "int64"):
    case("SELECT", tensor("bool", 3, 3), of_kind(kind, 3, 3), of_kind(kind, 3, 3), out=of_kind(kind), steps=0)
    case("SELECT_V2", tensor("bool", 3), of_kind(kind, 2, 3, 1), of_kind(kind), out=of_kind(kind), steps=0)
case("SELECT", fed([True, False, True]), real(3, 3), real(3, 3), out=real())
case("SELECT", tensor("bool"), real(2, 3), real(2, 3), out=real())

for kind in QPARAMS:
    case("QUANTIZE", real(40, bounds=(-4, 4)), out=of_kind(kind))
    case("DEQUANTIZE", of_kind(kind, 2, 9), out=real())
    case("QUANTIZE", of_kind(kind, 40), out=of_kind("int8", wider=0.8))
case("QUANTIZE", of_kind("int8", 40), out=of_kind("uint8"))
case("QUANTIZE", of_kind("int16", 40), out=tensor("int32", scale=1e-5))
case("QUANTIZE", tensor("int32", 40, scale=1e-3, bounds=(-4000, 4000)), out=of_kind("int8"))
case("QUANTIZE", real(4, 3, fixed=[1]), out=tensor("int8", 4, 3, scale=[0.01, 0.02, 0.04], axis=1))
case("DEQUANTIZE", tensor("float16", 2, 9), out=real())
for spec in (
    tensor("float16", 2, 3),
    tensor("int8", 2, 3, scale=[0.1, 0.2, 0.3], axis=1),
    tensor("int8", 2, 3, scale=[0.1, 0.0], zero_point=0),
    tensor("int4", 3, 3, scale=0.5, zero_point=1),
    tensor("uint4", 3, 3, scale=0.5, zero_point=5),
    tensor("int2", 3, 3, scale=0.5),
):

    @model()
    def dequantized_constant(net, spec=spec):
        net.returns(net.add("ADD", real(3), net.add("DEQUANTIZE", drawn(spec), out=real())))


for source, target in (
    ("float32", "float16"),
    ("float16", "int32"),
    ("float32", "bool"),
    ("bool", "float32"),
    ("int32", "uint8"),
    ("int64", "float32"),
    ("int32", "float64"),
    ("uint8", "int64"),
):
    case("CAST", tensor(source, 12), out=tensor(target))
for target in ("uint8", "int16", "int32", "uint32", "int64"):
    case("CAST", fed([-1e30, -70000.5, -1.9, -0.5, 2.9, 255.9, 256, 2**31, 1e30, np.inf, np.nan]), out=tensor(target))
case("CAST", of_kind("uint8", 12), out=real())
case("CAST", tensor("int32", 12, bounds=(0, 255)), out=of_kind("uint8"), steps=0)
case("CAST", drawn(tensor("int4", 7)), out=real())
case("CAST", constant([1.5, -2.25], "bfloat16"), out=real())
case("BITCAST", real(2, 3), out=tensor("int32"))
case("BITCAST", tensor("int32", 2, 3), out=tensor("uint8"))
case("BITCAST", tensor("int16", 3, 2), out=tensor("uint32"))
case("FAKE_QUANT", real(60), min=-1.3, max=0.9, numBits=8)
case("FAKE_QUANT", real(60), min=0.2, max=1.7, numBits=4)
