"""Starts a command, passes signals to it, and ends everything that it started."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from ..errors import StartError
from . import procfs, timing
from .clock import countdown
from .limits import check_sizes
from .log import warn
from .procfs import ProcessTable
from .signals import STOP_SIGNALS

# Lists the tags of the trees that a process belongs to. With it we find a process that has left
# its session and lost its parent.
TREE_VARIABLE = "DISTHELPERS_TREE"


class ProcessTree:
    """A command with all its descendants. Trees may share a ``tag``."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        spawn: Callable[[Mapping[str, str]], int],
        tag: str = "",
    ) -> None:
        """``spawn`` takes an environment, starts the command in it, and returns its id.

        It makes the command the leader of a new process group or session, unless the command is to
        share our terminal. Then `signal_trees` cannot send it stop signals.
        """
        self.tag = tag or os.urandom(8).hex()
        # Whether `pid` is still ours. Once a command and its group are gone, a stranger may get it.
        self.has_id = True
        self.returncode: int | None = None  # As in `subprocess`. Whoever reaps the command sets it.
        env = {**env, TREE_VARIABLE: f"{env.get(TREE_VARIABLE, '')}:{self.tag}".lstrip(":")}
        check_sizes(command, env)
        _bystanders()  # They must be listed before anything starts.
        try:
            self.pid = spawn(env)
        except OSError as error:
            raise StartError.from_os_error(command[0], error) from None

    @property
    def status(self) -> int | None:
        """The exit status as a shell reports it, or None while the command runs."""
        return 128 + self.fatal_signal if self.fatal_signal else self.returncode

    @property
    def fatal_signal(self) -> int | None:
        return -self.returncode if self.returncode and self.returncode < 0 else None


@cache
def _bystanders() -> set[tuple[int, int]]:
    """Return the processes that are older than all our trees. A node has thousands of them."""
    return procfs.listed_processes()


def signal_trees(trees: Iterable[ProcessTree], number: int) -> None:
    """Send a stop signal or SIGCONT to each command's group, and any other to the command alone.

    If the command has no handler for it, as torchrun and shells have none, its workers get it.
    """
    if number in STOP_SIGNALS or number == signal.SIGCONT:
        signal_processes([-pid for pid in _leaders(trees)], number)
    else:
        roots = [tree.pid for tree in trees if tree.status is None]
        signal_processes(_handlers(roots, number, ProcessTable(_bystanders())), number)


def ask_to_stop(trees: Sequence[ProcessTree], number: int, *, is_sent: bool = False) -> list[int]:
    """Send the trees a stop signal, unless it ``is_sent`` already. Return those who handle it.

    Only SIGTERM also goes to processes that have left their command's group.
    """
    table, leaders = ProcessTable(_bystanders()), _leaders(trees)
    members = _members(table, leaders, {tree.tag for tree in trees if number == signal.SIGTERM})
    targets = _stop_targets(members, number, table)
    handlers = [pid for pid in targets if procfs.handles_signal(pid, number)]
    if is_sent:  # It went to our descendants, which a container's processes are not.
        reached = set(table.with_descendants(list(_members(table, leaders))))
        signal_processes([pid for pid in targets if pid not in reached], number)
    else:
        # A signal for a whole group also reaches a process that is being forked just now.
        groups = leaders - {table.ids[pid].group for pid in members.difference(targets)}
        others = [pid for pid in targets if table.ids[pid].group not in groups]
        signal_processes([*(-group for group in groups), *others], number)
    signal_processes(members, signal.SIGCONT)
    return handlers


def hold_trees(trees: Sequence[ProcessTree], is_held: bool) -> None:
    """Stop every process of the trees with SIGSTOP, or let them go on."""
    number, leaders = signal.SIGSTOP if is_held else signal.SIGCONT, _leaders(trees)
    signal_processes([-pid for pid in leaders], number)  # This takes no search, so it comes first.
    if trees:
        tags = {tree.tag for tree in trees}
        signal_processes(_members(ProcessTable(_bystanders()), leaders, tags), number)


def _leaders(trees: Iterable[ProcessTree]) -> set[int]:
    return {tree.pid for tree in trees if tree.has_id}


def tagged_targets(tag: str, number: int, parents: Collection[int] = ()) -> list[int]:
    """Return who gets a signal in trees that another program started, as in our own.

    The children of ``parents`` belong to them too, since another user's tag cannot be read.
    """
    table = ProcessTable()
    known = [child for parent in parents for child in table.children(parent)]
    members = _members(table, tags={tag}, known=known)
    if number in STOP_SIGNALS:
        return _stop_targets(members, number, table)
    return _handlers(_roots(members, table), number, table)


def own_descendants() -> list[int]:
    """Return this process's children, their children and so on."""
    table = ProcessTable(_bystanders())
    return table.with_descendants(table.children(os.getpid()))


