"""Translators for ONNX's operators, a module for each family. Importing them fills the registry.

A translator's keyword parameters are the operator's attributes, under ONNX's own names. A number
in a translator's name, as in `clip_11`, is the opset whose form of the operator it translates.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
