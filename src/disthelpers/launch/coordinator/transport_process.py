"""A running command of a transport: srun, say, or outside any job the only agent itself."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ...errors import DistHelpersError
from ...system.limits import check_sizes
from ..protocol import timing
from ..protocol.lines import LineBuffer


class TransportProcess:
    """The process, and the lines that it and its agents print. It can be polled like a file."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        hosts: Sequence[str],
        connection: int | None,
        *,
        may_be_signalled: bool = True,
    ) -> None:
        """The descriptor ``connection``, if any, becomes the process's stdin and stdout."""
        self.hosts = dict.fromkeys(hosts).keys()  # In order, and quick to search.
        self.has_ended = False
        self.last_line = ""  # It may say why the process has ended.
        self._lines, self._may_be_signalled = LineBuffer(), may_be_signalled
        check_sizes(command, env)
        self._reader, writer = os.pipe()
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL if connection is None else connection,
                stdout=writer if connection is None else connection,
                stderr=writer,
                start_new_session=True,  # Out of reach of Ctrl-C, and of signals for the script.
            )
        except OSError as error:
            os.close(self._reader)
            raise DistHelpersError(f"cannot run {command[0]}: {error.strerror}") from None
        finally:
            os.close(writer)

    def fileno(self) -> int:
        return self._reader

    def read_lines(self) -> list[bytes]:
        """Return the lines that are now complete. Call it when the process is ready for reading."""
        data = os.read(self._reader, 2**16)
        self.has_ended = not data
        lines, _ = self._lines.feed(data)
        return lines.splitlines(keepends=True)

    def close(self, patience: float = 0) -> None:
        """End the process, unless it ends by itself within that many seconds."""
        if not self.has_ended and not self._wait(patience) and self._may_be_signalled:
            self._process.terminate()
        if not self._wait(timing.MOMENT) and self._may_be_signalled:
            self._process.kill()  # It would wait long for a node that does not answer.
            self._process.wait()
        os.close(self._reader)

    def _wait(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None
