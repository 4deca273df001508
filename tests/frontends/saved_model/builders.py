"""The committed models, and small writers for those that TensorFlow would not make."""

import tarfile
from pathlib import Path

import cramjam
from google.protobuf import text_format

from mlrt.frontends.saved_model import protos
from mlrt.frontends.saved_model.sorted_table import checksum

ARCHIVE = Path(__file__).with_name("models.tar.xz")  # `oracle` makes it.
FLOAT = "dtype: DT_FLOAT tensor_shape { dim { size: -1 } }"


def model_names():
    with tarfile.open(ARCHIVE) as archive:
        return [name for name in archive.getnames() if "/" not in name]


def extract_models(parent, only=None):
    """Unpack the committed models, or the one named `only`, into `parent`. Returns `parent`."""
    with tarfile.open(ARCHIVE) as archive:
        members = [x for x in archive if only in (None, x.name.partition("/")[0])]
        archive.extractall(parent, members, filter="data")
    return parent


def node(name, op, *inputs, **attributes):
    """A node in protobuf's text format, as each attribute's value is too."""
    fields = [f'name: "{name}" op: "{op}"', *(f'input: "{x}"' for x in inputs)]
    fields += (f'attr {{ key: "{key}" value {{ {x} }} }}' for key, x in attributes.items())
    return f"{{ {' '.join(fields)} }}"


def constant(name, dtype, values, shape=""):
    return node(
        name, "Const", value=f"tensor {{ dtype: {dtype} tensor_shape {{ {shape} }} {values} }}"
    )


def call(name, callee, x):
    return node(name, "PartitionedCall", x, f=f'func {{ name: "{callee}" }}')


def function(name, result, *nodes):
    """A function from "x" to `result`."""
    signature = (
        f'signature {{ name: "{name}" input_arg {{ name: "x" }} output_arg {{ name: "y" }} }}'
    )
    body = " ".join(f"node_def {text}" for text in nodes)
    return f'function {{ {signature} {body} ret {{ key: "y" value: "{result}" }} }}'


def write_model(folder, *nodes, functions=(), extra="", tags=("serve",)):
    """Write a model whose default signature is from the float vector "x" to the node "y"."""
    ports = " ".join(
        f'{side} {{ key: "{name}" value {{ name: "{name}:0" {FLOAT} }} }}'
        for side, name in (("inputs", "x"), ("outputs", "y"))
    )
    graph = " ".join(f"node {text}" for text in (node("x", "Placeholder"), *nodes))
    text = " ".join(
        f"""meta_graphs {{
            meta_info_def {{ tags: "{tag}" }}
            graph_def {{ {graph} library {{ {" ".join(functions)} }} }}
            signature_def {{ key: "serving_default" value {{ {ports} }} }}
            {extra}
        }}"""
        for tag in tags
    )
    folder.mkdir(parents=True, exist_ok=True)
    model = text_format.Parse(text, protos.SavedModel())
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())
    return folder


def _varints(*numbers):
    data = bytearray()
    for number in numbers:
        while number >= 128:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    return bytes(data)


def table_block(pairs):
    """A block of a sorted table, in which no keys share a prefix."""
    entries = (_varints(0, len(key), len(x)) + key + x for key, x in sorted(pairs.items()))
    return b"".join(entries) + bytes(4) + (1).to_bytes(4, "little")


def table_file(block, compression=0):
    """A sorted table of one block. A `compression` of 1 is Snappy."""

    def sealed(data, compression=0):
        data += bytes([compression])
        return data + checksum(data).to_bytes(4, "little")

    stored = bytes(cramjam.snappy.compress_raw(block)) if compression else block
    index = table_block({b"\xff": _varints(0, len(stored))})
    footer = _varints(0, 0, len(stored) + 5, len(index)).ljust(40, b"\0")
    return sealed(stored, compression) + sealed(index) + footer + bytes.fromhex("57fb808b247547db")
