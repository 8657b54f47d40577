"""The state of streams: which tensors it is, and where it lies between steps. The daemon and the client both use it."""
