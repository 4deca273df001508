"""`mlrt.from_torch`: PyTorch's exporter writes ONNX to a temporary folder, and mlrt imports that.

This module adds only what a user of `mlrt.trace` would expect: inputs and outputs that are named by
their paths, and errors that are mlrt's.
"""

from __future__ import annotations

import contextlib
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from mlrt import introspection
from mlrt.api.program import Program
from mlrt.errors import InputError, ProgramError, abridge, escape_controls
from mlrt.extras import needs_extra
from mlrt.ir.graph import ENTRY, Module, Port
from mlrt.loading import LoadOptions, compile_file
from mlrt.tracing.arguments import positional_names, unique_names
from mlrt.values import pytrees
from mlrt.values.dlpack import to_dlpack

_log = logging.getLogger("mlrt")


def from_torch(module: Any, /, *examples: Any, dynamic_shapes: Any = None) -> Program:
    """Compile a PyTorch module for inference, through `torch.onnx.export`.

    The module is exported in evaluation mode, and is left as it was. The program has a copy of its
    weights, and needs no PyTorch. docs/pytorch.md says more.

    Args:
        module: A `torch.nn.Module`.
        *examples: Arguments for its `forward`: tensors or NumPy arrays, which may nest. Any other
            value becomes a constant. A last dict whose keys name parameters is passed by keyword.
        dynamic_shapes: The sizes that may vary, as for `torch.onnx.export`: `{"x": {0: "batch"}}`.
            By default every size is fixed.

    Returns:
        A program whose inputs and outputs are named by their paths, as from `mlrt.trace`.

    Raises:
        InputError: `module` is scripted or is not a module, or the examples do not fit it.
        ProgramError: PyTorch is not installed or cannot export the module, the module changes its
            own state, or mlrt lacks one of its operators.

    Example:
        >>> import torch  # doctest: +SKIP
        >>> mlrt.from_torch(torch.nn.Linear(3, 2), torch.zeros(4, 3))  # doctest: +SKIP
        <mlrt.Program @main(input) -> output_0>
    """
    try:
        import onnxscript  # noqa: F401 - PyTorch's exporter needs it, but does not install it.
        import torch
    except ModuleNotFoundError as error:
        raise ProgramError(f"mlrt.from_torch {needs_extra('torch')}") from error
    name = type(module).__name__
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"from_torch takes a torch.nn.Module that is not scripted, not a {name}")
    args, kwargs = _as_tensors(_bind(module, examples))
    exported = _export(module, args, kwargs, dynamic_shapes)
    with tempfile.TemporaryDirectory(prefix="mlrt-") as folder:
        exported.save(path := Path(folder, f"{name}.onnx"), external_data=True)
        compiled = compile_file(path, LoadOptions())
    return Program(_with_names(compiled, exported.exported_program, module))


