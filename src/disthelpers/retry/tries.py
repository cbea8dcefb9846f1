"""Runs each try of a command on the caller's streams."""

from __future__ import annotations

import errno
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial

from ..errors import DeadlineError
from ..system import settings
from ..system.clock import countdown
from ..system.log import STDERR, report, warn
from ..system.processes import ProcessTree, ask_to_stop, signal_trees, stop_trees
from ..system.signals import STOP_SIGNALS, SignalInbox, start_thread
from ..system.terminal import has_terminal
from .input import STDIN, FileInput, StreamInput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .terminal import GroupSignals


class Tries:
    """The tries of one command. The arguments are those of `run_with_retry`."""

    def __init__(
        self,
        command: Sequence[str],
        inputs: Sequence[FileInput | StreamInput],
        inbox: SignalInbox,
        directory: str | None,
        timeout: float,
        grace: float,
    ) -> None:
        self.is_final = False  # Another try would not do what the user wants.
        self._command, self._inputs, self._inbox = command, inputs, inbox
        self._directory, self._timeout, self._grace = directory, timeout, grace

    def run(self, number: int) -> int:
        """Make a try, and return its status."""
        if self._inbox.stop_signal:
            return 128 + self._inbox.stop_signal
        env = {**os.environ, settings.ATTEMPT: str(number)}
        if self._directory:
            env["PWD"] = self._directory
        srun = group = None
        with ExitStack() as stack:
            streams = {
                one.descriptor: stack.enter_context(one.for_one_try()) for one in self._inputs
            }
            if "srun" in map(os.path.basename, self._command):  # Perhaps behind `env`.
                from .srun import SrunMessages  # Slow to import.

                srun = SrunMessages()
                streams[STDERR] = stack.enter_context(srun.passed_on())
            if has_terminal():
                from .terminal import GroupSignals  # Slow to import.

                group = stack.enter_context(closing(GroupSignals()))
            status = self._supervise(env, streams, group)
        if self._inbox.stop_signal:  # A command that exits with 0 when told to stop is not done.
            return status or 128 + self._inbox.stop_signal

        obstacles = [one.why_not_repeatable for one in self._inputs if one.why_not_repeatable]
        if srun and srun.show_a_cancel and status != DeadlineError.exit_status:
            obstacles.append("its step was cancelled")
            status = status or 128 + signal.SIGTERM
        if status and obstacles:
            self.is_final = True
            report(f"{self._command[0]} is not retried, as {obstacles[0]}")
        return status

    def _supervise(
        self, env: Mapping[str, str], streams: Mapping[int, int], group: GroupSignals | None
    ) -> int:
        """Run the command, and return its status, or 124 after a time-out."""
        inbox, seconds_left = self._inbox, countdown(self._timeout)
        process: subprocess.Popen[bytes]

        def spawn(env: Mapping[str, str]) -> int:
            nonlocal process
            start = partial(_start, env, self._directory, streams, is_in_our_group=bool(group))
            try:
                process = start(self._command)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # A shell runs a script without a #! line, and so must we.
                process = start([_shell(), "-c", '"$0" "$@"', *self._command])
            return process.pid

        tree = ProcessTree(self._command, env, spawn)

        def wake_at_exit() -> None:
            tree.returncode = process.wait()
            inbox.wake()

        waiter = start_thread(wake_at_exit)
        has_had_term = False
        try:
            # Whoever sends a real signal does the killing too, but the caller's `cancel` cannot.
            while tree.status is None and seconds_left() > 0 and not inbox.is_from_caller:
                for number in inbox.wait(seconds_left()):
                    has_had_term |= number == signal.SIGTERM
                    _pass_on(number, tree, group)
            if tree.status is None and not inbox.is_from_caller:
                warn(
                    f"stopping {self._command[0]}, which did not finish within {self._timeout:g} s"
                )
                return DeadlineError.exit_status
        finally:
            # What a successful command leaves may be finishing its work, or be its very purpose.
            if tree.status != 0 or inbox.stop_signal:
                stop_trees([tree], countdown(self._grace), has_had_term=has_had_term)
            waiter.join(1)
        return 128 + signal.SIGKILL if tree.status is None else tree.status


def _start(
    env: Mapping[str, str],
    directory: str | None,
    streams: Mapping[int, int],
    command: Sequence[str],
    *,
    is_in_our_group: bool,
) -> subprocess.Popen[bytes]:
    """Start the command, with each of these descriptors replaced by ours."""
    others = {target: ours for target, ours in streams.items() if target not in (STDIN, STDERR)}

    def replace_others() -> None:
        for target, ours in others.items():
            os.dup2(ours, target)

    return subprocess.Popen(
        command,
        env=env,
        cwd=directory,
        stdin=streams.get(STDIN),
        stderr=streams.get(STDERR),
        preexec_fn=replace_others if others else None,
        start_new_session=not is_in_our_group,
        close_fds=False,  # The caller may have passed descriptors down.
    )


def _shell() -> str:
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


def _pass_on(number: int, tree: ProcessTree, group: GroupSignals | None) -> None:
    """Send the command a signal that we have got, unless it has got the same one."""
    if group and group.has_got(number):
        return
    if group and number in STOP_SIGNALS:  # The command has no group of its own to send it to.
        ask_to_stop([tree], number)
    else:
        signal_trees([tree], number)
