"""Serves a piped input to the tries that a shell makes. `cli/_replay.py` has the protocol."""

from __future__ import annotations

import os
import select
import signal
from contextlib import ExitStack

from ..errors import DistHelpersError
from ..system import procfs, timing
from .input import STDIN, StreamInput

_REQUESTS, _ANSWERS = 8, 9


def serve_in_background() -> int:
    """Start the server for the shell that is our parent, and return its id.

    It is no child of the shell, since the command may be a function that calls ``wait``.
    """
    shell = os.getppid()
    # The server must not keep the script's files and pipes open. These two are then taken.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    requests, request_end = os.pipe()
    answer_end, answers = os.pipe()
    os.dup2(request_end, _REQUESTS)
    os.dup2(answer_end, _ANSWERS)
    # It must outlast a signal that the command survives. It ends with the shell.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if pid := os.fork():
        return pid
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        _serve(shell, requests, answers)
    finally:
        os._exit(0)


def _serve(shell: int, requests: int, answers: int) -> None:
    source, this_try = StreamInput(STDIN), ExitStack()
    request = b"next\n"
    while request == b"next\n":
        request = _next_request(shell, requests)
        try:
            this_try.close()
            answer = source.why_not_repeatable
        except DistHelpersError as error:
            answer = f"error: {error}"
        if request == b"next\n" and not answer:
            answer = f"/proc/{os.getpid()}/fd/{this_try.enter_context(source.for_one_try())}"
        os.write(answers, os.fsencode(f"{answer}\n"))


def _next_request(shell: int, requests: int) -> bytes:
    """Return the shell's next line, or nothing once the shell has ended."""
    while procfs.process_ids(shell):
        if select.select([requests], [], [], timing.AGAIN)[0]:
            return os.read(requests, 64)
    return b""
