"""The files of ``--log-dir``. Ranks wait for a file system that is slow, as for any reader."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable

from ...errors import DistHelpersError
from ...system import timing
from ...system.log import warn
from ...system.writer import BackgroundWriter


class LogFiles:
    def __init__(self, host: str, wake: Callable[[], None]) -> None:
        self._host = host
        self._writer = BackgroundWriter(wake, timing.ANSWER)  # A named pipe is given up then.
        self._has_warned = False

    @property
    def is_behind(self) -> bool:
        """Whether the ranks should wait until more of their output is written."""
        return self._writer.is_full

    def open(self, path: str) -> int | None:
        """Open a log for appending, since the coordinator may have made it."""
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        except OSError as error:
            if error.errno != errno.ENXIO:
                where = os.path.dirname(path)
                raise DistHelpersError(f"cannot write to {where}: {error.strerror}") from None
        self._warn(f"nobody reads {path}")
        return None

    def write(self, descriptor: int, data: bytes) -> None:
        self._writer.write(descriptor, data)

    def check(self) -> None:
        """Warn if a write has failed."""
        for error in (self._writer.errors | self._writer.overflows).values():
            self._warn(str(error.strerror))

    def finish(self, wait: Callable[[], bool]) -> None:
        """Call ``wait`` until the rest is written, or until it says that there is no time left."""
        self._writer.wake_when_empty()
        while not self._writer.drain(0):
            if not wait():
                self._warn("the file system does not answer")
                return
        self.check()

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self._host}: cannot write to the log directory: {problem}")
