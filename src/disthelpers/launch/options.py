"""The options of a launch as a few checked values. `dist_run` describes each of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from ..containers.request import Container, parse_container
from ..errors import InputError
from ..system import arguments
from ..system.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..system.literals import Binding, RuntimeName

DEFAULT_START_TIMEOUT = 120.0
DEFAULT_NODE_TIMEOUT = 60.0


class Command(Record):
    """What runs on the nodes: its words, directory, variables and container."""

    words: Sequence[str]
    directory: str
    variables: Mapping[str, str | None] = {}  # Changes to the environment of the command alone.
    container: Container | None = None
    grace: float | None = None  # None for the default, which depends on the scheduler.
    binding: Binding = "none"

    def with_variables(self, changes: Mapping[str, str | None]) -> Command:
        """Return the command with more variables."""
        return self.replace(variables={**self.variables, **changes})


class AgentOptions(Record):
    """How the agents are started, and how long we wait for them."""

    srun_args: Sequence[str] = ()
    start_timeout: float | None = None
    node_timeout: float = DEFAULT_NODE_TIMEOUT

    def __post_init__(self) -> None:
        arguments.check_limit("start_timeout", self.start_timeout, positive=True)
        arguments.check_seconds("node_timeout", self.node_timeout, positive=True)


def parse_command(
    command: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None,
    env: arguments.Variables,
    grace: float | None,
    container: Container | None,
) -> Command:
    """Check the command. In a container, ``env`` is already part of the container's options."""
    words = arguments.check_command(command)
    arguments.check_limit("grace", grace)
    variables = {} if container else arguments.parse_variables(env)
    # A name without a value passes ours on, and outside a container it gets there anyway.
    with_values = {name: value for name, value in variables.items() if value is not None}
    return Command(words, arguments.working_directory(cwd), with_values, container, grace)


def parse_container_options(
    image: str | os.PathLike[str] | None,
    runtime: RuntimeName | None,
    *,
    mounts: Iterable[str | os.PathLike[str]],
    workdir: str | os.PathLike[str] | None,
    env: arguments.Variables,
    runtime_args: Sequence[str],
    pull_timeout: float,
    cwd: str | os.PathLike[str] | None,
) -> Container | None:
    """Return the container that the user asked for, if any."""
    if image is None:
        if runtime or mounts or workdir or runtime_args:
            raise InputError("`runtime`, `runtime_args`, `mounts` and `workdir` need `container`")
        return None

    from ..containers.runtimes import check_runtime  # Slow to import.

    check_runtime(runtime or None)
    return parse_container(
        image,
        runtime or None,
        mounts=mounts,
        workdir=workdir,
        env=env,
        runtime_args=runtime_args,
        pull_timeout=pull_timeout,
        cwd=cwd,
    )
