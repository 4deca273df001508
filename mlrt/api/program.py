"""`Program`, which runs, prints and saves a compiled module.

`resolve` is the one way in which the rest of mlrt turns a user's `Program` or `Function` into
programs. Other modules reach a program's module and *entries* (its linked entry points, one for
each signature) through the functions near `resolve`.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from mlrt.api.runtime import (
    PreparedCall,
    Runnable,
    chosen_engine,
    not_runnable_error,
    timeout_of,
    with_options_of,
)
from mlrt.api.settable_property import settable_property
from mlrt.api.specs import TensorSpec, spec_of_type
from mlrt.api.variables import Variable, variable_of
from mlrt.codegen.linker import LinkedModule
from mlrt.errors import InputError, ProgramError, escape_controls
from mlrt.ir import dim_labels
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import ENTRY, Module
from mlrt.loading import save_module
from mlrt.passes.tie_dims import with_tied_signature
from mlrt.plan.planner import plan_module
from mlrt.runtime import engine, variants
from mlrt.runtime.binding import overloaded_name
from mlrt.runtime.entry import Entry
from mlrt.runtime.variants import Variant
from mlrt.values.active_trace import RECORDER

if TYPE_CHECKING:  # These are imported on first use, so that `import mlrt` stays quick.
    from mlrt.batching.batcher import BatchStatistics
    from mlrt.costmodel.cost_query import Question
    from mlrt.costmodel.explanation import Explanation


class Program(Runnable):
    """A compiled program. Only its variables change, and any threads and tasks may share it.

    Get one from `mlrt.load`, `mlrt.parse`, `mlrt.trace` or `mlrt.export`. Its calls enter one of
    its exported functions: "main", the only one, or the one that `program[name]` chose. Where that
    function has several signatures, `inputs` and `outputs` describe the first.

    Example:
        >>> program = mlrt.trace(lambda x: {"y": x + 1}, mlrt.TensorSpec(("n",), "int64"))
        >>> program
        <mlrt.Program @main(x) -> y>
        >>> program([1, 2])["y"].tolist()
        [2, 3]
    """

    def __init__(self, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError("get a Program from mlrt.load(path), mlrt.parse or mlrt.trace")
        linked = LinkedModule(plan_module(module, module.exports))
        effects = EffectAnalysis(module).functions
        self._module = module
        self._entries = {
            name: variants.placed_by_its_ops(module, name)
            if variants.uses_devices(module, name)
            else Entry(module, name, linked, effects[name])
            for name in module.exports
        }
        # For each exported function, an entry for each of its signatures.
        self._overloads: dict[str, list[Entry]] = {}
        for name, entry in self._entries.items():
            self._overloads.setdefault(overloaded_name(name), []).append(entry)
        is_only_one = len(self._overloads) == 1 and not module.omitted
        default = next(iter(self._overloads)) if is_only_one else ENTRY
        self._chosen = self._overloads.get(default, [])  # Empty until `program[name]` chooses.

    @settable_property
    def inputs(self) -> dict[str, TensorSpec]:
        """The spec of each input, by name and in order.

        A dimension is a size, its name, or None. An optional has the spec of its content, and a
        list that of its items. A tensor of unknown dtype has `TensorSpec(None, None)`.

        Example:
            >>> mlrt.trace(lambda x: x.sum(1), mlrt.TensorSpec(("n", None), "float32")).inputs
            {'x': TensorSpec(shape=('n', None), dtype=dtype('float32'))}
        """
        return {port.name: spec_of_type(port.type) for port in self._entry.signature.params}

    @settable_property
    def outputs(self) -> dict[str, TensorSpec]:
        """The spec of each output, by name and in order, in the same form as `inputs`.

        Example:
            >>> mlrt.trace(lambda x: x.sum(1), mlrt.TensorSpec(("n", None), "float32")).outputs
            {'output_0': TensorSpec(shape=('n',), dtype=dtype('float32'))}
        """
        return {port.name: spec_of_type(port.type) for port in self._entry.signature.results}

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the inputs, in order."""
        return self._entry.inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs, in order."""
        return self._entry.outputs

    @property
    def variables(self) -> dict[str, Variable]:
        """The mutable variables that any of the program's functions uses, by name."""
        return {name: variable_of(cell) for name, cell in self._module.variables.items()}

    def __getitem__(self, function: str) -> Program:
        """Return the same program, entered at another exported function.

        Raises:
            InputError: The program exports no function of that name.
            ProgramError: The model has such a function, but it could not be imported.
        """
        if function not in self._entries:
            self._refuse_omitted(function)
            raise InputError(f"there is no exported function {function!r}: {self._list_exports()}")
        other = copy.copy(self)
        other._chosen = self._overloads.get(function) or [self._entries[function]]
        return other

    def run_sync(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Run the program, blocking this thread. `program(...)` does the same.

        Called from traced code, the program becomes part of the caller's.

        Args:
            *inputs: The inputs by position, or one mapping of them by name. They are borrowed, so
                leave them alone until the call ends.
            **named: The inputs by name.

        Returns:
            The outputs, by name and in order. They share memory with nothing else.

        Raises:
            InputError: An input is missing, or has the wrong dtype or shape.
            KernelError: A kernel fails.
            DeadlineError: The timeout from `with_options` runs out.
            Error: Another of the errors in docs/running.md.

        Example:
            >>> program = mlrt.trace(lambda x, y: {"sum": x + y}, np.int64(0), np.int64(0))
            >>> program.run_sync(1, y=2)
            {'sum': array(3)}
        """
        if recorder := RECORDER.get():
            return recorder.call_program(self, inputs, named)
        runner = self._engine or engine.default_engine()
        entry = self._chosen[0] if len(self._chosen) == 1 else self._entry_for(inputs, named)
        if self._variant:
            entry = variants.select(entry, self._variant)
        return runner.run_sync(entry, inputs, named, self._timeout, self._priority)

    __call__ = run_sync

    async def run(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        """Run the program under trio or asyncio.

        The arguments, the result and the errors are those of `run_sync`. A cancelled call returns
        once its running kernels have ended.

        Example:
            >>> import trio
            >>> trio.run(mlrt.trace(lambda x: {"y": -x}, np.int64(0)).run, 2)
            {'y': array(-2)}
        """
        if recorder := RECORDER.get():
            return recorder.call_program(self, inputs, named)
        runner = self._engine or engine.substitute.get() or engine.default_engine()
        entry = self._entry_for(inputs, named)
        if self._variant:
            entry = variants.select(entry, self._variant)
        return await runner.run(entry, inputs, named, self._timeout, self._priority)

    def batched(
        self,
        max_batch_size: int = 32,
        max_delay: float = 0.002,
        pad: Mapping[str, Any] | None = None,
        *,
        assume_independent: bool | Collection[str] = False,
    ) -> Program:
        """Return the same program, whose concurrent calls merge, whatever their sizes.

        They share each pass over the weights, or have their rows joined. docs/batching.md has the
        rules.

        Args:
            max_batch_size: The most calls in a shared pass, or rows in a joined batch.
            max_delay: The most seconds that a call waits for others, while a batch is running.
            pad: Maps the name of a dimension to its fill, or to a fill for each input, so that
                calls of different lengths can be joined where they cannot share passes.
            assume_independent: True, or the names of your kernels, to vouch for rows that mlrt
                cannot prove independent.

        Returns:
            A program with the same inputs, outputs and options.

        Raises:
            InputError: An option is not valid.
            ProgramError: The program has no weights to share, and its rows cannot be joined.

        Example:
            >>> row_sums = mlrt.trace(lambda x: x.sum(1), mlrt.TensorSpec(("n", 3), "float64"))
            >>> batched = row_sums.batched(max_batch_size=8)
            >>> batched(np.ones((2, 3)))
            {'output_0': array([3., 3.])}
            >>> batched.batch_statistics().requests
            1
        """
        from mlrt.batching import batched_program
        from mlrt.batching.options import batch_attributes

        attributes = batch_attributes(max_batch_size, max_delay, pad, assume_independent)
        module, names = self._module, []
        for entry in unplaced_entries(self):
            names.append(entry.name)
            if dim_labels.has_repeats(entry.signature):  # A call whose sizes disagree runs alone.
                module, untied_name = with_tied_signature(module, entry.name)
                names.append(untied_name)
            module = batched_program.wrap(module, entry.name, attributes, pad)
        return with_options_of(program_entered_at(module, names), self).with_options()

    def batch_statistics(self) -> BatchStatistics:
        """Return how many requests have been batched so far, and in how many batches.

        `batched` has an example. For a program that batches nothing, the counts are zero.
        """
        from mlrt.batching import statistics_rollup

        return statistics_rollup.module_statistics(
            self._module, [entry.name for entry in self._chosen]
        )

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

    def warm_up(
        self,
        shapes: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
        *,
        inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
        workers: int | None = None,
    ) -> None:
        """Plan, compile and pack now, so that later calls of up to these shapes do not have to.

        No kernel runs and no variable changes. One plan serves sizes up to 16, the next up to 128,
        the next up to 1,024, and so on. The plans for all smaller sizes are made too. On a device,
        XLA compiles for just the shapes that are given.

        Args:
            shapes: A mapping for each call to prepare for, as `explain` takes: from the name of an
                input to its shape, or from that of a dimension to its size. A size that is neither
                declared nor given is taken to be 1 on a first axis, and otherwise up to 128.
            inputs: The inputs of more calls, by name, where their values decide what runs. Only
                the plans of those very calls are made.
            workers: The size of the runtime that will make the calls. The default is that of this
                program's runtime, or else those of the default one and of any that are open.

        Raises:
            InputError: A name is unknown, or the program would fail with these shapes.

        Example:
            >>> spec = mlrt.TensorSpec(("n", 256), "float32")
            >>> program = mlrt.trace(lambda x: np.tanh(x @ x.T), spec)
            >>> program.warm_up(shapes=[{"n": 500}])
        """
        warm_up(self, shapes, inputs, workers)

    def text(self) -> str:
        """Return the whole compiled program as text, which `mlrt.parse` reads."""
        from mlrt.text.printer import print_module

        return print_module(self._module)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole program to a file, atomically. `mlrt.load` has an example.

        Args:
            path: A `.mlrt` file for bytecode, or a `.mlir` file for text.

        Raises:
            ProgramError: The file cannot be written.
        """
        save_module(self._module, Path(path))

    @property
    def _entry(self) -> Entry:
        """The entry of the chosen function's first signature."""
        if not self._chosen:
            self._refuse_omitted(ENTRY)
            raise InputError(f"there is no @{ENTRY}, so choose a function: {self._list_exports()}")
        return self._chosen[0]

    def _entry_for(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Entry:
        """Return the entry of the first of the chosen function's signatures that the inputs fit."""
        if len(self._chosen) == 1:
            return self._chosen[0]
        problems = []
        for entry in self._chosen or [self._entry]:
            try:
                variants.placed(entry, self._variant or Variant()).bind(inputs, named)
            except InputError as error:
                problems.append(f"\n  {escape_controls(entry.name)}: {error}")
            else:
                return entry
        raise InputError(f"the inputs fit none of the signatures:{''.join(problems)}")

    def _prepare_call(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> PreparedCall:
        entry = self._entry_for(inputs, named)
        return (
            variants.select(entry, self._variant) if self._variant else entry,
            inputs,
            named,
            None,
        )

    def _place_now(self, variant: Variant) -> None:
        for entry in self._chosen:
            variants.select(entry, variant)

    def _refuse_omitted(self, function: str) -> None:
        if (reason := self._module.omitted.get(function)) is not None:
            message = f"{function!r} could not be imported: {reason}; {self._list_exports()}"
            raise ProgramError(escape_controls(message))

    def _list_exports(self) -> str:
        return escape_controls(f"the program exports {', '.join(map(repr, self._entries))}")

    def __repr__(self) -> str:
        if not self._chosen:
            return f"<mlrt.Program: {self._list_exports()}>"
        entry = self._entry
        return escape_controls(
            f"<mlrt.Program @{entry.name}({', '.join(entry.inputs)}) -> {', '.join(entry.outputs)}>"
        )


# The rest is for mlrt's other modules, and is not public.


@attrs.frozen
class Resolution:
    """The compiled programs behind a user's `Program` or `Function`, for given shapes and inputs.

    Attributes:
        programs: One program, or one for each signature of a `Function`. Each has the options of
            the original, and holds the very code that its calls run.
        shapes: The call's `shapes`, by the names of the programs' inputs and dimensions.
        inputs: The call's `inputs`, by the names of the programs' inputs.
        combine: Makes one program that has the signatures of all those in a list like `programs`.
    """

    programs: Sequence[Program]
    shapes: Mapping[str, Sequence[int] | int]
    inputs: Mapping[str, Any]
    combine: Callable[[Sequence[Program]], Program] = operator.itemgetter(0)

    def program(self) -> Program:
        return self.combine(self.programs)


@functools.singledispatch
def resolve(
    runnable: object, shapes: Mapping[str, Sequence[int] | int] = {}, inputs: Mapping[str, Any] = {}
) -> Resolution:
    """Find the compiled programs behind a `Program` or a `Function`, or raise `InputError`.

    `mlrt.tracing`, which is a higher layer, registers the case of a `Function`.
    """
    if not isinstance(runnable, Program):
        raise not_runnable_error(runnable)
    return Resolution([runnable], shapes, inputs)


def as_program(runnable: object) -> Program:
    """Return a `Program` or a `Function` as a single program, with all its signatures."""
    return resolve(runnable).program()


def prepare_question(
    runnable: Runnable,
    shapes: Mapping[str, Sequence[int] | int],
    inputs: Mapping[str, Any],
    workers: int | None,
    times: Mapping[str, str | float],
    trips: Mapping[str, int],
) -> tuple[Sequence[Entry], Question]:
    """Convert the arguments of `cost` or `explain` to the cost model's entries and `Question`."""
    from mlrt.costmodel.cost_query import Question

    for name, value in (("shapes", shapes), ("inputs", inputs)):
        if not isinstance(value, Mapping):
            raise InputError(f"{name} must be a dict, by input name, not {type(value).__name__}")
    resolution = resolve(runnable, shapes, inputs)
    if workers is None and (runner := chosen_engine(runnable)):
        workers = runner.pool.size
    question = Question(
        resolution.shapes,
        resolution.inputs,
        engine.worker_count(workers),
        times,
        trips,
        timeout_of(runnable),
    )
    return [entry for program in resolution.programs for entry in entries_of(program)], question


def warm_up(runnable: Runnable, shapes: Any, inputs: Any, workers: int | None) -> None:
    """Implement `Program.warm_up` and `Function.warm_up`."""
    from mlrt.costmodel import warm_up as implementation

    calls: list[tuple[Any, Any]] = [(x, {}) for x in _as_mappings("shapes", shapes)]
    calls += [({}, x) for x in _as_mappings("inputs", inputs)]
    counts: Collection[int | None] = [workers]
    if workers is None and not chosen_engine(runnable):
        counts = {engine.worker_count(None), *engine.open_worker_counts()}
    for (call_shapes, call_inputs), count in itertools.product(calls or [({}, {})], counts):
        entries, question = prepare_question(runnable, call_shapes, call_inputs, count, {}, {})
        implementation.warm_up(entries, question)
        for entry in entries:
            engine.prepare_to_shed(entry)


def _as_mappings(option: str, value: Any) -> list[Mapping[str, Any]]:
    items = (
        list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]
    )
    for item in items:
        if not isinstance(item, Mapping):
            raise InputError(
                f"{option} must be a list with a dict for each call, keyed by name, but it has "
                f"{escape_controls(reprlib.repr(item))}"
            )
    return items


def module_of(program: Program) -> Module:
    return program._module


def entries_of(program: Program) -> Sequence[Entry]:
    """Return an entry for each signature of the chosen function, or raise `InputError` if none."""
    variant = program._variant or Variant()
    return [variants.placed(entry, variant) for entry in unplaced_entries(program)]


def unplaced_entries(program: Program) -> Sequence[Entry]:
    """Return what `entries_of` does, whatever the program's options say of devices."""
    return program._chosen or [program._entry]


def first_entry(program: Program) -> Entry:
    """Return the first of `unplaced_entries(program)`."""
    return program._entry


def program_entered_at(module: Module, names: Iterable[str]) -> Program:
    """Return a program of `module` whose calls run the first function in `names` that they fit."""
    program = Program(module)
    program._chosen = [program._entries[name] for name in names]
    return program


def with_module(program: Program, module: Module) -> Program:
    """Return a program of `module`, with the chosen function and the options of `program`."""
    names = [entry.name for entry in program._chosen]
    return with_options_of(program_entered_at(module, names), program)
