"""One start of all ranks, watched until it ends."""

from __future__ import annotations

import math
import signal
import time
from bisect import bisect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from ...rendezvous.frameworks import Peer
from ...system.log import report, warn
from ...system.record import Record
from ...system.signals import signal_name
from ..diagnosis import blame, losses
from ..diagnosis.blame import diagnose_with_service
from ..diagnosis.causes import are_all_done, describe_endings, doubt_about_saving
from ..diagnosis.evidence import Evidence, Failure, ProcessExit, Verdict
from ..diagnosis.folding import fold
from ..lifecycle.deadlines import Limits, Progress, next_deadline, with_all_started, with_exit
from ..lifecycle.layout import Layout
from ..lifecycle.results import Attempt, RankResult
from ..protocol.messages import LaunchSpec, Ready, RunMpi, Start, Started
from .agent_group import SAME_FAULT_SECONDS, AgentGroup
from .agent_watch import OutputHandler
from .context import LaunchContext
from .inspection import Inspection
from .requeue import Requeue
from .stdin import InputFeed, InputSource
from .warnings import Warnings, jobs_warning

_DAEMONS_SECONDS = 2  # After a success, for MPI's daemons and containers to end by themselves.
_QUIET_SECONDS = 300  # Ranks that have printed nothing for this long at `timeout` may hang.


class Supervision(Record):
    """What all attempts of a launch share."""

    limits: Limits
    count_ranks: Callable[[Layout], Sequence[int]]
    count_processes: Callable[[Layout], Sequence[int]]
    requeue: Requeue
    stdin: InputSource | None
    on_output: OutputHandler | None
    on_start: Callable[[Sequence[str]], None]  # Takes the head's fabric presets.
    on_draft: Callable[[Attempt], None]  # Takes the attempt so far, if we may soon be killed.


