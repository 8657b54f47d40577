"""Generated from protos/ by tools/generate.py, except for foreign.py."""
