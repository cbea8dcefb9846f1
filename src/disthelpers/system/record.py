"""Immutable values with named fields.

A `Record` behaves as a frozen dataclass, and the functions of `dataclasses` accept it. We do not
use that module itself: importing it takes as long as starting Python, and it compiles code for
each class. Every shell function and every agent would pay for that.
"""

from __future__ import annotations

from functools import cache

TYPE_CHECKING = False  # Importing it from typing is slow.
if TYPE_CHECKING:
    from typing import Any, ClassVar

    from typing_extensions import Self, dataclass_transform
else:
    Any = Self = object  # For `typing.get_type_hints`.

    def dataclass_transform(**_):
        return lambda cls: cls


class _FromDataclass:
    """A class attribute that `dataclasses` or `inspect` looks for. It is made when they ask."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, _instance: object, owner: type) -> Any:
        return getattr(_equivalent_dataclass(owner), self._name)


@dataclass_transform(frozen_default=True)
class Record:
    """The base of our immutable values. Declare fields and defaults as in a dataclass."""

    if TYPE_CHECKING:
        _fields: ClassVar[dict[str, str]]  # Each one's type.
        _names: ClassVar[tuple[str, ...]]
        _defaults: ClassVar[dict[str, Any]]

    __dataclass_fields__ = _FromDataclass()
    __dataclass_params__ = _FromDataclass()
    __signature__ = _FromDataclass()

    def __init_subclass__(cls) -> None:
        cls._fields = getattr(cls, "_fields", {}) | getattr(cls, "__annotations__", {})
        cls._defaults = {name: getattr(cls, name) for name in cls._fields if hasattr(cls, name)}
        cls._names = tuple(cls._fields)
        setattr(cls, "__match_args__", cls._names)  # noqa: B010 (mypy forbids assigning it)

    def __init__(self, *values: Any, **named: Any) -> None:
        fields = vars(self)
        fields.update(zip(self._fields, values))
        for name in self._names[len(values) :]:
            if name in named or name in self._defaults:
                fields[name] = named.pop(name) if name in named else _own(self._defaults[name])
        if named or not len(values) <= len(fields) == len(self._fields):
            raise TypeError(f"{type(self).__name__} takes the fields {', '.join(self._fields)}")
        self.__post_init__()

    def __post_init__(self) -> None:
        """Check the fields. Subclasses may override this."""

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return type(self)(**(vars(self) | changes))

    __replace__ = replace

    def _compared(self) -> tuple[object, ...]:
        return tuple(vars(self).values())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record) or type(other) is not type(self):
            return NotImplemented
        return self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    def __setattr__(self, name: str, value: object = None) -> None:
        from dataclasses import FrozenInstanceError

        raise FrozenInstanceError(f"cannot change {name!r}; use replace()")

    __delattr__ = __setattr__


def _own(default: object) -> object:
    """Return a default, or a copy of one that could be changed."""
    return default.copy() if isinstance(default, (dict, list, set)) else default


@cache
def _equivalent_dataclass(record: type[Record]) -> type:
    import dataclasses
    import inspect

    fields = []
    for name, annotation in getattr(record, "_fields", {}).items():
        default = record._defaults.get(name, dataclasses.MISSING)
        if isinstance(default, dict):  # Dataclasses refuse a mutable default.
            fields.append((name, annotation, dataclasses.field(default_factory=default.copy)))
        else:
            fields.append((name, annotation, dataclasses.field(default=default)))
    equivalent = dataclasses.make_dataclass(record.__name__, fields, frozen=True)
    equivalent.__signature__ = inspect.signature(equivalent)  # type: ignore[attr-defined]
    return equivalent
