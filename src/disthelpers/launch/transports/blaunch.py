"""The transport for LSF. It passes the environment on, and with it the launch's secret."""

from __future__ import annotations

from .remote_shell import SHIELD, RemoteShell


class Blaunch(RemoteShell):
    program = "blaunch"
    has_pipes = False

    def words(self, host: str) -> list[str]:
        return ["blaunch", "-n", "-no-shell", host, *SHIELD]

    def variables_to_override(self) -> dict[str, str]:
        return {}
