"""Runs a command, passes signals to it, and ends everything that it started."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from . import procfs
from .errors import DeadlineError, InputError, StartError, quoted, warn
from .signals import STOP_SIGNALS, SignalInbox

# Lists the trees that a process belongs to. It identifies one that left its session and parent.
_TREE_VARIABLE = "DISTHELPERS_TREE"
_KILL_SECONDS = 10


def check_command(command: Sequence[str | os.PathLike[str]]) -> list[str]:
    if isinstance(command, (str, bytes)):
        raise InputError(f"give the command as a list of words, not as {quoted(str(command))}")
    try:
        words = [os.fsdecode(word) for word in command]
    except TypeError:
        raise InputError(f"the command must be a list of strings, not {command!r}") from None
    if not words or not words[0] or any("\0" in word for word in words):
        raise InputError(f"{words!r} is not a command: it is empty or holds a NUL character")
    return words


class ProcessTree:
    """A command in a session of its own, with all its descendants."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], inbox: SignalInbox) -> None:
        self._tag = os.urandom(8).hex()
        self._terminated = False
        env = {**env, _TREE_VARIABLE: f"{env.get(_TREE_VARIABLE, '')}:{self._tag}".lstrip(":")}
        try:
            # Descriptors that the caller passed down, such as MPI's or `<(...)`, stay open.
            self._root = subprocess.Popen(command, env=env, start_new_session=True, close_fds=False)
        except OSError as error:
            raise StartError.from_os_error(command[0], error) from None
        self._waiter = threading.Thread(target=self._wake_at_exit, args=[inbox], daemon=True)
        self._waiter.start()

    @property
    def status(self) -> int | None:
        """The command's exit status as a shell reports it, or None while it runs."""
        code = self._root.returncode
        return code if code is None or code >= 0 else 128 - code

    def forward(self, number: int) -> None:
        """Send a stop signal to the whole process group, and any other to the command alone."""
        with suppress(ProcessLookupError, PermissionError):
            if number in STOP_SIGNALS:
                self._terminated |= number == signal.SIGTERM
                os.killpg(self._root.pid, number)
            elif self.status is None:
                os.kill(self._root.pid, number)

    def stop(self, grace: float, *, spare_daemons: bool = False) -> None:
        """End what is left: SIGTERM, and SIGKILL after ``grace`` seconds.

        A daemon is a process that left the command's session.
        """
        members = self._members(set(), spare_daemons)
        for pid in members:
            with suppress(ProcessLookupError, PermissionError):
                if not (self._terminated and os.getpgid(pid) == self._root.pid):
                    os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
        kill_at = time.monotonic() + grace
        pause = 0.002
        while members and time.monotonic() < kill_at:
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
            members = self._members(members, spare_daemons)
        if members:
            warn(f"killing {len(members)} process(es) still running {grace:g} s after SIGTERM")
        while members and time.monotonic() < kill_at + _KILL_SECONDS:
            for pid in members:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
            members = self._members(members, spare_daemons)
        if members:
            warn(f"processes {sorted(members)} survived SIGKILL for {_KILL_SECONDS} s")
        self._waiter.join(1)

    def _members(self, known: set[int], spare_daemons: bool) -> set[int]:
        living = {pid: ids for pid in procfs.all_pids() if (ids := procfs.parent_and_session(pid))}
        found = {pid for pid, (_, session) in living.items() if session == self._root.pid}
        if spare_daemons:
            return found
        found |= {pid for pid in living if pid in known or self._tag in procfs.read(pid, "environ")}
        while children := {pid for pid, (parent, _) in living.items() if parent in found} - found:
            found |= children
        return found

    def _wake_at_exit(self, inbox: SignalInbox) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._root.wait()
        inbox.wake()


def run_to_end(
    command: Sequence[str],
    env: Mapping[str, str],
    inbox: SignalInbox,
    *,
    timeout: float | None,
    grace: float,
) -> int:
    """Run the command on the caller's streams. Return its status, or 124 after a time-out."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    tree = ProcessTree(command, env, inbox)
    try:
        while tree.status is None and (left := deadline - time.monotonic()) > 0:
            for number in inbox.wait(left):
                tree.forward(number)
        if tree.status is not None:
            return tree.status
        warn(f"stopping {command[0]}, which did not finish within {timeout:g} s")
        return DeadlineError.exit_status
    finally:
        # Starting a daemon, such as a FUSE mount, can be the very purpose of a command.
        tree.stop(grace, spare_daemons=tree.status == 0 and inbox.stop_signal is None)
