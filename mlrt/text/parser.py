"""Parses functions. It reads them all before building any, since a callee may come later."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs

from mlrt.errors import ProgramError
from mlrt.ir import control, registry
from mlrt.ir.builder import Builder
from mlrt.ir.cells import Cell
from mlrt.ir.graph import (
    ENTRY,
    SCHEDULED,
    Function,
    Location,
    Module,
    Port,
    Signature,
    Value,
    output_name,
)
from mlrt.ir.verify import verify
from mlrt.text.literals import parse_dictionary, parse_symbol, parse_type
from mlrt.text.scanner import Scanner
from mlrt_ops.core import attributes, types
from mlrt_ops.core.attributes import BOOL, DENSE, STRING, TYPE, Kind, at_least
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TENSOR, RuleError, Type

_USE = re.compile(r"%([\w$.-]+)(?:#([0-9]{1,9}))?", re.ASCII)
_DEFINITION = re.compile(r"%([\w$.-]+)(?::([0-9]{1,9}))?", re.ASCII)
_LINE_AND_COLUMN = re.compile(r":([0-9]{1,9}):([0-9]{1,9})")
# Beyond one for each character. A few characters, such as `%r:9999`, can define many values.
_SPARE_VALUES = 50_000
_ALLOCATING = (control.ALLOCATE.name, control.ALLOCATE_CONTROL.name)
_RETURN = ("return", "func.return")
_FUNCTION_ATTRIBUTES = {
    "exported": BOOL,
    "mlrt.cost_threshold": at_least(1),
    "mlrt.scheduled": BOOL,
}
_VARIABLE_ATTRIBUTES = {"name": STRING, "value": DENSE, "type": TYPE(None), "mutable": BOOL(True)}


@attrs.define
class _Statement:
    start: int
    location: Location
    name: str
    results: list[re.Match[str]]
    operands: list[re.Match[str]]
    attributes: dict[str, Any] = attrs.Factory(dict)
    operand_types: list[Type] | None = None
    result_types: list[Type] | None = None


@attrs.define
class _Source:
    signature: Signature
    params: list[re.Match[str]]
    body: list[_Statement]  # The last is the return.


def parse(text: str, file: str = "<text>", placeholders: bool = False) -> Module:
    """With `placeholders`, a user's kernel need not be registered, and the module cannot be run."""
    parser = _Parser(Scanner(text, file), _SPARE_VALUES + len(text), placeholders)
    sources = parser.module()
    signatures = {name: source.signature for name, source in sources.items()}
    module = Module({name: parser.build(source, signatures) for name, source in sources.items()})
    verify(module)
    return module


