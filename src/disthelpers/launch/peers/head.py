"""The head's part: it waits for the other nodes, and in the end tells them the result."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ... import __version__
from ...errors import Cancelled, DeadlineError, DistHelpersError, InputError
from ...hostlists import check_host_name
from ...job import Node
from ...job.model import with_nodes
from ...system.clock import countdown
from ...system.listening import listen
from ...system.log import inform, warn
from ...system.ranges import compress_ranges
from ...system.record import Record
from ...system.settings import SECRET
from ...system.signals import signal_name
from ..coordinator.channel import Channel, ConnectionClosed, Received, Unexpected
from ..coordinator.context import Door, LaunchContext
from ..protocol.messages import Finish, Hello, PeerFacts
from .join import Joining

_REMINDER_SECONDS = 5
_LAST_CALL_SECONDS = 10  # For a node to dial again after the last attempt.
_LATECOMER_SECONDS = 3  # For the other nodes to dial, once the launch cannot work.


class Launch:
    """A launch of which this call is the head. Its ``context`` has every node."""

    def __init__(self, context: LaunchContext) -> None:
        self.context = context
        self.result: Record | None = None  # The caller sets it, for the other nodes to get.


@contextmanager
def lead(context: LaunchContext, joining: Joining) -> Iterator[Launch]:
    """Wait for all nodes. When the block ends, tell them its result or its error."""
    own, port = joining.own, joining.head.port
    try:
        listener = listen(port)
    except OSError as error:
        raise DistHelpersError(
            f"cannot listen on port {port} for the other nodes: {error.strerror}; "
            "give all nodes another --master-port"
        ) from None
    if not context.secret:
        warn(
            f"{SECRET} is not set, so whoever can reach port {port} can join or disturb this "
            "launch, as with PyTorch's own store"
        )
    names = {str(rank): str(rank) for rank in range(1, own.nodes)}
    context = context.replace(door=Door(listener, names, {}))
    with listener:
        launch = Launch(_call_roll(context, own))
        finish = Finish(error="the head has failed")
        try:
            yield launch
            finish = Finish(result=json.dumps(launch.result, default=vars))
        except DistHelpersError as error:
            finish = Finish(error=str(error), status=error.exit_status)
            raise
        finally:
            assert launch.context.door is not None
            _tell(launch.context, launch.context.door.identities, finish, _LAST_CALL_SECONDS)


def _call_roll(context: LaunchContext, own: PeerFacts) -> LaunchContext:
    """Return the context with the nodes as they describe themselves."""
    ranks, joined = [str(rank) for rank in range(1, own.nodes)], {"0": own}
    unconnected = set(ranks)  # Also those that were turned away.
    channel, seconds_left = Channel(context), countdown(context.start_timeout)
    reminder = countdown(_REMINDER_SECONDS)
    try:
        channel.await_peers(ranks)
        while len(joined) < own.nodes:
            missing = compress_ranges(int(rank) for rank in ranks if rank not in joined)
            if number := context.inbox.stop_signal:
                raise Cancelled(signal_name(number), number)
            if seconds_left() <= 0:
                waited = f"{context.start_timeout:g} s"
                raise DeadlineError(f"node rank {missing} did not join within {waited}")
            if reminder() <= 0:
                inform(f"waiting up to {seconds_left():.0f} s for node rank {missing}")
                reminder = countdown(float("inf"))
            context.inbox.wait(0)
            for event in channel.poll(min(1, seconds_left())):
                if isinstance(event, ConnectionClosed):  # It may be started again.
                    joined.pop(event.host, None)
                    unconnected.add(event.host)
                    channel.await_peers([event.host])
                elif isinstance(event, (Received, Unexpected)) and isinstance(event.message, Hello):
                    rank = event.message.host
                    unconnected.discard(rank)
                    if isinstance(event, Unexpected):
                        unconnected.add(rank)
                    joined[rank] = _admit(event.message, own, joined)
    except DistHelpersError as error:
        finish = Finish(error=str(error), status=error.exit_status)
        channel.broadcast(finish)
        channel.close()
        if isinstance(error, InputError):  # The others would wait long for a head that is gone.
            _tell(context, dict.fromkeys(unconnected), finish, _LATECOMER_SECONDS)
        raise
    channel.close()
    if others := [int(rank) for rank, facts in joined.items() if facts.command != own.command]:
        warn(
            f"node rank {compress_ranges(others)} has another command line than the head; if that "
            "is not meant, one of them has skipped a line of its script"
        )
    return _with_nodes(context, [joined[str(rank)] for rank in range(own.nodes)])


def _admit(hello: Hello, own: PeerFacts, joined: Mapping[str, PeerFacts]) -> PeerFacts:
    """Return a node's facts, or raise if it was not told the same as the head."""
    theirs = hello.peer
    if theirs is None:
        raise InputError("something other than a node of this launch has called")
    who = f"node rank {hello.host} on {check_host_name(theirs.hostname)}"
    if hello.version != __version__:
        raise InputError(f"{who} has disthelpers {hello.version}, and the head has {__version__}")
    if theirs.nodes != own.nodes:
        raise InputError(f"{who} is one of {theirs.nodes} nodes, and the head one of {own.nodes}")
    if theirs.work != own.work:
        raise InputError(f"{who} is to run {theirs.work}, and the head {own.work}")
    if hello.host in joined and joined[hello.host].identity != theirs.identity:
        raise InputError(f"{who} has the same rank as one on {joined[hello.host].hostname}")
    return theirs


def _with_nodes(context: LaunchContext, facts: list[PeerFacts]) -> LaunchContext:
    names = [it.hostname for it in facts]
    if len(set(names)) < len(names):  # Such as three terminals on one machine.
        names = [f"{name}-{rank}" for rank, name in enumerate(names)]
    nodes = [Node(name, it.slots, it.gpus) for name, it in zip(names, facts)]
    source = "the nodes themselves"
    job = with_nodes(context.job, nodes, names=source, slots=source, gpus=source)
    assert context.door is not None
    door = context.door.replace(
        names={str(rank): name for rank, name in enumerate(names)},
        identities={name: it.identity for name, it in zip(names[1:], facts[1:])},
    )
    return context.replace(job=job.replace(primary=names[0], node_name=names[0]), door=door)


def _tell(
    context: LaunchContext, identities: Mapping[str, str | None], finish: Finish, seconds: float
) -> None:
    """Send the message to each of these nodes that dials in time, and wait for it to hang up.

    A call with another identity than the given one belongs to that node's next launch.
    """
    channel, seconds_left, waiting = Channel(context), countdown(seconds), set(identities)
    channel.await_peers(list(identities))
    while waiting and seconds_left() > 0:
        context.inbox.wait(0)
        for event in channel.poll(seconds_left()):
            if isinstance(event, ConnectionClosed):
                waiting.discard(event.host)
            elif isinstance(event, Received) and isinstance(event.message, Hello):
                peer = event.message.peer
                if peer and identities[event.host] in (None, peer.identity):
                    channel.send(event.host, finish)
                else:
                    channel.disconnect(event.host)
                    waiting.discard(event.host)
    channel.close()
