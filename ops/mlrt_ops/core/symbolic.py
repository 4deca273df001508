"""Symbolic values: sizes, and what is computed from them, while a shape-generic plan is made.

The planner runs once, on `Symbolic` numbers in place of integers, as PyTorch runs on `SymInt`. A
`ShapeEnv` records the arithmetic, and records the outcome of each comparison as a *guard*. For any
other sizes that pass the guards, the planner would have taken the same path. So replaying the
record (`size_program`) gives exactly the plan that planning afresh would give.

Nothing can read a value without leaving a guard: `int(size)` and `range(size)` guard on the exact
value, and hashing is an error. Code that forgets about symbolic sizes is therefore still right, but
its plans serve fewer shapes. To keep them general, use:

| function             | for                                                                |
|----------------------|--------------------------------------------------------------------|
| `same`, `quotient`   | an optimisation that is optional, such as merging two axes         |
| `nominal`            | a choice that only affects speed                                   |
| `minimum`, `maximum` | a number that needs no branch                                      |
| `derive`             | any other function of sizes, which is then called for each shape   |

They all take plain numbers too, so the same code plans static shapes.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from mlrt_ops.core import polynomial
from mlrt_ops.core.polynomial import CONSTANT, Polynomial

Result = TypeVar("Result")
Binary = Callable[[Any, Any], Any]

_NEGATIONS = {
    operator.eq: operator.ne,
    operator.lt: operator.ge,
    operator.le: operator.gt,
}
_NEGATIONS |= {negation: comparison for comparison, negation in _NEGATIONS.items()}
_POLYNOMIAL_OPS = {
    operator.add: polynomial.add,
    operator.sub: polynomial.subtract,
    operator.mul: polynomial.multiply,
}
_MAX_TERMS = 16  # A longer polynomial becomes an atom, which keeps planning linear.


def _arithmetic(op: Binary, reflected: bool = False) -> Callable[[Symbolic, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        kind = type(other)
        if kind is Symbolic:
            key = (op, reflected, self.key, other.key)
        elif kind is int:
            key = (op, reflected, self.key, other)
        elif isinstance(other, int | np.integer):
            return method(self, int(other))
        elif isinstance(other, float):
            key = (op, reflected, self.key, (other,))  # 2.0 must not find the entry for 2.
        else:
            return NotImplemented
        env = self.env
        result = env.memo.get(key)
        if result is None:
            operands = (other, self) if reflected else (self, other)
            result = env.memo[key] = env.apply(op, *operands)
        return result

    return method


def _comparison(op: Binary) -> Callable[[Symbolic, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if type(other) is Symbolic:
            key = (op, self.key, other.key)
        elif isinstance(other, int | float | np.integer):
            key = (op, self.key, other)
        else:
            return NotImplemented
        env = self.env
        outcome = env.memo.get(key)
        if outcome is None:
            outcome = env.memo[key] = env.guard(op, self, other)
        return outcome

    return method


class Symbolic:
    """A value that follows from the sizes of a plan's operands: a number, or any other object.

    A symbolic integer passes `isinstance(x, int)`, so that type rules take it for a known size.

    Attributes:
        value: What it is for the shapes that are being planned. Reading it leaves no guard.
        nominal: What it is for the nominal sizes of their bucket. None if that is not known.
        terms: For an integer, its normal form in terms of the environment's atoms.
        function, operands: How to compute it. `function` is None for an input.
    """

    __slots__ = ("env", "key", "value", "nominal", "terms", "function", "operands")

    def __init__(
        self, env: ShapeEnv, function: Any, operands: Sequence[Any], value: Any, nominal: Any
    ) -> None:
        self.env, self.key = env, object()
        self.terms: Polynomial = {}
        self.function, self.operands, self.value, self.nominal = function, operands, value, nominal
        env.nodes.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if type(self.value) is int else Symbolic

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(pin(self))

    def __int__(self) -> int:
        return int(pin(self))

    def __float__(self) -> float:
        return float(pin(self))

    def __repr__(self) -> str:
        return repr(self.value)


class ShapeEnv:
    """The record of one symbolic run of the planner. Only one thread may use it.

    Integers are kept as polynomials over *atoms*: the inputs, and the results of operations such
    as a floor division. Equal polynomials are one object, so repeated layers cost a lookup.

    Attributes:
        nodes: Every value and guard, in the order in which they were made.
        guards: The nodes that must be true.
    """

    def __init__(self) -> None:
        self.nodes: list[Symbolic] = []
        self.inputs: list[Symbolic] = []
        self.guards: list[Symbolic] = []
        self.memo: dict[Hashable, Any] = {}
        self._by_terms: dict[frozenset[tuple[int, int]], Symbolic] = {}
        self._atoms: dict[int, Symbolic] = {}  # By their variables, which grow with time.
        self._last_variable = CONSTANT
        self._factors: dict[int, list[int]] = {}  # The variables of each monomial.
        self.replacements: dict[int, Any] = {}  # Atoms that a guard has made equal to other values.
        self._simplified: dict[object, Any] = {}
        self._is_pinned = False

    def input(self, value: Any, nominal: Any) -> Any:
        """Adds the next input of the record, and returns its symbol."""
        self.inputs.append(node := self.atom(None, (), value, nominal))
        return node

    def atom(self, function: Any, operands: Sequence[Any], value: Any, nominal: Any) -> Symbolic:
        """Adds a value that is no polynomial in earlier ones."""
        node = Symbolic(self, function, operands, value, value if self._is_pinned else nominal)
        if type(value) is int:
            variable = self._last_variable = polynomial.next_variable(self._last_variable)
            node.terms, self._atoms[variable] = {variable: 1}, node
            self._by_terms[frozenset(node.terms.items())] = node
            self._factors[variable] = [variable]
        return node

    def apply(self, op: Binary, a: Any, b: Any) -> Any:
        """Returns `op(a, b)`, as a plain integer if the symbols cancel."""
        combine = _POLYNOMIAL_OPS.get(op)
        if combine is None and type(b) is Symbolic and b == 0:
            raise ZeroDivisionError("division by a size of zero")
        value = op(actual(a), actual(b))
        if type(value) is int:
            if combine is None:
                if (reduced := self._divide(op, a, b)) is not None:
                    return reduced
            elif len(terms := combine(_terms(a), _terms(b))) <= _MAX_TERMS:
                return self._intern(terms, op, a, b, value)
        divides_by_zero = combine is None and not nominal(b)
        return self.atom(op, (a, b), value, 0 if divides_by_zero else op(nominal(a), nominal(b)))

    def _intern(self, terms: Polynomial, op: Binary, a: Any, b: Any, value: int) -> Any:
        if len(terms) == (CONSTANT in terms):
            return value
        key = frozenset(terms.items())
        if (node := self._by_terms.get(key)) is None:
            node = self._by_terms[key] = Symbolic(
                self, op, (a, b), value, op(nominal(a), nominal(b))
            )
            node.terms = terms
        return node

    def _divide(self, op: Binary, a: Any, b: Any) -> Any:
        """An integer quotient or remainder in a simpler form, or None if it has to be an atom."""
        if op is operator.mod:
            return a - a // b * b
        if (exact := self.quotient(a, b)) is not None:
            return exact
        if self.simplify(a) is not a or self.simplify(b) is not b:
            return self.simplify(a) // self.simplify(b)
        if type(b) is not int or b < 0:
            return None
        # (b * whole + rest) // b = whole + rest // b, which lets equal quotients share an atom.
        whole = {
            monomial: factor // b
            for monomial, factor in a.terms.items()
            if (factor // b if monomial == CONSTANT else factor % b == 0)
        }
        if not whole:
            return None
        whole_part = self._evaluate(whole)
        return whole_part + (a - whole_part * b) // b

    def quotient(self, a: Any, b: Any) -> Any:
        """`a / b` if that is provably a polynomial, and otherwise None."""
        divisor = _terms(self.simplify(b))
        terms = polynomial.divide(_terms(self.simplify(a)), divisor) if divisor else None
        if terms is None:
            return None
        node = self._by_terms.get(frozenset(terms.items()))
        return self._evaluate(terms) if node is None else node

    def _variables(self, monomial: int) -> list[int]:
        """The variables whose product is `monomial`, with repeats."""
        if monomial not in self._factors:
            first = next((v for v in self._atoms if monomial % v == 0), None)
            self._factors[monomial] = (
                [] if first is None else [first, *self._variables(monomial // first)]
            )
        return self._factors[monomial]

    def _evaluate(self, terms: Polynomial) -> Any:
        """The node of a polynomial, with the replacements made."""
        total: Any = 0
        for monomial, factor in terms.items():
            term: Any = 1
            for variable in self._variables(monomial):
                replacement = self.replacements.get(variable)
                term *= self._atoms[variable] if replacement is None else self.simplify(replacement)
            total += term * factor
        return total

    def simplify(self, x: Any) -> Any:
        """`x` in terms of the atoms that no guard has replaced. It may become a plain integer."""
        if type(x) is not Symbolic or not self.replacements:
            return x
        result = self._simplified.get(x.key)
        if result is None:
            is_stale = any(m % variable == 0 for m in x.terms for variable in self.replacements)
            result = self._simplified[x.key] = self._evaluate(x.terms) if is_stale else x
        return result

    def are_same(self, a: Any, b: Any) -> bool:
        """Whether the guards so far prove that two values, which are equal now, always are."""
        if self._is_pinned:
            return True
        a, b = self.simplify(a), self.simplify(b)
        return a is b or Symbolic not in (type(a), type(b))

    def guard(self, op: Binary, a: Symbolic, b: Any) -> bool:
        """Returns the outcome of a comparison, and records that it has to be the same."""
        outcome = bool(op(a.value, actual(b)))
        if a is not b:
            holds = op if outcome else _NEGATIONS[op]
            operands = (a, int(b) if isinstance(b, np.integer) else b)
            self.guards.append(Symbolic(self, holds, operands, True, True))
            if holds is operator.eq and isinstance(a, int) and isinstance(b, int):
                self._unify(self.simplify(a - b))
        return outcome

    def _unify(self, zero: Any) -> None:
        """Solves `zero == 0` for its newest atom that allows it, so that `same` can tell."""
        if type(zero) is not Symbolic:
            return
        for variable in sorted(zero.terms.keys() & self._atoms.keys(), reverse=True):
            factor = zero.terms[variable]
            others = {m: other for m, other in zero.terms.items() if m != variable}
            if all(m % variable and other % factor == 0 for m, other in others.items()):
                solution = {m: -other // factor for m, other in others.items()}
                self.replacements[variable] = self._evaluate(solution)
                self._simplified.clear()
                return

    def pin_inputs(self) -> None:
        """Makes the record serve only the present sizes, which then also count as nominal."""
        for node in self.inputs:
            if isinstance(node, int):
                pin(node)
        for node in self.nodes:
            node.nominal = node.value
        self._is_pinned = True

    def close(self) -> None:
        """Frees the record now. Its nodes refer back to it, so it would wait for the collector."""
        for node in self.nodes:
            node.operands = ()
        self.__init__()  # type: ignore[misc]


def _terms(x: Any) -> Polynomial:
    return x.terms if type(x) is Symbolic else {CONSTANT: x} if x else {}


def is_symbolic(x: object) -> bool:
    return type(x) is Symbolic


def any_symbolic(values: Iterable[object]) -> bool:
    return Symbolic in map(type, values)


def actual(x: Result) -> Result:
    """The value for the shapes being planned. It leaves no guard, so no plan may depend on it."""
    node: Any = x
    result: Result = node.value if type(node) is Symbolic else x
    return result


def nominal(x: Result) -> Result:
    """The value at the nominal sizes, which all shapes of a bucket share. It may be 0 or less."""
    node: Any = x
    result: Result = node.nominal if type(node) is Symbolic else x
    return result


def pin(x: Result) -> Result:
    """The value of a number, with a guard that it is always the same."""
    return actual(x) if x == actual(x) else x


def simplify(x: Any) -> Any:
    return x.env.simplify(x) if type(x) is Symbolic else x


def same(a: Any, b: Any) -> bool:
    """Whether two integers are provably equal. False may be wrong, and leaves no guard."""
    if type(a) is Symbolic:
        return a is b or (bool(a.value == actual(b)) and a.env.are_same(a, b))
    if type(b) is Symbolic:
        return bool(a == b.value and b.env.are_same(a, b))
    return bool(a == b)


def all_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def quotient(a: int, b: int) -> int | None:
    """`a / b` if `b`, which is not 0, provably divides `a`; otherwise None."""
    if (env := env_of((a, b))) is None:
        return None if a % b else a // b
    result: int | None = env.quotient(a, b)
    return result


def maximum(a: int, b: int) -> int:
    difference = simplify(a - b)
    return derive(max, a, b) if is_symbolic(difference) else a if difference >= 0 else b


def minimum(a: int, b: int) -> int:
    difference = simplify(a - b)
    return derive(min, a, b) if is_symbolic(difference) else a if difference <= 0 else b


def key_of(values: Iterable[Any]) -> tuple[Any, ...]:
    """A key for a cache that lives no longer than the values' environment."""
    return tuple([x.key if type(x) is Symbolic else x for x in values])


