"""The domain `ai.onnx.ml`. Its specification leaves much open, and there these lowerings follow ONNX Runtime."""

from inferd.formats.onnx.operators.ml import features, linear, scores, svm, trees

__all__ = ["features", "linear", "scores", "svm", "trees"]
