"""Gives the ranks time after a warning signal, and acts before the scheduler kills us all."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable
from functools import partial

from ...errors import DistHelpersError
from ...job.schedulers import Standing
from ...system.log import report, warn
from ..diagnosis.causes import how_it_ended
from ..diagnosis.evidence import ProcessExit
from ..lifecycle.deadlines import Limits, SavingTime, saving_time
from ..protocol.messages import Stop
from .agent_group import AgentGroup
from .context import LaunchContext
from .requeue import Requeue

_SAME_WARNING_SECONDS = 10  # For one warning signal to reach all nodes.
_ASK_AGAIN_SECONDS = 10  # If the scheduler has not answered.


class Warnings:
    """The warning signals of one attempt. Call `follow` after each poll of its agents."""

    def __init__(
        self,
        context: LaunchContext,
        agents: AgentGroup,
        limits: Limits,
        requeue: Requeue,
        grace: float,
        draft: Callable[[], str],
    ) -> None:
        """``draft`` saves the report so far, and returns how the ranks have ended."""
        self.time = SavingTime()
        self._context, self._agents, self._limits = context, agents, limits
        self._requeue, self._grace, self._draft = requeue, grace, draft
        self._warned_at, self._ask_at = -math.inf, math.inf
        self._has_drafted = self._has_explained = False

    def follow(self) -> None:
        agents, requeue, now = self._agents, self._requeue, self._agents.clock.now
        requeue.notice(agents.signals)
        is_new = agents.last_warning_at > self._warned_at + _SAME_WARNING_SECONDS
        if not self.time.will_requeue and (is_new or requeue.is_due):
            self._warned_at = self._ask_at = now
        if now >= self._ask_at:
            self._plan()
        if now >= self.time.requeue_at:
            self._requeue_in_time()
        if agents.cancelled_by and agents.is_stopping and not self._has_drafted:
            self._has_drafted = True
            self._draft()
            if requeue.signal == agents.cancelled_by and requeue.is_due and not requeue.is_done:
                seconds = self.time.saving_until - now + self._grace
                agents.broadcast(Stop(signal.SIGTERM, seconds, is_on_its_way=True))

    def on_exit(self, exit: ProcessExit) -> None:
        """Say, once, why a failure does not stop the other ranks."""
        is_saving = self._agents.clock.now < self.time.saving_until and not self.time.will_requeue
        if exit.has_failed and is_saving and not self._has_explained:
            self._has_explained = True
            text = f"{exit.process.name} {how_it_ended(exit)}; the others may still be saving"
            self._context.console.call(partial(report, text))

    def _plan(self) -> None:
        now, standing = self._agents.clock.now, self._context.standing()
        is_unknown = standing is None and self._context.job.job_id is not None
        self._ask_at = now + _ASK_AGAIN_SECONDS if is_unknown else math.inf
        standing = standing or Standing(math.inf, ends_soon=is_unknown)
        self.time = saving_time(self._limits, now, standing, self._requeue.is_due)
        left = min(self.time.saving_until, self.time.requeue_at) - now
        self._requeue.latest = time.monotonic() + (0 if is_unknown else left)

    def _requeue_in_time(self) -> None:
        """Requeue while the ranks still run. The scheduler then ends them in its usual way."""
        standing, console = self._context.standing(), self._context.console
        if standing is None:  # Waiting for it here would leave the heartbeats unanswered.
            self.time = self.time.replace(requeue_at=self._agents.clock.now + _ASK_AGAIN_SECONDS)
            return
        self.time = self.time.replace(requeue_at=math.inf)
        if standing.is_ending:
            return
        text = f"requeueing before the job ends; nothing may have been saved, as {self._draft()}"
        console.call(partial(warn, text))
        try:
            self._requeue.carry_out()
        except DistHelpersError as error:
            console.call(partial(warn, str(error)))


def jobs_warning(context: LaunchContext, number: int | None) -> int | None:
    """Return a warning signal that has come, if it announces the job's end and is no test.

    Commands that exit after it look the same whether they are done or have only saved.
    """
    if number is None or context.job.job_id is None:
        return None
    # We cannot see a submission's command line, so any signal to the job's script counts.
    went_to_script = context.job.context == "batch" and number in context.inbox.received
    if went_to_script or number == context.scheduler.warning_signal():
        return number
    standing = context.standing()
    return number if standing is None or standing.ends_soon or standing.is_preempted else None
