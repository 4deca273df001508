"""Mutations of small SavedModels. A model is a dict of its files' bytes, by relative path."""

import functools
import shutil
import tempfile
from pathlib import Path

from mlrt.frontends.saved_model import protos
from mlrt.frontends.saved_model.registry import OPERATORS
from mlrt.frontends.saved_model.sorted_table import checksum, read_table
from tests.frontends.saved_model.builders import extract_models, table_block, table_file
from tests.fuzzing.mutations import EDGE_INTEGERS

GRAPH, INDEX = "saved_model.pb", "variables/variables.index"
# These have sharded, partitioned and string variables, tables, and both kinds of control flow.
NAMES = ("state", "tables", "v1_control_flow", "v1_dynamic_rnn", "convnet_keras3", "ranking_keras3")


@functools.cache
def valid_models():
    with tempfile.TemporaryDirectory() as scratch:
        folders = [extract_models(Path(scratch), name) / name for name in NAMES]
        return [
            {x.relative_to(f).as_posix(): x.read_bytes() for x in f.rglob("*") if x.is_file()}
            for f in folders
        ]


def write_folder(files, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def _damaged_bytes(rng, data):
    at = rng.randrange(len(data) + 1)
    inserted = rng.choice([b"", b"\xff" * 10, rng.randbytes(1), rng.randbytes(3)])
    return data[:at] + inserted + data[at + rng.choice([0, 1, 1, 4, len(data)]) :]


def damaged_bundle(rng):
    """Damage a file, a block of the index or an entry. The last two get valid checksums."""
    files = dict(rng.choice(valid_models()))
    table = read_table(files[INDEX])
    match rng.randrange(4):
        case 0:
            name = rng.choice(sorted(name for name in files if name.startswith("variables")))
            files[name] = _damaged_bytes(rng, files[name])
        case 1:
            files[INDEX] = table_file(
                _damaged_bytes(rng, table_block(table)), rng.randrange(5) // 4
            )
        case _:
            key = rng.choice(sorted(table))
            table[key] = _damaged_entry(rng, table[key], files) if key else rng.randbytes(2)
            files[INDEX] = table_file(table_block(table))
    return files


def _damaged_entry(rng, data, files):
    entry = protos.BundleEntry.FromString(data)
    extents = [extent for piece in entry.slices for extent in piece.extent]
    targets = [(entry, "offset"), (entry, "size"), *((x, "size") for x in entry.shape.dim)]
    targets += [(extent, "start") for extent in extents]
    if rng.random() < 0.7:
        setattr(*rng.choice(targets), rng.choice(EDGE_INTEGERS))
    else:
        setattr(entry, rng.choice(["dtype", "shard_id"]), rng.randrange(-1, 32))
    shard = next((x for name, x in files.items() if f"data-{entry.shard_id:05}" in name), b"")
    entry.crc32c = checksum(shard[entry.offset :][: entry.size])
    return entry.SerializeToString()


def damaged_graph(rng):
    """Change the operators, the inputs or the attributes of a few nodes."""
    files = dict(rng.choice(valid_models()))
    model = protos.SavedModel.FromString(files[GRAPH])
    graph = model.meta_graphs[0].graph_def
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    for _ in range(rng.choice([1, 2, 6])):
        nodes = rng.choices(bodies, list(map(len, bodies)))[0]
        _damage_node(rng, rng.choice(nodes), rng.choice(nodes))
    files[GRAPH] = model.SerializeToString()
    return files


def _damage_node(rng, node, other):
    match rng.randrange(5):
        case 0:
            node.op = rng.choice([*sorted(OPERATORS), "Switch", "Merge", "Enter", "\x1b"])
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*other.input, other.name])
        case 2 if node.input:
            del node.input[rng.randrange(len(node.input))]
        case 3 if node.attr and other.attr:
            replacement = other.attr[rng.choice(sorted(other.attr))].SerializeToString()
            node.attr[rng.choice(sorted(node.attr))].ParseFromString(replacement)
        case _ if node.attr:
            _damage_attribute(rng, node.attr[rng.choice(sorted(node.attr))])


def _damage_attribute(rng, attribute):
    number = rng.choice(EDGE_INTEGERS)
    if attribute.list.i:
        attribute.list.i[rng.randrange(len(attribute.list.i))] = number
    elif attribute.tensor.int_val:
        attribute.tensor.int_val[0] = max(-(2**31), min(number, 2**31 - 1))
    elif attribute.tensor.tensor_shape.dim:
        attribute.tensor.tensor_shape.dim[0].size = number
    else:
        attribute.i = number
