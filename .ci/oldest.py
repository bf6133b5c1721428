"""Prints constraints for pip that hold each dependency to its lower bound in pyproject.toml."""

import re
import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if bound := re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)[^;]*(;.*)?", requirement):
        print(f"{bound[1]}=={bound[2]}{bound[3] or ''}")
