"""Gets the warning signal that goes to the job's script alone, where no shell relays it."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager

from ...errors import InputError
from ...job.schedulers import Scheduler
from ...system import procfs
from ...system.log import warn
from ...system.signals import STOP_SIGNALS, WARNING_SIGNALS, signal_name


@contextmanager
def script_signal_relayed(scheduler: Scheduler, requeue_on: Collection[int]) -> Iterator[None]:
    """Within the block, we get that signal even in a pipeline or a subshell."""
    script = scheduler.script_pid()
    numbers = _unrelayed(scheduler, script, requeue_on) if script else set()
    if not script or not numbers:
        yield
        return

    from ...system.signal_guard import SignalGuard  # Slow to import.

    with closing(SignalGuard(script, numbers)) as guard:
        asked = scheduler.warning_signal()
        if asked and asked in numbers and not guard.is_allowed:
            problem = (
                f"{signal_name(asked)} will not reach the ranks, as this launch runs in a pipeline "
                "or a subshell; drop B: from --signal, or log with `exec > >(tee FILE)`"
            )
            if asked in requeue_on:
                raise InputError(problem)
            warn(problem)
        yield


def _unrelayed(scheduler: Scheduler, script: int, requeue_on: Collection[int]) -> set[int]:
    """Return the signals that the script may get, and would not pass on to us."""
    if script == os.getpid() or threading.current_thread() is not threading.main_thread():
        return set()
    numbers, asked = set(requeue_on), scheduler.warning_signal()
    if asked and not scheduler.warns_script_alone():
        numbers.discard(asked)
    # A script that has a trap for it has its own plans.
    elif asked in (*STOP_SIGNALS, *WARNING_SIGNALS) and not procfs.survives_signal(script, asked):
        numbers.add(asked)
    is_its_child = script == os.getppid()
    return {it for it in numbers if not (is_its_child and procfs.handles_signal(script, it))}
