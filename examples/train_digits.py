"""Trains the example model, which reads a digit drawn on an 8 by 8 grid, and writes it as ONNX.

The drawings are made here, from pen strokes that are bent, stretched and shifted at random. It takes a few seconds.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Floats = NDArray[np.float32]

GRID = 8
HIDDEN = 64
DRAWINGS = 40_000
BATCH = 256
STEPS = 6000
TARGET = Path(__file__).with_name("models") / "digits.onnx"
# Ways to write each digit: pen paths through points "xy" of a 5 by 9 lattice, with y pointing down.
PATHS = (
    ("10 30 42 46 38 18 06 02 10", "00 40 48 08 00"),
    ("20 28", "12 20 28", "12 20 28 18 38"),
    ("01 10 30 41 43 08 48", "00 40 44 04 08 48"),
    ("01 10 30 42 34 24 34 46 38 18 07", "00 40 44 14 44 48 08"),
    ("38 30 05 45", "00 04 44 40 48"),
    ("40 00 04 34 45 47 38 08", "40 00 04 44 48 08"),
    ("30 10 03 07 18 38 47 45 34 04", "40 00 08 48 44 04"),
    ("00 40 18", "00 40 48", "00 40 24 28"),
    ("14 02 10 30 42 34 14 06 18 38 46 34", "04 00 40 48 08 04 44"),
    ("44 14 03 01 10 30 41 45 38 18", "44 04 00 40 48 08"),
)


def draw(digit: int, random: np.random.Generator) -> Floats:
    path = PATHS[digit][random.integers(len(PATHS[digit]))]
    points = np.array([[int(point[0]) / 4, int(point[1]) / 8] for point in path.split()]) - 0.5
    points = (points + random.normal(0, 0.03, points.shape)) * random.uniform((3, 5), (6, 7.2))
    points[:, 0] += random.normal(0, 0.12) * points[:, 1]
    points += (GRID - 1) / 2 + random.uniform(-1, 1, 2) * (1, 0.6)
    ink = np.concatenate([np.linspace(start, end, 12) for start, end in pairwise(points)])
    columns, rows = np.rint(ink).clip(0, GRID - 1).astype(int).T
    image = np.zeros((GRID, GRID), np.float32)
    image[rows, columns] = 1
    return np.abs(image - (random.random(image.shape) < 0.01)).ravel()


def forward(weights: list[Floats], images: Floats) -> tuple[Floats, Floats]:
    hidden = np.maximum(images @ weights[0] + weights[1], 0)
    return hidden, hidden @ weights[2] + weights[3]


def train(images: Floats, digits: NDArray[np.int64], random: np.random.Generator) -> list[Floats]:
    """Gradient descent with momentum, on the cross-entropy."""
    shapes = ((GRID * GRID, HIDDEN), (HIDDEN,), (HIDDEN, 10), (10,))
    weights = [random.normal(0, 0.1, shape).astype(np.float32) for shape in shapes]
    velocities = [np.zeros_like(weight) for weight in weights]
    for step in range(STEPS):
        batch = random.integers(len(images), size=BATCH)
        hidden, scores = forward(weights, images[batch])
        error = np.exp(scores - scores.max(1, keepdims=True))
        error = (error / error.sum(1, keepdims=True) - np.eye(10)[digits[batch]]) / BATCH
        back = error @ weights[2].T * (hidden > 0)
        gradients = (images[batch].T @ back, back.sum(0), hidden.T @ error, error.sum(0))
        for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
            velocity[...] = 0.9 * velocity + gradient + 1e-4 * weight
            weight -= 0.2 * (1 - step / STEPS) * velocity
    return weights


def to_onnx(weights: list[Floats]) -> onnx.ModelProto:
    nodes = [
        helper.make_node("Flatten", ["image"], ["pixels"]),
        helper.make_node("Gemm", ["pixels", "w0", "w1"], ["sums"]),
        helper.make_node("Relu", ["sums"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "w2", "w3"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["probabilities"]),
        helper.make_node("ArgMax", ["scores"], ["digit"], axis=1, keepdims=0),
    ]
    inputs = [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", GRID, GRID])]
    outputs = [
        helper.make_tensor_value_info("digit", TensorProto.INT64, ["batch"]),
        helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10]),
    ]
    constants = [numpy_helper.from_array(weight, f"w{index}") for index, weight in enumerate(weights)]
    graph = helper.make_graph(nodes, "digits", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    random = np.random.default_rng(0)
    digits = random.integers(10, size=DRAWINGS)
    images = np.stack([draw(digit, random) for digit in digits])
    held_out = DRAWINGS // 10
    weights = train(images[held_out:], digits[held_out:], random)
    accuracy = np.mean(forward(weights, images[:held_out])[1].argmax(1) == digits[:held_out])
    onnx.save(to_onnx(weights), TARGET)
    print(f"wrote {TARGET}; it reads {accuracy:.1%} of {held_out} held-out drawings correctly")


if __name__ == "__main__":
    main()
