"""The head's part where each node runs the command: it admits the others, and is the coordinator.

Each other node keeps one link to it for the whole launch. No command, path or variable goes from
one node to another.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ... import __version__
from ...errors import Cancelled, DeadlineError, DistHelpersError, InputError
from ...hostlists import check_host_name
from ...job import Node
from ...job.model import with_all_nodes, with_nodes
from ...rendezvous.head import Endpoint
from ...system import log, timing
from ...system.clock import countdown
from ...system.listening import listen
from ...system.ranges import compress_ranges
from ...system.record import Record
from ...system.settings import SECRET
from ...system.signals import signal_name
from ..lifecycle.layout import Placement, plan_layout
from ..protocol.messages import Finish, Hello, NodeCall, Refused
from . import identity
from .channel import Link
from .context import LaunchContext

_R = TypeVar("_R", bound=Record)
_PORT_OFFSET = 1000


class JoinRequest(Record):
    head: Endpoint  # Where the head waits for the others.
    own: NodeCall
    command: Sequence[str]


def plan_joining(
    context: LaunchContext,
    placement: Placement,
    work: str,
    command: Sequence[str] = (),
    name: str | None = None,
) -> JoinRequest:
    """Return how this node joins the others. All must name the same kind of ``work``."""
    if placement.nodes is not None or placement.spare:
        raise InputError("`nodes` and `spare` cannot be used where each node runs the command")
    job = with_all_nodes(context.job)
    rank, (gpus, source) = job.node_rank or 0, context.scheduler.own_gpus()
    own = job.nodes[rank].replace(gpus=gpus)
    alone = with_nodes(job, [own], names=source, slots=source, gpus=source)
    (node,) = plan_layout(alone, placement).nodes
    address, port = context.scheduler.given_head()
    if re.search(rf"(?<![\d.]){port}(?![\d.])", " ".join(command)):  # torchrun --master-port PORT
        port += _PORT_OFFSET if port + _PORT_OFFSET < 2**16 else -_PORT_OFFSET
    call = NodeCall(
        hostname=own.name,
        nodes=len(job.nodes),
        slots=node.slots or 1,
        gpus=gpus,
        user=identity.user_name(),
        job_id=job.job_id,
        work=work,
        name=name,
        number=None,
        command=identity.command_digest(command, rank),
    )
    return JoinRequest(Endpoint(address, port), call, command)


def lead(context: LaunchContext, request: JoinRequest, work: Callable[[LaunchContext], _R]) -> _R:
    """Wait for all nodes, do the work with them, and tell them its result or its error."""
    port = request.head.port
    try:
        listening = listen(port)
    except OSError as error:
        raise DistHelpersError(
            f"cannot listen on port {port} for the other nodes: {error.strerror}; "
            "give all nodes another --master-port"
        ) from None
    if not context.secret:
        log.warn(
            f"{SECRET} is not set, so whoever can reach port {port} can join or disturb this "
            "launch, as with PyTorch's own store"
        )
    head = _Head(context, request)
    context.channel.listen_for_calls(listening, context.secret, head.admit)
    finish = Finish(error="the head has failed")
    try:
        result = work(head.call_roll())
        finish = Finish(result=json.dumps(result, default=vars))
    except DistHelpersError as error:
        finish = Finish(error=str(error), status=error.exit_status)
        raise
    finally:
        head.tell(finish)
    return result


class _Head:
    def __init__(self, context: LaunchContext, request: JoinRequest) -> None:
        self._context, self._calls, self._command = context, context.channel.calls, request.command
        self._own = request.own.replace(
            number=identity.count_launch(0, request.head.port, request.own.command)
        )
        self._ranks = [str(rank) for rank in range(1, self._own.nodes)]
        self._names: dict[str, str] = {}  # By rank, once all nodes have joined.
        self._contradiction = ""  # Between nodes of this launch, so that it cannot work.
        self._is_over = False
        self._turned_away: dict[str, str] = {}  # Why, by rank.
        self._first_called: dict[str, float] = {}  # By identity, of calls for a rank that is taken.

    def admit(self, hello: Hello) -> str | Refused:
        """Return the name of the node that calls, or why it is not let in."""
        theirs, rank = hello.call, hello.host
        if self._contradiction:
            return Refused(self._contradiction, InputError.exit_status)
        if self._is_over:
            return Refused("it is still ending its last launch", is_final=False)
        if hello.version != __version__:
            problem = f"it has disthelpers {hello.version}, and the head has {__version__}"
            return self._turn_away(rank, f"node rank {rank}", problem)
        if theirs is None or not rank.isdecimal():
            return Refused("this port is for the nodes of a launch")
        try:
            who = f"node rank {rank} on {check_host_name(theirs.hostname)}"
        except InputError as error:
            return Refused(str(error), error.exit_status)
        ours = self._own.replace(command=identity.command_digest(self._command, int(rank)))
        if differs := identity.difference(ours, theirs, has_secret=bool(self._context.secret)):
            return self._turn_away(rank, who, differs)
        if theirs.nodes != ours.nodes or rank not in self._ranks:
            problem = f"is one of {theirs.nodes} nodes, and the head one of {ours.nodes}"
            return self._contradict(f"{who} {problem}")
        name = self._names.get(rank, rank)
        return self._replace(self._calls[name], hello, who) if name in self._calls else name

    def call_roll(self) -> LaunchContext:
        """Return the context with the nodes as they describe themselves."""
        context = self._context
        seconds_left, reminder = countdown(context.start_timeout), countdown(timing.ANSWER)
        while missing := [rank for rank in self._ranks if not self._is_connected(rank)]:
            listed = compress_ranges(map(int, missing))
            if number := context.inbox.stop_signal:
                raise Cancelled(signal_name(number), number)
            if seconds_left() <= 0:
                why = next(filter(None, map(self._turned_away.get, missing)), "")
                waited = f"{context.start_timeout:g} s{why and f'; turned away was {why}'}"
                raise DeadlineError(f"node rank {listed} did not join within {waited}")
            if reminder() <= 0:
                log.inform(f"waiting up to {seconds_left():.0f} s for node rank {listed}")
                reminder = countdown(float("inf"))
            self._serve(seconds_left())
            if self._contradiction:
                raise InputError(self._contradiction)
        calls = [self._own, *(_call_of(self._calls[rank]) for rank in self._ranks)]
        names = [call.hostname for call in calls]
        if len(set(names)) < len(names):  # Such as three terminals on one machine.
            names = [f"{name}-{rank}" for rank, name in enumerate(names)]
        self._names = dict(zip(self._ranks, names[1:]))
        links = [self._calls.pop(rank) for rank in self._ranks]
        for link, name in zip(links, names[1:]):
            link.host, self._calls[name] = name, link
        nodes = [Node(name, call.slots, call.gpus) for name, call in zip(names, calls)]
        source = "the nodes themselves"
        job = with_nodes(context.job, nodes, names=source, slots=source, gpus=source)
        return context.replace(job=job.replace(primary=names[0], node_name=names[0]))

    def tell(self, finish: Finish) -> None:
        """Send all nodes the result, and wait until each has it, or is gone or silent."""
        self._is_over = True
        self._context.channel.send_to_calls(finish)
        lease = timing.lease(self._context.node_timeout)
        # Nodes that are yet to dial would wait long for a head that is gone.
        latecomers_left = countdown(timing.NEWS if self._contradiction else 0)

        def is_owed(link: Link) -> bool:
            is_alive = not link.has_hung_up and time.monotonic() < link.heard_at + lease
            return is_alive and not link.session.is_delivered

        while latecomers_left() > 0 or any(map(is_owed, self._calls.values())):
            if self._context.inbox.has_second_ctrl_c:
                return
            self._serve(timing.MOMENT)

    def _serve(self, seconds: float) -> None:
        self._context.channel.serve(min(seconds, timing.AGAIN))
        self._context.inbox.wait(0)

    def _is_connected(self, name: str) -> bool:
        return name in self._calls and self._calls[name].connection is not None

    def _replace(self, old: Link, hello: Hello, who: str) -> str | Refused:
        """Admit a node that has been started anew, but no second node of its rank."""
        assert hello.call is not None
        first = self._first_called.setdefault(hello.identity, time.monotonic())
        problem = f"{who} has the same rank as one on {_call_of(old).hostname}"
        if old.connection and (not self._names or old.heard_at > first):
            return self._contradict(problem)
        is_silent = time.monotonic() > old.heard_at + timing.lease(self._context.node_timeout)
        if self._names and not old.has_hung_up and not is_silent:  # It may be alive or not.
            return Refused(problem, is_final=False)
        if self._names and hello.call.slots != _call_of(old).slots:
            return self._contradict(f"{who} takes other ranks than before its restart")
        return old.host

    def _turn_away(self, rank: str, who: str, problem: str) -> Refused:
        text = f"{who}, which is not of this launch: {problem}"
        if self._turned_away.get(rank) != text:
            self._turned_away[rank] = text
            self._context.log(log.WARNING, f"turned away {text}")
        return Refused(f"this node is not of its launch: {problem}", InputError.exit_status)

    def _contradict(self, problem: str) -> Refused:
        """Refuse a call of this very launch. Unless that is under way, it fails on all nodes."""
        if not self._names:
            self._contradiction = problem
        return Refused(problem, InputError.exit_status)


def _call_of(link: Link) -> NodeCall:
    assert link.hello is not None and link.hello.call is not None
    return link.hello.call
