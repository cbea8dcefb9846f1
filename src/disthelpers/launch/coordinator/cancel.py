"""Decides how long the ranks have after a stop signal, and who sends it to them."""

from __future__ import annotations

import math
import os
import signal

from ...job.schedulers import Standing
from ...system import procfs
from ..protocol.messages import LaunchSpec, Stop
from .context import LaunchContext


def may_be_the_schedulers(context: LaunchContext) -> bool:
    """Say whether our stop signal can have come from a scheduler."""
    has_scheduler = context.job.job_id is not None and not context.scheduler.is_on_every_node
    return has_scheduler and not context.inbox.is_from_caller


def cancel_order(
    context: LaunchContext, spec: LaunchSpec, number: int, *, has_reached_agents: bool
) -> Stop:
    """Return the order for a launch that this signal has cancelled.

    A warning and the end of a job look alike: both are SIGTERM, minutes or seconds before SIGKILL.
    So wherever the scheduler may have sent the signal, the killing is left to it as well.
    """
    if number == signal.SIGKILL or not may_be_the_schedulers(context):
        return Stop(number, spec.grace_after_cancel)
    standing = context.standing() if spec.must_clean_up or not has_reached_agents else None
    is_ending = standing is not None and standing.is_ending
    is_on_its_way = has_reached_agents or is_ending
    is_the_schedulers = is_on_its_way or _may_be_a_warning_for_the_script(context, standing)
    must_end_first = spec.must_clean_up and (is_ending or standing is None)
    if spec.is_grace_given or must_end_first or not is_the_schedulers:
        return Stop(number, spec.grace_after_cancel, is_on_its_way)
    return Stop(number, math.inf, is_on_its_way)


def _may_be_a_warning_for_the_script(context: LaunchContext, standing: Standing | None) -> bool:
    """Say whether a signal that no node has got can be the scheduler's, and not `timeout`'s."""
    if context.job.context != "batch" or procfs.program(os.getppid()) == "timeout":
        return False
    is_from_script = context.scheduler.script_pid() in (os.getpid(), os.getppid())
    return is_from_script or standing is None or standing.ends_soon
