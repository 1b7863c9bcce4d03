import numpy as np

from formats.tflite.cases import KINDS, RELU, RELU6, SAME, VALID, case, drawn, fed, model, of_kind, real, tensor
from formats.tflite.network import make

#: Where both sides round the input to 8 bits, a tie may still fall either way.
DYNAMIC = 1e-3


def quantized_weights(dtype, *shape, axis=0, per_channel=True):
    step = {"int8": 0.002, "int4": 0.03, "int2": 0.1}[dtype]
    scale = step * np.linspace(0.6, 1, shape[axis]) if per_channel else step
    return drawn(tensor(dtype, *shape, scale=scale, axis=axis, bounds=(-127, 127) if dtype == "int8" else None))


def parameters(kind, *shape, axis=0, dtype="int8", per_channel=True):
    """Weights and bias for activations of that kind."""
    if kind == "float32":
        return drawn(real(*shape)), drawn(real(shape[axis]))
    weights = quantized_weights(dtype, *shape, axis=axis, per_channel=per_channel)
    if kind == "uint8":
        weights = drawn(tensor(kind, *shape, scale=0.002, zero_point=131))
    scale = np.float32(weights.scale) * np.float32(of_kind(kind).scale)
    most = int(0.5 / scale.max())
    return weights, drawn(
        tensor("int64" if kind == "int16" else "int32", shape[axis], scale=scale, bounds=(-most, most))
    )


def window(padding, height, width, **others):
    return {"padding": padding, "strideH": height, "strideW": width, **others}


for kind in KINDS:
    image = of_kind(kind, 2, 7, 6, 4)
    case("CONV_2D", image, *parameters(kind, 5, 3, 2, 4), **window(SAME, 2, 1), fusedActivationFunction=RELU6)
    case("CONV_2D", image, *parameters(kind, 3, 2, 3, 4), **window(VALID, 1, 1, dilationHFactor=3, dilationWFactor=2))
    case("CONV_2D", image.but(fixed=[3]), *parameters(kind, 6, 2, 2, 2), **window(SAME, 1, 3))
    case("DEPTHWISE_CONV_2D", image, *parameters(kind, 1, 3, 2, 8, axis=3), **window(SAME, 1, 2, depthMultiplier=2))
    dilated = window(VALID, 1, 1, depthMultiplier=1, dilationHFactor=2, fusedActivationFunction=RELU)
    case("DEPTHWISE_CONV_2D", image, *parameters(kind, 1, 3, 3, 4, axis=3), **dilated)
    weights, bias = parameters(kind, 3, 3, 2, 4)
    case("TRANSPOSE_CONV", [2, 13, 12, 3], weights, image, bias, out=image.result, **window(SAME, 2, 2))
    case("FULLY_CONNECTED", image, *parameters(kind, 5, 8, per_channel=False), fusedActivationFunction=RELU)
    case("FULLY_CONNECTED", image, *parameters(kind, 5, 4), keepNumDims=True)
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        case(name, image, **window(SAME, 2, 1), filterHeight=3, filterWidth=2)
        case(name, image, **window(VALID, 1, 3), filterHeight=2, filterWidth=3, fusedActivationFunction=RELU)
case(
    "AVERAGE_POOL_2D",
    of_kind("uint8", 1, 4, 4, 3),
    out=of_kind("uint8", wider=2),
    **window(SAME, 1, 1),
    filterHeight=9,
    filterWidth=1,
)
case("MAX_POOL_2D", real(1, 5, 5, 3), **window(VALID, 2, 2), filterHeight=1, filterWidth=1)
case("L2_POOL_2D", real(2, 7, 6, 3), **window(SAME, 2, 1), filterHeight=3, filterWidth=2)
case(
    "L2_POOL_2D",
    real(1, 4, 6, 3, bounds=(-9, 9)),
    **window(VALID, 2, 2),
    filterHeight=2,
    filterWidth=2,
    fusedActivationFunction=RELU6,
)

IMAGE, INT8_IMAGE = real(2, 5, 4, 4), of_kind("int8", 2, 5, 4, 4)
case("CONV_2D", IMAGE, real(3, 2, 2, 4, fixed=range(4)), real(3), **window(SAME, 1, 1), products_on_xnnpack=False)
case("CONV_2D", INT8_IMAGE, *parameters("int8", 4, 3, 3, 4, dtype="int4"), **window(SAME, 1, 1))
case("CONV_2D", IMAGE, quantized_weights("int8", 5, 3, 3, 4), drawn(real(5)), **window(SAME, 2, 1), tolerance=DYNAMIC)
case(
    "DEPTHWISE_CONV_2D",
    IMAGE,
    quantized_weights("int8", 1, 3, 3, 4, axis=3),
    drawn(real(4)),
    **window(SAME, 1, 1, depthMultiplier=1),
    tolerance=DYNAMIC,
)
case(
    "DEPTHWISE_CONV_2D",
    INT8_IMAGE,
    *parameters("int8", 1, 2, 2, 4, axis=3, dtype="int4"),
    **window(SAME, 1, 1, depthMultiplier=1),
)

