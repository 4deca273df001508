"""Random nests of control flow, writes and variables give what they give untraced."""

import random
import sys

import numpy as np
import pytest

import mlrt
import mlrt.testing
from tests.tracing.common import assert_alike

ROW = mlrt.TensorSpec(("n",), "int64")


def random_function(rng, variables, slow, depth=0):
    """A function from a list of vectors to a vector of the same length."""

    def inner():
        return random_function(rng, variables, slow, depth + 1)

    def step():
        i, j, v = rng.randrange(9), rng.randrange(9), rng.choice(variables)

        def written(a, b, vectors):
            copy = a.copy()
            head = copy[:2]
            head += b[0]
            return copy

        choices = [
            lambda a, b, vectors: a * 3 - b + a.shape[0],
            lambda a, b, vectors: slow(a)[: a.shape[0]] % 7 + b,
            lambda a, b, vectors: a + v,
            lambda a, b, vectors: a + v.assign_add(b.sum() % 5),
            lambda a, b, vectors: v.assign(a.max()) or b,
            written,
        ]
        if depth < 2:
            f, g = inner(), inner()

            def loop(a, b, vectors):
                def body(state):
                    return state[0] + 1, f([*vectors, state[1]])

                return mlrt.while_loop(lambda state: state[0] < b[0] % 3, body, (0, a))[1]

            choices += [
                lambda a, b, vectors: mlrt.cond(a.sum() % 2 == 0, f, g, vectors),
                lambda a, b, vectors: mlrt.map(lambda item: f([*vectors, b + item]).sum(), a),
                loop,
            ]
        action = rng.choice(choices)
        return lambda vectors: action(vectors[i % len(vectors)], vectors[-1 - j % 2], vectors)

    steps = [step() for _ in range(rng.randint(1, 4 - depth))]

    def function(vectors):
        for apply in steps:
            vectors = [*vectors, apply(vectors)]
        return vectors[-1] ^ vectors[-2]

    return function


@pytest.mark.parametrize("seed", range(12))
def test_traced_and_untraced_agree(seed):
    rng, variables = random.Random(seed), [mlrt.Variable(0), mlrt.Variable(0)]
    slow = mlrt.kernel("test.slow", results=[ROW], cost=10**6, pure=True)(np.flip)
    body = random_function(rng, variables, slow)
    inputs = np.random.default_rng(seed).integers(-9, 9, (2, 3))
    program = mlrt.trace(lambda a, b: body([a, b]), *([ROW, ROW] if seed % 2 else inputs))

    def outcome(result):
        values = [result, *(v.read() for v in variables)]
        for v in variables:
            v.assign(0)
        return values

    async def scheduled(runtime):
        return outcome((await runtime.run(program, *inputs))["output_0"])

    want = outcome(body(list(inputs)))
    assert_alike(outcome(program(*inputs)["output_0"]), want)
    assert_alike(mlrt.testing.explore(scheduled, 3), [want] * 3)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        test_traced_and_untraced_agree(seed)
