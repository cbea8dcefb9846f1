"""What a signal for a launch means, and how long the ranks have after it."""

from __future__ import annotations

import math
import signal

from ...job.schedulers import JobState
from ...system.signals import STOP_SIGNALS
from ..protocol.messages import Stop
from .plan import Setting


def cancel_order(
    setting: Setting, number: int, state: JobState | None, *, has_reached_agents: bool
) -> Stop:
    """Return the order for a launch that is cancelled by a signal which may be the scheduler's.

    A warning and the end of a job look alike: both are SIGTERM, minutes or seconds before SIGKILL.
    So wherever the scheduler may have sent the signal, the killing is left to it as well.
    """
    grace, is_ending = setting.grace, state is not None and state.is_ending
    is_on_its_way = has_reached_agents or is_ending
    is_the_schedulers = is_on_its_way or _may_be_a_warning_for_the_script(setting, state)
    must_end_first = grace.must_clean_up and (is_ending or state is None)
    is_ours_to_kill = grace.is_given or must_end_first or not is_the_schedulers
    return Stop(number, grace.after_cancel if is_ours_to_kill else math.inf, is_on_its_way)


def _may_be_a_warning_for_the_script(setting: Setting, state: JobState | None) -> bool:
    """Say whether a signal that no node has got can be the scheduler's, and not `timeout`'s."""
    if not setting.is_batch or setting.caller == "timeout":
        return False
    return setting.caller == "script" or state is None or state.ends_soon


def announces_the_end(
    setting: Setting, number: int, state: JobState | None, *, went_to_us: bool
) -> bool:
    """Say whether a warning signal may announce the job's end, and is no test.

    Commands that exit after it look the same whether they are done or have only saved.
    """
    if setting.job_id is None:
        return False
    # We cannot see a submission's command line, so any signal to the job's script counts.
    if (setting.is_batch and went_to_us) or number == setting.warning_signal:
        return True
    return state is None or state.ends_soon or state.is_preempted


def is_warning(number: int) -> bool:
    """Say whether a signal leaves the launch running."""
    return number not in (*STOP_SIGNALS, signal.SIGTSTP, signal.SIGCONT)
