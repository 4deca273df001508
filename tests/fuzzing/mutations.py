"""Valid programs, and ways to damage them that still get past the first checks."""

import functools
import io
import re
import struct
from pathlib import Path

import attrs
import numpy as np

import mlrt
from mlrt.bytecode import layout, reader, writer
from mlrt.ir.builder import Builder
from mlrt.ir.control import CONTROLS
from mlrt.ir.graph import Location, Module, Port, Signature
from mlrt.text.printer import print_module
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.kernels import KERNELS
from tests.ops.test_kernels import operands_of

TESTS = Path(__file__).parent.parent
EDGES = [0, 1, 2, 3, -1, -2, 5, 33, 65, 10**6, 2**31, 2**40, 2**48, 2**63 - 1, -(2**63)]
NUMBERS = [*map(str, EDGES), "9" * 30, "0.0", "-0.5", "1e308", "1e-320", "1e999", "nan", "0xFFFF"]
STRINGS = ['""', '"?"', '"d0"', '"d9*d9"', '"-1"', '"..."', '"a,a->aa"', '"\\00"', '"\\FF"', '"é"']
VALUES = [*NUMBERS, *STRINGS, "[]", "[[0]]", "[0, 0]", "[-1, -1]", "true", "f32", "@main"]
VALUES += ["dense<1> : tensor<65536x65536xi64>", "tensor<?xf32>", f"[{'1, ' * 70}1]"]
TYPES = ["!mlrt.tensor", "!mlrt.promise", "!mlrt.future", "!mlrt.async_handle", "tensor<*xf32>"]
TYPES += ["!mlrt.list<tensor<?xf32>>", "!mlrt.optional<tensor<i64>>", "tensor<i1>", "tensor<0xi64>"]
SIZES = ["?x", "?x?x", "", "0x", "1x", "1x1x", "7x", "1000000x", "4294967296x", "1x" * 31]
SUFFIXES = ["", "#1", "_started", "_stream_1", "\x1b"]
TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"|[%@!]?[\w.$]+|\S')
# What to find, and what may stand in for it besides its like from the same text.
SWAPS = [
    (r"(?<![\w%.])-?\d[\d.e]*(?![\w])", NUMBERS),
    (r"(?<=[<x])(?:\d+|\?)x|(?<=tensor<)", SIZES),
    (rf"(?<=[<x ])(?:{'|'.join(map(re.escape, dtypes.BY_NAME))})(?!\w)", list(dtypes.BY_NAME)),
    (r"tensor<[^<>]*>|!mlrt\.\w+", TYPES),
    (r"%[\w.#]+", []),
    (r"@\w+", []),
    (r'"[^"\n]*"', STRINGS),
    (r"(?<== )(?:\[[^\[\]]*\]|[^\s,}%]+)(?=[,}])", VALUES),
    (r"\b(?:np|nn|mlrt)\.\w+(?=\"?\()", [*KERNELS, *CONTROLS]),
    (r"(?m)^.*\n", [""]),
    (TOKEN.pattern, ["", "[" * 100, "\0", "\ud800", "٣", "//", "loc(unknown)"]),
]


