"""The transport for Grid Engine."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from .base import HostsFailed, Meaning
from .remote_shell import SHIELD, RemoteShell


class Qrsh(RemoteShell):
    program = "qrsh"
    has_pipes = True
    starts_own_node_directly = True  # There the job's script may have taken the last slot.
    may_be_signalled = False  # Grid Engine would end the whole job.

    def words(self, host: str) -> list[str]:
        return ["qrsh", "-inherit", host]

    def join(self, words: Sequence[str], command: Sequence[str]) -> list[str]:
        return [*words, shlex.join(["exec", *SHIELD, *command])]

    def interpret(self, line: str) -> Meaning | None:
        if "didn't accept task" in line or "executing task of job" in line:
            remedy = "it takes a free slot there, and a parallel environment with control_slaves"
            return HostsFailed((), f"qrsh cannot start a task; {remedy} ({line})")
        return super().interpret(line)
