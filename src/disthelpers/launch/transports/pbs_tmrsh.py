"""The transport for OpenPBS and PBS Professional.

Its tasks have no standard streams of ours, and none of our environment. So the agents dial the
coordinator, and prove themselves with the secret that PBS gives all of a job's tasks.
"""

from __future__ import annotations

from .remote_shell import RemoteShell


class PbsTmrsh(RemoteShell):
    program = "pbs_tmrsh"
    has_pipes = False

    def words(self, host: str) -> list[str]:
        return ["pbs_tmrsh", host]

    def secret(self) -> str | None:
        return self.scheduler.job_secret()
