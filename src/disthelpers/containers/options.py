"""`container_args`: a runtime's options, for a command line that the user writes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from ..system.literals import RuntimeName
from ..system.machine import check_sysroot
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

    They give it the rank and fabric variables, this job's GPUs, the RDMA devices, the host's
    network and memory, and the working directory.

    Args:
        runtime: ``docker``, ``podman``, ``apptainer``, ``singularity``, ``enroot``, or ``pyxis``
            for options of srun. The default is the first that this node has.
        mounts: Paths to mount, each as ``PATH[:TARGET][:ro]``.
        workdir: Enter this directory, and do not mount the working directory.
        env: More variables, as a mapping or as ``NAME=VALUE``. A name without a value, or with
            None, passes this process's value on.
        sysroot: A copy of another machine's ``sys`` and ``dev`` to read instead.
    """
    check_runtime(runtime)
    container = parse_container("any", runtime, mounts=mounts, workdir=workdir, env=env)
    kind = RUNTIMES[runtime] if runtime else choose_runtime(container, os.environ)
    return kind(container, read_access(os.environ, check_sysroot(sysroot))).arguments(os.environ)
