"""The agent's task for `dist_doctor`."""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ...rendezvous.head import Endpoint
from ...rendezvous.rank_env import usable_cpus
from ...system import ownership, timing
from ...system.clock import countdown
from ...system.machine import read_machine
from ..protocol.messages import DoctorTask, Examined, LaunchSpec, Measure, Probe, Ready
from . import probe
from .agent import Agent
from .child import HIDDEN, Child
from .facts import (
    Facts,
    bad_names,
    interface_facts,
    missing_files,
    shared_memory,
    with_hardware,
    with_settings,
)
from .node import NodeContext, describe_node

_CALLS_PER_SECOND = 500  # That the head can answer.


def examine_node(agent: Agent, spec: LaunchSpec, task: DoctorTask) -> None:
    """Gather this node's facts, call its neighbours, and answer their calls until stopped."""
    node = describe_node(spec, agent.host)
    facts = interface_facts(node.job, node.env, node.other_node)
    users_address = ownership.users_value(node.env, "MASTER_ADDR")
    if node.job.node_rank == 0 and users_address:  # The ranks would call the head there.
        facts = facts.replace(address=users_address, has_users_address=True)
    endpoint = None
    if facts.own_address and node.other_node:
        endpoint = Endpoint(facts.address, probe.answer_calls(spec.id, agent.host))
    agent.send(Ready(endpoint))

    with suppress(OSError):  # The check of the files reports it.
        os.chdir(spec.directory)
    commands = {
        line: agent.start(["/bin/sh", "-c", line], node.env, HIDDEN) for line in task.commands
    }
    facts = _with_local_facts(facts, node, spec, task)

    order = agent.expect(Probe)
    seconds_left = countdown(order.deadline - agent.link.now())
    if endpoint:
        seconds = min(timing.ANSWER + (node.job.num_nodes or 1) / _CALLS_PER_SECOND, seconds_left())
        facts = facts.replace(
            calls=probe.call_all(spec.id, facts.own_address, order.callees, seconds),
            bad_names=bad_names(agent.host, order.callees),
        )
    agent.wait(lambda: all(child.has_exited for child in commands.values()), seconds_left())
    facts = facts.replace(
        clock=time.time() - agent.link.now(), failed_commands=list(_failures(commands))
    )
    if not task.bandwidth or not endpoint:
        agent.send(Examined(vars(facts)))
        agent.wait(lambda: False)
        return

    from .bandwidth import BandwidthTest  # Few examinations have it.

    test = BandwidthTest(agent, spec.id, facts.own_address, node.env)
    agent.send(Examined(vars(facts.replace(bandwidth_ports=test.ports))))
    while True:
        agent.send(test.measure(agent.expect(Measure)))


def _with_local_facts(facts: Facts, node: NodeContext, spec: LaunchSpec, task: DoctorTask) -> Facts:
    facts = with_hardware(facts, read_machine(), node.env)
    facts = with_settings(facts, node.job, node.env)
    missing = missing_files(spec.directory, task.programs, task.paths, spec.container, node.env)
    return facts.replace(
        cpus=usable_cpus(node.scheduler, node.cpus),
        locked_memory=resource.getrlimit(resource.RLIMIT_MEMLOCK),
        is_root=os.geteuid() == 0,
        shared_memory=shared_memory(),
        missing_files=list(missing),
    )


def _failures(commands: Mapping[str, Child]) -> Iterator[str]:
    for line, child in commands.items():
        if child.tree.status is None:
            yield f"`{line}` did not finish in time"
        elif child.tree.status:
            yield ": ".join([f"`{line}` exited with {child.tree.status}", *child.last_lines[-1:]])
