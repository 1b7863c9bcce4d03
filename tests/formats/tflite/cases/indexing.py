import numpy as np

from formats.tflite.cases import case, drawn, fed, of_kind, real, tensor
from formats.tflite.network import constant

INT32, INT64 = tensor("int32"), tensor("int64")


def indices(size, *shape, dtype="int32"):
    return tensor(dtype, *shape, bounds=(0, size - 1))


for kind in ("float32", "int8", "int64", "bool"):
    case("GATHER", of_kind(kind, 3, 4, 2), indices(4, 2, 3), axis=-2, steps=0)
    case("GATHER_ND", of_kind(kind, 3, 4, 2), indices(3, 5, 2, dtype="int64"), steps=0)
case("GATHER", real(3, 4), 2)
case("GATHER", real(3, 4), indices(4, 2, dtype="int16"), axis=1)
case("GATHER", real(2, 3, 4, 5), indices(4, 2, 6, 1), axis=2, batchDims=1)
case("GATHER", real(2, 3, 4), indices(4, 2, 3, 5), axis=2, batchDims=-1)
case("GATHER", real(2, 4), indices(4, 2), axis=1, batchDims=1)
case("GATHER_ND", real(3, 4), [2, 1])

for table in (
    real(6, 2, 3),
    tensor("int8", 6, 4, scale=0.1),
    tensor("uint8", 6, 4, scale=0.1),
    tensor("int8", 6, 2, 3, scale=np.linspace(0.1, 0.3, 6)),
    tensor("int4", 6, 4, scale=np.linspace(0.1, 0.3, 6)),
    tensor("int2", 6, 8, scale=0.5),
    tensor("int4", 6, 64, scale=np.arange(1, 13).reshape(6, 2) / 7, block=32),
):
    case("EMBEDDING_LOOKUP", indices(6, 5), drawn(table), out=real())
case("EMBEDDING_LOOKUP", indices(6, 5), drawn(of_kind("int8", 6, 4)), out=of_kind("int8"), steps=0)
for combiner in range(3):
    bags = fed([[0, 0, 0], [0, 0, 1], [1, 1, 0], [1, 1, 1], [1, 1, 2]])
    operands = indices(6, 5), bags, fed([2, 2, 3]), real(5, bounds=(0.5, 2)), drawn(real(6, 2, 3))
    case("EMBEDDING_LOOKUP_SPARSE", *operands, out=real(), combiner=combiner)

case("ONE_HOT", fed([[0, 3], [-1, 4]]), 4, 2.0, real(), out=real(), axis=-1)
case("ONE_HOT", indices(3, 2, 4, dtype="int64"), fed(3), True, False, out=tensor("bool"), axis=1)
for dtype in ("float32", "int32", "bool"):
    case("SCATTER_ND", indices(2, 6, 2), tensor(dtype, 6, 3), [2, 3, 3], out=tensor(dtype))
case("SCATTER_ND", indices(4, 2, 3, 1).but(fixed=[2]), real(2, 3), fed([5]), out=real())
case("SPARSE_TO_DENSE", fed([[0, 1], [2, 0]]), [3, 2], real(2), real(), out=real())
case("SPARSE_TO_DENSE", fed([1, 3], "int64"), fed([5], "int64"), 7, -1, out=INT32)
case("SPARSE_TO_DENSE", fed(2), [4], 1.0, 0.0, out=real())
case("SEGMENT_SUM", real(5, 2), fed([0, 0, 1, 2, 2]))
case("SEGMENT_SUM", tensor("int32", 3), [0, 1, 1])
for name in ("MAX", "MIN", "PROD", "SUM"):
    case(f"UNSORTED_SEGMENT_{name}", real(5, 2), fed([2, 0, -1, 2, 0]), 3)
    case(f"UNSORTED_SEGMENT_{name}", tensor("int32", 2, 2, 3), fed([[3, 0], [-5, 3]]), fed([5]))
case("MATRIX_DIAG", real(2, 3))
case("MATRIX_DIAG", of_kind("int8", 3), steps=0)
case("MATRIX_SET_DIAG", real(2, 4, 3), real(2, 3))
case("MATRIX_SET_DIAG", tensor("int32", 2, 4), tensor("int32", 2))

case("TOPK_V2", real(2, 3, 7), 3, out=[real(), INT32])
case("TOPK_V2", of_kind("uint8", 3, 9, bounds=(0, 3)), fed(5), out=[of_kind("uint8"), tensor("int16")], steps=0)
case("WHERE", tensor("bool", 3, 4), out=INT64)
case("WHERE", fed([0.0, 1.5, 0.0, -2.0]), out=INT64)
case("UNIQUE", tensor("int32", 12, bounds=(-2, 3)), out=[INT32, INT32], idxOutType=2)
case("UNIQUE", fed([2.5, 1.0, 2.5, 0.5]), out=[real(), INT64], idxOutType=4)

BOXES, SCORES = real(30, 4, bounds=(0, 1)), real(30, bounds=(0, 1))
for most in (4, fed(40)):
    case("NON_MAX_SUPPRESSION_V4", BOXES, SCORES, most, 0.2, fed(0.3), out=[INT32, INT32])
    case("NON_MAX_SUPPRESSION_V5", BOXES, SCORES, most, 0.6, 0.3, 0.1, out=[INT32, real(), INT32])
case("NON_MAX_SUPPRESSION_V5", BOXES, SCORES, 3, 0.5, 2.0, 0.0, out=[INT32, real(), INT32])
case("NON_MAX_SUPPRESSION_V4", fed([[0.0, 0, 1, 2], [0, 0, 1, 1]]), fed([0.9, 0.8]), 2, 0.5, 0.0, out=[INT32, INT32])

# LiteRT leaves unused places as they were in fast suppression, so those cases fill all of them.
DETECTION = {"num_classes": 3, "nms_iou_threshold": 0.3, "nms_score_threshold": 0.4, "max_classes_per_detection": 1}
DETECTION |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0, "max_detections": 5}
ANCHORS = drawn(real(40, 4, bounds=(0.1, 0.6)))
for columns, options in (
    (4, {}),
    (3, {"max_classes_per_detection": 2}),
    (4, {"use_regular_nms": True, "detections_per_class": 2}),
    (3, {"use_regular_nms": True, "max_detections": 30, "nms_score_threshold": 0.9}),
):
    operands = real(1, 40, 6), real(1, 40, columns, bounds=(0, 1)), ANCHORS
    case("TFLite_Detection_PostProcess", *operands, out=[real()] * 4, custom=DETECTION | options)
for is_regular in (False, True):  # many scores are equal, also to the threshold
    scores = tensor("uint8", 1, 40, 4, scale=0.25, bounds=(0, 2))
    operands = of_kind("uint8", 1, 40, 4), scores, constant(ANCHORS.data * 256, "uint8", scale=2**-8)
    options = {"use_regular_nms": is_regular, "nms_score_threshold": 0.5}
    case("TFLite_Detection_PostProcess", *operands, out=[real()] * 4, custom=DETECTION | options)

case("HASHTABLE_LOOKUP", indices(6, 9), [-1, 2, 3, 5], drawn(real(4, 3)), out=[real(), tensor("uint8")])
for kind, dtype, row, weights in (
    (1, "int32", (), []),
    (2, "uint8", (3,), [real(5)]),
    (2, "int32", (3,), []),
    (1, "float32", (2, 3), [real(5)]),
):
    case("LSH_PROJECTION", drawn(real(3, 7)), tensor(dtype, 5, *row, fixed=[1, 2]), *weights, out=INT32, type=kind)
