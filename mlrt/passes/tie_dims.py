"""Specialises a function for calls in which the sizes that share a label are equal."""

from __future__ import annotations

import itertools

import attrs

from mlrt import passes
from mlrt.ir import labels
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Control, Function, Module, Port, Signature
from mlrt.passes.rejoin import rejoin, unsplit
from mlrt_ops.core import types


def tied_function(module: Module, name: str) -> Function:
    """A copy without streams, whose results have the types that the equal sizes imply."""
    function = rejoin(module, name)
    builder = Builder(labels.tied_signature(function.signature), module.signatures)
    new = dict(zip(function.params, builder.params, strict=True))
    for op in function.ops:
        receives = isinstance(op.definition, Control) and op.definition.receives
        declared = [labels.tied(value.type) for value in op.results] if receives else None
        operands = [new[value] for value in op.operands]
        marks = attrs.evolve(op, origin=0)
        results = builder.emit(op.definition, operands, op.attributes, op.location, declared, marks)
        new.update(zip(op.results, results, strict=True))
    returns = [new[value] for value in function.returns]
    ports = tuple(
        Port(port.name, types.public(value.type)) if types.implies(value.type, port.type) else port
        for port, value in zip(builder.signature.results, returns, strict=True)
    )
    builder.signature = attrs.evolve(builder.signature, results=ports)
    return builder.finish(returns, function.return_location)


def labelled_signature(module: Module, name: str) -> Signature:
    """The signature as the model's author meant it, with labels on results where they reach."""
    signature = module.functions[name].signature
    return tied_function(module, name).signature if labels.has_repeats(signature) else signature


def with_tied_signature(module: Module, name: str) -> tuple[Module, str]:
    """`module` with `name` tied, and the name of a further signature that takes the other calls."""
    stem = name.rpartition("#")[0] or name
    general = next(n for i in itertools.count(1) if (n := f"{stem}#{i}") not in module.functions)
    functions = unsplit(module).functions
    signature = attrs.evolve(functions[name].signature, name=general)
    functions[general] = attrs.evolve(functions[name], signature=signature)
    functions[name] = tied_function(module, name)
    return passes.optimize(Module(functions)), general
