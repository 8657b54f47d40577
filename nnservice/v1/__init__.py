"""Generated from protos/nnservice/v1 by tools/generate.py."""
