"""Decides each fabric variable: the user's value, else the site's, else a preset's."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from ..job import Job
from ..job.addresses import address_in_job, choose_address
from ..system import network, ownership, settings
from ..system.machine import Machine
from ..system.ownership import MARKER_PREFIX, UNSET, Changes
from ..system.record import Record
from .libraries import configured_values
from .presets import PRESETS, Context, Notice, Offer, control_interface
from .request import Request
from .variables import MIOPEN_CACHE, is_fabric_variable, miopen_directory

PRESET_SCOPE, SITE_SCOPE = "fabric", "site"
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_BEFORE = f"{MARKER_PREFIX}BEFORE_"  # Keeps the user's value that a site file extends or unsets.


class Decision(Record):
    """One variable's value."""

    value: str
    origin: str  # "user", "site file PATH:LINE", "preset NAME", or the path of a library's file.
    reason: str = ""
    scope: str | None = None  # None if the value is not ours to export.
    users_value: str | None = None  # What a later load puts back.

    @property
    def unsets(self) -> bool:
        return self.scope == UNSET


class Plan(Record):
    request: Request
    job: Job
    presets: list[str]
    context: Context
    decisions: dict[str, Decision]  # Every variable that a site file or a preset has a value for.
    given: dict[str, Decision]  # The fabric variables whose values come from no preset.
    notices: list[Notice]

    def changes(self, env: Mapping[str, str]) -> Changes:
        """Return what to export, and what to unset of an earlier plan. The markers come last."""
        changes = _undo(env)
        for name, decision in self.decisions.items():
            if not decision.scope:
                continue
            if decision.unsets:
                changes |= {name: None, MARKER_PREFIX + name: UNSET}
            else:
                changes |= ownership.claim(name, decision.value, decision.scope)
            if decision.users_value is not None:
                changes[_BEFORE + name] = f"user={decision.users_value}"
            elif _BEFORE + name in env:
                changes[_BEFORE + name] = None
        changes[settings.LOADED_FABRIC] = self.request.encoded()
        return dict(sorted(changes.items(), key=lambda item: item[0].startswith("DISTHELPERS_")))


def make_plan(
    request: Request,
    machine: Machine,
    job: Job,
    env: Mapping[str, str],
    *,
    is_reload: bool = False,
    for_mpi: bool = False,
) -> Plan:
    """Decide each variable for this machine.

    In a reload, a variable that the user has changed since the load stays the user's.

    Open MPI refuses an inclusion of interfaces beside an exclusion, which a later command line may
    have. So its variable is set only ``for_mpi``, where we write that line, or in an MPI rank.
    """
    # Starting from the environment as it was before any load makes a second load harmless.
    original = ownership.applied(env, _undo(env))
    ours = ownership.owned(original)
    users = {name: value for name, value in original.items() if name not in ours}
    in_files = configured_values(env, machine.root)
    configured = {name: Decision(value, path) for name, (value, path) in in_files.items()}
    # A Decision for every variable would slow each agent's start, so `offer` looks up the rest.
    given = configured | {
        name: Decision(value, "user")
        for name, value in users.items()
        if is_fabric_variable(name) or name in in_files
    }
    decisions: dict[str, Decision] = {}

    def offer(name: str, offered: Decision) -> None:
        held = decisions.get(name) or given.get(name)
        if held is None and name in users:
            held = Decision(users[name], "user")
        is_forced = request.force and held and not held.scope and not (is_reload and name in users)
        if held is None or is_forced:
            decisions[name] = offered
            given.pop(name, None)
        elif name not in decisions:
            wish = "unsets it" if offered.unsets else f"has {offered.value}"
            decisions[name] = held.replace(reason=f"kept; the {offered.origin} {wish}")

    for name, offered in _site_decisions(request, env, original, is_reload).items():
        if offered.scope and (offered.users_value is None or name not in users):
            offer(name, offered.replace(users_value=None))
        else:
            decisions[name] = offered
    given |= decisions

    settled = dict(original)
    for name, decision in decisions.items():
        if decision.unsets:
            settled.pop(name, None)
            del given[name]
            if name in configured:  # The library falls back on its file.
                given[name] = configured[name]
    settled |= {name: decision.value for name, decision in given.items()}
    notices = []
    presets = request.presets_for(machine)
    interface = _interface(machine, job, settled, presets) if presets else None
    for_mpi |= job.launcher is not None and any(name in env for name in _MPI_RANKS)
    cache = _kernel_cache(job, env)
    context = Context(machine, settled, cache, interface, request.names, for_mpi)
    for preset, advice in _advice(presets, context):
        if isinstance(advice, Notice):
            notices.append(advice)
        else:
            variable, value = advice
            reason = f"{variable.reason} ({variable.source})"
            offer(variable.name, Decision(value, f"preset {preset}", reason, PRESET_SCOPE))
    # A line such as `export NCCL_X=1` in a library's file has a key that only contains the name.
    reviewed = {
        name: decision
        for name, decision in given.items()
        if is_fabric_variable(name) or (name in in_files and "NCCL_" in name)
    }
    return Plan(request, job, presets, context, decisions, reviewed, notices)


