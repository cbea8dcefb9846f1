"""NCCL's rules for ``NCCL_IB_HCA`` and ``NCCL_SOCKET_IFNAME`` (src/misc/utils.cc)."""

from __future__ import annotations

import re
from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    port: int | None


class NameList(NamedTuple):
    excludes: bool
    is_exact: bool
    entries: list[Entry]
    dropped: int  # Entries beyond NCCL's limit.

    def hits(self, entry: Entry, name: str, port: int | None = None) -> bool:
        same_name = name == entry.name if self.is_exact else name.startswith(entry.name)
        return same_name and (entry.port is None or port is None or entry.port == port)

    def selects(self, name: str, port: int | None = None) -> bool:
        is_listed = not self.entries or any(self.hits(entry, name, port) for entry in self.entries)
        return is_listed != self.excludes


def parse_list(value: str, limit: int) -> NameList:
    """``^`` and then ``=`` count only at the start. Elsewhere they are part of a name."""
    rest = value.removeprefix("^")
    entries = []
    for item in rest.removeprefix("=").split(","):
        name, port, *_ = [*item.split(":"), ""]
        if name:
            digits = re.match(r"\s*[0-9]{1,9}", port)
            entries.append(Entry(name, (int(digits[0]) if digits else 0) if port else None))
    return NameList(rest != value, rest.startswith("="), entries[:limit], len(entries[limit:]))
