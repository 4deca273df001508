import re
import tomllib
from pathlib import Path

from mlrt import extras

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_advice_names_the_packages_of_each_extra():
    declared = PROJECT["optional-dependencies"]
    assert {extra: declared[extra] for extra in extras.REQUIREMENTS} == extras.REQUIREMENTS


def test_nothing_says_to_install_mlrt_by_its_name():
    patterns = ("README.md", "docs/*.md", "examples/*.py", "mlrt/**/*.py")
    files = [path for pattern in patterns for path in ROOT.glob(pattern)]
    by_name = re.compile(r"install\W+mlrt(?! with)|mlrt\[")
    assert [path.name for path in files if by_name.search(path.read_text("utf-8"))] == []
