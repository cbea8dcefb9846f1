"""Runs a command again when it fails."""

from __future__ import annotations

import math
import os
import signal
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence

from .errors import DeadlineError, InputError, quoted
from .system import arguments, settings
from .system.clock import countdown
from .system.log import report, warn
from .system.processes import DEFAULT_GRACE, ProcessTree, signal_trees, stop_trees
from .system.record import Record
from .system.signals import STOP_SIGNALS, SignalInbox, catch_signals, start_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    import threading

# A scheduler signals one process after the other, so the command may die before our signal comes.
_SIGNAL_LAG = 1.0


class RetryPolicy(Record):
    """When to try again, and after how long. `run_with_retry` describes the fields."""

    tries: int = 3
    wait: float = 4.0
    backoff: float = 1.0
    max_wait: float | None = None
    jitter: float = 0.0
    retry_on: Collection[int] | None = None

    def __post_init__(self) -> None:
        arguments.check_count("tries", self.tries, least=1)
        arguments.check_seconds("wait", self.wait)
        arguments.check_limit("max_wait", self.max_wait)
        arguments.check_seconds("jitter", self.jitter)
        if not arguments.is_number(self.backoff) or not 1 <= self.backoff < math.inf:
            raise InputError(f"`backoff` must be a factor of 1 or more, not {quoted(self.backoff)}")
        statuses = () if self.retry_on is None else self.retry_on
        if not isinstance(statuses, Collection) or not all(s in range(1, 256) for s in statuses):
            raise InputError(f"`retry_on` must list statuses from 1 to 255, not {quoted(statuses)}")

    @property
    def longest_pause(self) -> float:
        growth = math.exp(min(math.log(self.backoff) * (self.tries - 1), 30))
        longest = math.inf if self.max_wait is None else self.max_wait
        return min(self.wait * growth, longest) + self.jitter

    def is_worth_a_retry(self, status: int) -> bool:
        return status != 0 and (self.retry_on is None or status in self.retry_on)

    def run(
        self,
        attempt: Callable[[int], int],
        inbox: SignalInbox,
        what_failed: Callable[[], str],
        is_final: Callable[[], bool] = lambda: False,
    ) -> int:
        """Call ``attempt(1)``, ``attempt(2)``, ... as far as needed, and return the last status.

        ``what_failed`` starts the message after a failure, and ``is_final`` can forbid a retry.
        """

        def should_retry(_: object = None) -> bool:
            return self.is_worth_a_retry(status) and inbox.stop_signal is None and not is_final()

        number, status = 1, attempt(1)
        if self.tries == 1 or not should_retry():
            return status

        import tenacity  # Slow to import, and most commands succeed at once.

        longest = math.inf if self.max_wait is None else self.max_wait
        backoff = tenacity.wait_exponential(self.wait, max=longest, exp_base=self.backoff)

        def pause(seconds: float) -> None:
            # Not tenacity's jitter: ranks that share a random.seed would all wait equally long.
            seconds += self.jitter * int.from_bytes(os.urandom(4), "big") / 2**32
            report(f"{failure()}; retrying in {seconds:.3g} s")
            inbox.sleep(max(seconds, _SIGNAL_LAG) if status - 128 in STOP_SIGNALS else seconds)

        def failure() -> str:
            return f"{what_failed()} with status {status} (try {number} of {self.tries})"

        for step in tenacity.Retrying(
            stop=tenacity.stop_after_attempt(self.tries),
            wait=backoff if self.wait else tenacity.wait_none(),
            retry=should_retry,
            sleep=pause,
            retry_error_callback=lambda _: report(f"{failure()}; giving up"),
        ):
            number = step.retry_state.attempt_number
            if number > 1:  # The first try was made above.
                status = 128 + inbox.stop_signal if inbox.stop_signal else attempt(number)
            step.retry_state.set_result(status)
        return status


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
    grace: float = DEFAULT_GRACE,
    cwd: str | os.PathLike[str] | None = None,
    cancel: threading.Event | None = None,
) -> int:
    """Run a command until it succeeds or the tries are used up, and return its last exit status.

    ``DISTHELPERS_ATTEMPT`` counts the tries from 1. Signals reach the command first. SIGTERM and
    Ctrl-C end the retries, and then have their usual effect on the caller.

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
        cancel: Setting this event, from any thread, acts as a SIGTERM for this call alone.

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

    def attempt(number: int) -> int:
        if inbox.stop_signal:
            return 128 + inbox.stop_signal
        env = {**os.environ, settings.ATTEMPT: str(number)}
        if directory:
            env["PWD"] = directory
        return _run_once(words, env, directory, inbox, timeout or math.inf, grace)

    with catch_signals(cancel) as inbox:
        return policy.run(attempt, inbox, lambda: f"{words[0]} failed on {os.uname().nodename}")


def _run_once(
    command: Sequence[str],
    env: Mapping[str, str],
    directory: str | None,
    inbox: SignalInbox,
    timeout: float,
    grace: float,
) -> int:
    """Run the command on the caller's streams. Return its status, or 124 after a time-out."""
    seconds_left = countdown(timeout)
    process: subprocess.Popen[bytes]

    def spawn(env: Mapping[str, str]) -> int:
        nonlocal process
        # The caller may have passed descriptors down, as with `<(...)`.
        process = subprocess.Popen(
            command, env=env, cwd=directory, start_new_session=True, close_fds=False
        )
        return process.pid

    tree = ProcessTree(command, env, spawn)

    def wake_at_exit() -> None:
        tree.returncode = process.wait()
        inbox.wake()

    waiter = start_thread(wake_at_exit)
    try:
        while tree.status is None and seconds_left() > 0:
            for number in inbox.wait(seconds_left()):
                signal_trees([tree], number)
        if tree.status is not None:
            return tree.status
        warn(f"stopping {command[0]}, which did not finish within {timeout:g} s")
        return DeadlineError.exit_status
    finally:
        stop_trees(
            [tree],
            countdown(grace),
            has_had_term=signal.SIGTERM in inbox.received,
            # Starting a daemon, such as a FUSE mount, can be the very purpose of a command.
            spare_daemons=tree.status == 0 and inbox.stop_signal is None,
        )
        waiter.join(1)
