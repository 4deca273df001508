"""Random concurrent programs over int64 vectors, whose results are exact in any order.

A *probe* is a numbered call of a user's kernel. `@main(%x, %fault)` fails in the probe whose
number equals `%fault`. In the text here, T is the type of the vectors.
"""

import random
import threading
import weakref

import numpy as np
import trio

import mlrt
from tests.helpers import expand

PROBES = ("plain", "light", "sleepy", "locked", "locked_sleepy")
buffers = []  # Weak references to the tensors that probes have been given.
running = set()  # A token for each async probe that is running.
_guard = threading.Lock()  # Detects an overlap of the probes that share a resource.


class Injected(Exception):
    """The failure of a probe. Its argument is the probe's number."""


def forget_other_threads():
    """Reset the guard in the child of a fork, where the thread that held it does not exist."""
    global _guard
    _guard = threading.Lock()


def register_kernels():
    def probe(x, number, fault):
        buffers.append(weakref.ref(x.base if isinstance(x.base, np.ndarray) else x))
        if number == fault:
            raise Injected(int(number))
        return x * 3 + number

    def plain(*operands):
        return probe(*operands)

    async def sleepy(*operands):
        running.add(token := object())
        try:
            await trio.sleep(int(operands[1]) % 3 * 1e-5)
            return probe(*operands)
        finally:
            running.discard(token)

    def locked(*operands):
        assert _guard.acquire(blocking=False), "two kernels hold one resource"
        try:
            return probe(*operands)
        finally:
            _guard.release()

    async def locked_sleepy(*operands):
        assert _guard.acquire(blocking=False), "two kernels hold one resource"
        try:
            return await sleepy(*operands)
        finally:
            _guard.release()

    results = [mlrt.TensorSpec((3,), "int64")]
    mlrt.kernel("test.plain", results=results)(plain)
    mlrt.kernel("test.light", results=results, cost=100)(plain)
    mlrt.kernel("test.sleepy", results=results)(sleepy)
    mlrt.kernel("test.locked", results=results, resource="guard")(locked)
    mlrt.kernel("test.locked_sleepy", results=results, resource="guard")(locked_sleepy)


def generate(seed, size=10):
    """Return the text of a program whose @main has `size` random statements."""
    generator = _Generator(random.Random(seed))
    body, values = generator.block(["%x"], size, depth=0)
    results = [values[-1], generator.rng.choice(values)]
    main = (
        f"func.func @main(%x: T, %fault: I) -> (T, T) {{\n{body}\nreturn {', '.join(results)}\n}}"
    )
    text = "\n".join([*generator.functions, main])
    return expand(
        text.replace(" T", " tensor<3xi64>")
        .replace("(T", "(tensor<3xi64>")
        .replace("<T", "<tensor<3xi64>")
    )


