"""Looks at what this node's ranks are doing, for a launch that hangs and for `dist_status`."""

from __future__ import annotations

import linecache
import os
import re
import resource
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from ...system import procfs, timing
from ...system.clock import countdown
from ...system.dependencies import pip_install
from ...system.log import warn
from ...system.processes import TREE_VARIABLE
from ...system.signals import start_thread
from ..diagnosis.clues import ClueFinder
from ..diagnosis.evidence import RankState
from ..protocol.link import CoordinatorLink
from ..protocol.messages import Inspect, Inspected, LaunchSpec, RunRanks
from . import py_spy
from .ancestor import Ancestor, find_py_spy
from .child import Child, Lines
from .rank_processes import RankProcess, find_ranks

PassOn = Callable[[Child, Lines], None]


def look_at(
    ranks: Sequence[RankProcess], link: CoordinatorLink, *, stacks: bool, ancestor: Ancestor | None
) -> tuple[list[RankState], dict[int, py_spy.Recording]]:
    """Return the ranks' states, and by rank what py-spy has seen of them."""
    pythons = [rank.pid for rank in ranks if rank.is_python and stacks]
    missing = f"py-spy was not found; `{pip_install('py-spy')}` brings it"
    recordings = dict.fromkeys(pythons, py_spy.Recording(problem=missing))
    activities: dict[int, procfs.Activity] = {}
    pids = [rank.pid for rank in ranks]
    watcher = start_thread(lambda: activities.update(procfs.watch(pids, timing.MOMENT)))
    if pythons and (program := find_py_spy()):
        try:
            recordings = py_spy.record(program, pythons, timing.INSPECTION - 2, ancestor)
        except OSError as error:
            problem = f"cannot run {program}: {error.strerror}"
            recordings = dict.fromkeys(pythons, py_spy.Recording(problem=problem))
    watcher.join()
    states = []
    for rank in ranks:
        if seen := activities.get(rank.pid):
            recording = recordings.get(rank.pid, py_spy.Recording())
            state = RankState(
                rank=rank.rank,
                host=link.host,
                pid=rank.pid,
                state=seen.state,
                cpu=seen.cpu,
                memory=seen.memory,
                stack=recording.stack,
                source_line=_source_line(rank.pid, recording.stack),
                is_moving=recording.is_moving,
                stack_problem=recording.problem,
                time=link.now(),
                step=rank.step,
            )
            states.append(state)
    return states, {rank.rank: recordings[rank.pid] for rank in ranks if rank.pid in recordings}


