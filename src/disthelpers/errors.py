"""The errors that the library raises, and its messages on stderr."""

import os
import sys


class DistHelpersError(Exception):
    """The base of every error that disthelpers raises.

    ``exit_status`` is what the command line exits with when it meets this error.
    """

    exit_status = 1


class InputError(DistHelpersError, ValueError):
    """An argument, a setting or the content of a file is wrong."""

    exit_status = 2


class DeadlineError(DistHelpersError, TimeoutError):
    """Something that was awaited did not happen in time."""

    exit_status = 124


class Cancelled(DistHelpersError):
    """A signal ended the work before it had a result."""

    def __init__(self, name: str, number: int) -> None:
        super().__init__(f"cancelled by {name}")
        self.exit_status = 128 + number


class StartError(DistHelpersError):
    """A command could not be started. The status is 126 or 127, as in the shell."""

    def __init__(self, message: str, exit_status: int = 126) -> None:
        super().__init__(message)
        self.exit_status = exit_status

    @classmethod
    def from_os_error(cls, program: str, error: OSError) -> "StartError":
        if isinstance(error, FileNotFoundError) and "/" in program and os.path.exists(program):
            return cls(f"{program}: the interpreter on its #! line is missing (CRLF endings?)", 127)
        if isinstance(error, FileNotFoundError):
            return cls(f"{program}: command not found", 127)
        return cls(f"{program}: cannot be run: {error.strerror}")


def report(message: str) -> None:
    """Print one line on stderr, in one write, so that the lines of many ranks stay whole."""
    try:
        sys.stderr.write(f"disthelpers: {message}\n")
        sys.stderr.flush()
    except (OSError, AttributeError):
        return  # A full disk or a closed stderr must not interrupt a clean-up.


def warn(message: str) -> None:
    report(f"warning: {message}")


def quoted(text: str, limit: int = 80) -> str:
    """Quote a value for a message, shortened if it would flood the log."""
    return repr(text) if len(text) <= limit else f"{text[:limit]!r}..."