for shape, kernel, geometry in (
    ([2, 10, 8, 3], (4, 4), window(SAME, 2, 2)),
    ([2, 15, 10, 3], (2, 1), window(SAME, 3, 3)),
    ([2, 12, 6, 3], (3, 3), window(VALID, 2, 1, fusedActivationFunction=RELU)),
):
    for given in (shape, fed(shape)):
        case("TRANSPOSE_CONV", given, drawn(real(3, *kernel, 4)), IMAGE, out=real(), **geometry)
case(
    "TRANSPOSE_CONV",
    [2, 10, 8, 3],
    quantized_weights("int8", 3, 3, 3, 4),
    IMAGE,
    drawn(real(3)),
    out=real(),
    **window(SAME, 2, 2),
    tolerance=DYNAMIC,
)

VOLUME = real(2, 4, 5, 3, 2)
case(
    "CONV_3D",
    VOLUME,
    drawn(real(3, 2, 2, 2, 3)),
    drawn(real(3)),
    **window(SAME, 1, 2, strideD=3, fusedActivationFunction=RELU),
)
case(
    "CONV_3D",
    VOLUME,
    drawn(real(2, 2, 1, 2, 3)),
    **window(VALID, 1, 1, strideD=1, dilationDFactor=2, dilationHFactor=3),
)
case(
    "CONV_3D_TRANSPOSE",
    [2, 7, 5, 9, 3],
    drawn(real(3, 2, 2, 3, 2)),
    VOLUME,
    drawn(real(3)),
    out=real(),
    **window(SAME, 1, 3, strideD=2),
)
case(
    "CONV_3D_TRANSPOSE",
    fed([2, 10, 11, 4, 3]),
    drawn(real(2, 2, 2, 3, 2)),
    VOLUME,
    out=real(),
    **window(VALID, 2, 1, strideD=2, dilationDFactor=2, fusedActivationFunction=RELU6),
)

case("FULLY_CONNECTED", real(8), drawn(real(3, 8)), None)
case("FULLY_CONNECTED", real(2, 3, 8), real(5, 8), real(5), keepNumDims=True, fusedActivationFunction=RELU)
case("FULLY_CONNECTED", of_kind("int8", 3, 8), of_kind("int8", 5, 8, wider=0.1, zero_point=0), None)
case("FULLY_CONNECTED", of_kind("int8", 3, 8), *parameters("int8", 4, 8, dtype="int4"))
case("FULLY_CONNECTED", of_kind("int8", 3, 8), *parameters("int8", 4, 8, dtype="int2"))
case("FULLY_CONNECTED", of_kind("uint8", 3, 8), *parameters("uint8", 4, 8), out=of_kind("int16"))
for dtype, per_channel in (("int8", False), ("int8", True), ("int4", True)):
    weights = quantized_weights(dtype, 6, 32, per_channel=per_channel)
    case("FULLY_CONNECTED", real(3, 32), weights, drawn(real(6)), out=real(3, 6), tolerance=DYNAMIC, delegated=True)
weights = drawn(tensor("int4", 6, 64, block=32, scale=np.arange(1, 13).reshape(6, 2) / 64))
case("FULLY_CONNECTED", real(3, 64), weights, drawn(real(6)), tolerance=DYNAMIC)
weights = quantized_weights("int8", 6, 32, per_channel=False)
legacy = weights.but(dtype="uint8", data=weights.data.view(np.uint8))
case("FULLY_CONNECTED", real(3, 32), legacy, drawn(real(6)), asymmetricQuantizeInputs=True, tolerance=DYNAMIC)


@model()
def shuffled_weights(net):
    x, (weights, bias) = of_kind("uint8", 1, 32, zero_point=128), parameters("uint8", 8, 32)
    weights = weights.but(zero_point=128, data=np.where(weights.data == 128, 1, weights.data))
    outputs = [of_kind("int16", wider=2), tensor("uint8", 1, 32)]
    net.returns(net.add("FULLY_CONNECTED", x, weights, bias, out=outputs, weightsFormat=1)[0])


@model()
def half_precision_weights(net):
    weights, bias = (
        net.add("DEQUANTIZE", drawn(tensor("float16", *shape)), out=real()) for shape in ((40, 3, 3, 4), (40,))
    )
    net.returns(net.add("CONV_2D", IMAGE, weights, bias, **window(SAME, 1, 1)))


