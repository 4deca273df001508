"""Loading programs, and the object that runs, prints and saves one."""

from __future__ import annotations

import abc
import copy
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mlrt.api.specs import input_shapes
from mlrt.api.variables import Variable
from mlrt.batching import totals, wrapper
from mlrt.batching.batcher import BatchStatistics
from mlrt.batching.options import Assumed, Pad, batch_attributes
from mlrt.codegen.linker import LinkedModule
from mlrt.errors import InputError, printable
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir import labels
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import ENTRY, Module
from mlrt.loading import LoadOptions, compile_file, compile_text, save_module
from mlrt.passes.tie_dims import with_tied_signature
from mlrt.plan.planner import plan_module
from mlrt.runtime import engine
from mlrt.runtime.binding import overloaded_name
from mlrt.runtime.entry import Entry
from mlrt.text.printer import print_module
from mlrt.values.active_trace import RECORDER

if TYPE_CHECKING:
    from mlrt.api.runtime import Runtime
    from mlrt.costmodel.explanation import Explanation
    from mlrt.costmodel.what_if import Question

_UNCHANGED: Any = object()


class Options(abc.ABC):
    """What is run, with the options of its calls."""

    _timeout: float | None = None
    _engine: engine.Engine | None = None

    def with_options(
        self, *, timeout: float | None = _UNCHANGED, runtime: Runtime | None = _UNCHANGED
    ) -> Self:
        """The same, with a timeout in seconds for each call, or on another runtime.

        None removes an option; one that is not given stays as it was.
        """
        other = copy.copy(self)
        if timeout is not _UNCHANGED:
            if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
                raise InputError(f"timeout must be zero or more seconds, not {timeout!r}")
            other._timeout = None if timeout is None else float(timeout)
        if runtime is not _UNCHANGED:
            other._engine = getattr(runtime, "_engine", None)
            if runtime is not None and other._engine is None:
                raise InputError(
                    f"runtime must come from `async with mlrt.open_runtime()`, not {runtime!r}"
                )
        return other

    @abc.abstractmethod
    async def run(self, /, *inputs: Any, **named: Any) -> Any: ...