class _Generator:
    """Writes the statements of one program, and collects the functions that they call.

    Each kind of statement is a method, which returns text that defines the value `r` from the
    values `a` and `b`. Any text after the word LATER is put off to a later point in the block.
    """

    def __init__(self, rng):
        self.rng = rng
        self.functions = []
        self.count = 0
        self.probes = 0

    def fresh_name(self, prefix="%v"):
        self.count += 1
        return f"{prefix}{self.count}"

    def function(self, params, results, before, values, after, depth):
        """Define a function, and return its name.

        Its body is `before`, a random block over `values`, and `after`, in which RESULT stands
        for the block's last value.
        """
        name = self.fresh_name("@f")
        body, defined = self.block(values, self.rng.randint(1, 3), depth + 1)
        self.functions.append(
            f"func.func {name}({params}, %fault: I) -> ({results}) {{\n"
            f"{before}\n{body}\n{after.replace('RESULT', defined[-1])}\n}}"
        )
        return name

    def unary(self, depth):
        return self.function("%x: T", "T", "", ["%x"], "return RESULT", depth)

    def block(self, values, size, depth):
        """Return the text of `size` statements over `values`, and all the values then defined."""
        values, lines, deferred = list(values), [], []
        kinds = [self.arithmetic] * 3 + [self.probe] * 3
        if depth < 2:
            kinds += [
                self.spawn,
                self.spawn,
                self.cond,
                self.loop,
                self.map,
                self.pipeline,
                self.attempt,
            ]
        for _ in range(size):
            result = self.fresh_name()
            a, b = self.rng.choice(values[-3:]), self.rng.choice(values)
            now, _, later = self.rng.choice(kinds)(result, a, b, depth).partition("LATER")
            lines.append(now)
            if later:
                deferred.append((later, result))
            else:
                values.append(result)
            if deferred and self.rng.random() < 0.4:
                later, result = deferred.pop(self.rng.randrange(len(deferred)))
                lines.append(later)
                values.append(result)
        for later, result in deferred:
            lines.append(later)
            values.append(result)
        return "\n".join(lines), values

    def arithmetic(self, r, a, b, depth):
        name = self.rng.choice(["add", "subtract", "multiply", "bitwise_xor"])
        return f"{r} = np.{name}({a}, {b}) {self.rng.choice(['', '{cost = 300000}'])}"

    def probe(self, r, a, b, depth):
        self.probes += 1
        return f"""{r}n = np.const() {{value = dense<{self.probes}> : I}}
            {r} = test.{self.rng.choice(PROBES)}({a}, {r}n, %fault)"""

    def spawn(self, r, a, b, depth):
        before, after = "%y = mlrt.await(%f) : T", "mlrt.promise(%p, RESULT) return"
        callee = self.function("%x: T, %f: F, %p: P", "", before, ["%x", "%y"], after, depth)
        return f"""{r}p:3, {r}f:3 = mlrt.allocate_futures() {{num = 3}}
            {r}h = mlrt.async({a}, {r}f#0, {r}p#1, %fault) {{callee = {callee}}}
            mlrt.promise_future({r}p#2, {r}f#1)
            LATER mlrt.promise({r}p#0, {b})
            {r} = mlrt.await({r}f#2) : T
            mlrt.await_handle({r}h)"""

    def cond(self, r, a, b, depth):
        return f"""{r}l = np.less({a}, {b}) {r}c = np.any({r}l)
            {r} = mlrt.cond({r}c, {a}, %fault)
                {{then = {self.unary(depth)}, else = {self.unary(depth)}}}"""

    def attempt(self, r, a, b, depth):
        callees = f"callee = {self.unary(depth)}, fallback = {self.unary(depth)}"
        return f"{r} = mlrt.try_call({a}, %fault) {{{callees}}}"

    def loop(self, r, a, b, depth):
        after = """%one = np.const() {value = dense<1> : I} %m = np.subtract(%n, %one)
            %again = np.greater(%n, %one) return RESULT, %m, %fault, %again"""
        body = self.function("%x: T, %n: I", "T, I, I, tensor<i1>", "", ["%x"], after, depth)
        return f"""{r}n = np.const() {{value = dense<2> : I}} {r}c = np.astype({r}n) {{dtype = i1}}
            {r}, {r}m, {r}g = mlrt.while({r}c, {a}, {r}n, %fault) {{body = {body}}}"""

    def map(self, r, a, b, depth):
        after = """%c = mlrt.await(%f) : T %d = np.subtract(RESULT, %c) mlrt.promise(%p, %d)
            return RESULT"""
        body = self.function(
            "%f: F, %p: P, %i: I, %x: T", "T", "%y = np.add(%x, %i)", ["%y"], after, depth
        )
        return f"""{r}n = np.const() {{value = dense<3> : I}}
            {r}c, {r}l = mlrt.map_fn({r}n, {a}, {b}, %fault)
                {{body = {body}, carried = 1, limit = 2}}
            {r}s = mlrt.list_stack({r}l) {r}t = np.sum({r}s) {{axis = [0]}}
            {r} = np.add({r}t, {r}c)"""

    def pipeline(self, r, a, b, depth):
        before = """%n = mlrt.await(%nf) : I %one = np.const() {value = dense<1> : I}
            %m = np.subtract(%n, %one) mlrt.promise(%np, %m)
            %more = np.greater(%n, %one) mlrt.promise(%again, %more) %y = np.add(%x, %n)"""
        after = "%c = mlrt.await(%f) : T %d = np.subtract(RESULT, %c) mlrt.promise(%p, %d) return"
        params = "%again: P, %nf: F, %np: P, %f: F, %p: P, %x: T"
        body = self.function(params, "", before, ["%y"], after, depth)
        return f"""{r}n = np.const() {{value = dense<3> : I}} {r}c = np.astype({r}n) {{dtype = i1}}
            {r}m, {r}f = mlrt.async_while({r}c, {r}n, {a}, {b}, %fault)
                {{body = {body}, invariants = 2, limit = 2}}
            LATER {r} = mlrt.await({r}f) : T"""
