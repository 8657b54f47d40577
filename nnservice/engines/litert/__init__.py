"""The `litert` engine."""
