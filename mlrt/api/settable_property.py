"""A computed attribute that users can still assign."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any


class _SettableProperty(property):
    """A property that gives way to a value assigned on the instance.

    Users keep their own data on functions and programs, as in `step.variables = [...]`. A read-only
    property of the same name would turn that into an error.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self.__module__ = owner.__module__  # So that doctest finds its examples.

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None and self._name in vars(instance):
            return vars(instance)[self._name]
        return super().__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value


if TYPE_CHECKING:  # Type checkers understand only `property` itself.
    from builtins import property as settable_property
else:
    settable_property = _SettableProperty

__all__ = ["settable_property"]
