import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import mlrt
from mlrt import extras

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def packages_of(extra):
    """The extra's requirements, with those of any other extra that it includes."""
    for requirement in PROJECT["optional-dependencies"][extra]:
        if included := re.fullmatch(r"mlrt\[(.*)\]", requirement):
            for name in included[1].split(","):
                yield from packages_of(name)
        else:
            yield requirement


def test_advice_names_the_packages_of_each_extra():
    assert {extra: list(packages_of(extra)) for extra in extras.REQUIREMENTS} == extras.REQUIREMENTS


def test_a_missing_extra_is_an_import_error_that_names_its_packages():
    extras.require("tflite", "reading", "numpy")
    with pytest.raises(ImportError, match="^reading needs an extra: pip install 'tflite>=") as info:
        extras.require("tflite", "reading", "numpy", "no_such_module")
    assert isinstance(info.value, mlrt.Error)


def test_nothing_says_to_install_mlrt_by_its_name():
    patterns = ("README.md", "docs/*.md", "examples/*.*", "mlrt/**/*.py")
    files = [path for pattern in patterns for path in ROOT.glob(pattern)]
    by_name = re.compile(r"(install\W+mlrt\b|mlrt(?=\[))(?! with|(\[[^]]*\])? @ git\+)")
    assert [path.name for path in files if by_name.search(path.read_text("utf-8"))] == []


def test_calibration_needs_no_extra():
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["re2", "farmhash", "siphash24", "PIL", "jax"]))
        from mlrt.calibration.dispatch_times import DispatchTimer
        (timer := DispatchTimer()).measure()
        assert "np.add" in timer.results() and "nn.regex_replace" not in timer.results()
    """
    subprocess.run([sys.executable, "-c", script], check=True)