class RunningAttempt:
    """The coordinator's side of `RunRanks` and `RunMpi`."""

    def __init__(
        self,
        context: LaunchContext,
        spec: LaunchSpec,
        layout: Layout,
        supervision: Supervision,
        number: int,
    ) -> None:
        self._context, self._spec, self._layout = context, spec, layout
        self._supervision, self._number = supervision, number
        self._requeue = supervision.requeue
        self._agents = AgentGroup(context, spec, layout.all_hosts, supervision.on_output)
        self._agents.after_poll = self._after_poll
        self._process_counts = supervision.count_processes(layout)
        self._process_count = sum(self._process_counts)
        self._inspection = Inspection(self._agents)
        self._stopped_at, self._is_quiet, self._is_out_of_time = math.inf, True, False
        self._began = time.monotonic()
        has_peers = context.job.scheduler != "local" and sum(layout.slots) > 1
        self._progress = Progress(started_at=0, has_peers=has_peers or bool(spec.service))
        self._warnings = Warnings(
            context, self._agents, supervision.limits, self._requeue, spec.grace, self._draft
        )
        self._has_started = self._has_succeeded = False
        self._has_printed_warnings = False

    def run(self) -> Attempt:
        """Start the ranks, and return when no process of theirs is left."""
        limit_reached = None
        with self._agents as agents:
            if agents.start(lambda: self._context.start_timeout):
                limit_reached = self._start_service()
                if not limit_reached and self._start_ranks():
                    limit_reached = self._watch()
                    self._take_evidence(limit_reached)
                self._linger()
        self._context.flush()
        attempt = self._result(limit_reached)
        self._comment_on(attempt)
        return attempt

    def _comment_on(self, attempt: Attempt) -> None:
        """Say what the outcome alone does not."""
        agents, number = self._agents, self._requeue.signal
        if attempt.failure is None:
            reasons = ((host, loss.reason) for host, loss in agents.lost.items())
            for reason, where in fold(reasons).items():
                warn(f"{where}, after all ranks had succeeded: {reason}")
        elif not self._has_started:
            return
        elif attempt.outcome == "cancelled":
            if self._context.job.job_id and agents.cancelled_by:
                report(f"after the signal, {self._endings()}")
        elif number and (doubt := doubt_about_saving(agents.exits, self._process_count, number)):
            warn(doubt)

    def _start_service(self) -> Verdict | None:
        if self._spec.service is None:
            return None

        from .service import start_service  # Most launches have none.

        return start_service(
            self._agents, self._spec.service, self._seconds_to_start, self._is_over
        )

    def _is_over(self) -> bool:
        """Say whether the ranks will never start. Only a service can exit before they do."""
        agents = self._agents
        return bool(
            agents.has_lost_a_node or agents.interruption or self._requeue.signal or agents.exits
        )

    @property
    def _seconds_to_start(self) -> float:
        container = self._spec.container
        return self._context.start_timeout + (container.pull_timeout if container else 0)

    def _start_ranks(self) -> bool:
        """Wait until all nodes are ready, and tell them to start. Say whether it came to that."""
        agents = self._agents
        is_hopeless = self._spec.service and self._is_over()
        ready = {} if is_hopeless else agents.gather(Ready, self._seconds_to_start)
        if self._is_over():
            return False
        peers = [
            Peer(host, slots, endpoint.address, endpoint.port)
            for host, slots in zip(self._layout.hosts, self._layout.slots)
            if (endpoint := ready[host].endpoint)
        ]
        head = ready[agents.hosts[0]]
        assert head.endpoint is not None
        agents.broadcast(
            Start(head.endpoint, peers if len(peers) == len(self._layout.nodes) else ())
        )
        self._has_started = True
        if agents.last_warning_at > -math.inf:
            text = "a warning signal came before the ranks had started, so they did not get it"
            self._context.console.call(partial(warn, text))
        self._supervision.on_start(head.presets)
        if self._supervision.stdin:
            agents.input = InputFeed(self._supervision.stdin, self._hosts_with_input())
        return True

    def _watch(self) -> Verdict | None:
        """Return when it is time to stop; with a verdict if no exit or lost node explains why."""
        agents, seen = self._agents, 0
        self._progress = self._progress.replace(started_at=agents.clock.now)
        while True:
            now = agents.clock.now
            if len(agents.reports(Started)) == len(agents.hosts):
                self._print_warnings()
                self._progress = with_all_started(self._progress, now)
            for exit in agents.exits[seen:]:
                self._progress = with_exit(self._progress, exit, now)
                self._warnings.on_exit(exit)
            seen = len(agents.exits)
            if self._progress.exited >= self._process_count:
                are_done = are_all_done(agents.exits)
                self._has_succeeded = are_done and not agents.has_lost_a_node
                return None
            # The signal that has warned the ranks may also have killed the reader of our output.
            is_saving = now < self._warnings.time.saving_until and not agents.cancelled_by
            if agents.has_lost_a_node or (agents.interruption and not is_saving):
                return None
            if not agents.are_at_work:
                return None
            deadline = next_deadline(
                self._progress, self._supervision.limits, agents.last_output_at, self._warnings.time
            )
            if deadline.at <= now:
                return deadline.verdict
            agents.poll(deadline.at - now)

    def _take_evidence(self, limit_reached: Verdict | None) -> None:
        """If the ranks may hang, look at them before they are stopped."""
        agents, limits = self._agents, self._supervision.limits
        is_over = self._has_succeeded or agents.interruption or self._requeue.signal
        if limit_reached and limits.timeout is not None:
            ran_for = agents.clock.now - self._progress.started_at
            quiet_for = agents.clock.now - max(agents.last_output_at, self._progress.started_at)
            self._is_out_of_time = ran_for >= limits.timeout
            self._is_quiet = quiet_for >= min(ran_for / 2, _QUIET_SECONDS)
        if not is_over and (limit_reached or self._inspection.has_seen_time_out):
            self._inspection.look_once_more()
        self._stopped_at = time.monotonic()

    def _linger(self) -> None:
        """Wait a moment before stopping the agents, where that avoids a wrong name or noise."""
        agents = self._agents
        if any(loss.is_at_start for loss in agents.lost.values()):
            # If the others cannot start either, the fault is not the first node's.
            agents.wait_until(lambda: not agents.are_at_work, SAME_FAULT_SECONDS)
        elif self._has_succeeded and not self._spec.service:
            agents.wait_until(lambda: not agents.are_at_work, _DAEMONS_SECONDS)
        self._print_warnings()

    def _after_poll(self) -> None:
        self._inspection.follow_time_outs()
        self._warnings.follow()

    def _draft(self) -> str:
        """Save what is known so far, as we may soon be killed. Return how the ranks have ended."""
        self._supervision.on_draft(self._result(None, is_final=False))
        return self._endings()

    def _result(self, limit_reached: Verdict | None, *, is_final: bool = True) -> Attempt:
        verdict = self._verdict(limit_reached, is_final)
        ranks = (_rank_result(exit) for exit in self._agents.exits if exit.process.rank is not None)
        return Attempt(
            number=self._number,
            outcome=verdict.outcome if verdict else "succeeded",
            status=verdict.failure.status if verdict else 0,
            seconds=round(time.monotonic() - self._began, 3),
            hosts=tuple(self._agents.hosts),
            failure=verdict.failure if verdict else None,
            ranks=tuple(sorted(ranks, key=lambda result: result.rank)),
        )

    def _verdict(self, limit_reached: Verdict | None, is_final: bool) -> Verdict | None:
        agents, requeue, lines = self._agents, self._requeue, self._agents.lines
        advice = self._context.scheduler.advice
        requeue.notice(())
        if requeue.signal and (
            verdict := requeue.verdict(self._endings(), agents.cancelled_by, is_final=is_final)
        ):
            return verdict
        if lines.over_memory and not self._has_succeeded:
            status = 128 + (agents.cancelled_by or signal.SIGKILL)
            failure = losses.over_memory(lines.over_memory.limit, status, advice.more_memory)
            return Verdict("cancelled" if agents.cancelled_by else "failed", failure)
        if verdict := agents.interruption:
            is_late = lines.has_reached_time_limit
            return losses.at_time_limit(verdict, advice.more_time) if is_late else verdict
        if self._has_succeeded:  # Trouble with the clean-up must not make the work run again.
            return agents.lost_output or self._may_have_only_saved()
        if limit_reached and limit_reached.outcome == "not-started":
            return limit_reached
        counts = self._supervision.count_ranks(self._layout)
        evidence = Evidence(
            exits=agents.exits,
            losses=agents.lost,
            counts=dict.fromkeys(agents.hosts, 0) | dict(zip(agents.hosts, counts)),
            states=self._inspection.states(self._stopped_at),
            stopped_at=self._stopped_at,
            limit_reached=limit_reached,
            is_out_of_time=self._is_out_of_time,
            is_quiet=self._is_quiet,
        )
        unexplained = Verdict("failed", Failure("the agents ended without reporting every rank", 1))
        if self._spec.service:
            return diagnose_with_service(evidence, self._has_started) or unexplained
        verdict = blame.diagnose(evidence) or unexplained
        if agents.last_warning and verdict.failure.status == 128 + agents.last_warning:
            remedy = f"the program has no handler for {signal_name(agents.last_warning)}"
            failure = verdict.failure.replace(is_host_suspect=False, advice=remedy)
            return verdict.replace(failure=failure)
        return verdict

    def _may_have_only_saved(self) -> Verdict | None:
        agents = self._agents
        is_saving = agents.released_at < self._warnings.time.saving_until
        were_warned = self._progress.started_at <= agents.last_warning_at <= agents.released_at
        number = jobs_warning(self._context, agents.last_warning if were_warned else None)
        if not number or not is_saving:
            return None
        reason = (
            f"the ranks exited after the job's warning, {signal_name(number)}, "
            "so they may have only saved their work"
        )
        advice = (
            f"to have the job go on, add --requeue-on {signal_name(number).removeprefix('SIG')}"
        )
        return Verdict("cancelled", Failure(reason, 128 + number, advice=advice))

    def _endings(self) -> str:
        if not self._has_started:
            return "no rank had started"
        return describe_endings(self._agents.exits, self._process_count)

    def _hosts_with_input(self) -> Sequence[str]:
        hosts, options = self._layout.hosts, self._spec.stdin
        # mpirun gives it to rank 0 alone. A node that runs the command by itself has its own.
        if isinstance(self._spec.task, RunMpi) or self._context.door:
            return hosts[:1]
        if options is None or options.rank is None:
            return hosts
        index = bisect(list(accumulate(self._process_counts)), options.rank)
        return hosts[index : index + 1]

    def _print_warnings(self) -> None:
        """Print each of the agents' warnings once, with all the nodes that have it."""
        if self._has_printed_warnings:
            return
        self._has_printed_warnings = True
        starts = self._agents.reports(Started)
        warnings = [(host, text) for host, start in starts.items() for text in start.warnings]
        for text, hosts in fold(warnings).items():
            self._context.console.call(partial(warn, f"{hosts}: {text}"))


def _rank_result(exit: ProcessExit) -> RankResult:
    name = signal_name(exit.signal) if exit.signal else None
    usage = vars(exit.usage) if exit.usage else {}
    return RankResult(exit.process.rank or 0, exit.host, exit.status, name, **usage)
