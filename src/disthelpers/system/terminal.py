"""Our controlling terminal."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

from . import procfs


def has_terminal() -> bool:
    """Say whether this process has a controlling terminal."""
    return procfs.stat_fields(os.getpid())[4:5] not in ([], ["0"])


class DeferredCtrlZ:
    """Holds Ctrl-Z back from `begin` to `end`, so that its owner can prepare and then `stop`."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.is_pending = False
        self._wake, self._is_active = wake, False

    def begin(self) -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTSTP) is signal.SIG_DFL and has_terminal():
            self._is_active = True
            signal.signal(signal.SIGTSTP, self._receive)

    def stop(self) -> None:
        """Stop this process until it is continued."""
        self.end()
        self.begin()

    def end(self) -> None:
        if self._is_active:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        was_pending, self.is_pending, self._is_active = self.is_pending, False, False
        if was_pending:
            signal.raise_signal(signal.SIGTSTP)

    def _receive(self, *_: object) -> None:
        self.is_pending = True
        self._wake()