def _bind(module: Any, examples: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the examples as arguments by position and by keyword, in the parameters' order."""
    signature, args, kwargs = introspection.signature(module.forward), tuple(examples), {}
    if args and isinstance(last := args[-1], Mapping) and last:
        unbound = list(signature.parameters)[len(args) - 1 :]
        if set(last) <= set(unbound):
            args, kwargs = args[:-1], {name: last[name] for name in unbound if name in last}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        message = f"the examples do not fit {type(module).__name__}.forward: {error}"
        raise InputError(escape_controls(message)) from None
    return args, kwargs


def _as_tensors(tree: Any) -> Any:
    """Copy the arrays and tensors. The exporter merges inputs whose examples are one object."""
    import torch

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            return torch.from_dlpack(to_dlpack(np.array(leaf, order="C")))
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    leaves, structure = pytrees.flatten(tree)
    return pytrees.build(structure, map(convert, leaves))


def _export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> Any:
    """Return PyTorch's `ONNXProgram` for the module, or raise `ProgramError`."""
    import torch

    name = type(module).__name__
    # The exporter takes a last dict for keywords, unless another follows it.
    args = args if kwargs else (*args, {})
    # PyTorch 2.14 keeps its kernels from the last export, which then fix a sequence's length.
    for recurrent in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        recurrent._dispatch_cache.clear()
    try:
        with _evaluating(module), _logging_warnings():
            exported: Any = torch.onnx.export(
                module,
                args,
                kwargs=kwargs,
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                verbose=False,
                optimize=False,
            )
            # The results of these are declared with the example's length, and the optimizer would
            # build that into later reshapes.
            if not any(node.op_type in ("LSTM", "GRU") for node in exported.model.graph):
                exported.optimize()
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__  # The exporter wraps it in a page of general advice.
        message = f"PyTorch cannot export {name}: {type(cause).__name__}: {str(cause).strip()}"
        raise ProgramError(abridge(escape_controls(message))) from error
    if buffers := list(exported.exported_program.graph_signature.buffers_to_mutate.values()):
        raise ProgramError(
            escape_controls(
                f"{name} writes to its buffer {buffers[0]!r}, which an exported program would "
                "forget after each call: take that state as an argument, and return it"
            )
        )
    return exported


@contextlib.contextmanager
def _logging_warnings() -> Iterator[None]:
    """Log warnings in place of showing them. The exporter warns of its own workings, many times."""
    with warnings.catch_warnings(record=True, action="default") as caught:
        yield
    for warning in caught:
        message = escape_controls(str(warning.message))
        # It may be a cache, or state that the program will forget. `nn.LSTM` sets its own list.
        assigns_state = "assigned during export" in message and any(
            "._flat_weights[" not in name for name in re.findall(r"self\.\S+", message)
        )
        level = logging.WARNING if assigns_state else logging.INFO
        _log.log(level, "PyTorch's exporter warns: %s", message)


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Put a module in evaluation mode, and then restore each part's mode and attributes."""
    saved = [(part, dict(vars(part))) for part in module.modules()]  # Parents come first.
    try:
        module.eval()
        yield
    finally:
        for part, attributes in saved:
            if part.training != attributes["training"]:
                part.train(attributes["training"])  # A subclass may do more than set the flag.
        for part, attributes in saved:  # `forward` has run, and may have cached fake tensors.
            for added in vars(part).keys() - attributes.keys():
                del vars(part)[added]
            vars(part).update(attributes)


def _with_names(compiled: Module, exported: Any, module: Any) -> Module:
    """Name the inputs and outputs by their paths, in place of the exporter's names of values."""
    main, graph, call = compiled.functions[ENTRY], exported.graph_signature, exported.call_spec
    inputs = [spec.arg for spec in graph.input_specs if spec.kind.name == "USER_INPUT"]
    outputs = [spec.arg for spec in graph.output_specs if spec.kind.name == "USER_OUTPUT"]
    args, kwargs = call.in_spec.unflatten(range(len(inputs)))
    by_parameter = dict(zip(positional_names(module.forward, len(args)), args, strict=True))
    result = call.out_spec.unflatten(range(len(outputs)))
    signature = attrs.evolve(
        main.signature,
        params=_renamed(main.signature.params, inputs, by_parameter | kwargs, "input"),
        results=_renamed(main.signature.results, outputs, result, "output"),
    )
    return Module(compiled.functions | {ENTRY: attrs.evolve(main, signature=signature)})


def _renamed(
    ports: Sequence[Port], leaves: Sequence[Any], tree: Any, kind: str
) -> tuple[Port, ...]:
    """Name `ports` after their paths in `tree`, which holds indices into `leaves`."""
    paths, names = dict(_leaf_paths(tree)), []
    for index, leaf in enumerate(leaves):
        if not hasattr(leaf, "value"):  # A constant, such as None, has no port.
            first, *rest = paths.get(index) or (index,)
            names.append(
                pytrees.format_path((f"{kind}_{first}" if type(first) is int else first, *rest))
            )
    pairs = zip(ports, unique_names(names), strict=True)
    return tuple(attrs.evolve(port, name=name) for port, name in pairs)


def _leaf_paths(tree: Any, path: pytrees.Path = ()) -> Iterator[tuple[int, pytrees.Path]]:
    """Yield each number in `tree` with its path. Transformers' outputs count as dicts."""
    if container := pytrees.parts(dict(tree) if isinstance(tree, Mapping) else tree):
        for key, child in zip(container[1], container[2], strict=True):
            yield from _leaf_paths(child, (*path, key))
    elif type(tree) is int:
        yield tree, path
