"""Print constraints that pin each dependency of nnservice to the lowest release that pyproject.toml admits."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed]
for requirement in [*project["dependencies"], *extras]:
    if found := re.match(r"([\w.-]+)>=([\w.]+)", requirement):
        print(f"{found[1]}=={found[2]}")