def env_of(values: Iterable[Any]) -> ShapeEnv | None:
    for x in values:
        if type(x) is Symbolic:
            return x.env
    return None


def derive(function: Callable[..., Result], *arguments: Any, key: Hashable = None) -> Result:
    """Returns `function(*arguments)`, to be computed again for each shape if any is symbolic.

    `function` is pure, gets plain values, and returns one type whatever they are, but not bool.
    Symbols inside an argument are not found, so wrap a sequence with `pack`. Equal calls give one
    node. If an argument is not hashable, `key` has to identify the call.
    """
    if (env := env_of(arguments)) is None:
        return function(*arguments)
    key = key or (function, *key_of(arguments))
    if (node := env.memo.get(key)) is None:
        value = function(*map(actual, arguments))
        estimate: Any = _unknown_nominal(value)
        if not any(type(x) is Symbolic and x.nominal is None for x in arguments):
            # The nominal sizes may not suit the model.
            with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
                estimate = function(*map(nominal, arguments))
        node = env.memo[key] = env.atom(function, arguments, value, estimate)
    return cast(Result, node)


def defer(function: Callable[..., Result], *arguments: Any, key: Hashable = None) -> Result:
    """`derive` for a result that steers no choice, and so needs no nominal value.

    Only calls with an equal `key` give one node.
    """
    if (env := env_of(arguments)) is None:
        return function(*arguments)
    if (node := env.memo.get(key)) is None:
        value = function(*map(actual, arguments))
        node = env.atom(function, arguments, value, _unknown_nominal(value))
        if key is not None:
            env.memo[key] = node
    return cast(Result, node)


