"""Runs the examples of the README and of docs/, each page in an empty folder of its own.

A `python` block is run, an `mlir` block is parsed, and so is run each `$ mlrt` line of a
`console` block. A block whose first line is a comment that names a file is saved as that file.
"""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import mlrt
from mlrt.cli import main
from mlrt_ops.kernels import KERNELS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|mlir|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DEVICES_PAGE = ROOT / "docs" / "devices.md"  # It starts JAX, so `tests/devices` runs it.


@pytest.mark.parametrize("page", [x for x in PAGES if x != DEVICES_PAGE], ids=lambda x: x.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(KERNELS, "nn.squareplus", None)  # So that the end of the test removes
    monkeypatch.delitem(KERNELS, "nn.squareplus")  # the kernel that contributing.md defines.
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(ROOT / "examples", "examples")
    namespace = {"__name__": "__main__"}
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        language, body = block.groups()
        if named := re.match(r"(?:#|//) (\w+\.(?:py|mlir))\n", body):
            Path(named[1]).write_text(body, "utf-8")
        if language == "python":
            blank_lines = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(blank_lines + body, page, "exec"), namespace)
        elif language == "mlir":
            mlrt.parse(body)
        else:
            for line in re.findall(r"^\$ (mlrt .*)", body, re.MULTILINE):
                monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
                with pytest.raises(SystemExit) as exited:
                    main()
                assert exited.value.code == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(
        r"`((?:mlrt|ops|scheduler|tests|examples)/[\w/.]*)`", page.read_text("utf-8")
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []
