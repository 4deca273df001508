"""One version of a served model, what the protocol tells of it, and the catalog of all of them."""

from __future__ import annotations

import re
import time
from typing import Any

import attrs

from mlrt.api.program import Program, entries_of, first_entry, module_of, with_module
from mlrt.batching.batcher import BatchStatistics
from mlrt.errors import InputError, ProgramError, escape_controls
from mlrt.ir.graph import Port
from mlrt.serving import tensors
from mlrt.serving.errors import RequestError
from mlrt.serving.output_sizes import OutputSizes
from mlrt.values import maps
from mlrt_ops.core import types
from mlrt_ops.core.types import OptionalType

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")  # It is part of a URL's path.
PLATFORM = "mlrt"
# The kernels that read a string as bytes. A model with none of them takes only text.
_BYTE_KERNELS = {
    "nn.example_features",
    "nn.string_encode",
    "nn.string_fingerprint",
    "nn.string_pieces",
}
# The fields of `InferStatistics` in Triton's extension. mlrt has no cache of responses.
_DURATIONS = (
    "success",
    "fail",
    "queue",
    "compute_input",
    "compute_infer",
    "compute_output",
    "cache_hit",
    "cache_miss",
)


def check_name(name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(f"a model's name takes letters, digits and _.- only, not {name!r}")


@attrs.define
class Duration:
    """How many times something happened, and the seconds that they took together."""

    count: int = 0
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds


class Model:
    """One version of a model. Raises `ProgramError` if the protocol cannot carry its values.

    Attributes:
        inputs: The metadata of each input, as the protocol gives it.
        emits: Whether it may emit items.
        takes_bytes: Whether its strings may be other than UTF-8, as serialised records are.
        output_sizes: Refuses a request whose values ask for too large a response.
        is_too_light_to_batch: Whether that is why its requests run alone.
        durations: The totals of its requests, by their names in Triton's statistics.
        last_inference: When it last had a request, in seconds since the epoch.
    """

    def __init__(self, name: str, version: str, program: Program) -> None:
        check_name(name)
        self.name, self.version = name, version
        signature = first_entry(program).signature
        self.inputs = [self._describe(port, is_input=True) for port in signature.params]
        self.outputs = [self._describe(port, is_input=False) for port in signature.results]
        # The protocol has no maps, so an output that is a list of dicts is served as its matrix.
        module = maps.without_keys(module_of(program))
        self.program = program if module is module_of(program) else with_module(program, module)
        self.output_names = program.output_names
        self.emits = any(entry.effects.emits for entry in entries_of(program))
        ops = (op for function in module.functions.values() for op in function.ops)
        self.takes_bytes = any(op.name in _BYTE_KERNELS for op in ops)
        self.output_sizes = OutputSizes(self.program)
        self.is_too_light_to_batch = False
        self.durations = {name: Duration() for name in _DURATIONS}
        self.last_inference = 0.0

    def _describe(self, port: Port, is_input: bool) -> dict[str, Any]:
        type = port.type.element if is_input and isinstance(port.type, OptionalType) else port.type
        dtype = types.dtype_of(type)
        if not types.is_tensor(type) or (dtype is not None and dtype not in tensors.DATATYPES):
            raise ProgramError(
                escape_controls(
                    f"{self.name}: the protocol has no type for {port.name!r}, a {port.type}"
                )
            )
        # The protocol writes -1 for a variable size, and has no way to say "any rank".
        shape = type.shape if isinstance(type, types.TensorType) else (-1,)
        return {
            "name": port.name,
            "datatype": "" if dtype is None else tensors.DATATYPES[dtype],
            "shape": [n if isinstance(n, int) else -1 for n in shape],
            **({} if type is port.type else {"optional": True}),
            **({"keys": list(port.keys)} if port.keys else {}),
        }

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": [self.version],
            "platform": PLATFORM,
            "inputs": self.inputs,
            "outputs": self.outputs,
        }

    def config(self) -> dict[str, Any]:
        """Return Triton's `ModelConfig`, in its JSON form."""

        def tensor(port: dict[str, Any]) -> dict[str, Any]:
            datatype = {"BYTES": "STRING", "": "INVALID"}.get(port["datatype"], port["datatype"])
            return {"name": port["name"], "data_type": f"TYPE_{datatype}", "dims": port["shape"]}

        return {
            "name": self.name,
            "platform": PLATFORM,
            "backend": PLATFORM,
            "version_policy": {"latest": {"num_versions": 1}},
            "max_batch_size": 0,  # Which says that `dims` are whole shapes, with any batch axis.
            "input": [
                tensor(port) | {"format": "FORMAT_NONE", "optional": "optional" in port}
                for port in self.inputs
            ],
            "output": list(map(tensor, self.outputs)),
            "model_transaction_policy": {"decoupled": self.emits},
        }

    def record(self, succeeded: bool, seconds: float) -> None:
        """Count a finished request."""
        self.last_inference = time.time()
        self.durations["success" if succeeded else "fail"].add(seconds)

    def batch_statistics(self) -> BatchStatistics:
        if self.is_too_light_to_batch:  # Each request is a batch of one.
            calls = self.durations["compute_infer"].count
            return BatchStatistics(calls, calls, failed_batches=0, padding_differs=False)
        return self.program.batch_statistics()

    def statistics(self) -> dict[str, Any]:
        """Return Triton's `ModelStatistics`, in its JSON form."""
        successes, batching = self.durations["success"].count, self.batch_statistics()
        return {
            "name": self.name,
            "version": self.version,
            "last_inference": int(self.last_inference * 1e3),
            "inference_count": successes,
            "execution_count": min(successes, batching.batches or successes),
            "inference_stats": {
                name: {"count": total.count, "ns": int(total.seconds * 1e9)}
                for name, total in self.durations.items()
            },
            "batch_stats": [],
        }


@attrs.frozen
class IdleVersion:
    """A version in the repository that is not being served."""

    version: str
    state: str  # "LOADING" or "UNAVAILABLE", as in Triton's index.
    reason: str


class Catalog:
    """The models by name. The repository's thread replaces entries while the event loop reads them.

    A request looks its model up once, and keeps it, so one version gives its whole answer.

    Attributes:
        served: The version of each model that takes new requests.
        idle: The other versions of each model in the repository, the newest first.
    """

    def __init__(self) -> None:
        self.served: dict[str, Model] = {}
        self.idle: dict[str, list[IdleVersion]] = {}

    def find(self, name: str, version: str = "") -> Model:
        """Return a model, or raise a 404. An empty `version` is whichever is served."""
        if (model := self.served.get(name)) is None:
            if idle := self.idle.get(name):
                raise RequestError(404, f"model {name!r} is not ready: {idle[0].reason}")
            raise RequestError(404, f"there is no model {name!r}: there are {list(self.served)}")
        if version and version != model.version:
            raise RequestError(404, f"model {name!r} has only version {model.version}")
        return model

    def models(self) -> list[Model]:
        return list(self.served.copy().values())

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        """Return the entries of Triton's repository index."""
        entries = [
            {"name": model.name, "version": model.version, "state": "READY", "reason": ""}
            for model in self.models()
        ]
        for name, versions in () if only_ready else self.idle.copy().items():
            entries += [{"name": name, **attrs.asdict(version)} for version in versions]
        return sorted(entries, key=lambda entry: entry["name"])
