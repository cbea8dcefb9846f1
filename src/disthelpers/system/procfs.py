"""Other processes on this host, as ``/proc`` shows them. What cannot be read comes back empty."""

from __future__ import annotations

import os
from collections.abc import Iterator, Set

from .files import read_text
from .record import Record


def read(pid: int, entry: str) -> str:
    """Return the content of ``/proc/PID/ENTRY``."""
    return read_text(f"/proc/{pid}/{entry}")


def command_line(pid: int) -> list[str]:
    return read(pid, "cmdline").split("\0")


def program(pid: int) -> str:
    """Return the file name of the process's executable."""
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return read(pid, "comm").strip()  # That of another user's process can still be read.


def initial_environment(pid: int) -> dict[str, str]:
    """Return the environment that the process's current program was started with."""
    entries = (entry.partition("=") for entry in read(pid, "environ").split("\0") if entry)
    return {name: value for name, _, value in entries}


class ProcessIds(Record):
    parent: int
    group: int
    session: int


def stat_fields(pid: int) -> list[str]:
    """Return the fields of ``/proc/PID/stat`` that follow the name, which may hold anything."""
    return read(pid, "stat").rpartition(")")[2].split()


def process_ids(pid: int) -> ProcessIds | None:
    """Return a process's ids, or None if it has ended."""
    fields = stat_fields(pid)
    if not fields:
        return None
    state, threads = fields[0], fields[17]
    # A zombie with more than one thread is a main thread that exited before the others.
    if state in "ZX" and int(threads) <= 1:
        return None
    return ProcessIds(*map(int, fields[1:4]))


def switches(pid: int) -> str:
    """Return a text that changes whenever the main thread runs. It is empty unless that sleeps."""
    lines = read(pid, "status").splitlines()
    is_asleep = any(line.startswith("State:\tS") for line in lines)
    return " ".join(line for line in lines if "ctxt_switches" in line) if is_asleep else ""


def handles_signal(pid: int, number: int) -> bool:
    """Say whether the process catches the signal, or blocks it to wait for it."""
    return _is_in_mask(pid, number, ("SigCgt", "SigBlk"))


def survives_signal(pid: int, number: int) -> bool:
    """Say whether the process handles the signal or ignores it."""
    return _is_in_mask(pid, number, ("SigCgt", "SigBlk", "SigIgn"))


def is_signal_pending(pid: int, number: int) -> bool:
    """Say whether the process has been sent a signal that it blocks."""
    return _is_in_mask(pid, number, ("ShdPnd",))


def _is_in_mask(pid: int, number: int, names: tuple[str, ...]) -> bool:
    for line in read(pid, "status").splitlines():
        name, _, mask = line.partition(":")
        if name in names and int(mask, 16) & (1 << (number - 1)):
            return True
    return False


def lineage() -> Iterator[tuple[int, int]]:
    """Yield ``(pid, parent)`` for this process, then for its parent, and so on."""
    pid = os.getpid()
    while ids := process_ids(pid):
        yield pid, ids.parent
        pid = ids.parent


def listed_processes() -> set[tuple[int, int]]:
    """Return each process's id with its inode in /proc. Unlike an id, that pair is never reused."""
    with os.scandir("/proc") as entries:
        return {(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()}


class ProcessTable:
    """The living processes at one moment. Making one reads a file for each, so share it."""

    def __init__(self, without: Set[tuple[int, int]] = frozenset()) -> None:
        """``without`` is an earlier result of `listed_processes`, to leave those out."""
        self.ids: dict[int, ProcessIds] = {}
        self._children: dict[int, list[int]] = {}
        for pid, _ in listed_processes() - without:
            if ids := process_ids(pid):
                self.ids[pid] = ids
                self._children.setdefault(ids.parent, []).append(pid)

    def children(self, pid: int) -> list[int]:
        return self._children.get(pid, [])

    def with_descendants(self, roots: list[int]) -> list[int]:
        """Return the processes, followed by their descendants, generation by generation."""
        found = dict.fromkeys(roots)
        generation = roots
        while generation:
            children = (child for pid in generation for child in self.children(pid))
            generation = [child for child in children if child not in found]
            found.update(dict.fromkeys(generation))
        return list(found)
