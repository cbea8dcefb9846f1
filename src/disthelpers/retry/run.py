"""Runs a command again when it fails."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing

from ..errors import InputError
from ..system import arguments, timing
from ..system.signals import catch_signals
from .input import inputs_of
from .policy import RetryPolicy
from .tries import Tries


def run_with_retry(
    command: Sequence[str | os.PathLike[str]],
    tries: int = RetryPolicy.tries,
    wait: float = RetryPolicy.wait,
    *,
    backoff: float = RetryPolicy.backoff,
    max_wait: float | None = None,
    jitter: float = RetryPolicy.jitter,
    retry_on: Collection[int] | None = None,
    timeout: float | None = None,
    grace: float = timing.GRACE,
    cwd: str | os.PathLike[str] | None = None,
    cancel: threading.Event | None = None,
) -> int:
    """Run a command until it succeeds or the tries are used up, and return its last exit status.

    ``DISTHELPERS_ATTEMPT`` counts the tries from 1, and each reads the same input. Signals reach
    the command first. SIGTERM and Ctrl-C end the retries with a status other than 0, and then have
    their usual effect on the caller.

    Args:
        command: The program and its arguments.
        tries: How often to run it at most.
        wait: Seconds before the second try.
        backoff: Each later pause is this many times longer.
        max_wait: No pause grows beyond this many seconds.
        jitter: Each pause gets up to this many random seconds more.
        retry_on: Retry only these exit statuses.
        timeout: End a try after this many seconds, with status 124.
        grace: Seconds from SIGTERM to SIGKILL when a try is ended.
        cwd: The directory to run it in.
        cancel: Setting this event, from any thread, ends the try as a time-out does, and the call.

    Raises:
        StartError: The command cannot be started.
        InputError: An argument is wrong.
    """
    words = arguments.check_command(command)
    policy = RetryPolicy(tries, wait, backoff, max_wait, jitter, retry_on)
    arguments.check_limit("timeout", timeout, positive=True)
    arguments.check_seconds("grace", grace)
    directory = None if cwd is None else arguments.working_directory(cwd)
    if directory and not os.path.isdir(directory):
        raise InputError(f"`cwd` must be a directory, and {directory} is none")

    with ExitStack() as stack:
        # Before we open anything, which could get the number of a descriptor that is closed.
        inputs = [stack.enter_context(closing(one)) for one in inputs_of(words) if tries > 1]
        inbox = stack.enter_context(catch_signals(cancel))
        each = Tries(words, inputs, inbox, directory, timeout or math.inf, grace)
        what_failed = f"{words[0]} failed on {os.uname().nodename}"
        return policy.run(each.run, inbox, lambda: what_failed, lambda: each.is_final)
