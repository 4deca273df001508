"""Helpers for the tests of placed programs."""

import numpy as np

from mlrt.api.program import entries_of
from mlrt.ir import device_ops
from mlrt_ops.xla import executables
from mlrt_ops.xla.devices import XlaDevice

DEVICES = [f"xla-cpu:{index}" for index in range(4)]
DEVICE = DEVICES[1]  # Not JAX's default, so that a tensor which strays there is noticed.


class Traffic:
    """Records the launches and the compilations, and the shape of each tensor that moves."""

    def __init__(self, monkeypatch):
        self.uploads, self.downloads, self.moves, self.launches, self.compiled = [], [], [], [], []

        def spy(cls, name, record):
            method = getattr(cls, name)

            def recording(*arguments):
                record(*arguments)
                return method(*arguments)

            monkeypatch.setattr(cls, name, recording)

        def put(device, source):
            is_upload = isinstance(source, np.ndarray | np.generic)
            (self.uploads if is_upload else self.moves).append(source.shape)

        def launch(executable, arrays):
            self.launches.append(executable)
            self.uploads += [x.shape for x in arrays if isinstance(x, np.ndarray | np.generic)]

        spy(XlaDevice, "_put", put)
        spy(XlaDevice, "download", lambda device, array: self.downloads.append(array.shape))
        spy(executables.Executable, "launch", launch)
        spy(executables.Executable, "__init__", lambda _, traced, x: self.compiled.append(x.name))

    def clear(self):
        for events in vars(self).values():
            events.clear()


def host_kernels(placed):
    """The names of the kernels that a placed program runs on the host, and its control ops."""
    entry = entries_of(placed)[0]
    ops = (op for function in entry.module.bottom_up([entry.name]) for op in function.ops)
    return [
        op.name
        for op in ops
        if op.definition not in device_ops.ALL
        if (op.location, op.name) in entry.host_reasons
    ]
