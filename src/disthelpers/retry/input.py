"""Gives every try the same input, and takes no more of it than the command reads.

What the command leaves stays for the script's next line, as in a ``while read`` loop.
"""

from __future__ import annotations

import fcntl
import os
import re
import select
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ..errors import DistHelpersError
from ..system.files import nameless_file
from ..system.signals import start_thread
from ..system.streams import discard, peek, shrink_pipe, unread

STDIN = 0
MOST_KEPT = 2**30  # A copy of a longer stream could fill the disk that the command needs.
_PIECE = 2**16


def inputs_of(command: Sequence[str]) -> list[FileInput | StreamInput]:
    """Return the inputs that a try could use up: standard input, and arguments like ``<(...)``."""
    named = re.findall(r"/(?:dev|proc/self)/fd/([0-9]{1,6})\b", " ".join(command))
    inputs: list[FileInput | StreamInput] = []
    for descriptor in {STDIN, *map(int, named)}:
        try:
            kind = stat.S_IFMT(os.fstat(descriptor).st_mode)
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        except OSError:  # It is closed.
            continue
        if not os.get_inheritable(descriptor) or access == os.O_WRONLY:
            continue
        if descriptor == STDIN and kind == stat.S_IFREG:
            inputs.append(FileInput(descriptor, access))
        elif kind == stat.S_IFIFO or (descriptor == STDIN and kind == stat.S_IFSOCK):
            inputs.append(StreamInput(descriptor))
    return inputs


class FileInput:
    """A file, which each try reads from where the first one began."""

    why_not_repeatable = ""

    def __init__(self, descriptor: int, access: int) -> None:
        self.descriptor, self._access = descriptor, access
        self._start = os.lseek(descriptor, 0, os.SEEK_CUR)
        self._is_used = False

    @contextmanager
    def for_one_try(self) -> Iterator[int]:
        """Yield the descriptor that the try is to read."""
        if not self._is_used:
            self._is_used = True
            yield self.descriptor
            return
        # A loop that has started us with `&` may still be reading, so its offset must not go back.
        try:
            own = os.open(f"/proc/self/fd/{self.descriptor}", self._access)
        except PermissionError:  # Another user has opened it for us.
            own = os.dup(self.descriptor)
        try:
            os.lseek(own, self._start, os.SEEK_SET)
            yield own
            if (offset := os.lseek(own, 0, os.SEEK_CUR)) != self._start:
                os.lseek(self.descriptor, offset, os.SEEK_SET)
        finally:
            os.close(own)

    def close(self) -> None:
        """Do nothing, as the file is the caller's."""


class StreamInput:
    """A pipe or a socket. Each try gets a copy of what the earlier ones read, and then the rest."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.why_not_repeatable = ""
        self._copy: int | None = None
        self._taken = 0  # Bytes that are gone from the stream.
        self._error: OSError | None = None

    @contextmanager
    def for_one_try(self) -> Iterator[int]:
        """Yield the descriptor that the try is to read."""
        reader, writer = os.pipe()
        shrink_pipe(writer)
        os.set_blocking(writer, False)
        stop, ask_to_stop = os.pipe()
        feeder = start_thread(lambda: self._feed(writer, stop))
        try:
            yield reader
        finally:
            os.write(ask_to_stop, b"\0")
            feeder.join()
            for descriptor in (reader, stop, ask_to_stop):
                os.close(descriptor)
        if self._error and self._taken:  # The command has mistaken that for the end of its input.
            raise DistHelpersError(f"cannot pass on the command's input: {self._error.strerror}")

    def close(self) -> None:
        if self._copy is not None:
            os.close(self._copy)

    def _feed(self, writer: int, stop: int) -> None:
        try:
            offset = 0
            while self._copy is not None and (piece := os.pread(self._copy, _PIECE, offset)):
                offset += len(piece)
                if _hand_over(piece, writer, stop) < len(piece):
                    return
            while _wait_for(self.descriptor, select.POLLIN, stop):
                with suppress(BlockingIOError):  # Another reader was quicker.
                    if not (piece := peek(self.descriptor, _PIECE)):
                        return
                    self._take(piece[: _hand_over(piece, writer, stop)])
        except OSError as error:
            self._error = error
        finally:
            os.close(writer)

    def _take(self, piece: bytes) -> None:
        """Remove from the stream what the command has read, and keep it for the next try."""
        if not piece:
            return
        discard(self.descriptor, len(piece))
        self._taken += len(piece)
        if self._taken > MOST_KEPT:
            self.why_not_repeatable = "it has read more than 1 GiB from a pipe; give it a file"
        if self.why_not_repeatable:
            return
        try:
            if self._copy is None:
                self._copy = nameless_file()
            with open(self._copy, "ab", closefd=False) as copy:
                copy.write(piece)
        except OSError as error:
            self.why_not_repeatable = f"no copy of its input could be kept: {error.strerror}"


def _hand_over(piece: bytes, writer: int, stop: int) -> int:
    """Write to the command until it has read all, or until the stop. Return what it has read."""
    written = 0
    while _wait_for(writer, select.POLLOUT, stop) and written < len(piece):
        written += os.write(writer, memoryview(piece)[written:])
    return written - unread(writer)


def _wait_for(descriptor: int, event: int, stop: int) -> bool:
    """Wait for the event, and say whether it came before the stop."""
    poller = select.poll()
    poller.register(descriptor, event)
    poller.register(stop, select.POLLIN)
    return stop not in dict(poller.poll())
