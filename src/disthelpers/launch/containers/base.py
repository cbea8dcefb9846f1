"""What a launch may ask of a container runtime. A runtime returns command lines and runs none."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

from ...system.ownership import Changes
from ...system.record import Record
from .access import Access
from .request import Container, Mount
from .variables import launch_names, steers_runtime, users_names


class Step(Record):
    """A command that helps to make an image ready."""

    command: Sequence[str]
    unless: Sequence[str] = ()  # A command that succeeds if the step is not needed.
    is_slow: bool = True  # The user is told of it.
    may_fail: bool = False


class Workspace(Protocol):
    """What a runtime may use on the node, for one attempt."""

    name: str  # Unique on the machine.
    directory: str  # Private, and removed afterwards.
    has_several: bool  # Several ranks will start, each by a command line of its own.

    def mark(self, number: int) -> str:
        """Return a variable, as NAME=VALUE, for the processes within that container alone."""

    def save(self, name: str, text: str) -> str: ...


class Runtime:
    """Builds one runtime's command lines.

    All of a node's ranks share its network and memory, and one /tmp.
    """

    program = ""
    hides_processes = False  # Its containers may run as a user whose processes we cannot signal.

    def __init__(self, container: Container, access: Access) -> None:
        self.container, self.access = container, access
        self.mounts = [*access.mounts, *container.mounts]

    def arguments(self, env: Mapping[str, str]) -> list[str]:
        """Return the options for a command line that the user writes."""
        raise NotImplementedError

    def preparation(self, workspace: Workspace) -> list[Step]:
        """Return what makes the image ready on this node."""
        raise NotImplementedError

    def start(
        self, workspace: Workspace, number: int, env: Mapping[str, str], cpus: Sequence[int] = ()
    ) -> tuple[list[str], Changes]:
        """Return the words to put before a command, and changes to their environment.

        The words will run on ``cpus`` if any are given, and so must the command.
        """
        raise NotImplementedError

    def enter(self, workspace: Workspace, number: int) -> list[str]:
        """If it `hides_processes`, return the words that run a command in a running container."""
        raise NotImplementedError

    def pid_query(self, workspace: Workspace, number: int) -> list[str]:
        """If it `hides_processes`, return a command that prints a container's first pid and id."""
        raise NotImplementedError

    def oom_query(self, workspace: Workspace, count: int) -> list[str]:
        """Return a command that prints something if a container has hit a limit of its own."""
        return []

    def removal(self, workspace: Workspace, count: int) -> list[str]:
        """Return a command that removes whatever is left of that many containers, if any can be."""
        return []

    def _variables(self, env: Mapping[str, str], *, with_masks: bool) -> dict[str, str | None]:
        """Return the variables to pass on. Where the value is None, the host's is meant."""
        users: dict[str, str | None] = dict.fromkeys(users_names(env, self.mounts))
        return users | self._essential_variables(env, with_masks=with_masks)

    def _essential_variables(
        self, env: Mapping[str, str], *, with_masks: bool
    ) -> dict[str, str | None]:
        """Return those of them that describe the launch, or that the user has named."""
        passed: dict[str, str | None] = dict.fromkeys(launch_names(env, with_masks=with_masks))
        return {**self.access.configured, **passed, **self.container.variables}

    def _given_values(self) -> Changes:
        """Return the user's values for the runtime's environment, which `ps` does not show."""
        return {
            name: value
            for name, value in self.container.variables.items()
            if value is not None and not steers_runtime(name)
        }


def env_options(variables: Mapping[str, str | None]) -> list[str]:
    return [
        f"--env={n}" if value is None else f"--env={n}={value}" for n, value in variables.items()
    ]


def with_values(variables: Mapping[str, str | None], env: Mapping[str, str]) -> dict[str, str]:
    """Fill in the host's values, and leave out the variables that have none."""
    values = {name: env.get(name) if value is None else value for name, value in variables.items()}
    return {name: value for name, value in values.items() if value is not None}


def bind_option(mount: Mount) -> str:
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}"]
    if mount.is_read_only:
        fields.append("readonly")
    return "--mount=" + ",".join(map(csv_field, fields))


def csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\r\n]', text) else text
