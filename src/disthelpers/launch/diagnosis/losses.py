"""Decides which nodes are lost, and whether a launch is cancelled or suspended."""

from __future__ import annotations

import signal
from collections.abc import Collection, Mapping

from ...errors import DeadlineError
from ...system.log import STDERR
from ...system.signals import signal_name
from .causes import out_of_memory
from .evidence import Failure, NodeLoss, Verdict

# Nodes that fell silent together reach the time-out up to two of their twelve heartbeats apart.
_SILENT_TOGETHER = 10 / 12

# If an agent can still tell us this, its link works, and we were the ones who did not answer.
GAVE_UP = NodeLoss("it lost contact with this host, and ended its ranks", implicates_host=False)


def silent_nodes(
    silence: Mapping[str, float], timeout: float, own_node: str | None
) -> dict[str, NodeLoss]:
    """Return the nodes that are dead or cut off.

    ``silence`` has the seconds since each agent's last message. ``own_node`` is the coordinator's
    node, if it is one of the launch's. When all others are silent, it is the one that is cut off.
    """
    if max(silence.values(), default=0) < timeout:
        return {}
    silent = [host for host, seconds in silence.items() if seconds >= _SILENT_TOGETHER * timeout]
    if len(silent) > 1 and silence.keys() <= {own_node, *silent}:
        loss = NodeLoss(
            "this host lost contact with it", implicates_host=False, is_unreachable=True
        )
        losses = dict.fromkeys(silent, loss)
        if own_node:
            reason = "it is cut off from all other nodes"
            losses[own_node] = NodeLoss(reason, is_unreachable=own_node in silent)
        return losses
    reason = f"no sign of life for {timeout:g} s; it is dead or cut off"
    return dict.fromkeys(silent, NodeLoss(reason, is_unreachable=True))


def late_nodes(
    hosts: Collection[str], seconds: float, others_answered: bool, starter: str | None
) -> dict[str, NodeLoss]:
    """Return the nodes that missed a deadline. ``starter`` is the program that starts them."""
    reason = f"it did not answer within {round(seconds, 1):g} s"
    if starter and not others_answered:
        reason = f"{starter} did not start the step within {round(seconds, 1):g} s"
    loss = NodeLoss(reason, DeadlineError.exit_status, others_answered, is_unreachable=True)
    return dict.fromkeys(hosts, loss)


def unconnected_nodes(
    reasons: Mapping[str, str], connected: Collection[str], own_node: str | None
) -> dict[str, NodeLoss]:
    """Return the nodes whose agents said that they cannot connect.

    Unless some agent on another host got through, the fault may be the coordinator's firewall.
    """
    others_connected = any(host != own_node for host in connected)
    return {
        host: NodeLoss(reason, implicates_host=others_connected, is_at_start=True)
        for host, reason in reasons.items()
    }


def is_cancel(signalled: Collection[str], node_count: int) -> bool:
    """Say whether stop signals for these agents are a cancel, which reaches all of them."""
    return len(signalled) >= min(2, node_count)


def signalled_node(number: int) -> NodeLoss:
    """Return the loss of a node whose agent alone got a stop signal."""
    return NodeLoss(f"its agent got {signal_name(number)}")


def interruption(cancelled_by: int | None, write_errors: Mapping[int, OSError]) -> Verdict | None:
    """Return the verdict on a launch that is cancelled, or whose output cannot be written."""
    if cancelled_by:
        failure = Failure(f"cancelled by {signal_name(cancelled_by)}", 128 + cancelled_by)
        return Verdict("cancelled", failure)
    if not write_errors:
        return None
    descriptor, error = next(iter(write_errors.items()))
    status = 128 + signal.SIGPIPE if isinstance(error, BrokenPipeError) else 1
    stream = "stderr" if descriptor == STDERR else "stdout"
    return Verdict("output-failed", Failure(f"cannot write to {stream}: {error.strerror}", status))


def over_memory(limit: int | None, status: int, advice: str) -> Failure:
    """Return the failure of a launch that the scheduler has ended for its use of memory."""
    reason = f"the scheduler ended the ranks, {out_of_memory(limit)}"
    return Failure(reason, status, cause="memory", advice=advice)


def at_time_limit(cancel: Verdict, advice: str) -> Verdict:
    """Return the verdict on a cancel, given that the job's time limit has caused it."""
    reason = f"{cancel.failure.reason}, as the job has reached its time limit"
    return cancel.replace(failure=cancel.failure.replace(reason=reason, advice=advice))


def is_suspended(suspended: Collection[str], running: Collection[str]) -> bool:
    """Say whether the job is suspended, given the agents that say so and all that still run."""
    return 2 * len(suspended) > len(running)
