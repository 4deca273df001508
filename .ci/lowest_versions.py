"""Prints a pip constraints file that pins each dependency to its lowest declared version."""

import itertools
import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"].values()
for requirement in itertools.chain(project["dependencies"], *extras):
    if floor := re.match(r"([\w-]+)(?:\[.*\])?>=([\w.]+)(;.*)?", requirement):
        name, version, marker = floor.groups("")
        print(f"{name}=={version}{marker}")
