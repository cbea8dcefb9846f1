"""The attempts of one `dist_run`: retries, spare nodes, and the result of them all."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

from ...job.model import id_for_files
from ...rendezvous.frameworks import FRAMEWORKS
from ...retry import RetryPolicy
from ...system import settings
from ...system.log import inform, report
from ...system.record import Record
from ..lifecycle.deadlines import Limits
from ..lifecycle.layout import Layout
from ..lifecycle.results import Attempt, RunResult
from ..protocol.messages import InputOptions, LaunchSpec, OutputOptions, RunMpi, RunRanks, Service
from . import summary
from .agent_watch import OutputHandler
from .attempt import RunningAttempt, Supervision
from .context import LaunchContext
from .options import Command
from .requeue import Requeue
from .spec import make_spec
from .stdin import InputSource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...system.literals import FrameworkName
    from .report_file import ReportFile

_FINAL_OUTCOMES = ("cancelled", "output-failed")
_USERS_MISTAKES = (2, 126, 127)  # A bad argument, or a command that cannot be run.


class RunPlan(Record):
    """All that stays the same from one attempt to the next."""

    command: Command
    framework: FrameworkName
    mpirun: list[str] | None
    limits: Limits
    retry: RetryPolicy
    output: OutputOptions
    stdin: InputOptions | None
    check: bool  # Whether the doctor goes first.
    check_commands: list[str]
    quiet: bool
    service: Service | None = None
    service_nodes: int | None = None
    is_framework_given: bool = False
    watches_for_launchers: bool = False
    may_use_lightning: bool = False
    log_name: str = ""  # The start of its log files' names.

    @property
    def starter(self) -> str:
        """Who starts the ranks, or whose variables they get."""
        if self.mpirun:
            return f"through {os.path.basename(self.mpirun[0])}"
        framework = FRAMEWORKS[self.framework]
        if framework.launchers:
            return f"through one {self.framework} on each node"
        return f"for {self.framework}"

    def counts(self, layout: Layout) -> list[int]:
        """Return how many ranks each node gets, whether we start them or a launcher does."""
        framework = FRAMEWORKS[self.framework]
        has_one = framework.per_node and not framework.launchers
        return [1] * len(layout.nodes) if has_one else layout.slots

    def process_counts(self, layout: Layout) -> list[int]:
        """Return how many processes on each node must exit with 0 for an attempt to succeed."""
        if self.mpirun:
            return [1]  # It speaks for its ranks.
        return [1] * len(layout.nodes) if FRAMEWORKS[self.framework].per_node else layout.slots

    def spec(self, context: LaunchContext, layout: Layout, number: int) -> LaunchSpec:
        """Return the spec of the attempt with that number."""
        name = self.log_name or id_for_files(context.job.job_id)
        output = self.output.replace(log_prefix=f"{name}.attempt{number}.")
        ranks = RunRanks(
            self.framework,
            number,
            self.retry.tries - 1,
            self.watches_for_launchers,
            self.may_use_lightning,
        )
        task = RunMpi(self.mpirun) if self.mpirun else ranks
        command = self.command.with_variables({settings.ATTEMPT: str(number)})
        spec = make_spec(context, task, command, layout.nodes, output, self.stdin)
        spec = spec.replace(uncounted_hosts=layout.uncounted_hosts)
        if self.service is None:
            return spec

        from .service import for_attempt  # Most launches have none.

        return spec.replace(service=for_attempt(context, self.service, layout))


class Attempts:
    """Starts the ranks until they succeed, or until there is no point in another attempt."""

    def __init__(
        self,
        context: LaunchContext,
        plan: RunPlan,
        layout: Layout,
        requeue: Requeue,
        report_file: ReportFile | None,
    ) -> None:
        self._context, self._plan, self._layout = context, plan, layout
        self._requeue, self._report_file = requeue, report_file
        self._attempts: list[Attempt] = []
        self._has_announced = plan.quiet

    def run(self, stdin: InputSource | None, on_output: OutputHandler | None) -> RunResult:
        inbox, plan = self._context.inbox, self._plan
        supervision = Supervision(
            plan.limits,
            plan.counts,
            plan.process_counts,
            self._requeue,
            stdin,
            on_output,
            self._announce,
            self._save_draft,
        )
        attempt = partial(self._attempt, supervision)
        what_failed = "the attempt failed" if plan.service else "the ranks failed"
        status = plan.retry.run(attempt, inbox, lambda: what_failed, self._is_final)
        result = self._result(self._attempts)
        if inbox.stop_signal and status == 128 + inbox.stop_signal and not self._is_final():
            # The signal came between two attempts.
            self._requeue.notice(())
            verdict = self._requeue.verdict("no rank was running", inbox.stop_signal, is_final=True)
            return result.replace(
                status=status, outcome=verdict.outcome if verdict else "cancelled"
            )
        return result

    def _attempt(self, supervision: Supervision, number: int) -> int:
        if host := self._host_to_replace():
            self._layout = use_spare(self._layout, host)
        elif (host := self._suspect()) and self._layout.spares:
            report(f"no spare has enough slots to replace {host}")
        spec = self._plan.spec(self._context, self._layout, number)
        if spec.service and not self._plan.quiet:
            hosts = summary.describe_hosts([node.name for node in self._layout.service_nodes])
            inform(f"starting {spec.service.title} on {hosts}")
        ended = RunningAttempt(self._context, spec, self._layout, supervision, number).run()
        self._attempts = acquit_repeats([*self._attempts, ended])
        ended = self._attempts[-1]
        if ended.failure:
            summary.print_failure(ended.failure)
        return ended.status

    def _suspect(self) -> str | None:
        failure = self._attempts[-1].failure if self._attempts else None
        return failure.host if failure and failure.is_host_suspect else None

    def _host_to_replace(self) -> str | None:
        host = self._suspect()
        return host if host and self._layout.spare_for(host) else None

    def _is_final(self) -> bool:
        last = self._attempts[-1]
        if last.outcome in _FINAL_OUTCOMES or self._requeue.signal:
            return True
        is_mistake = last.outcome == "not-started" and last.status in _USERS_MISTAKES
        return is_mistake and not self._host_to_replace()

    def _result(self, attempts: Sequence[Attempt]) -> RunResult:
        last = attempts[-1]
        failures = (attempt.failure for attempt in attempts if attempt.failure)
        suspects = dict.fromkeys(
            failure.host for failure in failures if failure.host and failure.is_host_suspect
        )
        return RunResult(last.status, last.outcome, last.failure, tuple(suspects), tuple(attempts))

    def _announce(self, presets: Sequence[str]) -> None:
        if not self._has_announced and not (self._plan.service and self._plan.service.name):
            self._has_announced = True
            counts, starter = self._plan.counts(self._layout), self._plan.starter
            line = summary.describe_launch(self._layout.hosts, sum(counts), starter, presets)
            self._context.console.call(partial(inform, line))

    def _save_draft(self, attempt: Attempt) -> None:
        if self._report_file:
            self._report_file.save_draft(self._result([*self._attempts, attempt]))


def acquit_repeats(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Suspect no node for an unexplained failure that has followed a rank to another node."""

    def kind(attempt: Attempt) -> object:
        failure = attempt.failure
        if not failure or failure.cause != "unknown" or attempt.outcome != "failed":
            return attempt.number
        return failure.status, failure.last_lines[-1:]

    hosts: dict[object, set[str | None]] = {}
    for attempt in attempts:
        hosts.setdefault(kind(attempt), set()).add(
            attempt.failure.host if attempt.failure else None
        )
    return [
        attempt.replace(failure=attempt.failure.replace(is_host_suspect=False))
        if attempt.failure and len(hosts[kind(attempt)]) > 1
        else attempt
        for attempt in attempts
    ]


def use_spare(layout: Layout, host: str) -> Layout:
    """Replace the host with a spare, and tell the user."""
    index = layout.all_hosts.index(host)
    new = layout.with_spare_for(host)
    spare = new.all_nodes[index]
    report(f"{spare.name} replaces {host}")
    return new
