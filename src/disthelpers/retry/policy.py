"""When to try again, and after how long."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterator

from ..errors import InputError, quoted
from ..system import arguments, timing
from ..system.dependencies import require
from ..system.log import report
from ..system.record import Record
from ..system.signals import STOP_SIGNALS, SignalInbox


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
        if self.tries > 1:
            require("tenacity")  # Now, and not when hours of work have failed.

    def is_worth_a_retry(self, status: int) -> bool:
        return status != 0 and (self.retry_on is None or status in self.retry_on)

    def pauses(self) -> Iterator[float]:
        """Yield the pause before each retry."""
        import tenacity  # Slow to import, and most commands succeed at once.

        longest = math.inf if self.max_wait is None else self.max_wait
        backoff = tenacity.wait_exponential(self.wait, max=longest, exp_base=self.backoff)
        state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        for number in range(1, self.tries):
            state.attempt_number = number
            # Not tenacity's jitter: ranks that share a random.seed would all wait equally long.
            jitter = self.jitter * int.from_bytes(os.urandom(4), "big") / 2**32
            yield (backoff(state) if self.wait else 0) + jitter

    def describe(self, what_failed: str, status: int, number: int, pause: float | None) -> str:
        """Return the message after a failed try. Without a ``pause``, no other follows."""
        then = "giving up" if pause is None else f"retrying in {pause:.3g} s"
        return f"{what_failed} with status {status} (try {number} of {self.tries}); {then}"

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
        number, status, pauses = 1, attempt(1), self.pauses()
        while self.tries > 1 and self.is_worth_a_retry(status):
            if inbox.stop_signal or is_final():
                break
            pause = next(pauses, None)
            report(self.describe(what_failed(), status, number, pause))
            if pause is None:
                break
            # A scheduler signals one process after the other, so ours may be yet to come.
            inbox.sleep(max(pause, timing.AGAIN) if status - 128 in STOP_SIGNALS else pause)
            number += 1
            status = 128 + inbox.stop_signal if inbox.stop_signal else attempt(number)
        return status
