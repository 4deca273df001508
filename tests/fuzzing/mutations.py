"""Valid programs, and mutations of them that get past the syntax and checksum checks."""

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
from tests.ops.examples import Case

TESTS = Path(__file__).parent.parent
EDGE_INTEGERS = [0, 1, 2, 3, -1, -2, 5, 33, 65, 10**6, 2**31, 2**40, 2**48, 2**63 - 1, -(2**63)]
NUMBERS = [
    *map(str, EDGE_INTEGERS),
    "9" * 30,
    "0.0",
    "-0.5",
    "1e308",
    "1e-320",
    "1e999",
    "nan",
    "0xFFFF",
]
STRINGS = ['""', '"?"', '"d0"', '"d9*d9"', '"-1"', '"..."', '"a,a->aa"', '"\\00"', '"\\FF"', '"é"']
VALUES = [*NUMBERS, *STRINGS, "[]", "[[0]]", "[0, 0]", "[-1, -1]", "true", "f32", "@main"]
VALUES += ["dense<1> : tensor<65536x65536xi64>", "tensor<?xf32>", f"[{'1, ' * 70}1]"]
TYPES = ["!mlrt.tensor", "!mlrt.promise", "!mlrt.future", "!mlrt.async_handle", "tensor<*xf32>"]
TYPES += ["!mlrt.list<tensor<?xf32>>", "!mlrt.optional<tensor<i64>>", "tensor<i1>", "tensor<0xi64>"]
SIZES = ["?x", "?x?x", "", "0x", "1x", "1x1x", "7x", "1000000x", "4294967296x", "1x" * 31]
SUFFIXES = ["", "#1", "_started", "_stream_1", "\x1b"]
TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"|[%@!]?[\w.$]+|\S')
# Each pattern's match is replaced by one of its candidates, or by another match from the same text.
REPLACEMENTS = [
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
def valid_programs():
    """The texts of the tests, the examples and the docs, and one traced and batched program."""
    paths = [*sorted(TESTS.glob("**/*.mlir")), *sorted(TESTS.parent.glob("examples/*.mlir"))]
    page = (TESTS.parent / "docs/text.md").read_text("utf-8")
    texts = [path.read_text("utf-8") for path in paths]
    rows = mlrt.TensorSpec(("batch", "length", 4), "float32")
    batched = mlrt.trace(lambda x: np.tanh(x @ np.eye(4, dtype="f4")).sum(2), rows)
    texts.append(strip_annotations(batched.batched(pad={"length": 0}).text()))
    return texts + re.findall(r"^```mlir\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def single_kernel_program(rng):
    """A program that calls a kernel's example, with some constant operands and extra attributes."""
    kernel = rng.choice(list(KERNELS.values()))
    example = rng.choice(kernel.examples)
    operands = Case(kernel, example).operands
    is_constant = [isinstance(x, np.ndarray) and rng.random() < 0.4 for x in operands]
    ports = [Port(f"x{i}", types.type_of(x)) for i, x in enumerate(operands) if not is_constant[i]]
    builder = Builder(Signature("main", tuple(ports), ()), {})
    params, location = iter(builder.params), Location()
    values = [
        builder.constant(x, location) if constant else next(params)
        for x, constant in zip(operands, is_constant, strict=True)
    ]
    (result,) = builder.emit(kernel, values, example.attributes, location)
    result_type = (
        types.TENSOR if types.is_tensor(result.type) else types.erase_dim_names(result.type)
    )
    builder.signature = Signature("main", tuple(ports), (Port("y", result_type),), exported=True)
    text = strip_annotations(print_module(Module({"main": builder.finish([result], location)})))
    if rng.random() < 0.5:  # With unknown sizes, more mutants pass the type rules.
        header, _, rest = text.partition("\n")
        text = re.sub(r"(?<=[<x])\d+x", "?x", header) + "\n" + rest
    unset = [name for name in kernel.attributes if name not in example.attributes]
    if unset and rng.random() < 0.4:
        extra_attribute = f"<{{{rng.choice(unset)} = {rng.choice(VALUES)}}}>"
        text = re.sub(rf"{kernel.name}\([^)]*\)", lambda call: f"{call[0]} {extra_attribute}", text)
    return text


def strip_annotations(text):
    """Strip comments, locations and result types, which would absorb or reject most mutations."""
    text = re.sub(r" *(?://.*|loc\(.*)", "", text)
    return re.sub(r"(?m)(?<=[)}]) : [^{}\n]*$", "", text)


def splat_constants(rng, text):
    """Replace constants with splats, whose shape may be huge or empty and whose value extreme."""
    sizes = {str(size): str(rng.choice([size, size, 0, 1, 2**12, 2**24])) for size in range(10)}

    def constant(old):
        shape = re.sub(r"\d+", lambda size: sizes.get(size[0], size[0]), old[1])
        floats = ["1.0", "0.0", "-1.0", "inf", "nan", "1e30"]
        element = rng.choice(floats if old[2][0] in "fc" else ["1", "0", *map(str, EDGE_INTEGERS)])
        return f"dense<{element}> : tensor<{shape}{old[2]}"

    pattern = r"dense<[^<>]*> : tensor<((?:\d+x)*)(\w+)"
    return re.sub(pattern, lambda old: constant(old) if rng.random() < 0.7 else old[0], text)


def repeat_fragment(rng, text):
    """Repeat part of a name, a list item or a line, to about 10,000 characters."""
    pattern = rng.choice([r"\w", r"%\w+, ", r"-?\d+, ", r"@\w+, ", r"(?m)^ +[a-z].*\n", r"\d+x"])
    if not (matches := list(re.finditer(pattern, text))):
        return text
    old = rng.choice(matches)
    return text[: old.start()] + old[0] * (10_000 // len(old[0])) + text[old.end() :]


def damaged_text(rng):
    """A valid text after a few token replacements, and rarely a truncation."""
    use_full_program = rng.random() < 0.3
    text = rng.choice(valid_programs()) if use_full_program else single_kernel_program(rng)
    if (kind := rng.random()) < 0.3:
        text = (splat_constants if kind < 0.25 else repeat_fragment)(rng, text)
    for _ in range(rng.choice([0, 0, 1] if kind < 0.3 else [1, 1, 1, 2, 2, 4])):
        pattern, candidates = rng.choice(REPLACEMENTS)
        if not (matches := list(re.finditer(pattern, text))):
            continue
        old = rng.choice(matches)
        new = (
            rng.choice(candidates) if candidates and rng.random() < 0.8 else rng.choice(matches)[0]
        )
        if old[0] and rng.random() < 0.25:  # Everywhere, so that operands still agree.
            text = re.sub(pattern, lambda m, o=old, n=new: n if m[0] == o[0] else m[0], text)
        else:
            text = text[: old.start()] + new + text[old.end() :]
    return text[: rng.randrange(len(text) + 1)] if rng.random() < 0.02 else text


def compile_text(text):
    return encode_module(mlrt.parse(text)._module)


def encode_module(module):
    writer.write(module, file := io.BytesIO())
    return file.getvalue()


def damaged_metadata(rng):
    """A well-formed file with wrong flags, costs, fusion groups, origins or registers."""
    module = reader.decode(memoryview(rng.choice(valid_files())), {})
    for _ in range(rng.choice([1, 2, 4, 8])):
        function, other = rng.choices(list(module.functions.values()), k=2)
        if not function.ops or rng.random() < 0.25:
            changes = [{"exported": rng.random() < 0.5}, {"is_stream": rng.random() < 0.5}]
            changes += [{"cost_threshold": 1}, {"name": other.name + rng.choice(SUFFIXES)}]
            function.signature = attrs.evolve(function.signature, **rng.choice(changes))
            continue
        index = rng.randrange(len(function.ops))
        op, number = function.ops[index], rng.choice([0, 1, 2, 3, 9, 2**63 - 1])
        field = rng.choice(["cost", "fixed_cost", "group", "origin", "operands", "attributes"])
        if field == "operands":
            available = [
                *function.params,
                *(v for neighbour in function.ops[:index] for v in neighbour.results),
            ]
            op.operands = tuple(
                rng.choice([v for v in available if v.type == old.type]) for old in op.operands
            )
        elif field == "attributes":
            calls = [key for key, value in op.attributes.items() if isinstance(value, FunctionRef)]
            op.attributes = {**op.attributes, **dict.fromkeys(calls[:1], FunctionRef(other.name))}
        else:
            for neighbour in function.ops[index : index + rng.choice([1, 3, 100])]:
                setattr(neighbour, field, bool(number) if field == "fixed_cost" else number)
    return encode_module(module)


@functools.cache
def valid_files():
    golden = [path.read_bytes() for path in sorted(TESTS.glob("**/*.mlrt"))]
    return golden + list(map(compile_text, valid_programs()))


def damaged_bytecode(rng):
    """A file with changed words or data, but a valid checksum, so that the decoder is reached."""
    try:
        file = (
            rng.choice(valid_files())
            if rng.random() < 0.5
            else compile_text(single_kernel_program(rng))
        )
    except mlrt.Error:
        file = valid_files()[0]
    magic, version, _, _, count, start = layout.HEADER.unpack_from(file)
    words = list(struct.unpack_from(f"<{count}q", file, layout.HEADER.size))
    data = bytearray(file[start:])
    # The string table is mostly spared, since damage to it is nearly always caught at once.
    string_table_end = 1 + 2 * words[0]
    for _ in range(rng.choice([1, 1, 1, 2, 2, 4])):
        index, other = (
            rng.randrange(string_table_end if rng.random() < 0.9 else 0, count) for _ in range(2)
        )
        length, kind = rng.randrange(1, 20), rng.random()
        if kind < 0.8:
            near = [
                max(words[index] - 1, EDGE_INTEGERS[-1]),
                min(words[index] + 1, EDGE_INTEGERS[-2]),
                words[other],
            ]
            words[index] = rng.choice(rng.choice([near, near, EDGE_INTEGERS, range(-3, 30)]))
        elif kind < 0.9:
            data[rng.randrange(len(data))] = rng.choice(b"\0\1\x7f\xff?#*1 ")
        else:
            words[index:index] = words[other : other + length]
            del words[(cut := rng.choice([index + length, other])) : cut + length]
            words += [0] * (count - len(words))
    table = struct.pack(f"<{len(words)}q", *words)
    start = layout.align_up(layout.HEADER.size + len(table))
    body = table.ljust(start - layout.HEADER.size, b"\0") + data
    sizes = [layout.HEADER.size + len(body), len(words), start]
    if rng.random() < 0.02:
        sizes[rng.randrange(3)] = rng.choice(EDGE_INTEGERS) % 2**64
    rest = layout.HEADER.pack(magic, version, 0, *sizes)[layout.CHECKED_FROM :] + body
    return struct.pack("<8sII", magic, version, layout.checksum([rest])) + rest
