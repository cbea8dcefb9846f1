"""Tells people what a launch starts, and how it went."""

from __future__ import annotations

from collections.abc import Sequence

from ...hostlists import compress_hostlist
from ...system.log import report, report_failure
from ..diagnosis.evidence import Failure
from ..diagnosis.folding import sorted_hostlist
from ..diagnosis.stacks import stack_rows
from .context import LaunchContext

_LONGEST_HOSTLIST = 60
_ADVICE = {
    "program": "this looks like a fault of the program or its input, and not of a node",
    "memory": "use a smaller batch or fewer data loaders, or spread the work over more nodes",
    "hardware": "tell your site's administrators, with that line",
    "network": "`dist_doctor` checks the nodes' links",
}


def print_failure(failure: Failure) -> None:
    """Say what has happened, where the ranks stood, what was printed, and what to do."""
    heading, lines, rows = failure.reason, failure.last_lines, stack_rows(failure.stacks)
    if failure.cause == "hang":  # The lines are a waiting rank's.
        lines = lines[-1:]
    elif lines:
        heading += "; its last lines:"
        if len(rows) == 1 and any('File "' in line for line in lines):  # They show the same stack.
            rows = []
    report_failure("\n".join([heading, *(f"  | {line}" for line in lines), *rows]))
    if advice := failure.advice or _ADVICE.get(failure.cause):
        report(advice)


def print_exclusion(context: LaunchContext, hosts: Sequence[str]) -> None:
    if hosts and (advice := context.scheduler.advice.exclude):
        report(f"if the hardware is at fault, {advice.format(hosts=sorted_hostlist(hosts))}")


def describe_launch(hosts: Sequence[str], ranks: int, starter: str, presets: Sequence[str]) -> str:
    """Return the one line that says what a launch starts."""
    where, fabric = describe_hosts(hosts), "+".join(presets) or "none"
    return f"starting {_counted(ranks, 'rank')} on {where} {starter}, fabric {fabric}"


def describe_hosts(hosts: Sequence[str]) -> str:
    hostlist, count = compress_hostlist(hosts), _counted(len(hosts), "node")
    return f"{count} ({hostlist})" if len(hostlist) <= _LONGEST_HOSTLIST else count


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