class _Parser:
    def __init__(self, scanner: Scanner, max_values: int, placeholders: bool) -> None:
        self._scanner, self._values_left, self._placeholders = scanner, max_values, placeholders
        self._variables: dict[str, Cell] = {}

    def module(self) -> dict[str, _Source]:
        scanner = self._scanner
        wrapped = scanner.keyword("module", "builtin.module")
        if wrapped:
            if scanner.sees("@"):
                parse_symbol(scanner)
            scanner.expect("{")
        sources: dict[str, _Source] = {}
        while not sources or not (scanner.accept("}") if wrapped else scanner.ended):
            start = scanner.at
            if scanner.sees(("mlrt.variable", '"mlrt.variable"')):
                self._variable(self._statement())
                continue
            source = self._function()
            if sources.setdefault(source.signature.name, source) is not source:
                raise scanner.error(f"function @{source.signature.name} is defined twice", start)
        if not scanner.ended:
            raise scanner.expected("the end")
        return sources

    def _variable(self, statement: _Statement) -> None:
        try:
            if statement.name != "mlrt.variable" or statement.operands:
                raise RuleError("expected mlrt.variable(), with no operands")
            given = attributes.normalize(statement.attributes, _VARIABLE_ATTRIBUTES)
            name, value, type, mutable = attributes.with_defaults(
                given, _VARIABLE_ATTRIBUTES
            ).values()
            if name in self._variables:
                raise RuleError(f"variable {name!r} is defined twice")
            self._variables[name] = Cell(name, type or types.type_of(value), value, mutable)
        except RuleError as error:
            raise self._scanner.error(str(error), statement.start) from None

    def _function(self) -> _Source:
        scanner = self._scanner
        start = scanner.at
        if not scanner.keyword("func.func"):
            raise scanner.expected("'func.func'")
        scanner.keyword("private", "public")
        name = parse_symbol(scanner)
        params = scanner.items("(", self._parameter, ")")
        results: list[tuple[str | None, Type]] = []
        if scanner.accept("->"):
            bracketed = scanner.sees("(")
            results = scanner.items("(", self._port, ")") if bracketed else [(None, self._type())]
        given = self._dictionary(_FUNCTION_ATTRIBUTES) if scanner.keyword("attributes") else {}
        scanner.expect("{")
        body = [self._statement()]
        while body[-1].name not in _RETURN:
            body.append(self._statement())
        scanner.expect("}")
        signature = Signature(
            name,
            tuple(Port(value[1] if n is None else n, type) for value, (n, type) in params),
            tuple(Port(output_name(i) if n is None else n, t) for i, (n, t) in enumerate(results)),
            self._location(start),
            exported=name == ENTRY or given.get("exported", False),
            cost_threshold=SCHEDULED
            if given.get("mlrt.scheduled")
            else given.get("mlrt.cost_threshold"),
        )
        return _Source(signature, [value for value, _ in params], body)

    def _type(self) -> Type:
        return parse_type(self._scanner)

    def _dictionary(self, declared: Mapping[str, Kind]) -> dict[str, Any]:
        start = self._scanner.at
        try:
            return attributes.normalize(parse_dictionary(self._scanner), declared)
        except RuleError as error:
            raise self._scanner.error(str(error), start) from None

    def _port(self) -> tuple[str | None, Type]:
        type = self._type()
        given = self._dictionary({"mlrt.name": STRING}) if self._scanner.sees("{") else {}
        return given.get("mlrt.name"), type

    def _parameter(self) -> tuple[re.Match[str], tuple[str | None, Type]]:
        value = self._use()
        self._scanner.expect(":")
        return value, self._port()

    def _use(self) -> re.Match[str]:
        return self._scanner.require(_USE, "a value, such as %x")

    def _separated(self, item: Any) -> list[Any]:
        items = [item()]
        while self._scanner.accept(","):
            items.append(item())
        return items

    def _statement(self) -> _Statement:
        scanner = self._scanner
        start = scanner.at
        results = []
        if scanner.sees("%"):
            results = self._separated(lambda: scanner.require(_DEFINITION, "a value, such as %x"))
            scanner.expect("=")
        name = scanner.name("an op's name" if results else "an op, or the function's 'return'")
        statement = _Statement(start, Location(), name, results, [])
        if name in _RETURN and not scanner.sees("("):
            if scanner.sees("%"):
                statement.operands = self._separated(self._use)
                statement.operand_types = (
                    self._separated(self._type) if scanner.accept(":") else None
                )
        else:
            statement.operands = scanner.items("(", self._use, ")")
            if scanner.accept("<"):
                statement.attributes = parse_dictionary(scanner)
                scanner.expect(">")
            if scanner.sees("{"):
                statement.attributes |= parse_dictionary(scanner)
            if scanner.accept(":"):
                self._trailing_types(statement)
        statement.location = self._location(start)
        return statement

    def _trailing_types(self, statement: _Statement) -> None:
        """`(operands) -> results`, or for short the results alone."""
        scanner = self._scanner
        if scanner.sees("("):
            statement.operand_types = scanner.items("(", self._type, ")")
            scanner.expect("->")
        bracketed = scanner.sees("(")
        statement.result_types = (
            scanner.items("(", self._type, ")") if bracketed else self._separated(self._type)
        )

    def _location(self, start: int) -> Location:
        """An explicit `loc(...)`, or else the place in this text."""
        scanner = self._scanner
        if not scanner.keyword("loc"):
            return scanner.location(start)
        scanner.expect("(")
        if scanner.keyword("unknown"):
            location = scanner.location(start)
        else:
            node, file = "", scanner.string()
            if nested := scanner.accept("("):
                node, file = file, scanner.string()
            place = scanner.match(_LINE_AND_COLUMN)
            location = Location(file, *(map(int, place.groups()) if place else (0, 0)), node=node)  # type: ignore[misc]
            if nested:
                scanner.expect(")")
        scanner.expect(")")
        return location

    def build(self, source: _Source, signatures: Mapping[str, Signature]) -> Function:
        builder = Builder(source.signature, signatures)
        values: dict[str, tuple[Value, ...]] = {}
        for token, param in zip(source.params, builder.params, strict=True):
            self._define(values, token, (param,))
        for statement in source.body:
            operands = [self._resolve(values, token) for token in statement.operands]
            try:
                _check_operand_types(statement, operands)
                if isinstance(name := statement.attributes.get("variable"), str):
                    if name not in self._variables:
                        raise statement.location.error(f"there is no variable {name!r}")
                    statement.attributes["variable"] = self._variables[name]
                if statement is source.body[-1]:
                    return builder.finish(operands, statement.location)
                self._afford(statement, _promised(statement))
                results = _emit(builder, statement, self._definition(statement), operands)
                self._afford(statement, len(results))
                self._values_left -= len(results)
            except ProgramError as error:
                raise self._scanner.with_excerpt(error, statement.start) from None
            position = 0
            for token in statement.results:
                count = int(token[2] or 1)
                self._define(values, token, results[position : position + count])
                position += count
        raise AssertionError("a body ends with its return")

    def _definition(self, statement: _Statement) -> Kernel | str:
        if not (self._placeholders and registry.is_unregistered(statement.name)):
            return statement.name
        self._afford(statement, count := _named_results(statement))
        return registry.placeholder(statement.name, statement.result_types or [TENSOR] * count)

    def _afford(self, statement: _Statement, values: int) -> None:
        if values > self._values_left:
            raise statement.location.error(
                f"{statement.name} makes too many values: the limit for a text is "
                f"{_SPARE_VALUES:,}, and one more for each of its characters"
            )

    def _define(
        self, values: dict[str, tuple[Value, ...]], token: re.Match[str], group: tuple[Value, ...]
    ) -> None:
        if token[1] in values:
            raise self._scanner.error(f"%{token[1]} is defined twice", token.start())
        values[token[1]] = group
        for index, value in enumerate(group):
            value.name = token[1] if len(group) == 1 else f"{token[1]}#{index}"

    def _resolve(self, values: dict[str, tuple[Value, ...]], token: re.Match[str]) -> Value:
        try:
            return values[token[1]][int(token[2] or 0)]
        except LookupError:
            raise self._scanner.error(f"{token[0]} is not defined here", token.start()) from None


