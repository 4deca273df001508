"""The built-in kernels, by family. Saved programs name them, so none may change its meaning.

The glossary in docs/architecture.md defines the project's terms, such as *axis map*, *hole* and
*sweep*.
"""

import importlib
import pkgutil

from mlrt_ops.core.kernel import KERNELS

__all__ = ["KERNELS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
