"""Looks at what waits in a pipe or a socket, without taking it."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import termios

_F_SETPIPE_SZ = 1031  # Python 3.9 has no name for it.
_SPLICE_F_NONBLOCK = 2
_MSG_PEEK, _MSG_DONTWAIT = 0x02, 0x40


def peek(descriptor: int, size: int) -> bytes:
    """Return what a read would: nothing at the end, or BlockingIOError if it would wait."""
    import ctypes  # Slow to import.

    libc = ctypes.CDLL(None, use_errno=True)

    def checked(count: int) -> int:
        if count < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return count

    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        buffer = ctypes.create_string_buffer(size)
        count = checked(libc.recv(descriptor, buffer, size, _MSG_PEEK | _MSG_DONTWAIT))
        return buffer.raw[:count]
    reader, writer = os.pipe()
    try:
        return os.read(reader, checked(libc.tee(descriptor, writer, size, _SPLICE_F_NONBLOCK)))
    finally:
        os.close(reader)
        os.close(writer)


def unread(descriptor: int) -> int:
    """Return how many bytes wait in a pipe or a socket."""
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


def discard(descriptor: int, size: int) -> None:
    """Remove what `peek` has shown. Another reader may have been quicker, so this never waits."""
    os.read(descriptor, min(size, unread(descriptor)))


def shrink_pipe(descriptor: int) -> None:
    """Make a pipe hold one piece, so that it is writable just when its reader has taken all."""
    fcntl.fcntl(descriptor, _F_SETPIPE_SZ, 1)
