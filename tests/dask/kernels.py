"""Kernels that workers import. The lock keeps them from travelling by value."""

import os
import threading

import mlrt

LOCK = threading.Lock()


@mlrt.kernel("test.pid", results=[mlrt.TensorSpec((), "int64")])
def pid(x):
    with LOCK:
        return os.getpid()
