"""The agent's part in a launch with a service: it starts that, and finds out when it is ready."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence

from ...errors import DeadlineError, InputError
from ...job.addresses import address_to_publish
from ...job.variables import parse_counts
from ...ports import connection_problem, get_unused_port, lease_ports
from ...rendezvous import rank_env
from ...system import memory, network, ownership, settings, timing
from ...system.clock import countdown
from ..diagnosis.evidence import Process
from ..protocol.messages import (
    LaunchSpec,
    Ready,
    RunService,
    Service,
    ServiceOffer,
    ServiceReady,
    StartFailed,
    StartService,
)
from ..protocol.services import SERVICES, KnownService, ServiceNode, is_open, python_of
from .agent import Agent
from .child import HIDDEN, ChildOptions
from .node import NodeContext, describe_node, prepare_node
from .workspace import NodeWorkspace

# The ranks may need the service while they save. A program can still install its own handler.
_SURVIVE_WARNINGS = "trap '' USR1 USR2; "
_UNTIL_IT_SUCCEEDS = 'until sh -c "$0"; do sleep 1; done'  # One loop needs only one container.


def run_service(agent: Agent, spec: LaunchSpec, _task: RunService) -> None:
    """Run the service on a node that has no ranks."""
    node = describe_node(spec, agent.host)
    prepare_node(spec, node)
    workspace = NodeWorkspace(agent, spec, node.env)
    workspace.prepare()
    with agent.starting():
        await_service(agent, spec, workspace)
        agent.send(Ready())
    agent.wait(lambda: False)


def await_service(agent: Agent, spec: LaunchSpec, workspace: NodeWorkspace) -> dict[str, str]:
    """Start the service if it runs here, wait until it is ready, and return its variables."""
    service = spec.service
    assert service is not None
    if isinstance(spec.task, RunService):
        variables = _ServiceHere(agent, spec, service, workspace).start()
    elif service.first_hosts[0] == agent.host:
        variables = _ServiceHere(agent, spec.as_seen_by_service(0), service, workspace).start()
    else:
        variables = _plain_variables(agent.expect(StartService))
    agent.expect(ServiceReady)
    return variables


def _plain_variables(order: StartService) -> dict[str, str]:
    return {
        "SERVICE_ADDR": order.address,
        "SERVICE_PORT": str(order.port),
        "SERVICE_HOSTS": " ".join(order.hosts),
    }


class _ServiceHere:
    """The service on this node. The nodes in its ``spec`` are the service's."""

    def __init__(
        self, agent: Agent, spec: LaunchSpec, service: Service, workspace: NodeWorkspace
    ) -> None:
        self._agent, self._spec, self._service, self._workspace = agent, spec, service, workspace
        self._node = describe_node(spec, agent.host, one_process=True)
        self._env = _environment(self._node)
        self._address = address_to_publish(
            self._node.job, self._node.env, service.other_than(agent.host)
        ).ip

    def start(self) -> dict[str, str]:
        """Start it, and on its first node wait until it is ready. Return its variables."""
        agent, service = self._agent, self._service
        name = agent.host if self._address in network.resolve(agent.host) else self._address
        agent.send(ServiceOffer(self._address, name, lease_ports(service.ports)))
        order = agent.expect(StartService)
        seconds_left = countdown(service.ready_timeout)
        variables = _plain_variables(order)
        if service.name:
            return variables | self._start_known(SERVICES[service.name], order, seconds_left)
        self._env |= variables
        self._start(service.line, is_shown=True)
        if self._spec.node_rank:
            return variables
        if line := service.ready_command:
            command = ["sh", "-c", _UNTIL_IT_SUCCEEDS, line]
            self._await_command(command, seconds_left, "the ready command did not succeed")
        else:
            self._await_port(order, seconds_left)
        agent.send(ServiceReady())
        return variables

    def _start_known(
        self, known: KnownService, order: StartService, seconds_left: Callable[[], float]
    ) -> dict[str, str]:
        node = self._describe(order)
        defaults = {name: self._env.get(name, value) for name, value in known.defaults.items()}
        variables = defaults | known.variables(node)
        self._env |= _plain_variables(order) | variables
        if command := known.refusal(node):
            self._refuse_if_unsafe(command, seconds_left)
        if known.needs_its_head and not node.is_head:
            self._await_port(order, seconds_left)
        for command in known.commands(node):
            self._start(f"exec {shlex.join(command)}", is_shown=known.is_shown)
        if known.needs_its_head and node.is_head:
            self._await_port(order, seconds_left)
        if node.is_head:
            self._await_command(known.wait_for_nodes(node), seconds_left, "not all nodes joined")
            self._agent.send(ServiceReady())
        return variables

    def _describe(self, order: StartService) -> ServiceNode:
        own, workspace = self._node.own, self._workspace
        return ServiceNode(
            python=python_of(self._spec.command),
            head=order.address,
            port=order.port,
            count=len(order.hosts),
            workers=sum(parse_counts(self._spec.slots) or []),
            is_head=self._spec.node_rank == 0,
            address=self._address,
            spare_port=get_unused_port(),
            slots=own.slots or 1,
            cpus=rank_env.usable_cpus(self._node.scheduler, self._node.cpus),
            gpus=own.gpus or 0,
            memory=memory.memory_limit(),
            directory=workspace.directory,
            short_directory=str(workspace.short_directory),
            is_open=is_open(self._service.name, self._env, self._spec.container),
            secret=self._service.secret,
            secret_file=workspace.save("secret", self._service.secret),
        )

    def _start(self, line: str, *, is_shown: bool) -> None:
        agent, output, name = self._agent, self._spec.output, self._service.name
        options = ChildOptions(
            Process(self._service.title, is_service=True),
            label=f"[{agent.host}:{name or 'service'}] " if output.label else "",
            is_shown=is_shown and output.ranks is None,
            log=agent.output.open_log(f"service{self._spec.node_rank}.log"),
        )
        self._workspace.start(["sh", "-c", _SURVIVE_WARNINGS + line], self._env, options)

    def _refuse_if_unsafe(self, command: Sequence[str], seconds_left: Callable[[], float]) -> None:
        child = self._workspace.start(
            command, self._env, HIDDEN.replace(gets_warning_signals=False)
        )
        if not self._agent.wait(lambda: child.has_exited, seconds_left()):
            self._give_up("its Python did not answer", "")
        if child.tree.status == InputError.exit_status:
            self._fail(" ".join(child.last_lines[-1:]), InputError.exit_status)

    def _await_port(self, order: StartService, seconds_left: Callable[[], float]) -> None:
        has_warned = False
        while problem := connection_problem(order.address, order.port, timing.AGAIN):
            if seconds_left() <= 0:
                where = f"{order.address}, port {order.port}"
                self._give_up(f"nothing accepted connections at {where}", problem)
            self._agent.wait(lambda: False, timing.POLL * 2)
            is_local = not has_warned and not connection_problem("localhost", order.port, 1)
            if is_local and connection_problem(order.address, order.port, timing.AGAIN):
                has_warned = True
                text = "the service listens only on loopback; have it listen on 0.0.0.0"
                self._agent.send_notice("warning", f"{self._agent.host}: {text}")

    def _await_command(
        self, command: Sequence[str], seconds_left: Callable[[], float], failure: str
    ) -> None:
        options = HIDDEN.replace(gets_warning_signals=False)
        while True:
            child = self._workspace.start(command, self._env, options)
            self._agent.wait(lambda: child.has_exited, seconds_left())  # noqa: B023
            if child.tree.status == 0:
                return
            if seconds_left() <= 0:
                self._give_up(failure, " ".join(child.last_lines[-1:]))
            self._agent.wait(lambda: False, 1)

    def _give_up(self, failure: str, detail: str) -> None:
        seconds = self._service.ready_timeout
        reason = f"{self._service.title} was not ready within {seconds:g} s, as {failure}"
        reason += f" ({detail})" if detail else ""
        self._fail(reason, DeadlineError.exit_status)

    def _fail(self, reason: str, status: int) -> None:
        """Fail the attempt, and wait to be stopped."""
        self._agent.status = status
        self._agent.send(StartFailed(reason, status, implicates_host=False))
        self._agent.wait(lambda: False)


def _environment(node: NodeContext) -> dict[str, str]:
    """Return the service's environment, in which it is one process on each of its nodes."""
    env = ownership.applied(node.env, dict.fromkeys(node.scheduler.unasked_variables()))
    env = ownership.applied(env, rank_env.node_variables(node.job, env, has_been_warned=True))
    env |= rank_env.task_variables(node.job, node.layout, node.scheduler)
    return env | {settings.IN_SERVICE: "1"}
