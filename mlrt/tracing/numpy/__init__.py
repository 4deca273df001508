"""NumPy's functions on traced values, by family. Importing this registers them.

Most are written in NumPy themselves, so only a few reach a kernel directly. Where NumPy's choice
of a dtype is a matter of history, we ask it (`common.dtype_from`) and don't restate its rules.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
