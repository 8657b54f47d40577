"""The ONNX format, for every engine that reads it."""
