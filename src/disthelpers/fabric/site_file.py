"""Site files: ``KEY=VALUE`` and ``unset KEY`` lines, written as for a shell but never executed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from ..errors import InputError, quoted
from ..system import files
from ..system.record import Record

_MAX_VALUE = 100_000  # The kernel refuses a variable of 128 KiB.
_MAX_TOTAL = 4_000_000  # By default it refuses an environment of 2 MiB.
_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=(.*)", re.ASCII)
_UNSET = re.compile(r"unset(?:\s+-v)?((?:\s+[A-Za-z_]\w*)+)(?:\s+#.*)?", re.ASCII)
_PIECE = re.compile(
    r"""(?P<comment>\s+\#.*) | '(?P<single>[^']*)' | "(?P<double>[^"]*)"
    | (?P<space>\s+) | (?P<bare>(?:\$\{[^{}]*\}|[^\s'";|&<>()\u2018\u2019\u201c\u201d])+) | .""",
    re.VERBOSE,
)
_REFERENCE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::-([^$}]*))?\})?", re.ASCII)
# ${X:+:$X} and ${X:+$X:}, with which a shell avoids a dangling separator.
_GUARDED = re.compile(r"\$\{(\w+):\+([:, ]?)\$(?:\1|\{\1\})([:, ]?)\}", re.ASCII)

# Stands for a variable's own value where that is unset or empty. No real value can contain it.
_NOTHING = "\0"
_NOTHING_AS_ENTRY = re.compile(r"[:, ]\0(?=[:, ]|\Z)|\A\0(?:[:, ]|\Z)")


class SiteValue(Record):
    value: str | None  # None unsets the variable.
    place: str  # PATH:LINE
    # It extends the user's value, as PATH=/new:$PATH does, or follows `unset`.
    replaces_users: bool


def read_site_files(
    paths: Iterable[str], env: Mapping[str, str], loaded: Mapping[str, str]
) -> dict[str, SiteValue]:
    """Return the files' variables. ``$NAME`` is an earlier line's value, or the environment's.

    ``env`` is without the values of an earlier load. Those are in ``loaded``, and serve only where
    a reference would otherwise be an error.
    """
    reader = _Reader(env, loaded)
    for path in paths:
        total = 0
        for number, line in enumerate(files.read_lines(path), start=1):
            if not (text := line.strip()) or text.startswith("#"):
                continue
            try:
                total += reader.read_line(text, f"{path}:{number}")
                if total > _MAX_TOTAL:
                    raise InputError(f"the variables add up to more than {_MAX_TOTAL:,} characters")
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    return reader.values


def is_extended(value: str, extension: str) -> bool:
    """Say whether a list already has every entry of its extended form."""
    return set(re.split("[:, ]", extension)) <= set(re.split("[:, ]", value))


class _Reader:
    """Follows the variables from line to line, as a shell would."""

    def __init__(self, env: Mapping[str, str], loaded: Mapping[str, str]) -> None:
        self.values: dict[str, SiteValue] = {}
        self._known = dict(env)
        self._loaded = dict(loaded)
        self._unset: set[str] = set()
        # For each variable, the environment's variables that its value was made from.
        self._sources = {name: {name} for name in env}

    def read_line(self, text: str, place: str) -> int:
        """Apply one line, and return how many characters it adds to the environment."""
        if assignment := _ASSIGNMENT.fullmatch(text):
            name, raw = assignment.groups()
            value, self._sources[name] = self._value(name, raw)
            self._known[name] = value
            replaces_users = name in self._sources[name] or name in self._unset
            self.values[name] = SiteValue(value, place, replaces_users)
            return len(name) + len(value)
        if not (unset := _UNSET.fullmatch(text)):
            raise InputError(f"expected KEY=VALUE or unset KEY, found {quoted(text)}")
        for name in unset[1].split():
            for table in (self._known, self._loaded, self._sources):
                table.pop(name, None)
            self._unset.add(name)
            self.values[name] = SiteValue(None, place, replaces_users=True)
        return len(unset[1])

    def _value(self, own_name: str, raw: str) -> tuple[str, set[str]]:
        """Return the value for the text after the equals sign, and its sources."""
        if len(raw) > _MAX_VALUE:
            raise InputError(f"the line is longer than {_MAX_VALUE:,} characters")
        sources: set[str] = set()
        room = _MAX_VALUE
        needs_itself = False

        def substitute(reference: re.Match[str]) -> str:
            nonlocal room, needs_itself
            name, default = reference[1] or reference[2], reference[3]
            if name is None:
                raise InputError(
                    f"only $NAME, ${{NAME}} and ${{NAME:-text}} expand, not {quoted(text)}"
                )
            found = self._known.get(name) or default or ""
            if name not in self._known and default is None:
                if name == own_name:
                    needs_itself = True
                elif name in self._loaded:
                    found = self._loaded[name]
                else:
                    raise InputError(f"${name} is not set")
            if (room := room - len(found)) < 0:
                raise InputError(f"the value grows beyond {_MAX_VALUE:,} characters")
            sources.update(self._sources.get(name, ()))
            return _NOTHING if name == own_name and not found else found

        def unguard(guarded: re.Match[str]) -> str:
            name, before, after = guarded.groups()
            return f"{before}${{{name}:-}}{after}" if name == own_name else guarded[0]

        value = ""
        words = _GUARDED.sub(unguard, re.sub(r"^(\s*)~(?=/)", r"\1$HOME", raw))
        for piece in _PIECE.finditer(words):
            kind = piece.lastgroup
            if kind == "comment" or (kind == "space" and piece.start() == 0):
                continue
            text = piece[kind or 0]
            if kind is None or re.search(r"[`\\\0]", text) or (kind == "single" and "$" in text):
                raise InputError(
                    f"{quoted(raw.strip())} has an unmatched quote, or needs a shell; "
                    'a value takes only plain text, quotes and "$NAME"'
                )
            if kind == "bare" and value[-1:].isspace() and re.match(r"\w+=", text):
                raise InputError("put each variable on a line of its own")
            room = _MAX_VALUE - len(value)
            value += _REFERENCE.sub(substitute, text)

        # An empty entry in a search path means the working directory.
        value = _NOTHING_AS_ENTRY.sub("", value)
        if needs_itself and _NOTHING in value:  # As in ROOT=$ROOT/lib, which is no list.
            raise InputError(f"${own_name} is not set")
        return value.replace(_NOTHING, ""), sources