@functools.cache
def whole_programs():
    paths = [*sorted(TESTS.glob("**/*.mlir")), *sorted(TESTS.parent.glob("examples/*.mlir"))]
    page = (TESTS.parent / "docs/text.md").read_text("utf-8")
    texts = [path.read_text("utf-8") for path in paths]
    rows = mlrt.TensorSpec(("batch", "length", 4), "float32")
    batched = mlrt.trace(lambda x: np.tanh(x @ np.eye(4, dtype="f4")).sum(2), rows)
    texts.append(bare(batched.batched(pad={"length": 0}).text()))
    return texts + re.findall(r"^```mlir\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def one_kernel(chance):
    """A kernel's example, with some operands constant, and perhaps other attributes set."""
    kernel = chance.choice(list(KERNELS.values()))
    example = chance.choice(kernel.examples)
    operands = operands_of(example)
    fixed = [isinstance(x, np.ndarray) and chance.random() < 0.4 for x in operands]
    ports = [Port(f"x{i}", types.type_of(x)) for i, x in enumerate(operands) if not fixed[i]]
    builder = Builder(Signature("main", tuple(ports), ()), {})
    params, here = iter(builder.params), Location()
    values = [
        builder.constant(x, here) if constant else next(params)
        for x, constant in zip(operands, fixed, strict=True)
    ]
    (result,) = builder.emit(kernel, values, example.attributes, here)
    kind = types.TENSOR if types.is_tensor(result.type) else types.anonymous(result.type)
    builder.signature = Signature("main", tuple(ports), (Port("y", kind),), exported=True)
    text = bare(print_module(Module({"main": builder.finish([result], here)})))
    if chance.random() < 0.5:  # Sizes that are not known let more get past the rules.
        header, _, rest = text.partition("\n")
        text = re.sub(r"(?<=[<x])\d+x", "?x", header) + "\n" + rest
    unset = [name for name in kernel.attributes if name not in example.attributes]
    if unset and chance.random() < 0.4:
        more = f"<{{{chance.choice(unset)} = {chance.choice(VALUES)}}}>"
        text = re.sub(rf"{kernel.name}\([^)]*\)", lambda call: f"{call[0]} {more}", text)
    return text


def bare(text):
    """Without what would draw most mutations, or refuse them: comments, places, result types."""
    text = re.sub(r" *(?://.*|loc\(.*)", "", text)
    return re.sub(r"(?m)(?<=[)}]) : [^{}\n]*$", "", text)


def splatted(chance, text):
    """One element stands for a constant that may be huge, empty, or not a number."""
    sizes = {str(size): str(chance.choice([size, size, 0, 1, 2**12, 2**24])) for size in range(10)}

    def constant(old):
        shape = re.sub(r"\d+", lambda size: sizes.get(size[0], size[0]), old[1])
        floats = ["1.0", "0.0", "-1.0", "inf", "nan", "1e30"]
        element = chance.choice(floats if old[2][0] in "fc" else ["1", "0", *map(str, EDGES)])
        return f"dense<{element}> : tensor<{shape}{old[2]}"

    pattern = r"dense<[^<>]*> : tensor<((?:\d+x)*)(\w+)"
    return re.sub(pattern, lambda old: constant(old) if chance.random() < 0.7 else old[0], text)


def inflated(chance, text):
    """A name, a list or a line goes on for thousands."""
    pattern = chance.choice([r"\w", r"%\w+, ", r"-?\d+, ", r"@\w+, ", r"(?m)^ +[a-z].*\n", r"\d+x"])
    if not (found := list(re.finditer(pattern, text))):
        return text
    old = chance.choice(found)
    return text[: old.start()] + old[0] * (10_000 // len(old[0])) + text[old.end() :]


def damaged_text(chance):
    whole = chance.random() < 0.3
    text = chance.choice(whole_programs()) if whole else one_kernel(chance)
    if (kind := chance.random()) < 0.3:
        text = (splatted if kind < 0.25 else inflated)(chance, text)
    for _ in range(chance.choice([0, 0, 1] if kind < 0.3 else [1, 1, 1, 2, 2, 4])):
        pattern, others = chance.choice(SWAPS)
        if not (found := list(re.finditer(pattern, text))):
            continue
        old = chance.choice(found)
        new = chance.choice(others) if others and chance.random() < 0.8 else chance.choice(found)[0]
        if old[0] and chance.random() < 0.25:  # Everywhere, so that operands still agree.
            text = re.sub(pattern, lambda m, o=old, n=new: n if m[0] == o[0] else m[0], text)
        else:
            text = text[: old.start()] + new + text[old.end() :]
    return text[: chance.randrange(len(text) + 1)] if chance.random() < 0.02 else text


def encoded(text):
    return written(mlrt.parse(text)._module)


def written(module):
    writer.write(module, file := io.BytesIO())
    return file.getvalue()


def damaged_marks(chance):
    """A well-formed file whose flags, costs, groups, origins and registers tell lies."""
    module = reader.decode(memoryview(chance.choice(whole_files())), {})
    for _ in range(chance.choice([1, 2, 4, 8])):
        function, other = chance.choices(list(module.functions.values()), k=2)
        if not function.ops or chance.random() < 0.25:
            changes = [{"exported": chance.random() < 0.5}, {"is_stream": chance.random() < 0.5}]
            changes += [{"cost_threshold": 1}, {"name": other.name + chance.choice(SUFFIXES)}]
            function.signature = attrs.evolve(function.signature, **chance.choice(changes))
            continue
        at = chance.randrange(len(function.ops))
        op, number = function.ops[at], chance.choice([0, 1, 2, 3, 9, 2**63 - 1])
        mark = chance.choice(["cost", "fixed_cost", "group", "origin", "operands", "attributes"])
        if mark == "operands":
            made = [*function.params, *(v for each in function.ops[:at] for v in each.results)]
            op.operands = tuple(
                chance.choice([v for v in made if v.type == old.type]) for old in op.operands
            )
        elif mark == "attributes":
            calls = [key for key, value in op.attributes.items() if isinstance(value, FunctionRef)]
            op.attributes = {**op.attributes, **dict.fromkeys(calls[:1], FunctionRef(other.name))}
        else:
            for each in function.ops[at : at + chance.choice([1, 3, 100])]:
                setattr(each, mark, bool(number) if mark == "fixed_cost" else number)
    return written(module)


@functools.cache
def whole_files():
    golden = [path.read_bytes() for path in sorted(TESTS.glob("**/*.mlrt"))]
    return golden + list(map(encoded, whole_programs()))


def damaged_bytecode(chance):
    """Its sizes and checksum are right, so that the decoder and the verifier are reached."""
    try:
        file = (
            chance.choice(whole_files()) if chance.random() < 0.5 else encoded(one_kernel(chance))
        )
    except mlrt.Error:
        file = whole_files()[0]
    magic, version, _, _, count, start = layout.HEADER.unpack_from(file)
    words = list(struct.unpack_from(f"<{count}q", file, layout.HEADER.size))
    data = bytearray(file[start:])
    strings = 1 + 2 * words[0]  # Damage to this table is nearly always caught at once.
    for _ in range(chance.choice([1, 1, 1, 2, 2, 4])):
        at, other = (chance.randrange(strings * (chance.random() < 0.9), count) for _ in range(2))
        length, kind = chance.randrange(1, 20), chance.random()
        if kind < 0.8:
            near = [max(words[at] - 1, EDGES[-1]), min(words[at] + 1, EDGES[-2]), words[other]]
            words[at] = chance.choice(chance.choice([near, near, EDGES, range(-3, 30)]))
        elif kind < 0.9:
            data[chance.randrange(len(data))] = chance.choice(b"\0\1\x7f\xff?#*1 ")
        else:
            words[at:at] = words[other : other + length]
            del words[(cut := chance.choice([at + length, other])) : cut + length]
            words += [0] * (count - len(words))
    table = struct.pack(f"<{len(words)}q", *words)
    start = layout.aligned(layout.HEADER.size + len(table))
    body = table.ljust(start - layout.HEADER.size, b"\0") + data
    sizes = [layout.HEADER.size + len(body), len(words), start]
    if chance.random() < 0.02:
        sizes[chance.randrange(3)] = chance.choice(EDGES) % 2**64
    rest = layout.HEADER.pack(magic, version, 0, *sizes)[layout.CHECKED_FROM :] + body
    return struct.pack("<8sII", magic, version, layout.checksum([rest])) + rest
