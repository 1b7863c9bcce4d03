"""ONNX models, with external data beside them if they have any."""
