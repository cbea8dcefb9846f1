"""The files of ``--log-dir``. Trouble with them is a warning, and never holds ranks for long."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable

from ...errors import DistHelpersError
from ...system.clock import countdown
from ...system.log import warn
from ...system.writer import BackgroundWriter

_PIPE_SECONDS = 5  # A named pipe that takes nothing for this long is given up.
_BLOCKED_SECONDS = 10  # While the file system takes nothing for longer, what does not fit is lost.
_FINAL_SECONDS = 20


class LogFiles:
    def __init__(self, host: str, wake: Callable[[], None]) -> None:
        self._host = host
        self._writer = BackgroundWriter(wake, _PIPE_SECONDS)
        self._has_warned = False

    @property
    def is_behind(self) -> bool:
        """Whether the ranks should wait until more of their output is written."""
        return self._writer.is_full and self._writer.seconds_blocked < _BLOCKED_SECONDS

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
        if self._writer.is_full and not self.is_behind:
            self._warn("the file system does not answer")
        else:
            self._writer.write(descriptor, data)

    def check(self) -> None:
        """Warn if a write has failed."""
        for error in (self._writer.errors | self._writer.overflows).values():
            self._warn(str(error.strerror))

    def finish(self) -> None:
        """Wait for the rest to be written, while there is hope."""
        seconds_left = countdown(_FINAL_SECONDS)
        while not self._writer.drain(1):
            if seconds_left() <= 0 or self._writer.seconds_blocked >= _BLOCKED_SECONDS:
                self._warn("the file system does not answer")
                return
        self.check()

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self._host}: cannot write to the log directory: {problem}")
