"""Specialises a function for calls in which dimensions with the same label are equal.

`mlrt.ir.dim_labels` explains labels, and why an imported model does not assume that they are equal.
"""

from __future__ import annotations

import itertools

import attrs

from mlrt import passes
from mlrt.ir import dim_labels
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Control, Function, Module, Signature
from mlrt.passes.rejoin import rejoin, unsplit
from mlrt_ops.core import types


def tied_function(module: Module, name: str) -> Function:
    """Return a rejoined copy of function `name`, with types inferred from the tied dimensions."""
    function = rejoin(module, name)
    builder = Builder(dim_labels.tied_signature(function.signature), module.signatures)
    value_map = dict(zip(function.params, builder.params, strict=True))
    for op in function.ops:
        checks_results = isinstance(op.definition, Control) and op.definition.checks_results
        declared = (
            [dim_labels.tied_type(value.type) for value in op.results] if checks_results else None
        )
        operands = [value_map[value] for value in op.operands]
        template = attrs.evolve(op, origin=0)
        results = builder.emit(
            op.definition, operands, op.attributes, op.location, declared, template
        )
        value_map.update(zip(op.results, results, strict=True))
    returns = [value_map[value] for value in function.returns]
    result_ports = tuple(
        attrs.evolve(port, type=types.erase_internal_dims(value.type))
        if types.implies(value.type, port.type)
        else port
        for port, value in zip(builder.signature.results, returns, strict=True)
    )
    builder.signature = attrs.evolve(builder.signature, results=result_ports)
    return builder.finish(returns, function.return_location)


def labelled_signature(module: Module, name: str) -> Signature:
    """Return the signature as the model's author meant it, with labels inferred for the results."""
    signature = module.functions[name].signature
    return tied_function(module, name).signature if dim_labels.has_repeats(signature) else signature


def with_tied_signature(module: Module, name: str) -> tuple[Module, str]:
    """Return `module` with the dimensions of function `name` tied.

    The original function is kept under a new name, for calls whose sizes differ. That name is the
    second result.
    """
    stem = name.rpartition("#")[0] or name
    candidates = (f"{stem}#{number}" for number in itertools.count(1))
    untied_name = next(candidate for candidate in candidates if candidate not in module.functions)
    functions = unsplit(module).functions
    signature = attrs.evolve(functions[name].signature, name=untied_name)
    functions[untied_name] = attrs.evolve(functions[name], signature=signature)
    functions[name] = tied_function(module, name)
    return passes.optimize(Module(functions)), untied_name
