"""gRPC edges. Only these modules know status codes."""
