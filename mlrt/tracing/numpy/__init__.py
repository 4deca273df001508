"""Implementations of NumPy's functions for tracers, by family. Importing this registers them.

Most are themselves written in NumPy calls on tracers, so only a few emit a kernel directly. Their
parameters have NumPy's names, and they have docstrings only where they add to NumPy's own. Where
NumPy's result dtype follows no simple rule, `support.casts.probe_dtype` asks NumPy for it.

The glossary in docs/architecture.md defines the project's terms, such as *tracer* and *hole*.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
