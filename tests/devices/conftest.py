"""Runs the device path on four of XLA's CPU devices, with JAX's transfer guard on.

The guard refuses a transfer to a device, or between two, that is not asked for. It does not see a
CPU device's memory being read by the host. For that, a `DeviceTensor` refuses to become an array,
and the `traffic` fixture counts the transfers that are asked for.
"""

import pytest

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_transfer_guard", "disallow")

from tests.devices.common import Traffic  # noqa: E402


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)
