"""Keeps a command in our process group, so that it can use our terminal as it would without us.

It then gets Ctrl-C and every other signal for the group by itself, and must not get ours as well.
"""

from __future__ import annotations

import os
import signal

from ..system import procfs


class GroupSignals:
    """Tells whether a signal was sent to our whole process group.

    Python does not say who sent one. So an idle process in the group blocks all signals, and those
    that it gets stay pending.
    """

    def __init__(self) -> None:
        self._start()

    def has_got(self, number: int) -> bool:
        """Say whether the group has got the signal since the last time that this was so."""
        if is_pending := procfs.is_signal_pending(self._pid, number):
            self.close()
            self._start()
        return is_pending

    def close(self) -> None:
        os.close(self._lifeline)
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)

    def _start(self) -> None:
        reader, self._lifeline = os.pipe()  # Thus it also ends if we are killed.
        as_input = [(os.POSIX_SPAWN_DUP2, reader, 0)]
        self._pid = os.posix_spawn(
            "/bin/cat", ["cat"], {}, file_actions=as_input, setsigmask=signal.valid_signals()
        )
        os.close(reader)
