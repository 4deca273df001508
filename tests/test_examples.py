import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_promises():
    printed = run("promises.py")
    assert "deviation = 2.0" in printed and "the second finds deviation 1.0" in printed


def test_semantic_search(minilm):
    assert "Octopuses" in run("semantic_search.py", "sea creatures").splitlines()[1]


def test_branches_overlap():
    assert int(run("branches.py").split()[0]) >= 2


def test_streaming_resumes_to_the_same_state(tmp_path):
    whole = run("streaming.py", tmp_path / "whole", "30")
    run("streaming.py", tmp_path / "parts", "25")
    assert run("streaming.py", tmp_path / "parts", "30") == f"resuming at chunk 20\n{whole}"


def test_explain_latency(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = run("explain_latency.py").splitlines()
    as_it_is, with_both = (float(line.split()[-3]) for line in (lines[0], lines[3]))
    assert with_both < as_it_is and "Critical path" in lines
    assert "app.popularity" in (tmp_path / "latency.html").read_text()


def test_embedding_server(minilm):
    pytest.importorskip("grpc")
    printed = run("embedding_server.py")
    assert "Octopuses" in printed and 'mlrt_batched_requests_total{model="minilm"} 7.0' in printed


def test_the_index_names_every_example():
    index = (EXAMPLES / "README.md").read_text()
    assert [path.name for path in EXAMPLES.glob("*.py") if path.name not in index] == []
