"""Lists the public API, for the tests that check all of it."""

import importlib
import inspect

import pytest

MODULES = ["mlrt", "mlrt.nn", "mlrt.testing", "mlrt.backend", "mlrt.dask", "mlrt.serving"]


def is_ours(definition):
    return (getattr(definition, "__module__", None) or "").startswith("mlrt")


def import_or_skip(name):
    """Import a module, or skip the test if that needs a package from one of the extras."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing = error if isinstance(error, ModuleNotFoundError) else error.__context__
        if not isinstance(missing, ModuleNotFoundError) or missing.name.startswith("mlrt"):
            raise
        pytest.skip(f"{name} needs {missing.name}, which is in an extra")


def public_definitions(module_name):
    """Each public name of a module, and each public method and property of its classes."""
    module = import_or_skip(module_name)
    definitions = {}
    for name in module.__all__:
        definitions[name] = definition = getattr(module, name)
        if inspect.isclass(definition):
            for owner in filter(is_ours, reversed(definition.__mro__)):
                definitions |= {f"{name}.{key}": member for key, member in _members(owner).items()}
    return definitions


def _members(cls):
    members = {}
    for name, member in vars(cls).items():
        function = member.fget if isinstance(member, property) else member
        function = getattr(function, "__func__", function)  # Of a static or class method.
        is_special = name.startswith("__") and name.endswith("__")
        if inspect.isfunction(function) and (is_special or not name.startswith("_")):
            members[name] = function
    return members
