"""Tells a step that ``scancel`` has ended from one that has crashed.

Both have status 137, and without accounting Slurm forgets a step as it ends. Only srun's messages
differ, so they pass through here.
"""

from __future__ import annotations

import os
import re
import select
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..system.log import STDERR
from ..system.signals import start_thread

_ENDED_BY_SLURM = re.compile(rb"srun: Job step aborted|\*\*\* STEP \S+ ON \S+ CANCELLED AT ")
_OWN_FAILURE = re.compile(rb"srun: error: ")
_OTHER_CAUSE = re.compile(rb"CANCELLED AT \S+ DUE TO (TIME LIMIT|NODE FAILURE|TASK FAILURE)")
_LONGEST_MESSAGE = 512


class SrunMessages:
    """The standard error of one srun."""

    def __init__(self) -> None:
        self._is_ended_by_slurm = self._has_failed = self._has_other_cause = False

    @property
    def show_a_cancel(self) -> bool:
        """Say whether Slurm ended the step, for no stated cause and before anything had failed."""
        return self._is_ended_by_slurm and not self._has_other_cause

    def on_line(self, line: bytes) -> None:
        self._has_other_cause |= bool(_OTHER_CAUSE.search(line))
        if _ENDED_BY_SLURM.search(line):
            self._is_ended_by_slurm |= not self._has_failed
        elif _OWN_FAILURE.search(line):
            self._has_failed = True

    @contextmanager
    def passed_on(self) -> Iterator[int]:
        """Yield the descriptor that srun is to write to. Its text goes on to our standard error."""
        reader, writer = os.pipe()
        stop, ask_to_stop = os.pipe()
        copier = start_thread(lambda: self._copy(reader, stop))
        try:
            yield writer
        finally:
            os.write(ask_to_stop, b"\0")
            copier.join()
            for descriptor in (reader, writer, stop, ask_to_stop):
                os.close(descriptor)

    def _copy(self, reader: int, stop: int) -> None:
        poller, unfinished = select.poll(), b""
        poller.register(reader, select.POLLIN)
        poller.register(stop, select.POLLIN)
        while reader in dict(poller.poll()):
            text = os.read(reader, 2**16)
            # A log that cannot be written must not block srun.
            with suppress(OSError), open(STDERR, "wb", closefd=False) as log:
                log.write(text)
            *lines, unfinished = (unfinished[-_LONGEST_MESSAGE:] + text).split(b"\n")
            for line in lines:
                self.on_line(line)
