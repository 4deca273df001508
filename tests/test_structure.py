"""No module is in an import cycle, and none uses another module's private names.

The layers of the packages are checked by import-linter, from the contracts in pyproject.toml.
"""

import ast
import graphlib

import pytest

from tests.sources import SOURCES

# The private names of other projects that each module needs.
THIRD_PARTY_NAMES = {
    "mlrt.frontends.tflite.reader": {"_tab"},  # A flatbuffers table.
    "mlrt.testing": {"_core", "_run"},  # trio's hook for seeding its scheduler.
    "mlrt.tracing.pytorch": {"_dispatch_cache"},  # Of an operator of PyTorch.
    "mlrt_ops.cpu.microkernels": {"_core", "_multiarray_umath"},  # NumPy's CPU features.
    "mlrt_ops.host.blas": {"_real_set_num_threads"},  # threadpoolctl.
    "mlrt_scheduler.forks": {"_bootstrap", "_module_locks", "_at_fork_reinit"},  # Import locks.
}
# Despite their underscores, these are documented parts of named tuples and of `sys`.
DOCUMENTED_NAMES = {"_asdict", "_fields", "_make", "_replace", "_getframe", "_current_frames"}


@pytest.fixture(scope="module")
def trees():
    return {name: ast.parse(path.read_text("utf-8")) for name, path in SOURCES.items()}


def imported_modules(tree):
    """The modules of ours that a module imports, even in a function or for type checkers only."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            names.update(name if name in SOURCES else node.module for name in submodules)
    return names & SOURCES.keys()


def defined_names(tree):
    """The names that a module binds, and the attributes that its classes use on themselves."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls") | ast.Call(ast.Name("super")), name):
                yield name


def foreign_names(tree):
    """Yield (name, line) for each import, and each use of an attribute that the module lacks."""
    defined = set(defined_names(tree))
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(names=aliases):
                yield from ((alias.name, node.lineno) for alias in aliases)
            case ast.Attribute(attr=name) | ast.Call(
                ast.Name("getattr" | "setattr"), [_, ast.Constant(str(name)), *_]
            ) if name not in defined:
                yield name, node.lineno


def test_no_import_cycles(trees):
    graph = {name: imported_modules(tree) - {name} for name, tree in trees.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_no_module_uses_the_private_names_of_another(trees):
    uses = [
        f"{module}:{line}: {name}"
        for module, tree in trees.items()
        for name, line in foreign_names(tree)
        if name.startswith("_")
        and not name.endswith("__")
        and name not in DOCUMENTED_NAMES | THIRD_PARTY_NAMES.get(module, set())
    ]
    assert uses == []
