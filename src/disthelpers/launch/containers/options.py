"""`container_args`: a runtime's options, for a command line that the user writes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from ...errors import DistHelpersError, InputError
from ...job.discovery import describe
from ...job.schedulers import find_scheduler
from ...system.arguments import looks_secret, parse_variables
from ...system.literals import RuntimeName
from ...system.machine import check_sysroot
from .access import read_access
from .request import parse_container
from .runtimes import RUNTIMES, check_runtime, choose_runtime


def container_args(
    runtime: RuntimeName | None = None,
    *,
    mounts: Iterable[str | os.PathLike[str]] = (),
    workdir: str | os.PathLike[str] | None = None,
    env: Mapping[str, object] | Iterable[str] = (),
    sysroot: str | os.PathLike[str] | None = None,
) -> list[str]:
    """Return the options that a container needs on this node.

    They give it your variables, this job's GPUs, the RDMA devices, the host's network and memory,
    and the working directory. They hold no secret, since `ps` shows a command line to all users.

    Args:
        runtime: ``docker``, ``podman``, ``apptainer``, ``singularity``, ``enroot``, or ``pyxis``
            for options of srun. The default is the first that this node has.
        mounts: Paths to mount, each as ``PATH[:TARGET][:ro]``.
        workdir: Enter this directory, and do not mount the working directory.
        env: More variables, as a mapping or as ``NAME=VALUE``. A name without a value, or with
            None, passes this process's value on. A secret can be passed only in that way.
        sysroot: A copy of another machine's ``sys`` and ``dev`` to read instead.
    """
    check_runtime(runtime)
    variables = {name: _printable(name, value) for name, value in parse_variables(env).items()}
    container = parse_container("any", runtime, mounts=mounts, workdir=workdir, env=variables)
    kind = RUNTIMES[runtime] if runtime else choose_runtime(container, os.environ)
    access = read_access(os.environ, check_sysroot(sysroot), _tasks_on_this_node())
    return kind(container, access).arguments(os.environ)


def _printable(name: str, value: str | None) -> str | None:
    """Return the value to put into an option, or None if the name will do."""
    if value is None or value == os.environ.get(name):
        return None
    if value and looks_secret(name):
        raise InputError(
            f"`ps` would show the value of {name} to all users; export it, and give `env` {name}"
        )
    return value


def _tasks_on_this_node() -> int:
    """Return how many tasks start a container here, if this process is one of them."""
    try:
        job = describe(find_scheduler(os.environ, 0), os.uname().nodename, need_counts=False)
    except DistHelpersError:  # The options need no more of the job than this.
        return 1
    return (job.launcher and job.local_world_size) or 1
