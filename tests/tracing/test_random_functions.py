"""Random nests of control flow, writes and variables give what they give untraced."""

import random
import sys

import numpy as np
import pytest

import mlrt
import mlrt.testing
from tests.tracing.common import assert_alike

ROW = mlrt.TensorSpec(("n",), "int64")


def random_function(chance, variables, slow, depth=0):
    """A function from a list of vectors to a vector of the same length."""

    def inner():
        return random_function(chance, variables, slow, depth + 1)

    def step():
        i, j, v = chance.randrange(9), chance.randrange(9), chance.choice(variables)

        def written(a, b, known):
            copy = a.copy()
            head = copy[:2]
            head += b[0]
            return copy

        choices = [
            lambda a, b, known: a * 3 - b + a.shape[0],
            lambda a, b, known: slow(a)[: a.shape[0]] % 7 + b,
            lambda a, b, known: a + v,
            lambda a, b, known: a + v.assign_add(b.sum() % 5),
            lambda a, b, known: v.assign(a.max()) or b,
            written,
        ]
        if depth < 2:
            f, g = inner(), inner()

            def loop(a, b, known):
                def body(state):
                    return state[0] + 1, f([*known, state[1]])

                return mlrt.while_loop(lambda state: state[0] < b[0] % 3, body, (0, a))[1]

            choices += [
                lambda a, b, known: mlrt.cond(a.sum() % 2 == 0, f, g, known),
                lambda a, b, known: mlrt.map(lambda item: f([*known, b + item]).sum(), a),
                loop,
            ]
        action = chance.choice(choices)
        return lambda known: action(known[i % len(known)], known[-1 - j % 2], known)

    steps = [step() for _ in range(chance.randint(1, 4 - depth))]

    def function(known):
        for each in steps:
            known = [*known, each(known)]
        return known[-1] ^ known[-2]

    return function


@pytest.mark.parametrize("seed", range(12))
def test_traced_and_untraced_agree(seed):
    chance, variables = random.Random(seed), [mlrt.Variable(0), mlrt.Variable(0)]
    slow = mlrt.kernel("test.slow", results=[ROW], cost=10**6, pure=True)(np.flip)
    body = random_function(chance, variables, slow)
    inputs = np.random.default_rng(seed).integers(-9, 9, (2, 3))
    program = mlrt.trace(lambda a, b: body([a, b]), *([ROW, ROW] if seed % 2 else inputs))

    def outcome(result):
        found = [result, *(v.read() for v in variables)]
        for v in variables:
            v.assign(0)
        return found

    async def scheduled(runtime):
        return outcome((await runtime.run(program, *inputs))["output_0"])

    want = outcome(body(list(inputs)))
    assert_alike(outcome(program(*inputs)["output_0"]), want)
    assert_alike(mlrt.testing.explore(scheduled, 3), [want] * 3)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        test_traced_and_untraced_agree(seed)
