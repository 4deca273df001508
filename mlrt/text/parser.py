"""Parses a text into a verified module.

There are two passes, since a function may call one that comes later: the first reads the syntax of
every function, and the second resolves names and builds the ops.
"""

from __future__ import annotations

import itertools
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
    KEYS,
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

# The groups are a value's name, and the index in `%r#1` or the count in `%r:3`.
_VALUE_USE = re.compile(r"%([\w$.-]+)(?:#([0-9]{1,9}))?", re.ASCII)
_VALUE_DEFINITION = re.compile(r"%([\w$.-]+)(?::([0-9]{1,9}))?", re.ASCII)
_LINE_AND_COLUMN = re.compile(r":([0-9]{1,9}):([0-9]{1,9})")
# A text may define this many values, plus one for each of its characters. There is a limit because
# a few characters, such as `%r:9999`, can define many values.
_SPARE_VALUES = 50_000
_ALLOCATE_OPS = (control.ALLOCATE.name, control.ALLOCATE_CONTROL.name)
_RETURN_OPS = ("return", "func.return")
_PORT_ATTRIBUTES = {"mlrt.name": STRING, "mlrt.keys": KEYS}
_FUNCTION_ATTRIBUTES = {
    "exported": BOOL,
    "mlrt.cost_threshold": at_least(1),
    "mlrt.scheduled": BOOL,
}
_VARIABLE_ATTRIBUTES = {
    "name": STRING,
    "value": DENSE,
    "type": TYPE(default=None),
    "mutable": BOOL(default=True),
}


@attrs.define
class _Statement:
    """An op as it is written, whose results and operands are still tokens."""

    start: int  # Its position in the text.
    location: Location
    name: str
    results: list[re.Match[str]]
    operands: list[re.Match[str]]
    attributes: dict[str, Any] = attrs.Factory(dict)
    operand_types: list[Type] | None = None
    result_types: list[Type] | None = None


@attrs.define
class _ParsedFunction:
    signature: Signature
    params: list[re.Match[str]]
    body: list[_Statement]  # The last is the return.


def parse(text: str, file: str = "<text>", placeholders: bool = False) -> Module:
    """Parse and verify a module. Errors are ProgramErrors that name `file`, a line and a column.

    With `placeholders`, a user's kernel need not be registered, but the module cannot be run.
    """
    parser = _Parser(Scanner(text, file), _SPARE_VALUES + len(text), placeholders)
    functions = parser.parse_module()
    signatures = {name: parsed.signature for name, parsed in functions.items()}
    module = Module(
        {name: parser.build_function(parsed, signatures) for name, parsed in functions.items()}
    )
    verify(module)
    return module


