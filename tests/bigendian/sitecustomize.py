"""Copied into the big-endian Python, so that the processes which it starts are set up too."""

import sys
import types
from pathlib import Path

# A child can only be started through the emulator's launcher.
sys.executable = str(Path(__file__).resolve().parent.parent / "bepy")
# This Python's onnx has no inliner. Modules import it, but no test here has a model with functions.
sys.modules["onnx.inliner"] = types.ModuleType("onnx.inliner")