class Inspector:
    """Answers `Inspect` in a thread, so that output and signals go on meanwhile."""

    def __init__(
        self,
        spec: LaunchSpec,
        link: CoordinatorLink,
        tag: str,
        ancestor: Ancestor | None,
        wake: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._link = link
        self._tag = tag
        self._ancestor = ancestor
        self._wake = wake
        self._threads: list[threading.Thread] = []
        self._have_stacks: set[int] = set()
        self._to_abort: list[RankState] = []  # Their fault handlers are the last way to a stack.

    def start(self, order: Inspect) -> None:
        earlier = self._threads[-1:]

        def work() -> None:
            for thread in earlier:
                thread.join()
            self._inspect(order)

        self._threads.append(start_thread(work))

    def finish(self) -> None:
        """Wait for an answer that is under way, since our last message must come after it."""
        for thread in self._threads[-1:]:
            thread.join(timing.INSPECTION)

    def abort_for_stacks(
        self, children: Sequence[Child], pass_on: PassOn, *, spare_savers: bool
    ) -> None:
        """End the ranks that have no stack yet with SIGABRT, which makes Python print theirs.

        With ``spare_savers``, those that survive SIGTERM are left to save their work first.
        """
        seconds_left, dumped = countdown(timing.INSPECTION), []
        for state in list(self._to_abort):
            if spare_savers and procfs.survives_signal(state.pid, signal.SIGTERM):
                continue
            self._to_abort.remove(state)
            ranks = (child for child in children if child.rank == state.rank)
            launchers = (child for child in children if child.is_launcher)
            child = next(launchers, None) or next(ranks, None)
            if child and (
                stack := _abort(state.pid, child, pass_on, min(timing.NEWS, seconds_left()))
            ):
                dumped.append(
                    state.replace(stack=stack, source_line=_source_line(state.pid, stack))
                )
                self._save(state.rank, {"main thread": stack})
        if dumped:
            self._link.send(Inspected(dumped, is_final=False))

    def _inspect(self, order: Inspect) -> None:
        ranks = find_ranks(lambda env: self._tag in env.get(TREE_VARIABLE, ""))
        states, recordings = look_at(ranks, self._link, stacks=True, ancestor=self._ancestor)
        self._have_stacks |= {state.rank for state in states if state.stack}
        if order.is_final and isinstance(self._spec.task, RunRanks):
            lacking = (state for state in states if state.rank not in self._have_stacks)
            self._to_abort = [state for state in lacking if _has_fault_handler(state.pid)]
            for state in self._to_abort:
                # Otherwise the first that aborts would wake the others from their collective.
                if not procfs.survives_signal(state.pid, signal.SIGTERM):
                    with suppress(OSError):
                        os.kill(state.pid, signal.SIGSTOP)
        self._link.send(Inspected(states, order.is_final))
        self._wake()
        for rank, recording in recordings.items():
            self._save(rank, recording.threads)

    def _save(self, rank: int, threads: Mapping[str, Sequence[str]]) -> None:
        """Add all threads' stacks to a file in the log directory, if there is one."""
        output = self._spec.output
        if output.log_dir and threads:
            lines = [time.strftime("%F %T")]
            for name, stack in threads.items():
                lines += [name, *(f"    {frame}" for frame in stack)]
            try:
                os.makedirs(output.log_dir, exist_ok=True)
                with open(output.log_path(f"rank{rank}.stack"), "a", encoding="utf-8") as file:
                    file.write("\n".join(lines) + "\n")
            except OSError as error:
                warn(f"{self._link.host}: cannot save a stack: {error.strerror}")


def _has_fault_handler(pid: int) -> bool:
    is_enabled = procfs.initial_environment(pid).get("PYTHONFAULTHANDLER")
    is_python = procfs.program(pid).startswith("python")
    return bool(is_enabled) and is_python and procfs.handles_signal(pid, signal.SIGABRT)


def _abort(pid: int, child: Child, pass_on: PassOn, seconds: float) -> Sequence[str]:
    """Abort the process, and read its stack from the child whose output has it."""
    try:
        # With a limit of one byte, the kernel does not even call a program that collects cores.
        limit = 1 if resource.prlimit(pid, resource.RLIMIT_CORE)[1] else 0
        resource.prlimit(pid, resource.RLIMIT_CORE, (limit, limit))
        os.kill(pid, signal.SIGABRT)
        os.kill(pid, signal.SIGCONT)
    except OSError:
        return ()
    finder, seconds_left = ClueFinder(("fatal",)), countdown(seconds)
    while seconds_left() > 0:
        has_ended = procfs.process_ids(pid) is None
        for lines in child.read_backlog():
            pass_on(child, lines)
            finder.feed(lines.plain.decode(errors="replace"), 0)
        stack = next((clue.stack for clue in finder.clues if "Aborted" in clue.line), ())
        if has_ended and stack:
            return stack
        time.sleep(0.01)
    return ()


def _source_line(pid: int, stack: Sequence[str]) -> str:
    """Return the text of the innermost frame's line, also from within a container."""
    if not stack or not (place := re.fullmatch(r"\S+ \((.*):(\d+)\)", stack[0])):
        return ""
    inside = (
        f"/proc/{pid}/root{place[1]}" if place[1].startswith("/") else f"/proc/{pid}/cwd/{place[1]}"
    )
    path = inside if os.path.isfile(inside) else place[1]
    return linecache.getline(path, int(place[2])).strip()[:200] if os.path.isfile(path) else ""
