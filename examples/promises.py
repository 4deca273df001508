"""Runs promises.mlir, whose functions pass tensors through promises, and then chains two calls."""

from pathlib import Path

import trio

import mlrt

program = mlrt.load(Path(__file__).with_suffix(".mlir"))
values = [2, 4, 4, 4, 5, 5, 7, 9]


async def chain() -> None:
    async with mlrt.open_runtime() as runtime:
        promise, future = mlrt.promise()
        first = runtime.start(program, future)
        second = runtime.start(program, first["scores"])
        await trio.sleep(0.01)
        print(f"\nTwo chained calls, started before their input exists:\n{runtime.statistics()}")
        promise.set(values)
        print(f"\nWith the promise set, the second finds deviation {await second['deviation']}")


if __name__ == "__main__":
    print(f"x = {values}")
    for name, value in program.run_sync(values).items():
        print(f"{name} = {value}")
    trio.run(chain)
