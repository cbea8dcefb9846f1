"""``dist_run --check``: examines the nodes of a launch, and puts spares in place of bad ones."""

from __future__ import annotations

from ...errors import Cancelled
from ...hostlists import compress_hostlist
from ...rendezvous.framework_choice import script_to_run
from ...system.log import STDERR, report, report_failure, wants_colour
from ...system.record import Record
from ..coordinator.context import LaunchContext
from ..diagnosis.evidence import Failure
from ..lifecycle.layout import Layout
from ..lifecycle.plan import Command, RunPlan
from ..lifecycle.results import RunResult
from ..lifecycle.summary import describe_replacement
from ..protocol.messages import Examine, LaunchSpec
from .run import examination_spec, examine


class CheckedLayout(Record):
    layout: Layout  # Without the bad nodes.
    exclude: tuple[str, ...]


def check_spec(context: LaunchContext, plan: RunPlan) -> LaunchSpec:
    """Return the check's spec, for a node that runs the command by itself."""
    return examination_spec(context, *_task_and_command(plan), nodes=())


def _task_and_command(plan: RunPlan) -> tuple[Examine, Command]:
    command, commands = plan.command, plan.check_commands
    scripts = script_to_run(command.words)
    task = Examine([command.words[0], *(plan.mpirun or [])[:1]], scripts, commands)
    if container := command.container:  # The programs are in its image, which may not be here yet.
        task = Examine((), container.needed_paths, commands)
        with_values = {
            name: value for name, value in container.variables.items() if value is not None
        }
        command = command.with_variables(with_values)
    return task, command


def check_before_launch(
    context: LaunchContext, plan: RunPlan, layout: Layout
) -> CheckedLayout | RunResult:
    """Return the nodes to launch on, or the launch's result if it cannot start."""
    task, command = _task_and_command(plan)
    try:
        result = examine(
            context, [*layout.all_nodes, *layout.spares], task, command, context.start_timeout
        )
    except Cancelled as error:
        report_failure(str(error))
        return RunResult(error.exit_status, "cancelled", Failure(str(error), error.exit_status))
    text = result.as_text(colour=wants_colour(STDERR))
    context.console.write(STDERR, f"{text}\n".encode(errors="backslashreplace"))
    context.flush()

    bad = set(result.bad_nodes)
    layout = layout.replace(spares=tuple(node for node in layout.spares if node.name not in bad))
    to_replace = [host for host in layout.all_hosts if host in bad]
    for host in to_replace:
        if not layout.spare_for(host):
            failure = Failure(f"the check failed on {compress_hostlist(result.bad_nodes)}", 1)
            return RunResult(1, "check-failed", failure, result.exclude)
        report(describe_replacement(layout, host))
        layout = layout.with_spare_for(host)
    return CheckedLayout(layout, result.exclude)
