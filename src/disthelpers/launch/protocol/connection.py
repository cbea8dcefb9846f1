"""One end of the connection between the coordinator and an agent. It never blocks."""

from __future__ import annotations

import os
import threading
from collections import deque

from .frames import decode
from .messages import Message


def new_scratch(size: int) -> memoryview:
    """Return room to read into. Allocating it for each small message would fragment the heap."""
    return memoryview(bytearray(size))


class Connection:
    """Messages over a socket or a pair of pipes. Any thread may send."""

    def __init__(
        self, reader: int, writer: int, scratch: memoryview, greeting: bytes = b""
    ) -> None:
        """Connections that are read in the same thread may share their ``scratch``.

        All that comes before the ``greeting`` is dropped.
        """
        self._greeting = greeting
        self.reader, self.writer = reader, writer
        self.has_ended = False  # The other side has hung up, and all that it said has been read.
        self.was_reset = False  # Then it is not known whether the other side has hung up.
        self._scratch = scratch
        self._received = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._sending = threading.Lock()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)

    @property
    def has_unsent(self) -> bool:
        """Whether `flush` should be called once `writer` has room."""
        return bool(self._unsent)

    def flush(self, more: bytes = b"") -> None:
        """Add encoded messages to those that wait, and write as much as there is room for."""
        with self._sending:
            if more:
                self._unsent.append(memoryview(more))
            try:
                while self._unsent:
                    written = self._write(self._unsent[0])
                    if rest := self._unsent.popleft()[written:]:
                        self._unsent.appendleft(rest)
            except BlockingIOError:
                pass
            except OSError as error:  # The kernel tells only once, so `receive` will not hear why.
                self.was_reset |= not isinstance(error, BrokenPipeError)
                self._unsent.clear()

    def receive(self) -> list[Message]:
        """Return the messages that have arrived. Call it when `reader` is ready."""
        try:
            size = os.readv(self.reader, [self._scratch])
        except BlockingIOError:
            return []
        except OSError as error:
            size = 0
            self.was_reset |= not isinstance(error, BrokenPipeError)
        if not size:
            with self._sending:  # Another thread may be about to note a reset.
                self.has_ended = True
        self._received += self._scratch[:size]
        if self._greeting:
            _, found, rest = self._received.partition(self._greeting)
            if not found:
                del self._received[: -len(self._greeting)]
                return []
            self._received, self._greeting = rest, b""
        return decode(self._received)

    def _write(self, data: memoryview) -> int:
        return os.write(self.writer, data)