class _Parser:
    """Parses one text: `parse_module` is the first pass, and `build_function` the second."""

    def __init__(self, scanner: Scanner, max_values: int, placeholders: bool) -> None:
        self._scanner, self._values_left, self._placeholders = scanner, max_values, placeholders
        self._variables: dict[str, Cell] = {}

    def parse_module(self) -> dict[str, _ParsedFunction]:
        """Read the functions, by name, and define the variables. `module {}` is optional."""
        scanner = self._scanner
        has_wrapper = scanner.accept_keyword("module", "builtin.module")
        if has_wrapper:
            if scanner.peek("@"):
                parse_symbol(scanner)
            scanner.expect("{")
        functions: dict[str, _ParsedFunction] = {}
        while not functions or not (scanner.accept("}") if has_wrapper else scanner.at_end):
            start = scanner.position
            if scanner.peek(("mlrt.variable", '"mlrt.variable"')):
                self._define_variable(self._parse_statement())
                continue
            parsed = self._parse_function()
            if functions.setdefault(parsed.signature.name, parsed) is not parsed:
                raise scanner.error(f"function @{parsed.signature.name} is defined twice", start)
        if not scanner.at_end:
            raise scanner.expected_error("the end")
        return functions

    def _define_variable(self, statement: _Statement) -> None:
        try:
            if statement.name != "mlrt.variable" or statement.operands:
                raise RuleError("expected mlrt.variable(), with no operands")
            options = attributes.normalize(statement.attributes, _VARIABLE_ATTRIBUTES)
            options = attributes.with_defaults(options, _VARIABLE_ATTRIBUTES)
            name, value, type, mutable = options.values()
            if name in self._variables:
                raise RuleError(f"variable {name!r} is defined twice")
            self._variables[name] = Cell(name, type or types.type_of(value), value, mutable)
        except RuleError as error:
            raise self._scanner.error(str(error), statement.start) from None

    def _parse_function(self) -> _ParsedFunction:
        scanner = self._scanner
        start = scanner.position
        if not scanner.accept_keyword("func.func"):
            raise scanner.expected_error("'func.func'")
        scanner.accept_keyword("private", "public")
        name = parse_symbol(scanner)
        params = scanner.bracketed_list("(", self._parse_parameter, ")")
        results = self._parse_results() if scanner.accept("->") else ()
        options = {}
        if scanner.accept_keyword("attributes"):
            options = self._parse_attributes(_FUNCTION_ATTRIBUTES)
        scanner.expect("{")
        body = [self._parse_statement()]
        while body[-1].name not in _RETURN_OPS:
            body.append(self._parse_statement())
        scanner.expect("}")
        is_scheduled = options.get("mlrt.scheduled")
        signature = Signature(
            name,
            tuple(port for _, port in params),
            results,
            self._parse_location(start),
            exported=name == ENTRY or options.get("exported", False),
            cost_threshold=SCHEDULED if is_scheduled else options.get("mlrt.cost_threshold"),
        )
        return _ParsedFunction(signature, [token for token, _ in params], body)

    def _parse_results(self) -> tuple[Port, ...]:
        """Parse what follows `->`: one type, or a list of types with optional names."""
        if not self._scanner.peek("("):
            return (Port(output_name(0), self._parse_type()),)
        names = map(output_name, itertools.count())
        return tuple(self._scanner.bracketed_list("(", lambda: self._parse_port(next(names)), ")"))

    def _parse_type(self) -> Type:
        return parse_type(self._scanner)

    def _parse_attributes(self, declared: Mapping[str, Kind]) -> dict[str, Any]:
        """Parse a dictionary, and check it against the `declared` names and kinds."""
        start = self._scanner.position
        try:
            return attributes.normalize(parse_dictionary(self._scanner), declared)
        except RuleError as error:
            raise self._scanner.error(str(error), start) from None

    def _parse_port(self, default_name: str) -> Port:
        """Parse a type and its optional `{mlrt.name = ..., mlrt.keys = [...]}`."""
        start, type = self._scanner.position, self._parse_type()
        options = self._parse_attributes(_PORT_ATTRIBUTES) if self._scanner.peek("{") else {}
        try:
            return Port(options.get("mlrt.name", default_name), type, options.get("mlrt.keys"))
        except RuleError as error:
            raise self._scanner.error(str(error), start) from None

    def _parse_parameter(self) -> tuple[re.Match[str], Port]:
        """Parse `%x: type`, and return the value's token and its port."""
        token = self._parse_use()
        self._scanner.expect(":")
        return token, self._parse_port(token[1])

    def _parse_use(self) -> re.Match[str]:
        return self._scanner.require(_VALUE_USE, "a value, such as %x")

    def _parse_comma_separated(self, parse_item: Any) -> list[Any]:
        """Parse one or more items, separated by commas and with no brackets."""
        items = [parse_item()]
        while self._scanner.accept(","):
            items.append(parse_item())
        return items

    def _parse_statement(self) -> _Statement:
        scanner = self._scanner
        start = scanner.position
        results = []
        if scanner.peek("%"):
            results = self._parse_comma_separated(
                lambda: scanner.require(_VALUE_DEFINITION, "a value, such as %x")
            )
            scanner.expect("=")
        name = scanner.name("an op's name" if results else "an op, or the function's 'return'")
        statement = _Statement(start, Location(), name, results, [])
        if name in _RETURN_OPS and not scanner.peek("("):
            if scanner.peek("%"):
                statement.operands = self._parse_comma_separated(self._parse_use)
                statement.operand_types = (
                    self._parse_comma_separated(self._parse_type) if scanner.accept(":") else None
                )
        else:
            statement.operands = scanner.bracketed_list("(", self._parse_use, ")")
            if scanner.accept("<"):  # MLIR's properties, which are attributes here.
                statement.attributes = parse_dictionary(scanner)
                scanner.expect(">")
            if scanner.peek("{"):
                statement.attributes |= parse_dictionary(scanner)
            if scanner.accept(":"):
                self._parse_trailing_types(statement)
        statement.location = self._parse_location(start)
        return statement

    def _parse_trailing_types(self, statement: _Statement) -> None:
        """Parse `(operand types) -> result types`, or the result types alone."""
        scanner = self._scanner
        if scanner.peek("("):
            statement.operand_types = scanner.bracketed_list("(", self._parse_type, ")")
            scanner.expect("->")
        is_bracketed = scanner.peek("(")
        statement.result_types = (
            scanner.bracketed_list("(", self._parse_type, ")")
            if is_bracketed
            else self._parse_comma_separated(self._parse_type)
        )

    def _parse_location(self, start: int) -> Location:
        """Parse a `loc(...)` if there is one. The default is position `start` of this text."""
        scanner = self._scanner
        if not scanner.accept_keyword("loc"):
            return scanner.location(start)
        scanner.expect("(")
        if scanner.accept_keyword("unknown"):
            location = scanner.location(start)
        else:
            node, file = "", scanner.string()
            if has_node := scanner.accept("("):
                node, file = file, scanner.string()
            numbers = scanner.match(_LINE_AND_COLUMN)
            line, column = map(int, numbers.groups()) if numbers else (0, 0)
            location = Location(file, line, column, node=node)
            if has_node:
                scanner.expect(")")
        scanner.expect(")")
        return location

    def build_function(
        self, parsed: _ParsedFunction, signatures: Mapping[str, Signature]
    ) -> Function:
        """Resolve a function's value names, and emit and type-check its ops (the second pass)."""
        builder = Builder(parsed.signature, signatures)
        values: dict[str, tuple[Value, ...]] = {}
        for token, param in zip(parsed.params, builder.params, strict=True):
            self._define(values, token, (param,))
        for statement in parsed.body:
            operands = [self._resolve(values, token) for token in statement.operands]
            try:
                _check_operand_types(statement, operands)
                if isinstance(name := statement.attributes.get("variable"), str):
                    if name not in self._variables:
                        raise statement.location.error(f"there is no variable {name!r}")
                    statement.attributes["variable"] = self._variables[name]
                if statement is parsed.body[-1]:
                    return builder.finish(operands, statement.location)
                self._check_value_limit(statement, _allocated_count(statement))
                results = _emit(builder, statement, self._op_definition(statement), operands)
                self._check_value_limit(statement, len(results))
                self._values_left -= len(results)
            except ProgramError as error:
                raise self._scanner.with_excerpt(error, statement.start) from None
            position = 0
            for token in statement.results:
                count = int(token[2] or 1)
                self._define(values, token, results[position : position + count])
                position += count
        raise AssertionError("a body ends with its return")

    def _op_definition(self, statement: _Statement) -> Kernel | str:
        """Return the op's name, or a placeholder if it is unregistered and those are allowed."""
        if not (self._placeholders and registry.is_unregistered(statement.name)):
            return statement.name
        self._check_value_limit(statement, count := _named_result_count(statement))
        return registry.placeholder(statement.name, statement.result_types or [TENSOR] * count)

    def _check_value_limit(self, statement: _Statement, count: int) -> None:
        """Raise if the text may not define `count` more values."""
        if count > self._values_left:
            raise statement.location.error(
                f"{statement.name} makes too many values: the limit for a text is "
                f"{_SPARE_VALUES:,}, and one more for each of its characters"
            )

    def _define(
        self, values: dict[str, tuple[Value, ...]], token: re.Match[str], group: tuple[Value, ...]
    ) -> None:
        """Bind the token's name to a group of values, which `%name#i` indexes."""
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


def _allocated_count(statement: _Statement) -> int:
    """Return how many promises and futures an allocate op asks for, or 0 for any other op."""
    count = statement.attributes.get("num")
    return 2 * count if statement.name in _ALLOCATE_OPS and isinstance(count, int) else 0


def _check_operand_types(statement: _Statement, operands: list[Value]) -> None:
    declared = statement.operand_types
    try:
        if declared is not None and len(declared) != len(operands):
            raise RuleError(f"has {len(operands)} operands, but {len(declared)} operand types")
        for value, type in zip(operands, declared or (), strict=False):
            types.implies(value.type, type)
    except RuleError as error:
        raise statement.location.error(f"{statement.name}: {error}") from None


def _named_result_count(statement: _Statement) -> int:
    return sum(int(token[2] or 1) for token in statement.results)


def _emit(
    builder: Builder, statement: _Statement, definition: Kernel | str, operands: list[Value]
) -> tuple[Value, ...]:
    """Emit a statement's op. The attributes `cost` and `mlrt.fused` become fields of the op."""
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
    named_count = _named_result_count(statement)
    if statement.results and named_count != len(results):
        raise location.error(f"{name} gives {len(results)} results, but {named_count} are named")
    return results