def _unknown_nominal(value: object) -> int | None:
    return 1 if isinstance(value, int | float) else None


def decide(predicate: Callable[..., bool], *arguments: Any) -> bool:
    """Returns `predicate(*arguments)` with one guard on its outcome, not one for each step."""
    return bool(derive(_outcome, predicate, *arguments))


def _outcome(predicate: Callable[..., bool], *arguments: Any) -> int:
    return int(predicate(*arguments))


def pack(values: Iterable[int]) -> tuple[int, ...]:
    """The integers as one tuple, which `derive` and `defer` can take."""
    return derive(_as_tuple, *values)


def collect(values: Iterable[Result]) -> tuple[Result, ...]:
    """Any values as one tuple, which `defer` can take."""
    return defer(_as_tuple, *values)


def _as_tuple(*values: Any) -> tuple[Any, ...]:
    return values


def unpack(values: Sequence[Result]) -> Sequence[Result]:
    """The items of a derived sequence, which has the same length for every shape."""
    if not is_symbolic(values):
        return values
    node: Any = values
    estimates = node.nominal or [_unknown_nominal(item) for item in node.value]
    if (items := node.env.memo.get(node.key)) is None:
        items = node.env.memo[node.key] = [
            node.env.atom(operator.getitem, (node, index), item, estimates[index])
            for index, item in enumerate(node.value)
        ]
    return cast(Sequence[Result], items)
