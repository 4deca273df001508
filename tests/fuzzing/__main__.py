"""Feeds damaged text, bytecode and SavedModels to mlrt, under caps on memory and time.

    python -m tests.fuzzing CASES [FIRST_SEED]

Any exception other than `mlrt.Error` is a fault. A program that loads must also print, save and
load again, and it is run if it is cheap. The first seeds select the texts of `large_programs`. Each
distinct fault is printed once, with its seed. To print a seed's input, run it with CASES = 1.
"""

import collections
import contextlib
import faulthandler
import json
import logging
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import mlrt
from mlrt_ops.core import dims, types
from tests.fuzzing import large_programs, mutations, saved_models

MEMORY_BYTES = 1 << 29  # Of address space, beyond what the process has after its imports.
CASE_SECONDS = 5  # Of CPU time, so that a busy machine makes no difference.
LARGE_PROGRAM_SIZE = 250
CHEAP_NS = 5_000_000
KINDS = ("text", "bytecode", "text", "metadata", "text") * 2 + ("bundle", "graph")


def set_resource_limits():
    """Limit this process's memory, and make a timeout or a crash print a traceback."""
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    # With chain=True, the signal goes on to kill the process.
    faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)
    warnings.simplefilter("error")
    logging.disable()  # A damaged SavedModel warns of each signature that it loses.
    faulthandler.enable()


def load(source, path):
    if isinstance(source, str):
        return mlrt.parse(source)
    if isinstance(source, dict):
        return mlrt.load(saved_models.write_folder(source, path.with_name("saved_model")))
    path.write_bytes(source)
    return mlrt.load(path)


def try_input(source, folder):
    """Load, save and run a text, a file's bytes or a dict of files. Returns how far it came."""
    path = folder / "case.mlrt"
    try:
        program = load(source, path)
    except mlrt.Error as error:
        assert str(error).replace("\n", "").isprintable(), "the message can act on a terminal"
        assert len(str(error)) < 5000, "the message is too long to read"
        assert not isinstance(error.__cause__, MemoryError), "it ran out of memory"
        is_syntax_error = any(phrase in str(error) for phrase in ("the file is", ", found "))
        return "malformed" if is_syntax_error else "refused by the rules"
    program.text()
    program.save(path)
    mlrt.load(path)
    ops = [op for function in program._module.functions.values() for op in function.ops]
    if sum(op.cost for op in ops) > CHEAP_NS or not all(map(is_small, ops)):
        return "loaded"
    for name, entry in program._entries.items():
        try:
            inputs = [sample_input(port.type) for port in entry.signature.params]
            program[name].with_options(timeout=0.02).run_sync(*inputs)
        except mlrt.Error:
            return "loaded"
    return "ran"


def is_small(op):
    """Whether all of the op's tensors are small, counting unknown sizes as 2."""
    shapes = (getattr(value.type, "shape", ()) for value in (*op.operands, *op.results))
    return all(dims.product(dims.substitute(d, {}, 2) or 1 for d in s) < 10**5 for s in shapes)


def sample_input(type):
    """An input of this type, or None if there is no small one."""
    if not types.is_tensor(type):
        return [] if isinstance(type, types.ListType) else None
    shape = [dims.substitute(dim, {}, 2) for dim in getattr(type, "shape", ())]
    dtype = types.dtype_of(type) or np.dtype("f4")
    if dims.product(size or 1 for size in shape) > 10**5:
        return None
    return np.full(shape, "a" if dtype.kind == "O" else 1, dtype)


def generate_case(seed):
    """The kind of input for this seed, and the input."""
    if seed < len(large_programs.TEXTS):
        return "large", large_programs.TEXTS[seed](LARGE_PROGRAM_SIZE)
    kind = KINDS[seed % len(KINDS)]
    module = saved_models if kind in ("bundle", "graph") else mutations
    return kind, getattr(module, f"damaged_{kind}")(random.Random(seed))


def run_cases(seeds, folder, reports):
    """The child process: try each seed, and send its outcome to the pipe `reports`."""
    set_resource_limits()
    reported_faults = set()
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            kind, source = generate_case(seed)
            reports.send(f"{kind} {try_input(source, folder)}")
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frames = [frame for frame in frames if "site-packages" not in frame.filename]
            if (
                fault := (type(error), frames[-1].filename, frames[-1].lineno)
            ) not in reported_faults:
                reported_faults.add(fault)
                print(f"seed {seed}: {error!r:.300}", file=sys.stderr)
                print(*traceback.format_list(frames[-3:]), sep="", file=sys.stderr)
            reports.send("faults")


def main(cases, first=0):
    """Run the cases in a child process, and start another whenever a case kills it."""
    if cases == 1:
        print(ascii(generate_case(first)[1]).replace("\\n", "\n"))
    mutations.valid_files()
    saved_models.valid_models()
    outcomes, context = collections.Counter(), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        while seeds := range(first + outcomes.total(), first + cases):
            reader, writer = context.Pipe(duplex=False)
            child = context.Process(target=run_cases, args=(seeds, Path(folder), writer))
            child.start()
            writer.close()
            with reader, contextlib.suppress(EOFError):
                while True:
                    outcomes[reader.recv()] += 1
            child.join()
            if child.exitcode:
                reason = "too slow" if child.exitcode == -signal.SIGPROF else "a crash"
                print(f"seed {first + outcomes.total()}: {reason}\n", file=sys.stderr)
                outcomes["faults"] += 1
    print(json.dumps(outcomes, sort_keys=True))
    return "faults" in outcomes


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
