"""The JSON report of a `dist_run`."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

from ...errors import DistHelpersError, InputError
from ...system import files
from ...system.log import WARNING
from ..lifecycle.results import RunResult
from .context import LaunchContext

VERSION = 1


class ReportFile:
    def __init__(self, path: str, context: LaunchContext, command: Sequence[str]) -> None:
        """Make the report's directory, or raise now, and not after the run, if it has no place."""
        directory = os.path.dirname(os.path.abspath(path))
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        target = path if os.path.exists(path) else directory
        if os.path.isdir(path) or not os.access(target, os.W_OK):
            raise InputError(f"cannot write {path}: it is a directory or not writable")
        job_id, restart = context.job.job_id, context.scheduler.restart_count()
        self._path, self._log = path, context.log
        self._heading = {
            "version": VERSION,
            "job_id": job_id,
            "restart": restart,
            "command": command,
        }
        self._earlier_runs = _earlier_runs(path, job_id, restart) if restart else []
        # If we are killed, the file must not go on telling of an earlier launch.
        self.save_draft(RunResult(1, "unfinished"))

    def save_draft(self, result: RunResult) -> None:
        """Write what is known so far, since the scheduler may kill us before the end."""
        if not files.is_stream(self._path):
            try:
                files.write_atomically(self._path, self._text(result, indent=2))
            except DistHelpersError:
                return  # `save` will say so.

    def save(self, result: RunResult) -> None:
        """Write the report. If that fails, it goes into a warning, and the result still counts."""
        try:
            files.write_atomically(self._path, self._text(result, indent=2))
        except DistHelpersError as error:
            self._log(WARNING, f"{error}; the report is {self._text(result, indent=None).strip()}")

    def _text(self, result: RunResult, indent: int | None) -> str:
        fields = {key: value for key, value in vars(result).items() if not key.startswith("std")}
        content = {**self._heading, **fields, "earlier_runs": self._earlier_runs}
        return json.dumps(content, indent=indent, default=vars) + "\n"


def _earlier_runs(path: str, job_id: str | None, restart: int) -> list[dict[str, Any]]:
    """Return the reports that this job wrote to the same file before it was requeued."""
    if files.is_stream(path):
        return []
    try:
        with open(path, "rb") as file:
            last = json.load(file)
        runs = [*last.pop("earlier_runs", []), last]
        return [run for run in runs if run["job_id"] == job_id and run.get("restart", 0) < restart]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # It is no report.
        return []
