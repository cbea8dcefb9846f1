"""Checks a Python caller's arguments, so that a wrong type or value is an `InputError`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from ..errors import DistHelpersError, InputError, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Union

    StrPath = Union[str, os.PathLike[str]]
    Variables = Union[Mapping[str, object], Iterable[str]]


def is_integer(value: object) -> bool:
    """Say whether the value is an int, but not True or False."""
    return isinstance(value, int) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return is_integer(value) or isinstance(value, float)


def check_count(name: str, value: int, *, least: int = 0) -> int:
    if not is_integer(value) or value < least:
        raise InputError(f"`{name}` must be a whole number, {least} or more, not {quoted(value)}")
    return value


def check_seconds(name: str, value: float, *, positive: bool = False) -> float:
    if not is_number(value):
        raise InputError(f"`{name}` must be a number of seconds, not {quoted(value)}")
    if not 0 <= value < float("inf") or (positive and not value):
        least = "more than 0" if positive else "0 or more"
        raise InputError(f"`{name}` must be {least} seconds, not {value!r}")
    return value


def check_limit(name: str, value: float | None, *, positive: bool = False) -> None:
    """Check a number of seconds that may also be None."""
    if value is not None:
        check_seconds(name, value, positive=positive)


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise InputError(f"unknown {what} {quoted(value)}; choose from {', '.join(choices)}")


def check_text(name: str, value: StrPath) -> str:
    """Return a string or a path as a string that a program can be given."""
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise InputError(f"`{name}` takes strings or paths, not {quoted(value)}")
    if "\0" in (text := os.fsdecode(value)):
        raise InputError(f"`{name}` cannot take {quoted(text)}, which holds a NUL character")
    return text


def check_list(name: str, values: Iterable[Any]) -> list[Any]:
    """Return the values as a list. A string would silently become a list of characters."""
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise InputError(f"give `{name}` as a list, not as {quoted(values)}")
    return list(values)


def check_words(name: str, values: Iterable[StrPath]) -> list[str]:
    return [check_text(name, value) for value in check_list(name, values)]


def check_command(command: Iterable[StrPath], name: str = "command") -> list[str]:
    words = check_words(name, command)
    if not words or not words[0]:
        raise InputError(f"{words!r} is not a command: it names no program")
    return words


def parse_variables(env: Variables) -> dict[str, str | None]:
    """Read a mapping, or a list of ``NAME=VALUE``. A name without a value gets None.

    Its errors show no value, since any may be a secret.
    """
    if isinstance(env, Mapping):
        env = [name if value is None else f"{name}={value}" for name, value in env.items()]
    if isinstance(env, (str, bytes)):
        raise InputError("give `env` as a list or a mapping, not as one string")
    variables: dict[str, str | None] = {}
    for entry in check_list("env", env):
        if not isinstance(entry, (str, bytes, os.PathLike)):
            raise InputError(f"`env` takes strings, not a {type(entry).__name__}")
        name, has_value, value = os.fsdecode(entry).partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            # A value may follow a wrong separator.
            start = re.sub(r"(?s)([\s:]).+", r"\1...", name)
            raise InputError(f"expected NAME or NAME=VALUE, but {quoted(start)} is no name")
        if "\0" in value:
            raise InputError(f"`env` cannot take the value of {name}, which holds a NUL character")
        variables[name] = value if has_value else None
    return variables


def looks_secret(name: str) -> bool:
    """Say whether a variable's or an option's name suggests a secret, as HF_TOKEN does."""
    words = "TOKEN|SECRET|PASSWORD|PASSWD|PASS|KEY|APIKEY|CREDENTIALS?|JWT|COOKIE"
    return bool(re.search(rf"(^|[_-])({words})([_-]|$)", name.upper()))


def working_directory(cwd: StrPath | None = None) -> str:
    """Return the absolute path of ``cwd``, or of this process's working directory.

    The path that the user typed is preferred: an automounter's own may not exist on other nodes.
    """
    wanted = "" if cwd is None else check_text("cwd", cwd)
    if os.path.isabs(wanted):
        return os.path.normpath(wanted)
    try:
        current = os.getcwd()
    except OSError as error:
        raise DistHelpersError(f"the working directory is gone: {error.strerror}") from None
    typed = os.environ.get("PWD", "")
    # ".." leads out of the real directory, not out of a link to it.
    if os.path.isabs(typed) and os.path.realpath(typed) == current and ".." not in wanted:
        current = typed
    return os.path.normpath(os.path.join(current, wanted))
