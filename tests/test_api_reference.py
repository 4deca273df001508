"""docs/api.md is current and complete, and the docstrings agree with the signatures."""

import inspect

import griffe
import pytest

import mlrt
from tests import api_reference
from tests.public_api import MODULES, public_definitions


def test_the_page_is_current():
    stale = f"docs/api.md is stale: run `{api_reference.COMMAND}`"
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page(), stale


def test_each_public_name_has_one_topic():
    listed = " ".join(api_reference.TOPICS.values()).split()
    assert sorted([*listed, "nn"]) == sorted(mlrt.__all__)


@pytest.mark.parametrize("module_name", MODULES)
def test_docstrings_list_the_parameters_that_there_are(module_name):
    wrong = {}
    for name, definition in public_definitions(module_name).items():
        docstring = griffe.Docstring(inspect.cleandoc(definition.__doc__ or ""))
        for section in docstring.parse("google", warnings=False):
            if section.kind.value == "parameters":
                listed = {item.name.lstrip("*") for item in section.value}
                if differing := listed ^ {*inspect.signature(definition).parameters} - {
                    "self",
                    "cls",
                }:
                    wrong[name] = differing
    assert wrong == {}
