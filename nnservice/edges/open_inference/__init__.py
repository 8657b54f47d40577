"""The Open Inference Protocol (KServe v2 over gRPC), with the extensions that Triton's clients use."""
