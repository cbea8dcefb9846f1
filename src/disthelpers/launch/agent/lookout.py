"""Notices a framework's launcher that the ranks start where their command did not show one."""

from __future__ import annotations

from ...job import Job
from ...rendezvous.framework_choice import misplaced_launcher
from ...rendezvous.frameworks import find_launcher
from ...system import procfs
from ...system.log import warn
from ...system.processes import own_descendants


def warn_of_launcher(job: Job) -> bool:
    """Look at this node's processes once, and say whether that has led to a warning."""
    for pid in own_descendants():
        found = find_launcher(procfs.command_line(pid)[:-1], directory=None)
        if not found or not found[1].is_sure:
            continue
        if text := misplaced_launcher(found[0], job.local_world_size or 1, job.world_size or 1):
            warn(f"{job.node_name}: the command has started {text}")
            return True
    return False
