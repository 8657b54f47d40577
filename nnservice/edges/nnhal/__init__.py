"""The remote protocol of nn-hal, Intel's Android driver."""
