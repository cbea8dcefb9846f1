"""The transport for plain hosts, and for any scheduler whose nodes let the job's user log in."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from ...system.gpus import VISIBILITY_MASKS
from .base import HostsFailed, Meaning
from .remote_shell import RemoteShell

# They keep ssh from prompting, from writing to ~/.ssh and from staying behind. All else, such as
# whether to trust a host, is left to the user's configuration.
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ControlMaster=no",
    "ClearAllForwardings=yes",
    "UpdateHostKeys=no",
    "IgnoreUnknown=RemoteCommand,UseKeychain",
    "RemoteCommand=none",
)
_PROBLEMS = {
    r"^ssh: (connect to host|Could not resolve)|timed out during banner": "ssh cannot reach it",
    r"Permission denied \(": "it refuses your key; `ssh HOST` must work without a prompt",
    r"Host key verification failed": "ssh does not trust its key; log in once by hand to check it",
    r"^(Connection to \S+ closed|client_loop: |Timeout, server)": "ssh lost its connection",
}


class Ssh(RemoteShell):
    program = "ssh"
    has_pipes = True
    starts_own_node_directly = True
    most_starting = 8  # By default sshd drops callers beyond ten, and one may be a jump host.

    def words(self, host: str) -> list[str]:
        return ["ssh", "-T", "-x", *(f"-o{option}" for option in _OPTIONS), "--", host]

    def join(self, words: Sequence[str], command: Sequence[str]) -> list[str]:
        return [*words, shlex.join(command)]  # The login shell splits it again.

    def variables_to_fill_in(self) -> dict[str, str]:
        variables = super().variables_to_fill_in()
        if self.job.job_id:
            return variables
        return {name: value for name, value in variables.items() if name not in VISIBILITY_MASKS}

    def interpret(self, line: str) -> Meaning | None:
        for pattern, problem in _PROBLEMS.items():
            if re.search(pattern, line):
                return HostsFailed((), f"{problem} ({line})", has_agent_ended=True)
        return super().interpret(line)
