"""Everything public has a docstring, and the examples in all docstrings run."""

import doctest
import re

import numpy as np
import pytest

import mlrt
from tests.public_api import MODULES, import_or_skip, public_definitions
from tests.sources import SOURCES

WITH_EXAMPLES = [
    name
    for name, path in SOURCES.items()
    if re.search(r"^\s*>>> ", path.read_text("utf-8"), re.MULTILINE)
]


@pytest.mark.parametrize("module_name", MODULES)
def test_everything_public_has_a_docstring(module_name):
    undocumented = [
        name
        for name, definition in public_definitions(module_name).items()
        if not name.endswith("__") and not (definition.__doc__ or "").strip()
    ]
    assert undocumented == []


@pytest.mark.parametrize("module_name", WITH_EXAMPLES)
def test_examples_run(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = import_or_skip(module_name)
    # An example of an internal module may use that module's names.
    scope = {**vars(module), "np": np, "mlrt": mlrt}
    docstrings = doctest.DocTestFinder().find(module, globs=scope)
    prompts = re.findall(r"^\s*>>> ", SOURCES[module_name].read_text("utf-8"), re.MULTILINE)
    assert sum(len(docstring.examples) for docstring in docstrings) >= len(prompts)
    runner, failures = doctest.DocTestRunner(verbose=False), []
    for docstring in docstrings:
        runner.run(docstring, out=failures.append)
    assert not failures, "".join(failures)
