"""LiteRT's XNNPACK delegate runs MediaPipe's layers. The other operators are checked against their definitions."""

import struct

import numpy as np

from formats.tflite.cases import case, drawn, fed, model, real

SAME, VALID = 1, 2


def pooling(padding, stride, size, activation=0):
    return struct.pack("<10i", padding, *stride[::-1], *size[::-1], activation, 0, 0, 0, 0)


for padding, kernel, stride, size in (
    (SAME, (2, 2), (2, 2), (8, 12)),
    (SAME, (4, 3), (2, 1), (8, 6)),
    (VALID, (3, 2), (2, 3), (9, 17)),
):
    operands = real(1, 4, 6, 3), drawn(real(2, *kernel, 3)), drawn(real(2))
    options = struct.pack("<3i", padding, *stride[::-1])
    case("Convolution2DTransposeBias", *operands, out=real(1, *size, 2), custom=options, delegated=True)


@model(delegated=True)
def pooled_and_unpooled(net):
    options, small = pooling(VALID, (2, 2), (2, 2)), real(1, 3, 2, 5)
    largest, places = net.add("MaxPoolingWithArgmax2D", real(1, 6, 4, 5), out=[small] * 2, custom=options)
    net.returns(
        largest,
        net.add("MaxUnpooling2D", net.add("NEG", largest, out=small), places, out=real(1, 6, 4, 5), custom=options),
    )


def overlapping_maxima(x):
    padded = np.pad(x, [(0, 0), (1, 1), (0, 1), (0, 0)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (1, 2))[:, ::2].reshape(1, 3, 4, 2, 6)
    return [windows.max(-1).clip(0), windows.argmax(-1).astype(np.float32) + np.float32(0.1)]


options = pooling(SAME, (2, 1), (3, 2), activation=1)
case("MaxPoolingWithArgmax2D", real(1, 5, 4, 2), out=[real()] * 2, custom=options, formula=overlapping_maxima)

CROP = {"left_rotation_idx": 1, "right_rotation_idx": 4, "target_rotation_radians": 0.3, "subset_idxs": [0, 2, 5]}
CROP |= {"output_height": 4, "output_width": 6, "scale_x": 1.5, "scale_y": 1.2}


def affine(angle=0, scale=(1, 1), shift=(0, 0)):
    matrix = np.eye(4)
    matrix[:2, :2] = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * scale
    matrix[:2, 3] = shift
    return matrix


def crop_matrix(landmarks):
    points = landmarks[0, :, 0] + 1j * landmarks[0, :, 1]
    angle = 0.3 - np.angle(points[4] - points[1])
    level = (points[[0, 2, 5]] * np.exp(1j * angle)).astype(complex).view(float).reshape(-1, 2)
    centre = complex(*(level.min(0) + level.max(0)) / 2) * np.exp(-1j * angle)
    scale = np.ptp(level, 0) * [1.5 / 6, 1.2 / 4]
    return [(affine(-angle, scale, (centre.real, centre.imag)) @ affine(shift=(-3, -2)))[None].astype(np.float32)]


def moved_landmarks(points, matrix):
    return [np.concatenate([points[..., :2] @ matrix[0, :2, :2].T + matrix[0, :2, 3], points[..., 2:]], -1)]


def sampled(image, matrix):
    result, (height, width) = np.zeros((1, 4, 6, 2), np.float32), image.shape[1:3]
    for row, column in np.ndindex(4, 6):
        x, y, *_ = matrix[0] @ [column + 0.5, row + 0.5, 0, 1] - 0.5
        if 0 <= x <= width - 1 and 0 <= y <= height - 1:
            rows, columns = ((1 - abs(np.arange(size) - at)).clip(0) for size, at in ((height, y), (width, x)))
            result[0, row, column] = np.einsum("h,w,hwc", rows, columns, image[0])
    assert 0 < np.count_nonzero(result) < result.size
    return [result]


case("Landmarks2TransformMatrix", real(1, 6, 3), custom=CROP, formula=crop_matrix)
for depth in (2, 3):
    case("TransformLandmarks", real(1, 5, depth, fixed=[2]), real(1, 4, 4), custom=b"", formula=moved_landmarks)
for matrix in (affine(0.4, (1.3, 0.8), (1, -0.5)), affine(shift=(2, 1))):
    case("TransformTensorBilinear", real(1, 5, 7, 2), fed(matrix[None], "float32"), custom=CROP, formula=sampled)
