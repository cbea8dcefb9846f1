"""Searches a child's output for clues, at little cost to the rest."""

from __future__ import annotations

import time

from ...system.log import STDERR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..diagnosis.clues import ClueFinder
    from ..diagnosis.evidence import Clue

# Every line that fits a failure signature has one of these, in upper or lower case.
_KEYWORDS = """abort, bad_alloc, bdbquit, broken pipe, connection, crashed, denied, died,
    direct launched, duplicate gpu, error, exception, exhausted, fail, fatal, fault, gpu is lost,
    memory, no module, no such, not found, oom when, socket closed, terminat, timed out, timeout,
    warn, what(), xid"""
KEYWORDS = tuple(word.strip() for word in _KEYWORDS.split(","))
# And these begin what tells more about such a line.
_CONTEXT = ("traceback (", 'file "', "current thread", "local_rank")
_NEEDLES = [word.encode() for word in (*KEYWORDS, *_CONTEXT)]
# A flood must not be slowed down. Errors mostly go to stderr, so of stdout we search only so many
# bytes in a second. Lines with a keyword cost far more, and get this share of the time.
_STDOUT_BYTES = 2**17
_TIME_SHARE, _BURST_SECONDS = 0.05, 2


class _Allowance:
    """An amount that grows back at a steady rate, up to its initial size."""

    def __init__(self, size: float, rate: float) -> None:
        self._size, self._rate = size, rate
        self._left, self._counted_at = size, time.monotonic()

    def is_spent(self) -> bool:
        previous, self._counted_at = self._counted_at, time.monotonic()
        self._left = min(self._size, self._left + self._rate * (self._counted_at - previous))
        return self._left <= 0

    def spend(self, amount: float) -> None:
        self._left -= amount


class OutputScanner:
    def __init__(self) -> None:
        self.finder: ClueFinder | None = None  # Most output never needs one.
        self._stdout_bytes = _Allowance(_STDOUT_BYTES, _STDOUT_BYTES)
        self._seconds = _Allowance(_BURST_SECONDS, _TIME_SHARE)
        self._skipped: dict[int, bytes] = {}  # Each stream's last piece, if it was not searched.

    def feed(self, stream: int, lines: bytes, now: float) -> list[Clue]:
        """Return the clues in these whole lines."""
        if self._seconds.is_spent() or (stream != STDERR and self._stdout_bytes.is_spent()):
            self._skipped[stream] = lines
            return []
        self._skipped.pop(stream, None)
        if stream != STDERR:
            self._stdout_bytes.spend(len(lines))
        return self._search(lines, now)

    def finish(self, unfinished: bytes, now: float) -> None:
        """Search the end of a flood and the unfinished lines, which may tell why it has ended."""
        self._search(b"".join([*self._skipped.values(), unfinished]), now)

    def _search(self, lines: bytes, now: float) -> list[Clue]:
        lower = lines.lower()
        if not (self.finder and self.finder.expects_more) and not any(n in lower for n in _NEEDLES):
            return []

        from ..diagnosis.clues import ClueFinder  # Slow to import.

        self.finder = self.finder or ClueFinder(KEYWORDS)
        began = time.thread_time()
        clues = self.finder.feed(lines.decode(errors="replace"), now)
        self._seconds.spend(time.thread_time() - began)
        return clues
