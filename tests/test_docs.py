"""Runs the examples of the README and of docs/, each page in an empty folder of its own.

A `python` block is run, an `mlir` block is parsed, and so is run each `$ mlrt` line of a
`console` block. In an `sh` block, `mlrt serve ... &` is started and gets the request of the `curl`
after it. A block whose first line is a comment that names a file is saved as that file.
"""

import asyncio
import functools
import http.client
import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import urllib.parse
from pathlib import Path

import pytest

import mlrt
from mlrt.cli import main
from mlrt_ops.kernels import KERNELS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|mlir|console|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DEVICES_PAGE = ROOT / "docs" / "devices.md"  # It starts JAX, so `tests/devices` runs it.
GUIDE = ROOT / "docs" / "from-onnxruntime.md"
SERVE_AND_CURL = re.compile(r"^(mlrt serve .*) &\ncurl (\S+)(?s:.*?)-d '([^']*)'", re.MULTILINE)


def run_command(line, monkeypatch):
    monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
    with pytest.raises(SystemExit) as exited:
        main()
    assert exited.value.code == 0, line


def served_answer(line, url, body):
    """The outputs with which the server that `line` starts answers a request."""
    command = [sys.executable, "-m", *shlex.split(line), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("POST", urllib.parse.urlsplit(url).path, body)
            answer = json.load(connection.getresponse())
            connection.close()
        finally:
            server.terminate()
    assert "outputs" in answer, answer
    return {output["name"]: output["data"] for output in answer["outputs"]}


def run_page(page, folder, monkeypatch):
    """Run a page's blocks. Returns their globals, with what a server answered as `served`."""
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(KERNELS, "nn.squareplus", None)  # So that the end of the test removes
    monkeypatch.delitem(KERNELS, "nn.squareplus")  # the kernel that contributing.md defines.
    shutil.copytree(ROOT / "examples", "examples")
    namespace = {"__name__": "__main__"}
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        language, body = block.groups()
        if named := re.match(r"(?:#|//) (\w+\.(?:py|mlir))\n", body):
            Path(named[1]).write_text(body, "utf-8")
            importlib.invalidate_caches()
        if language == "python":
            blank_lines = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(blank_lines + body, page, "exec"), namespace)
        elif language == "mlir":
            mlrt.parse(body)
        elif language == "console":
            for line in re.findall(r"^\$ (mlrt .*)", body, re.MULTILINE):
                run_command(line, monkeypatch)
        elif example := SERVE_AND_CURL.search(body):
            namespace["served"] = served_answer(*example.groups())
    return namespace


@pytest.mark.parametrize(
    "page", [x for x in PAGES if x not in (DEVICES_PAGE, GUIDE)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


def test_the_guide_ends_with_a_server_that_answers(minilm, tmp_path, monkeypatch):
    pytest.importorskip("tokenizers", minversion="1")
    namespace = run_page(GUIDE, tmp_path, monkeypatch)
    [best] = namespace["served"]["best"]
    assert namespace["DOCUMENTS"][best] == "Let the dough rise."


def test_the_lookups_in_the_readme_overlap(monkeypatch, capsys):
    both_started, sleep = asyncio.Barrier(2), asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda delay: both_started.wait() if delay else sleep(0))
    exec(BLOCK.search((ROOT / "README.md").read_text("utf-8"))[2], {})
    assert capsys.readouterr().out.startswith("[   7 ")


@functools.cache
def anchors_of(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text("utf-8")))
    assert {page.name for page in PAGES[1:]} == listed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(
        r"`((?:mlrt|ops|scheduler|tests|examples)/[\w/.]*)`", page.read_text("utf-8")
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []
