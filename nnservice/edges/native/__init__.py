"""The `nnservice.v1` protocol over gRPC."""