def sparse(dense, block=()):
    """Compressed along the last axis, in blocks of that shape if there is one."""
    values, sizes = dense.data, dense.shape
    if block:
        sizes = (sizes[0] // block[0], sizes[1] // block[1])
        values = values.reshape(sizes[0], block[0], sizes[1], block[1]).transpose(0, 2, 1, 3)
    is_kept = np.random.default_rng(0).random(sizes) < 0.5
    edges, columns = [0, *is_kept.sum(-1).cumsum()], np.nonzero(is_kept)[-1]
    compressed = make("DimensionMetadata", format=1, arraySegmentsType=2, arrayIndicesType=3)
    compressed.arraySegments, compressed.arrayIndices = (
        make("Uint16Vector", values=edges),
        make("Uint8Vector", values=[*columns]),
    )
    blocked = [axis for axis, size in enumerate(block) if size > 1]
    levels = [make("DimensionMetadata", denseSize=size) for size in (*sizes[:-1], *(block[axis] for axis in blocked))]
    levels.insert(len(sizes) - 1, compressed)
    sparsity = make("SparsityParameters", traversalOrder=[*range(len(levels))], blockMap=blocked, dimMetadata=levels)
    return dense.but(data=values[is_kept], fields={"sparsity": sparsity})


case("DENSIFY", sparse(drawn(real(2, 3, 4, 5))))
case("DENSIFY", sparse(drawn(tensor("int8", 4, 6)), (2, 3)))
case("DENSIFY", sparse(drawn(tensor("float16", 4, 6)), (2, 1)))
weights = sparse(drawn(real(4, 16)), (1, 4))
level = weights.fields["sparsity"].dimMetadata[1]
level.arraySegmentsType = level.arrayIndicesType = 1
level.arraySegments, level.arrayIndices = (
    make("Int32Vector", values=x.values) for x in (level.arraySegments, level.arrayIndices)
)
case("FULLY_CONNECTED", real(3, 16), weights, drawn(real(4)))

for adjoint_x, adjoint_y in np.ndindex(2, 2):
    left, right = (3, 4)[:: -1 if adjoint_x else 1], (4, 5)[:: -1 if adjoint_y else 1]
    case("BATCH_MATMUL", real(2, 1, *left), real(3, *right), adjX=adjoint_x, adjY=adjoint_y)
    case("BATCH_MATMUL", real(*left), drawn(real(1, *right)), adjX=adjoint_x, adjY=adjoint_y)
for kind in ("int8", "int16"):
    case("BATCH_MATMUL", of_kind(kind, 2, 3, 4), of_kind(kind, 2, 4, 5), out=of_kind(kind, wider=5))
    case("BATCH_MATMUL", of_kind(kind, 2, 3, 4), drawn(of_kind(kind, 4, 5, zero_point=0)), out=of_kind(kind, wider=5))
case("BATCH_MATMUL", of_kind("int8", 2, 3, 4), of_kind("int8", 2, 4, 5), out=tensor("int32"), products_on_xnnpack=False)
for batch in ((), (2,)):
    weights = quantized_weights("int8", *batch, 16, 5, per_channel=False)
    case("BATCH_MATMUL", real(2, 3, 16), weights, asymmetricQuantizeInputs=True, tolerance=DYNAMIC)
for size, shape in ((4, (3, 8)), (512, (1, 2, 1024))):
    options = {"hadamard_size": size, "random_binary_vector": [1] * size}
    case("aeq.hadamard_rotation", real(*shape), out=real(*shape), custom=options)

for kind in KINDS:
    image = of_kind(kind, 2, 3, 4, 2)
    for corners, centres in ((False, False), (True, False), (False, True)):
        sampling = {"alignCorners": corners, "halfPixelCenters": centres}
        case("RESIZE_BILINEAR", image, [5 if corners else 6, 7 if corners else 2], **sampling)
        case("RESIZE_NEAREST_NEIGHBOR", image, [7, 3], **sampling, steps=0)
for corners, centres in np.ndindex(2, 2):
    sampling = {"alignCorners": corners, "halfPixelCenters": centres}
    case("RESIZE_NEAREST_NEIGHBOR", real(1, 3, 4, 2), [9, 8], **sampling)
    case("RESIZE_NEAREST_NEIGHBOR", real(1, 14, 5, 1), fed([23, 1]), **sampling)
    # The last bit of a position decides a pixel in these.
    case("RESIZE_NEAREST_NEIGHBOR", real(1, 2, 3, 1), [82, 123], **sampling)
    case("RESIZE_NEAREST_NEIGHBOR", real(1, 2, 3, 1), [83, 165], **sampling)
case("RESIZE_NEAREST_NEIGHBOR", tensor("uint8", 1, 2, 2, 3), [4, 4])
case("RESIZE_BILINEAR", real(1, 5, 4, 2), fed([7, 11]), halfPixelCenters=True)
case("RESIZE_BILINEAR", real(1, 5, 4, 2), [1, 9], alignCorners=True)
