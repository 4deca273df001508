"""Feeds damaged text and bytecode to mlrt, under caps on memory and time.

    python -m tests.fuzzing CASES [FIRST_SEED]

Only `mlrt.Error` may come out. What loads must also print, and what is saved must load again. It
is run too, if it is cheap. The first seeds are the texts of `large_programs`. Each fault is printed once,
with its seed; to see that seed's input, ask for one case.
"""

import collections
import contextlib
import faulthandler
import json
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
from tests.fuzzing import large_programs, mutations

MEMORY_BYTES = 1 << 29  # Of address space, beyond what the process has after its imports.
CASE_SECONDS = 5  # Of CPU time, so that a busy machine makes no difference.
LARGE = 250
CHEAP_NS = 5_000_000


def cap():
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)  # It then kills.
    warnings.simplefilter("error")
    faulthandler.enable()


def attempt(given, folder):
    """How far the input got."""
    path = folder / "case.mlrt"
    try:
        if isinstance(given, bytes):
            path.write_bytes(given)
        program = mlrt.load(path) if isinstance(given, bytes) else mlrt.parse(given)
    except mlrt.Error as error:
        assert str(error).replace("\n", "").isprintable(), "the message can act on a terminal"
        assert len(str(error)) < 5000, "the message is too long to read"
        assert not isinstance(error.__cause__, MemoryError), "it ran out of memory"
        early = any(words in str(error) for words in ("the file is", ", found "))
        return "malformed" if early else "refused by the rules"
    program.text()
    program.save(path)
    mlrt.load(path)
    ops = [op for function in program._module.functions.values() for op in function.ops]
    if sum(op.cost for op in ops) > CHEAP_NS or not all(map(is_small, ops)):
        return "loaded"
    for name, entry in program._entries.items():
        try:
            inputs = [sample(port.type) for port in entry.signature.params]
            program[name].with_options(timeout=0.02).run_sync(*inputs)
        except mlrt.Error:
            return "loaded"
    return "ran"


def is_small(op):
    shapes = (getattr(value.type, "shape", ()) for value in (*op.operands, *op.results))
    return all(dims.product(dims.substitute(d, {}, 2) or 1 for d in s) < 10**5 for s in shapes)


def sample(type):
    if not types.is_tensor(type):
        return [] if isinstance(type, types.ListType) else None
    shape = [dims.substitute(dim, {}, 2) for dim in getattr(type, "shape", ())]
    dtype = types.dtype_of(type) or np.dtype("f4")
    if dims.product(size or 1 for size in shape) > 10**5:
        return None
    return np.full(shape, "a" if dtype.kind == "O" else 1, dtype)


def case(seed):
    if seed < len(large_programs.TEXTS):
        return "large", large_programs.TEXTS[seed](LARGE)
    kind = ("text", "bytecode", "text", "marks", "text")[seed % 5]
    return kind, getattr(mutations, f"damaged_{kind}")(random.Random(seed))


def work(seeds, folder, reports):
    cap()
    seen = set()
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            kind, given = case(seed)
            reports.send(f"{kind} {attempt(given, folder)}")
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frames = [frame for frame in frames if "site-packages" not in frame.filename]
            if (fault := (type(error), frames[-1].filename, frames[-1].lineno)) not in seen:
                seen.add(fault)
                print(f"seed {seed}: {error!r:.300}", file=sys.stderr)
                print(*traceback.format_list(frames[-3:]), sep="", file=sys.stderr)
            reports.send("faults")


def main(cases, first=0):
    """A child does the work, and another takes over if a case kills it."""
    if cases == 1:
        print(ascii(case(first)[1]).replace("\\n", "\n"))
    mutations.whole_files()
    outcomes, forking = collections.Counter(), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        while seeds := range(first + outcomes.total(), first + cases):
            reader, writer = forking.Pipe(duplex=False)
            child = forking.Process(target=work, args=(seeds, Path(folder), writer))
            child.start()
            writer.close()
            with reader, contextlib.suppress(EOFError):
                while True:
                    outcomes[reader.recv()] += 1
            child.join()
            if child.exitcode:
                why = "too slow" if child.exitcode == -signal.SIGPROF else "a crash"
                print(f"seed {first + outcomes.total()}: {why}\n", file=sys.stderr)
                outcomes["faults"] += 1
    print(json.dumps(outcomes, sort_keys=True))
    return "faults" in outcomes


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
