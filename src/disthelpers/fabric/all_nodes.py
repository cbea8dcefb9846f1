"""Which fabric variables a job's script may export, since they reach all its nodes."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ..errors import DistHelpersError
from ..job.discovery import discover, discover_allocation
from ..job.schedulers import find_scheduler
from ..job.transports import choose_transport
from ..system import ownership, settings, timing
from ..system.clock import countdown
from ..system.interpreter import own_command
from ..system.log import warn
from ..system.machine import read_machine
from ..system.ownership import Changes
from . import variables
from .plan import PRESET_SCOPE, SITE_SCOPE, Plan, make_plan
from .request import Request

Values = Mapping[str, str]


def for_all_nodes(plan: Plan, changes: Changes, env: Mapping[str, str]) -> Changes:
    """Return a plan's changes with only the values that every node would choose too."""
    loaded = ownership.applied(env, changes)
    ours = {name: loaded[name] for name in ownership.owned(loaded, PRESET_SCOPE)}
    answers = ask_nodes(loaded)
    common = _common(answers) if answers else _independent_of_the_host(plan, ours)
    unwanted = [name for name in ours if name not in common]
    for name in ownership.owned(loaded, SITE_SCOPE):
        # It has a line such as `X=/etc/$HOSTNAME`, and no value of the user's to keep.
        if answers and name not in common and plan.decisions[name].users_value is None:
            unwanted.append(name)
        common.pop(name, None)
    changes = dict(changes)
    for name in unwanted:
        changes |= ownership.release(loaded, name)
    for name, value in common.items():
        if name in ours or name not in loaded:
            changes |= ownership.claim(name, value, PRESET_SCOPE)
    needed = (item for item in changes.items() if item[1] is not None or item[0] in env)
    return dict(sorted(needed, key=lambda item: item[0].startswith("DISTHELPERS_")))


def common_interface(env: Mapping[str, str]) -> str | None:
    """Return the interface that leads to the others, if it has the same name on all nodes."""
    name = variables.GLOO_INTERFACE.name
    asked = ownership.applied(env, {name: None, settings.LOADED_FABRIC: "tcp"})
    return _common(ask_nodes(asked)).get(name)


def ask_nodes(env: Mapping[str, str]) -> list[Values]:
    """Return what each node would load, or nothing unless one short launch reaches them all."""
    scheduler = find_scheduler(env)
    if not scheduler.launcher:
        return []
    try:
        job = discover_allocation(scheduler)
        transport = choose_transport(job, scheduler, env)
        if transport.has_pipes or not job.nodes:
            return []
        starts = transport.commands([node.name for node in job.nodes], "disthelpers")
        query = own_command("__main__", "_fabric")
        output = _run(
            [transport.command_line(start.words, query) for start in starts],
            transport.starting_environment(),
            settings.timeout(env, timing.REMOTE),
        )
    except (DistHelpersError, OSError):  # As in a container, which has no scheduler's programs.
        return []
    answers = re.findall(r"(?m)fabric (\{.*\})$", output)  # A task prolog may print too.
    if len(answers) != len(job.nodes):
        warn(
            f"only {len(answers)} of {len(job.nodes)} nodes told {transport.program} their "
            "interfaces, so none is named here; dist_run and `disthelpers exec` still name them"
        )
        return []
    return list(map(json.loads, answers))


def answer(env: Mapping[str, str]) -> bytes:
    """On a node, return its line for `ask_nodes`."""
    request = Request.decoded(env[settings.LOADED_FABRIC])
    job = discover(env, need_counts=False)
    plan = make_plan(request, read_machine(), job, env, is_reload=True)
    scopes = (PRESET_SCOPE, SITE_SCOPE)
    values = {name: it.value for name, it in plan.decisions.items() if it.scope in scopes}
    return os.fsencode(f"fabric {json.dumps(values)}\n")


def _common(answers: Sequence[Values]) -> dict[str, str]:
    first = answers[0] if answers else {}
    return {name: it for name, it in first.items() if all(at.get(name) == it for at in answers)}


def _independent_of_the_host(plan: Plan, values: Values) -> dict[str, str]:
    """Return the values that follow from the user's words, or can do no harm on other hardware."""
    doubtful = {variable.name for variable in variables.OF_ONE_HOST}
    if "efa" not in plan.request.names:
        doubtful.add(variables.EFA_PROVIDER.name)
    wanted = plan.context.env.get(settings.INTERFACE)
    return {
        name: value
        for name, value in values.items()
        if name not in doubtful or value.removeprefix("=") == wanted
    }


def _run(commands: Sequence[Sequence[str]], env: Mapping[str, str], seconds: float) -> str:
    """Run the commands at once, and return the output of those that end in time."""
    seconds_left, output = countdown(seconds), b""
    with ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            processes.append(stack.enter_context(process))
            stack.callback(_end, process)
        try:
            for process in processes:
                output += process.communicate(timeout=max(0, seconds_left()))[0]
        except subprocess.TimeoutExpired as error:
            output += error.output or b""
    return os.fsdecode(output)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # So that it takes its step along.
    try:
        process.wait(timing.NEWS)
    except subprocess.TimeoutExpired:
        process.kill()