def _promised(statement: _Statement) -> int:
    """How many promises and futures it asks for, which is known before they are made."""
    count = statement.attributes.get("num")
    return 2 * count if statement.name in _ALLOCATING and isinstance(count, int) else 0


def _check_operand_types(statement: _Statement, operands: list[Value]) -> None:
    declared = statement.operand_types
    try:
        if declared is not None and len(declared) != len(operands):
            raise RuleError(f"has {len(operands)} operands, but {len(declared)} operand types")
        for value, type in zip(operands, declared or (), strict=False):
            types.implies(value.type, type)
    except RuleError as error:
        raise statement.location.error(f"{statement.name}: {error}") from None


def _named_results(statement: _Statement) -> int:
    return sum(int(token[2] or 1) for token in statement.results)


def _emit(
    builder: Builder, statement: _Statement, definition: Kernel | str, operands: list[Value]
) -> tuple[Value, ...]:
    name, location = statement.name, statement.location
    cost = statement.attributes.pop("cost", None)
    if cost is not None and at_least(0).convert(cost) is None:
        raise location.error(f"{name}: its cost must be a whole number of nanoseconds")
    group = statement.attributes.pop("mlrt.fused", 0)
    if at_least(0).convert(group) is None or (group and not builder.signature.scheduled):
        raise location.error(f"{name}: mlrt.fused is a group's number, in a scheduled function")
    position = len(builder.ops)
    results = builder.emit(
        definition, operands, statement.attributes, location, statement.result_types
    )
    builder.ops[position].group = group
    if cost is not None:
        builder.ops[position].cost, builder.ops[position].fixed_cost = cost, True
    named = _named_results(statement)
    if statement.results and named != len(results):
        raise location.error(f"{name} gives {len(results)} results, but {named} are named")
    return results
