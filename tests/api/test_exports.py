"""Every mlrt type in a public signature is exported."""

import ast
import functools
import importlib
import inspect
import sys
import typing

import pytest

import mlrt
from tests.public_api import MODULES, is_ours, public_definitions

# Users get these objects from other functions, and never call the constructors.
INTERNAL_CONSTRUCTORS = {
    "AsyncItems.__init__",
    "Future.__init__",
    "Items.__init__",
    "Program.__init__",
    "Promise.__init__",
    "Queue.__init__",
    "Runtime.__init__",
}


@functools.cache
def our_imports_and_definitions(module_name):
    """The names that a module defines, or imports from mlrt's packages, even for type checkers.

    A name that is imported maps to its (module, name), and one that is defined to None.
    """
    tree = ast.parse(inspect.getsource(sys.modules[module_name]))
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mlrt"):
            names |= {x.asname or x.name: (node.module, x.name) for x in node.names}
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            names[node.name] = None
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names[ast.unparse(target)] = None
    return names


def our_types_in(annotation, module_name):
    """Yield (name, object) for each class, alias or module of ours that an annotation names."""
    if not isinstance(annotation, str):
        if inspect.isclass(annotation) and is_ours(annotation):
            yield annotation.__name__, annotation
        for argument in typing.get_args(annotation):
            yield from our_types_in(argument, module_name)
        return
    names = our_imports_and_definitions(module_name)
    for node in ast.walk(ast.parse(annotation, mode="eval")):
        if isinstance(node, ast.Name) and node.id in names:
            source, name = names[node.id] or (module_name, node.id)
            value = getattr(importlib.import_module(source), name)
            if not isinstance(value, typing.TypeVar | typing.ParamSpec):
                yield node.id, value


def public_annotations(definition):
    """The annotations of a function and of its overloads, or those of a class's public fields."""
    if inspect.isclass(definition):
        fields = inspect.get_annotations(definition)
        return [annotation for name, annotation in fields.items() if not name.startswith("_")]
    if not inspect.isroutine(definition):
        return []
    variants = [definition, *typing.get_overloads(definition)]
    return [x for variant in variants for x in inspect.get_annotations(variant).values()]


@pytest.mark.parametrize("module_name", MODULES)
def test_every_type_in_a_public_signature_is_exported(module_name):
    definitions = public_definitions(module_name)
    exported = [*definitions.values(), *public_definitions("mlrt").values()]
    unexported = {
        f"{name} uses {type_name}"
        for name, definition in definitions.items()
        if is_ours(definition) and name not in INTERNAL_CONSTRUCTORS
        for annotation in public_annotations(definition)
        for type_name, value in our_types_in(annotation, definition.__module__)
        if not any(value is other for other in exported)
    }
    assert not unexported, "\n".join(sorted(unexported))


def test_the_exempt_constructors_exist():
    assert public_definitions("mlrt").keys() >= INTERNAL_CONSTRUCTORS


def test_dir_lists_the_names_that_load_lazily():
    assert set(dir(mlrt)) >= set(mlrt.__all__)
