"""The errors that the library raises."""

import os


class DistHelpersError(Exception):
    """The base of the errors that disthelpers defines.

    ``exit_status`` is what the command line exits with when it meets this error.
    """

    exit_status = 1

    def __reduce__(self) -> tuple[object, ...]:
        # Process pools pickle errors, and by default that calls __init__ with the message alone.
        return type(self).__new__, (type(self),), {"args": self.args, **vars(self)}


class InputError(DistHelpersError, ValueError):
    """An argument, a setting or the content of a file is wrong. The status is 2.

    The message names a keyword in backticks. The command line shows the option in its place.
    """

    exit_status = 2


class DeadlineError(DistHelpersError, TimeoutError):
    """Something that was awaited did not happen in time. The status is 124."""

    exit_status = 124


class Cancelled(DistHelpersError):
    """A signal ended the work before it had a result. The status is 128 plus its number."""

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
        """Explain why ``exec`` failed for that program."""
        is_missing = isinstance(error, FileNotFoundError)
        if (
            program.endswith(".py")
            and os.path.isfile(program)
            and not (is_missing and "/" in program)
        ):
            remedy = f"put python before it, as in `dist_run -- python {program}`"
            return cls(f"{program}: cannot be run by itself; {remedy}", 127 if is_missing else 126)
        if is_missing and "/" in program and os.path.exists(program):
            return cls(f"{program}: the interpreter on its #! line is missing (CRLF endings?)", 127)
        if is_missing:
            return cls(f"{program}: command not found", 127)
        return cls(f"{program}: cannot be run: {error.strerror}")


def quoted(value: object, limit: int = 80) -> str:
    """Quote a value for a message, shortened if it would flood the log."""
    if isinstance(value, str):
        return repr(value) if len(value) <= limit else f"{value[:limit]!r}..."
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
