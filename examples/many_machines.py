"""Finds the nearest of 200 centres for 50,000 points, on a Dask cluster.

python examples/many_machines.py                    # two workers on this machine
python examples/many_machines.py tcp://HOST:8786    # a cluster of your own

Needs an extra: pip install ".[dask]"
"""

import argparse
import contextlib

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import mlrt
import mlrt.dask

CENTRES = np.random.default_rng(0).standard_normal((200, 32), np.float32)


def nearest(points):
    squares = (points**2).sum(1, keepdims=True) - 2 * points @ CENTRES.T + (CENTRES**2).sum(1)
    return {"centre": squares.argmin(1), "distance": np.sqrt(np.maximum(squares.min(1), 0))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scheduler", nargs="?", help="a Dask scheduler's address")
    address = parser.parse_args().scheduler
    program = mlrt.trace(nearest, mlrt.TensorSpec(("rows", 32), "float32"))
    points = da.random.default_rng(1).normal(size=(50_000, 32), chunks=(5000, 32)).astype("f4")

    with contextlib.ExitStack() as stack:
        cluster = address or stack.enter_context(
            LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            )
        )
        client = stack.enter_context(Client(cluster))
        remote = stack.enter_context(mlrt.dask.ship(program, client))

        assignments = remote.map_chunks(points, progress=True)
        print(f"mean distance: {assignments['distance'].mean().compute():.2f}")

        for outputs in remote.map(np.split(CENTRES[:6], 2)):
            print("centres find themselves:", outputs["centre"])


if __name__ == "__main__":
    main()
