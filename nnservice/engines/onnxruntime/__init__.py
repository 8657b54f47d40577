"""The `onnxruntime` engine."""
