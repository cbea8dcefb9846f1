"""Our standard input: who gets it, and how it travels to them.

We take no more of it than some rank has read. The rest stays for the script, as in a loop of
``while read``.
"""

from __future__ import annotations

import os
import select
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager

from ...errors import DistHelpersError, InputError, quoted
from ...system import streams
from ...system.files import nameless_file
from ..protocol.messages import Input, InputOptions, InputRead, InputTaken, Message

STDIN = 0
_PIECE = 2**18


def parse_stdin(stdin: object) -> InputOptions | None:
    """Check the user's choice: a rank, ``"all"``, or None for all unless it is a terminal."""
    if stdin is None:
        is_data = _kind() in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK)
        return InputOptions(None, is_terminal=False, is_default=True) if is_data else None
    text = str(stdin)
    if text != "all" and not (text.isdecimal() and len(text) < 10):
        raise InputError(f"`stdin` must be a rank or 'all', not {quoted(stdin)}")
    return InputOptions(None if text == "all" else int(text), os.isatty(STDIN))


class InputSource:
    """Standard input, from which each try reads the same bytes."""

    def __init__(self, *, is_read_again: bool) -> None:
        self._kind, self._is_read_again = _kind(), is_read_again
        self._start = os.lseek(STDIN, 0, os.SEEK_CUR) if self._kind == stat.S_IFREG else 0
        self._taken = 0  # How much the ranks have read.
        self._untaken = b""  # What we have seen of a stream beyond that.
        self._copy: int | None = None

    def peek(self, offset: int) -> bytes | None:
        """Return what follows the offset: nothing at the end, and None if it has not come yet."""
        with _input_errors():
            if self._kind is None:
                return b""
            if self._kind == stat.S_IFREG:
                return os.pread(STDIN, _PIECE, self._start + offset)
            if self._copy is not None and offset < self._taken:
                return os.pread(self._copy, _PIECE, offset)
            poller = select.poll()
            poller.register(STDIN, select.POLLIN)
            if not poller.poll(0):
                return None
            if self._kind == stat.S_IFCHR:  # A terminal, which one cannot look at.
                return os.read(STDIN, _PIECE)
            try:
                self._untaken = streams.peek(STDIN, _PIECE)
            except BlockingIOError:  # Another reader was quicker.
                return None
            return self._untaken

    def take(self, offset: int) -> None:
        """Take the input up to the offset away from the script."""
        if offset <= self._taken or self._kind == stat.S_IFCHR:
            return
        size, self._taken = offset - self._taken, offset
        with _input_errors():
            if self._kind == stat.S_IFREG:
                os.lseek(STDIN, self._start + offset, os.SEEK_SET)
                return
            streams.discard(STDIN, size)
            piece, self._untaken = self._untaken[:size], self._untaken[size:]
            if self._is_read_again:  # A retry on no input could succeed falsely.
                self._copy = nameless_file() if self._copy is None else self._copy
                with open(self._copy, "ab", closefd=False) as copy:
                    copy.write(piece)

    def close(self) -> None:
        if self._copy is not None:
            os.close(self._copy)


@contextmanager
def standard_input(options: InputOptions | None, tries: int) -> Iterator[InputSource | None]:
    """Yield the input if somebody is to get it."""
    with ExitStack() as stack:
        source = InputSource(is_read_again=tries > 1) if options else None
        if source:
            stack.callback(source.close)
        yield source


class InputFeed:
    """Sends the input to some agents: each piece when one has read the last, and all have room."""

    def __init__(self, source: InputSource, hosts: Iterable[str]) -> None:
        self._busy: set[str] = set()
        self._source, self._hosts = source, set(hosts)
        self._sent = self._read = 0

    def on_answer(self, host: str, message: InputTaken | InputRead) -> None:
        if isinstance(message, InputRead):
            self._read = max(self._read, message.offset)
            self._source.take(message.offset)
            return
        self._busy.discard(host)
        if not message.wants_more:
            self._hosts.discard(host)

    def pump(self, running: Set[str], send: Callable[[Set[str], Message], None]) -> list[int]:
        """Send the next piece if it is due. Return a descriptor to wait for, if it has not come."""
        is_due = self._read >= self._sent and self._busy.isdisjoint(running)
        if not is_due or self._hosts.isdisjoint(running):
            return []
        data = self._source.peek(self._sent)
        if data is None:
            return [STDIN]
        self._sent += len(data)
        self._busy = self._hosts & running
        send(self._busy, Input(data))
        if not data:
            self._hosts.clear()
        return []


def _kind() -> int | None:
    """Return the input's file type. If we were started without one, its number is in other use."""
    if sys.__stdin__ is None or sys.__stdin__.closed:
        return None
    try:
        return stat.S_IFMT(os.fstat(STDIN).st_mode)
    except OSError:
        return None


@contextmanager
def _input_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DistHelpersError(f"cannot pass on standard input: {error.strerror}") from None