def _kernel_cache(job: Job, env: Mapping[str, str]) -> str:
    """Return MIOpen's directory. That of a launch of ours is removed with the launch."""
    if job.launcher == "dist_run":
        return miopen_directory(job.job_id, job.launch_id)
    for_job, inherited = miopen_directory(job.job_id), env.get(MIOPEN_CACHE.name, "")
    return inherited if inherited.startswith(f"{for_job}-") else for_job


def _advice(presets: list[str], context: Context) -> Iterator[tuple[str, Notice | Offer]]:
    """Yield what the presets offer and notice, each with its preset's name."""
    for name in presets:
        if not PRESETS[name].is_present(context.machine):
            yield name, Notice(f"found no {name} hardware, so only its general variables are set")
        yield from ((name, advice) for advice in PRESETS[name].advise(context))
    yield from ((presets[0], advice) for advice in control_interface(context))


def _undo(env: Mapping[str, str]) -> Changes:
    """Return the changes that take an earlier load back."""
    changes: Changes = {}
    for name in (*ownership.owned(env, PRESET_SCOPE, SITE_SCOPE), *_marked_unset(env)):
        marker, before = MARKER_PREFIX + name, env.get(_BEFORE + name)
        if env[marker] != UNSET or name not in env:  # Otherwise the user has set it since.
            changes[name] = None if before is None else before.partition("=")[2]
        changes[marker] = None
        if before is not None:
            changes[_BEFORE + name] = None
    return changes


def _marked_unset(env: Mapping[str, str]) -> list[str]:
    """Return the variables that an earlier load has unset."""
    markers = (name for name in env if name.startswith(MARKER_PREFIX))
    return [name.removeprefix(MARKER_PREFIX) for name in markers if env[name] == UNSET]


def _site_decisions(
    request: Request, env: Mapping[str, str], original: Mapping[str, str], is_reload: bool
) -> dict[str, Decision]:
    """Return what the site files want. Those with a ``users_value`` need no force."""
    if not request.files:
        return {}
    if is_reload and not all(map(os.path.isfile, request.files)):  # Only the batch host has one.
        scopes = dict.fromkeys(ownership.owned(env, SITE_SCOPE), SITE_SCOPE)
        scopes |= {name: UNSET for name in _marked_unset(env) if name not in env}
        return {
            name: Decision(env.get(name, ""), "site file", "", scope, original.get(name))
            for name, scope in scopes.items()
        }

    from .site_file import is_extended, read_site_files  # Slow to import.

    loaded = {name: value for name, value in env.items() if name not in original}
    decisions = {}
    for name, entry in read_site_files(request.files, original, loaded).items():
        scope = UNSET if entry.value is None else SITE_SCOPE
        decision = Decision(entry.value or "", f"site file {entry.place}", scope=scope)
        if entry.replaces_users and name in original:
            # No load has set the present value, but the user may have added to one that did.
            is_users = name in env and ownership.scope_of(env, name) is None
            was_loaded = env.get(MARKER_PREFIX + name, "").startswith(f"{SITE_SCOPE}=")
            if is_users and was_loaded and entry.value and is_extended(env[name], entry.value):
                decision = Decision(env[name], "user", f"kept; it has what {entry.place} adds")
            elif not (is_users and is_reload) and (request.force or entry.value != original[name]):
                decision = decision.replace(users_value=original[name])
        decisions[name] = decision
    return decisions


def _interface(
    machine: Machine, job: Job, env: Mapping[str, str], presets: list[str]
) -> str | None:
    """Return the interface that leads to the other nodes, unless naming one would be a guess."""
    wanted = env.get(settings.INTERFACE, "")
    addresses = list(machine.addresses)
    if "slingshot" in presets and not wanted:
        on_slingshot = [
            address
            for address in addresses
            if address.interface in machine.slingshot_interfaces
            and address.is_up
            and network.is_routable(address.ip)
        ]
        addresses = on_slingshot[:1] or addresses
    if machine.root:  # This host's names say nothing about a copied machine.
        best = choose_address(addresses, named=[], other_addresses=[], wanted=wanted)
    else:
        best = address_in_job(job, env, addresses)
    is_guess = best and network.is_host_only(best) and not wanted and (job.num_nodes or 1) < 2
    return best.interface if best and not is_guess else None