class Program(Options):
    """A compiled program. Only its variables change, and any threads and tasks may share it.

    Get one from `mlrt.load`, `mlrt.parse` or `mlrt.trace`.
    """

    def __init__(self, module: Module) -> None:
        linked, effects = (
            LinkedModule(plan_module(module, module.exports)),
            EffectAnalysis(module).functions,
        )
        self._module = module
        self._entries = {
            name: Entry(module, name, linked, effects[name]) for name in module.exports
        }
        self._overloads: dict[str, list[Entry]] = {}
        for name, entry in self._entries.items():
            self._overloads.setdefault(overloaded_name(name), []).append(entry)
        only = next(iter(self._overloads)) if len(self._overloads) == 1 else ENTRY
        self._chosen = self._overloads.get(only, [])

    @property
    def input_names(self) -> tuple[str, ...]:
        return self._entry.inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._entry.outputs

    @property
    def variables(self) -> dict[str, Variable]:
        """The mutable variables that its functions use, by name."""
        return {name: Variable._of(cell) for name, cell in self._module.variables.items()}

    def __getitem__(self, function: str) -> Program:
        """The same program, entered at another exported function."""
        if function not in self._entries:
            raise InputError(f"there is no exported function {function!r}: {self._exports()}")
        other = copy.copy(self)
        other._chosen = self._overloads.get(function) or [self._entries[function]]
        return other

    def run_sync(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Run it, blocking this thread. Give inputs by position, by name, or as one mapping."""
        if recorder := RECORDER.get():
            return recorder.call_program(self, inputs, named)
        runner = self._engine or engine.default_engine()
        entry = self._chosen[0] if len(self._chosen) == 1 else self._entry_for(inputs, named)
        return runner.run_sync(entry, inputs, named, self._timeout)

    __call__ = run_sync

    async def run(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Run it under trio or asyncio. If cancelled, it returns once its running kernels end."""
        if recorder := RECORDER.get():
            return recorder.call_program(self, inputs, named)
        runner = self._engine or engine.substitute.get() or engine.default_engine()
        return await runner.run(self._entry_for(inputs, named), inputs, named, self._timeout)

    def batched(
        self,
        max_batch_size: int = 32,
        max_delay: float = 0.002,
        pad: Pad = None,
        *,
        assume_independent: Assumed = False,
    ) -> Program:
        """The same program, whose concurrent calls merge into batches of rows.

        A call waits up to `max_delay` seconds for others, and only while a batch is running.
        `pad` maps a named dimension to its fill, or to a fill for each input, so that calls of
        different lengths merge. A program whose rows may affect one another is refused, unless
        `assume_independent` is True, or lists the kernels of yours that it is unsure of.
        """
        given = batch_attributes(max_batch_size, max_delay, pad, assume_independent)
        module, names = self._module, []
        for entry in self._chosen or [self._entry]:
            names.append(entry.name)
            if labels.has_repeats(entry.signature):  # A call whose sizes disagree runs alone.
                module, general = with_tied_signature(module, entry.name)
                names.append(general)
            module = wrapper.wrap(module, entry.name, given, pad)
        other = Program(module)
        other._chosen = [other._entries[name] for name in names]
        other._timeout, other._engine = self._timeout, self._engine
        return other

    def batch_statistics(self) -> BatchStatistics:
        """How many requests have been batched so far, and in how many batches."""
        return totals.module_statistics(self._module, [entry.name for entry in self._chosen])

    def explain(
        self,
        *,
        shapes: Mapping[str, Sequence[int] | int] = {},
        inputs: Mapping[str, Any] = {},
        workers: int | None = None,
        times: Mapping[str, str | float] = {},
        trips: Mapping[str, int] = {},
    ) -> Explanation:
        """Show which parts of a call run as native code, and why the others do not.

        Nothing is run, and no kernel is compiled. The arguments are those of `mlrt.cost`.

        Returns:
            The call's regions, each with its back end, predicted cost, location and reason.

        Raises:
            InputError: A name is unknown, or the program would fail with these shapes.

        Example:
            >>> spec = mlrt.TensorSpec(("n", 256), "float32")
            >>> program = mlrt.trace(lambda x: np.sort(np.tanh(x @ x.T)), spec)
            >>> for region in program.explain(shapes={"n": 512}).regions:
            ...     print(region.backend, region.reason)
            native None
            numpy np.sort has no native form
        """
        from mlrt.costmodel.explanation import explain

        return explain(*prepare_question(self, shapes, inputs, workers, times, trips))

    def text(self) -> str:
        """The compiled program, whole, as text that `mlrt.parse` reads."""
        return print_module(self._module)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every function to a `.mlrt` file (or, as text, a `.mlir` file), atomically."""
        save_module(self._module, Path(path))

    @property
    def _entry(self) -> Entry:
        if not self._chosen:
            raise InputError(f"there is no @{ENTRY}, so choose a function: {self._exports()}")
        return self._chosen[0]

    def _entry_for(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Entry:
        """The first of the chosen function's signatures that the inputs fit."""
        if len(self._chosen) == 1:
            return self._chosen[0]
        problems = []
        for entry in self._chosen or [self._entry]:
            try:
                entry.bind(inputs, named)
            except InputError as error:
                problems.append(f"\n  {printable(entry.name)}: {error}")
            else:
                return entry
        raise InputError(f"the inputs fit none of the signatures:{''.join(problems)}")

    def _exports(self) -> str:
        return printable(f"the program exports {', '.join(map(repr, self._entries))}")

    def __repr__(self) -> str:
        if not self._chosen:
            return f"<mlrt.Program: {self._exports()}>"
        entry = self._entry
        return printable(
            f"<mlrt.Program @{entry.name}({', '.join(entry.inputs)}) -> {', '.join(entry.outputs)}>"
        )


def entries_of(program: Program) -> Sequence[Entry]:
    """An entry for each signature of the program's chosen function."""
    return program._chosen or [program._entry]


def prepare_question(
    program: Program,
    shapes: Mapping[str, Sequence[int] | int],
    inputs: Mapping[str, Any],
    workers: int | None,
    times: Mapping[str, str | float],
    trips: Mapping[str, int],
) -> tuple[Sequence[Entry], Question]:
    """The arguments of `cost` or `explain`, as the cost model takes them."""
    from mlrt.costmodel.what_if import Question

    if workers is None:
        workers = program._engine.pool.size if program._engine else engine.default_workers()
    workers = engine.check_count("workers", workers, 1, engine.MAX_WORKERS)
    return entries_of(program), Question(shapes, inputs, workers, times, trips, program._timeout)


def load(
    path: str | os.PathLike[str],
    *,
    trainable: bool | str | Iterable[str] = False,
    shapes: Mapping[str, Sequence[int | str | None] | None] | None = None,
    mmap: bool = False,
) -> Program:
    """Load a `.mlrt`, `.mlir`, `.onnx` or `.tflite` file.

    Args:
        path: The file. Once loaded, the program does not depend on it.
        trainable: Makes a model's weights its `variables`: all, or those whose names match.
        shapes: Replaces the shapes that a model declares for these inputs. Each is written as
            for `TensorSpec`: `{"image": (1, None, None, 3)}`.
        mmap: Maps the weights from their files instead of reading them, which saves memory.
            Nothing may then write to those files while the program lives.

    Raises:
        ProgramError: The file cannot be read, or its model does not fit `shapes`.
        InputError: An option is malformed, or names something that the model lacks.
    """
    options = LoadOptions(
        TrainableWeights(trainable), input_shapes({} if shapes is None else shapes), mmap
    )
    return Program(compile_file(Path(path), options))


def parse(text: str) -> Program:
    """Compile a program from its text."""
    return Program(compile_text(text))
