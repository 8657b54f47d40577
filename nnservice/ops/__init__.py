"""NNAPI's operations. Importing a family declares its operations; `declare` explains how one is written."""

import importlib
import pkgutil

from nnservice.ops import families
from nnservice.ops.declare import DECLARATIONS
from nnservice.ops.stages import Lowered, Program, Stage

for _family in pkgutil.iter_modules(families.__path__):
    importlib.import_module(f"{families.__name__}.{_family.name}")

__all__ = ["DECLARATIONS", "Lowered", "Program", "Stage"]
