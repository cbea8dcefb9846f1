"""Writes in the background, so that a slow reader or disk never delays a signal or a heartbeat."""

from __future__ import annotations

import errno
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from .signals import start_thread

_FULL = 2**20
_MOST_DROPPED = 2**24
_PIECE = 2**16  # A blocking write shows no progress until it is complete.


class BackgroundWriter:
    """Writes to any descriptors, in order. Its user stops reading its sources while it is full.

    ``wake`` is called when it has room again, and when a write fails. A non-blocking descriptor
    fails when it takes nothing for ``patience`` seconds. All later data for a failed descriptor is
    dropped. On a full disk, the first 16 MiB that do not fit are only noted in `overflows`.
    """

    def __init__(self, wake: Callable[[], None], patience: float | None = None) -> None:
        self.errors: dict[int, OSError] = {}
        self.overflows: dict[int, OSError] = {}
        self._wake = wake
        self._patience = patience
        self._queue: deque[tuple[Callable[[], object], int]] = deque()  # Each with its size.
        self._size = self._dropped = 0
        self._last_progress = 0.0
        self._is_closed = self._is_awaited = False
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    @property
    def is_full(self) -> bool:
        return self._size >= _FULL and not self._is_closed

    @property
    def seconds_blocked(self) -> float:
        """How long it has had something to write, and has not got any of it out."""
        return time.monotonic() - self._last_progress if self._queue else 0

    def write(self, descriptor: int, data: bytes) -> None:
        self.call(partial(self._write, descriptor, data), len(data))

    def call(self, function: Callable[[], object], size: int = 0) -> bool:
        """Call a function that may block after all earlier writes. Say whether that will happen."""
        with self._changed:
            if self._is_closed:
                return False
            if not self._queue:
                self._last_progress = time.monotonic()
            self._queue.append((function, size))
            self._size += size
            self._changed.notify_all()
            self._thread = self._thread or start_thread(self._work)
        return True

    def drain(self, seconds: float) -> bool:
        """Wait at most that long, and say whether everything is written."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue or self._is_closed, seconds)

    def wake_when_empty(self) -> None:
        """Have ``wake`` called once everything is written."""
        with self._changed:
            self._is_awaited = bool(self._queue) and not self._is_closed
            if not self._is_awaited:
                self._wake()

    def close(self) -> None:
        """Give up whatever is not written yet, and all that follows."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                return False
            function, size = self._queue[0]
        try:
            function()
        except Exception as error:
            # A faulty log handler of the user's must not cost the later output.
            sys.excepthook(type(error), error, error.__traceback__)
        with self._changed:
            was_full = self.is_full
            self._queue.popleft()
            self._size -= size
            self._last_progress = time.monotonic()
            self._changed.notify_all()
            if (was_full and not self.is_full) or (self._is_awaited and not self._queue):
                self._is_awaited &= bool(self._queue)
                self._wake()
        return True

    def _write(self, descriptor: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest and descriptor not in self.errors and not self._is_closed:
            try:
                rest = rest[self._write_some(descriptor, rest[:_PIECE]) :]
                self._last_progress = time.monotonic()
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                self._dropped += len(rest)
                is_bearable = is_full and self._dropped <= _MOST_DROPPED
                (self.overflows if is_bearable else self.errors)[descriptor] = error
                self._wake()
                return

    def _write_some(self, descriptor: int, data: memoryview) -> int:
        try:
            return os.write(descriptor, data)
        except BlockingIOError:
            poller = select.poll()
            poller.register(descriptor, select.POLLOUT)
            if poller.poll(self._patience and 1000 * self._patience):
                return 0
            raise OSError(errno.ETIMEDOUT, "nobody reads it") from None
