"""nnservice beside Triton, MLServer and the bare engines: see docs/performance.md."""
