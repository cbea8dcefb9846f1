"""Transports answer one question: how do I start an agent on a host?

Code outside this folder uses only the methods of `Transport`, and does not know which is in use.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from ...errors import DistHelpersError, InputError, quoted
from ...system import settings
from .. import Job
from ..schedulers import Scheduler
from .base import (
    HostsFailed,
    OverMemory,
    RemoteCommand,
    SchedulerAway,
    StepAborted,
    StepCancelled,
    Transport,
)
from .srun_arguments import check_arguments

__all__ = [
    "TRANSPORTS",
    "HostsFailed",
    "OverMemory",
    "RemoteCommand",
    "SchedulerAway",
    "StepAborted",
    "StepCancelled",
    "Transport",
    "choose_transport",
]

# Each one's module and class.
TRANSPORTS: dict[str, tuple[str, str]] = {
    "srun": (f"{__name__}.srun", "Srun"),
    "ssh": (f"{__name__}.remote_shells", "Ssh"),
    "qrsh": (f"{__name__}.remote_shells", "Qrsh"),
    "pbs_tmrsh": (f"{__name__}.remote_shells", "PbsTmrsh"),
    "blaunch": (f"{__name__}.remote_shells", "Blaunch"),
    "flux": (f"{__name__}.remote_shells", "FluxExec"),
    "peers": (f"{__name__}.peers", "EveryNode"),
    "local": (f"{__name__}.local", "Local"),
}


def choose_transport(
    job: Job, scheduler: Scheduler, env: Mapping[str, str], srun_args: Sequence[str] = ()
) -> Transport:
    """Return the transport that reaches this job's nodes."""
    # Also where srun is not used, so that a trial on one machine finds the mistake.
    check_arguments(srun_args, job.job_id)
    module, class_name = TRANSPORTS[_choose(job, scheduler, env)]
    kind: type[Transport] = getattr(__import__(module, fromlist=[class_name]), class_name)
    return kind(job, scheduler, env, srun_args)


def _choose(job: Job, scheduler: Scheduler, env: Mapping[str, str]) -> str:
    names, wanted = scheduler.transports, env.get(settings.TRANSPORT)
    if wanted and wanted not in TRANSPORTS:
        choices = ", ".join(TRANSPORTS)
        raise InputError(f"{settings.TRANSPORT}={quoted(wanted)} must be one of {choices}")
    if scheduler.is_on_every_node:
        return names[0]
    is_only_here = [node.name for node in job.nodes] == [job.node_name]
    if is_only_here and (not scheduler.launcher or wanted == "local"):
        return "local"
    if wanted and wanted not in names:
        raise DistHelpersError(
            f"{settings.TRANSPORT}={wanted} cannot reach these nodes; choose {' or '.join(names)}"
        )
    if wanted or scheduler.launcher:  # Without its own launcher, such a site hardly allows ssh.
        return wanted or names[0]
    paths = ((name, f"{directory}/{name}") for name in names for directory in os.get_exec_path(env))
    return next((name for name, path in paths if os.access(path, os.X_OK)), names[0])