def stop_trees(
    trees: Sequence[ProcessTree],
    grace_left: Callable[[], float],
    *,
    has_had_term: bool,
    pause: Callable[[float], None] = time.sleep,
) -> None:
    """End what is left of the trees with SIGTERM, and with SIGKILL when the grace is over.

    With ``has_had_term``, the commands' own process groups do not get a second SIGTERM. All waiting
    is done by calling ``pause``.
    """
    if trees:
        leaders = _leaders(trees)
        tags = {tree.tag for tree in trees}
        terminated_groups = leaders if has_had_term else set()
        _stop(leaders, tags, _bystanders(), terminated_groups, grace_left, pause)


def stop_tagged(tag: str, grace: float) -> None:
    """End the trees of a parent that was killed."""
    _stop((), {tag}, set(), (), countdown(grace), time.sleep)


def _stop(
    leaders: Collection[int],
    tags: Collection[str],
    bystanders: set[tuple[int, int]],
    terminated_groups: Collection[int],
    grace_left: Callable[[], float],
    pause: Callable[[float], None],
) -> None:
    """End the members of the trees with these leaders or tags."""
    table = ProcessTable(bystanders)
    members = _members(table, leaders, tags)
    # A parent whose child died first could exit before its own handler ran.
    parents_first = table.with_descendants(_roots(members, table))
    is_started_here = bool(leaders)
    has_grace = grace_left() > 0  # Without any, a process that is stopped must not run again.
    for pid in (pid for pid in parents_first if pid in members and has_grace):
        with suppress(ProcessLookupError, PermissionError):
            if os.getpgid(pid) not in terminated_groups:
                os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGCONT)

    def look_again() -> set[int]:
        nonlocal leaders, table
        # The id of a group that has died out is free for a stranger.
        in_use = {id for pid in members for id in (table.ids[pid].group, table.ids[pid].session)}
        leaders, table = in_use.intersection(leaders), ProcessTable(bystanders)
        return _members(table, leaders, tags, members)

    seconds = 0.002
    while members and grace_left() > 0:
        pause(seconds)
        seconds = min(2 * seconds, 0.1)
        members = look_again()
    if members and (has_grace or is_started_here):  # Otherwise they have had no SIGTERM.
        warn(f"killing {len(members)} process(es) on {os.uname().nodename} that outlived SIGTERM")
    seconds_left = countdown(timing.SPREAD)
    while members and seconds_left() > 0:
        signal_processes(members, signal.SIGKILL)
        pause(0.01)
        members = look_again()
    if members:
        warn(f"processes {sorted(members)} survived SIGKILL for {timing.SPREAD} s")


def _members(
    table: ProcessTable,
    leaders: Collection[int] = (),
    tags: Collection[str] = (),
    known: Collection[int] = (),
) -> set[int]:
    """Return these leaders, the processes in their groups and sessions, and those with a tag."""
    led = [
        pid
        for pid, ids in table.ids.items()
        if pid in leaders or ids.group in leaders or ids.session in leaders
    ]
    if not tags:
        return set(led)

    def is_tagged(pid: int) -> bool:
        environment = procfs.read(pid, "environ")
        return any(tag in environment for tag in tags)

    others = table.ids.keys() - led
    tagged = [pid for pid in others if pid in known or is_tagged(pid)]
    return set(table.with_descendants(led + tagged))


def _roots(members: set[int], table: ProcessTable) -> list[int]:
    return [pid for pid in members if table.ids[pid].parent not in members]


def _stop_targets(members: set[int], number: int, table: ProcessTable) -> list[int]:
    """Return who gets a stop signal: all but the children of a Python program that handles it.

    Such a program needs its data loaders and checkpoint writers while it saves. Parents come
    first, since one that waits for its child would exit before its own handler ran.
    """
    targets = _roots(members, table)
    for pid in targets:  # The list grows as we go.
        children = [child for child in table.children(pid) if child in members]
        is_python = children and procfs.program(pid).startswith("python")
        if not (is_python and procfs.handles_signal(pid, number)):
            targets += children
    return targets


def _handlers(roots: Iterable[int], number: int, table: ProcessTable) -> list[int]:
    """Return the topmost processes of each tree that handle the signal, or else its root."""
    targets = []
    for root in roots:
        handlers, candidates = [], [root]
        while candidates:
            pid = candidates.pop()
            if procfs.handles_signal(pid, number) and not _only_cleans_up(pid):
                handlers.append(pid)
            else:
                candidates += table.children(pid)
        targets += handlers or [root]
    return targets


def _only_cleans_up(pid: int) -> bool:
    """Say whether this is a bash with an EXIT trap, which catches every fatal signal and dies."""
    return procfs.program(pid) == "bash" and procfs.handles_signal(pid, signal.SIGVTALRM)


def signal_processes(pids: Iterable[int], number: int) -> list[int]:
    """Signal the processes, and return those that we may not. A negative id is a group's."""
    refused = []
    for pid in pids:
        try:
            os.kill(pid, number)
        except PermissionError:
            refused.append(pid)
        except ProcessLookupError:
            continue
    return refused
