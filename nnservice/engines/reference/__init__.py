"""The `reference` engine: ONNX's own evaluator, in NumPy."""
