"""Element types, byte order, FP16 and tensor comparison."""
