"""Loads the fabric variables, first in a script and then again on each node."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from ..job import Job, discover
from ..job.discovery import is_script_for_others
from ..system import ownership, settings
from ..system.log import warn
from ..system.machine import read_machine
from ..system.ownership import Changes
from .plan import Plan, make_plan
from .request import Request, parse_request


def load_fabric_env(
    *presets: str | os.PathLike[str],
    force: bool = False,
    sysroot: str | os.PathLike[str] | None = None,
) -> dict[str, str]:
    """Put the fabric variables that this node needs into ``os.environ``, and return them.

    In the script of a job with other nodes, only those that hold on all of them are set.

    Call it before NCCL starts. Your own values are kept, unless a site file extends or unsets them.
    What an earlier call did is taken back if it no longer applies.

    Args:
        presets: Preset names and paths of site files, which add to the files in
            ``DISTHELPERS_FABRIC``. The default is the presets there, or else ``auto``.
        force: Also replace your own values.
        sysroot: A copy of another machine's ``sys``, ``proc``, ``dev`` and ``etc`` to read instead.
    """
    plan = plan_fabric(presets, os.environ, force=force, sysroot=sysroot)
    warn_about(plan)
    return ownership.export(changes_to_export(plan, os.environ))


def fabric_env(
    *presets: str | os.PathLike[str],
    force: bool = False,
    sysroot: str | os.PathLike[str] | None = None,
) -> dict[str, str]:
    """Return the variables that `load_fabric_env` would set, and change nothing.

    The ``DISTHELPERS_*`` entries let tasks compute the values again on their own nodes.

    Args:
        presets: Preset names and paths of site files, as for `load_fabric_env`.
        force: Also return variables that you have set yourself.
        sysroot: A copy of another machine's ``sys``, ``proc``, ``dev`` and ``etc`` to read instead.
    """
    plan = plan_fabric(presets, os.environ, force=force, sysroot=sysroot)
    warn_about(plan)
    warn_about_unsetting(plan, os.environ)
    return ownership.applied({}, changes_to_export(plan, os.environ))


def plan_fabric(
    presets: Iterable[str | os.PathLike[str]],
    env: Mapping[str, str],
    *,
    force: bool = False,
    sysroot: str | os.PathLike[str] | None = None,
) -> Plan:
    """Decide the variables for this machine."""
    request = parse_request(presets, env, force=force)
    return make_plan(request, read_machine(sysroot), discover(env, need_counts=False), env)


def changes_to_export(plan: Plan, env: Mapping[str, str]) -> Changes:
    """Return the plan's changes, or in a job's script those that hold on all its nodes."""
    changes = plan.changes(env)
    if plan.context.machine.root or not (plan.presets or plan.request.files):
        return changes
    if not is_script_for_others(plan.job, env):
        return changes

    from .all_nodes import for_all_nodes  # Slow to import.

    return for_all_nodes(plan, changes, env)


def site_changes(
    presets: Iterable[str | os.PathLike[str]], job: Job, env: Mapping[str, str]
) -> Changes:
    """Load only the site files, and leave the presets to `replan_fabric` on each node."""
    request = parse_request(presets, env)
    plan = make_plan(request.replace(names=("none",)), read_machine(), job, env)
    return plan.changes(env) | {settings.LOADED_FABRIC: request.encoded()}


def replan_fabric(job: Job, env: Mapping[str, str], *, for_mpi: bool = False) -> Plan:
    """Decide again, for this node, what an enclosing script has loaded."""
    request = Request.decoded(env[settings.LOADED_FABRIC])
    return make_plan(request, read_machine(), job, env, is_reload=True, for_mpi=for_mpi)


def warn_about(plan: Plan) -> None:
    for text in warnings_of(plan):
        warn(text)


def warnings_of(plan: Plan) -> list[str]:
    """Return the warnings of faulty hardware, and of given values that cannot work on it."""
    texts = [notice.text for notice in plan.notices]
    if not plan.given and not plan.request.files:
        return texts

    from .review import review  # Slow to import.

    serious = (finding for finding in review(plan) if finding.verdict.is_serious)
    return texts + [f"{finding.setting}: {finding.verdict.text}" for finding in serious]


def warn_about_unsetting(plan: Plan, env: Mapping[str, str]) -> None:
    """Warn of each variable that a site file unsets, for a result that can only hold values."""
    for name, decision in plan.decisions.items():
        if decision.unsets and name in env:
            warn(f"the {decision.origin} unsets {name}, which a list of values cannot do")


def warn_about_node(plan: Plan, job: Job) -> None:
    """Warn, once for each node, of what is particular to this node."""
    for notice in plan.notices:
        if notice.is_about_this_node and job.local_rank == 0:
            warn(f"{job.node_name}: {notice.text}")
