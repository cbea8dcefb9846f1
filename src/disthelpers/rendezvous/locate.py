"""Where a rank looks for rank 0."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import cycle, islice

from ..job.addresses import node_addresses
from ..job.schedulers import find_scheduler
from ..system import timing
from ..system.network import routable_addresses

_HOSTS_PER_ROUND = 8


def search_for_head(
    env: Mapping[str, str], *, hint: str | None, likely: str | None, hosts: Sequence[str]
) -> Iterator[list[str]]:
    """Yield, without end, the addresses to try next.

    At first these are the ``hint`` and those of the ``likely`` host. Later the other ``hosts`` are
    added, a few in each round.
    """
    preferred = routable_addresses(hint)
    if likely:
        preferred += node_addresses(likely, env)
    widen_at = time.monotonic() + timing.AGAIN
    while preferred and time.monotonic() < widen_at:
        yield preferred

    scheduler = find_scheduler(env)
    if likely:
        preferred += routable_addresses(scheduler.configured_address(likely))
    # A launch mostly starts from the first node, so its address helps where no name resolves.
    preferred += routable_addresses(scheduler.launch_address())
    addresses_of = cache(lambda host: node_addresses(host, env))
    remaining = cycle(hosts)
    while True:
        batch = islice(remaining, 1 if likely else _HOSTS_PER_ROUND)
        others = [address for host in batch for address in addresses_of(host)]
        yield list(dict.fromkeys(preferred + others))
