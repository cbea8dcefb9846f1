"""Catches signals on behalf of another process, the job's script.

A shell that waits for a pipeline or a subshell has no trap of ours, and a warning signal would kill
it and so end the job. Nothing but a debugger's interface can step in from outside.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Collection
from contextlib import suppress

from . import procfs, timing
from .processes import signal_processes
from .signals import STOP_SIGNALS, start_thread
from .sysfs import listing

_CONT, _DETACH, _SEIZE, _LISTEN = 7, 17, 0x4206, 0x4208  # Requests of ptrace(2).
_WAIT_FOR_ALL, _SET_NAME = 0x40000000, 15
_THREAD_NAME = "dh-signal-guard"  # By it, the one guard that is attached finds the others.
_WAKE = signal.SIGWINCH  # It does nothing to a script.


class SignalGuard:
    """Sends us these signals when the script gets them, and keeps them from killing it."""

    def __init__(self, script: int, numbers: Collection[int]) -> None:
        self.is_allowed = False  # The kernel may forbid it, as with Yama's ptrace_scope=1.
        self._script, self._numbers = script, numbers
        self._libc = ctypes.CDLL(None)
        self._withheld_stops: set[int] = set()
        self._has_tried, self._is_closed = threading.Event(), threading.Event()
        self._thread = start_thread(self._guard)
        self._has_tried.wait()

    def close(self) -> None:
        """Let go of the script. A stop signal that was withheld now has its effect."""
        self._is_closed.set()
        signal_processes([self._script], _WAKE)
        self._thread.join(1)  # It cannot let go while the script is suspended.
        for number in self._withheld_stops:
            signal_processes([self._script], number)

    def _guard(self) -> None:
        self._libc.prctl(_SET_NAME, _THREAD_NAME.encode(), 0, 0, 0)
        while not (is_attached := self._ptrace(_SEIZE)):
            self.is_allowed |= "\nTracerPid:\t0\n" not in procfs.read(self._script, "status")
            self._has_tried.set()
            if not self.is_allowed or self._is_closed.wait(timing.POLL * 2):
                break
        self.is_allowed |= is_attached
        self._has_tried.set()
        with suppress(ChildProcessError):
            while is_attached and not self._is_closed.is_set():
                is_attached = self._serve(os.waitpid(self._script, _WAIT_FOR_ALL)[1])

    def _serve(self, status: int) -> bool:
        """Let the script go on after a signal, and say whether we are still attached."""
        if not os.WIFSTOPPED(status):
            return False
        number = os.WSTOPSIG(status)
        if status >> 16:  # The job is suspended, or resumed.
            return self._ptrace(_CONT if number == signal.SIGTRAP else _LISTEN)
        if number in self._numbers:
            signal_processes(self._guarding_processes(), number)
            if not procfs.survives_signal(self._script, number):
                self._withheld_stops.update({number}.intersection(STOP_SIGNALS))
                number = 0
        is_last = self._is_closed.is_set()
        return self._ptrace(_DETACH if is_last else _CONT, number) and not is_last

    def _guarding_processes(self) -> set[int]:
        return {os.getpid()} | {
            pid
            for pid in procfs.ProcessTable().with_descendants([self._script])
            for thread in listing(f"/proc/{pid}/task")
            if procfs.read(pid, f"task/{thread}/comm").strip() == _THREAD_NAME
        }

    def _ptrace(self, request: int, number: int = 0) -> bool:
        return not self._libc.ptrace(request, self._script, None, ctypes.c_void_p(number))
