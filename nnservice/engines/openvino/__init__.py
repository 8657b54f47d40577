"""The `openvino` engine."""
