"""Carries out a call of `dist_run` whose arguments have been checked."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..errors import DistHelpersError, InputError
from ..job.model import with_all_nodes
from ..system.log import STDOUT, report_failure, warn
from ..system.record import Record
from .coordinator import summary
from .coordinator.attempts import Attempts, RunPlan
from .coordinator.capture import CapturedOutput
from .coordinator.command_review import review_command
from .coordinator.context import LaunchContext
from .coordinator.planning import find_layout
from .coordinator.requeue import Requeue
from .coordinator.stdin import standard_input
from .diagnosis.evidence import Failure
from .lifecycle.layout import Layout, Placement
from .lifecycle.results import RunResult, run_result_from_json
from .protocol.messages import Examine, LaunchSpec, Output, RunRanks

if TYPE_CHECKING:
    from .coordinator.report_file import ReportFile
    from .peers.join import Joining

_TERM_SECONDS = 10  # For the scheduler's SIGTERM to follow a requeue.


class RunCall(Record):
    plan: RunPlan
    placement: Placement
    requeue: Requeue
    report_path: str | None
    captured: CapturedOutput | None
    is_dry: bool


def carry_out(context: LaunchContext, call: RunCall) -> RunResult:
    """Coordinate the launch, or where each node makes this call, take our part in it."""
    report_file = None if call.is_dry else _open_report(call.report_path, context, call.plan)
    if not context.scheduler.is_on_every_node:
        return _coordinate(context, call, report_file)

    from .peers.head import lead  # Slow to import.
    from .peers.join import plan_joining

    plan = call.plan
    if plan.mpirun or (plan.stdin and not plan.stdin.is_default):
        raise InputError(
            "`mpirun` and `stdin` cannot be used where each node runs the command, since that "
            "would send commands or input to the others; use `hosts`"
        )
    work = f"ranks {plan.starter}"
    work += f" with {plan.service.title}" if plan.service else ""
    work += ", after a check" if plan.check else ""
    joining = plan_joining(context, call.placement, work, plan.command.words)
    if call.is_dry:  # As if all nodes were like this one.
        job, own = with_all_nodes(context.job), joining.own
        nodes = tuple(node.replace(slots=own.slots, gpus=own.gpus) for node in job.nodes)
        return _coordinate(context.replace(job=job.replace(nodes=nodes)), call, None)
    if context.job.node_rank:
        return _follow(context, call, joining, report_file)
    with lead(context, joining) as launch:
        result = launch.result = _coordinate(launch.context, call, report_file)
    return result


def _coordinate(context: LaunchContext, call: RunCall, report_file: ReportFile | None) -> RunResult:
    layout = find_layout(
        context, call.placement, call.plan.command, context.start_timeout, may_assume=call.is_dry
    )
    if call.plan.service:
        from .coordinator.service import place_service  # Most launches have none.

        layout = place_service(call.plan.service, layout, call.plan.service_nodes)
    _check_ranks(call.plan, layout)
    plan = review_command(context, call.plan, layout, will_requeue=call.requeue.is_wanted)
    if call.is_dry:
        return _dry_run(context, plan, layout, call.captured)
    if plan.output.log_dir:
        from .coordinator.log_name import claim_log_name  # Most launches keep no logs.

        first_log = "attempt1.mpirun.log" if plan.mpirun else "attempt1.rank0.log"
        plan = plan.replace(log_name=claim_log_name(context, plan.output.log_dir, first_log))
    result = _run(context, plan, layout, call.requeue, report_file, call.captured)
    return _conclude(context, result, call.requeue, report_file)


def _follow(
    context: LaunchContext, call: RunCall, joining: Joining, report_file: ReportFile | None
) -> RunResult:
    from .doctor.before_launch import check_spec  # Slow to import.
    from .peers.follower import Follower

    plan, nowhere = call.plan, Layout(())

    def make_spec(theirs: LaunchSpec) -> LaunchSpec:
        if isinstance(theirs.task, Examine):
            return check_spec(context, plan)
        attempt = theirs.task.attempt if isinstance(theirs.task, RunRanks) else 1
        return plan.spec(context, nowhere, int(attempt))

    on_output = call.captured.add if call.captured else None
    with standard_input(plan.stdin, plan.retry.tries) as source:
        follower = Follower(context, joining, make_spec, on_output, source)
        result = run_result_from_json(follower.follow(plan.retry.longest_pause))
    if result.failure:
        summary.print_failure(result.failure)
    if report_file:
        report_file.save(result)
    return result


def _check_ranks(plan: RunPlan, layout: Layout) -> None:
    """Check that the ranks which the options name exist."""
    count = sum(plan.process_counts(layout))
    if plan.stdin and (plan.stdin.rank or 0) >= count:
        raise InputError(f"`stdin` must be a rank below {count}, not {plan.stdin.rank}")
    if plan.output.ranks and min(plan.output.ranks) >= sum(layout.slots):
        warn(f"there is no rank {min(plan.output.ranks)}, so no output will be shown")


def _open_report(path: str | None, context: LaunchContext, plan: RunPlan) -> ReportFile | None:
    if path is None:
        return None

    from .coordinator.report_file import ReportFile  # Slow to import.

    return ReportFile(path, context, plan.command.words)


def _dry_run(
    context: LaunchContext, plan: RunPlan, layout: Layout, captured: CapturedOutput | None
) -> RunResult:
    from .dry_run import describe_plan  # Slow to import.

    text = os.fsencode(describe_plan(context, plan, layout))
    if captured:
        captured.add("", Output(STDOUT, text))
    else:
        context.print(STDOUT, text)
    return RunResult(0, "dry-run")


def _run(
    context: LaunchContext,
    plan: RunPlan,
    layout: Layout,
    requeue: Requeue,
    report_file: ReportFile | None,
    captured: CapturedOutput | None,
) -> RunResult:
    """Check the nodes if that is wanted, and then run the attempts."""
    unfit: tuple[str, ...] = ()
    if plan.check:
        from .doctor.before_launch import check_before_launch  # Slow to import.

        checked = check_before_launch(context, plan, layout)
        if isinstance(checked, RunResult):
            return checked
        layout, unfit = checked.layout, checked.exclude
    with standard_input(plan.stdin, plan.retry.tries) as source:
        attempts = Attempts(context, plan, layout, requeue, report_file)
        result = attempts.run(source, captured.add if captured else None)
    exclude = (
        tuple(dict.fromkeys(unfit + result.exclude)) if context.job.scheduler != "local" else ()
    )
    return result.replace(exclude=exclude)


def _conclude(
    context: LaunchContext, result: RunResult, requeue: Requeue, report_file: ReportFile | None
) -> RunResult:
    """Requeue the job if that is due, give the last advice, and write the report."""
    if result.outcome == "requeued":
        if report_file:
            report_file.save_draft(result)
        requeue.await_other_launches()
        try:
            requeue.carry_out()
        except DistHelpersError as error:
            report_failure(f"error: {error}")
            failure = Failure(str(error), error.exit_status)
            result = result.replace(status=failure.status, outcome="failed", failure=failure)
    if result.attempts:  # Otherwise the doctor has just given it.
        summary.print_exclusion(context, result.exclude)
    if report_file:
        report_file.save(result)
    if result.outcome == "requeued":
        # The script must not run its next lines as if the work were over.
        context.inbox.urgent = ()
        context.inbox.sleep(_TERM_SECONDS)
    return result
