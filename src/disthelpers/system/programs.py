"""Calls another program for a short answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..errors import DeadlineError, DistHelpersError


def ask(command: Sequence[str], timeout: float, env: Mapping[str, str] | None = None) -> str:
    """Return what the command prints, or raise with what it has said."""
    import subprocess  # Slow to import.

    name = f"`{' '.join(command)}`"
    if not timeout:
        raise DistHelpersError(f"{name} is needed, and may not be called here")
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise DeadlineError(f"{name} did not answer within {timeout:g} s") from None
    except OSError as error:
        raise DistHelpersError(f"cannot run {name}: {error.strerror}") from None
    if done.returncode:
        raise DistHelpersError(f"{name} failed: {done.stderr.strip()}")
    return done.stdout.strip()
