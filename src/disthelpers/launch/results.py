"""What `dist_run` and `dist_each` return."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """What went wrong first. Whatever is unknown or does not apply is None."""

    reason: str
    status: int
    host: str | None = None
    """The node to suspect."""
    rank: int | None = None
    signal: str | None = None
    """The signal that killed the process, such as ``"SIGKILL"``."""
    last_lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Attempt:
    """One start of all ranks."""

    number: int
    outcome: str
    """``"succeeded"``, ``"failed"``, ``"node-lost"``, ``"not-started"``, ``"timeout"``,
    ``"stalled"``, ``"cancelled"``, ``"requeued"`` or ``"output-failed"``."""
    status: int
    seconds: float
    hosts: tuple[str, ...]
    failure: Failure | None


@dataclass(frozen=True)
class RunResult:
    """How a `dist_run` ended. ``status`` is what the command line exits with."""

    status: int
    outcome: str
    """The last attempt's, ``"check-failed"`` or ``"dry-run"``."""
    failure: Failure | None = None
    exclude: tuple[str, ...] = ()
    """The nodes on which an attempt failed first, for ``sbatch --exclude``."""
    attempts: tuple[Attempt, ...] = ()

    @property
    def ok(self) -> bool:
        return self.status == 0


@dataclass(frozen=True)
class NodeResult:
    """How the command of a `dist_each` ended on one node, in its last try."""

    host: str
    status: int
    tries: int
    reason: str
    last_lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class EachResult:
    """How a `dist_each` ended. ``status`` is 0, or that of the first node that failed."""

    status: int
    nodes: tuple[NodeResult, ...]

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def failed(self) -> tuple[str, ...]:
        return tuple(node.host for node in self.nodes if node.status)
