"""When to try again, and after how long."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection

from ..errors import InputError, quoted
from ..system import arguments
from ..system.dependencies import require
from ..system.log import report
from ..system.record import Record
from ..system.signals import STOP_SIGNALS, SignalInbox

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
        if self.tries > 1:
            require("tenacity")  # Now, and not when hours of work have failed.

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
