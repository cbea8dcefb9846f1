"""No scheduler, but hosts that the user has listed and that ssh reaches."""

from __future__ import annotations

import re

from ...errors import InputError, quoted
from ...system.gpus import local_gpus
from ...system.settings import HOSTS
from ..model import Job
from ..slots import Counts, choose_slots
from ..variables import Environment
from .base import Advice
from .listed import ListedScheduler, Listing

# A larger number after a colon is a port, and that many ranks would bring the host down.
_MAX_COUNT = 1024


class Ssh(ListedScheduler):
    name = "ssh"
    transports = ("ssh",)
    has_queue = False
    advice = Advice(
        exclude="leave {hosts} out of your hosts",
        unknown_slots="only a launch asks the hosts; list them as HOST:SLOTS",
        no_node_answers="check that `ssh HOST true` works without a prompt",
        node_does_not_answer="check that `ssh HOST true` works, and that it has this installation",
        no_requeue="plain hosts have no queue; use --retries",
    )

    @staticmethod
    def detect(env: Environment) -> bool:
        return bool(env.get(HOSTS))

    def identify(self) -> Job:
        return Job("ssh", "local", sources={"scheduler": HOSTS, "context": "no job"})

    def read_listing(self) -> Listing:
        slots = parse_hosts(self.env.get(HOSTS, ""), HOSTS)
        own = "localhost" if "localhost" in slots else None
        gpus = Counts([None] * len(slots), "only the hosts know")
        if list(slots) == ["localhost"]:
            count, source = local_gpus(self.env)
            gpus = Counts([count], source)
        return Listing(list(slots), HOSTS, own, ranks=list(slots.values()), gpus=gpus)

    def name_of(self, hostname: str) -> str | None:
        # A name that only starts with ours may be another site's host.
        ours = (hostname, hostname.partition(".")[0])
        return next((host for host in self.listing.hosts if host in ours), None)

    def choose_slots(self, gpus: Counts) -> Counts:
        """Return each host's count, even if that is 1, and where it has none its GPUs."""
        by_gpus, given = choose_slots(gpus), self.listing.ranks
        counts = [own or other for own, other in zip(given, by_gpus.values)]
        return Counts(counts, HOSTS if all(given) else by_gpus.source)

    def trusts_rank_variables(self) -> bool:
        return True


def parse_hosts(text: str, source: str) -> dict[str, int]:
    """Read hostlists that may end in a count, as in ``a:4,b[1-2]``. A host without one gets 0."""
    from ...hostlists import expand_hostlist  # Slow to import.

    slots: dict[str, int] = {}
    pieces = re.split(r":([0-9]{1,9})(?![^\s,])", text)  # Hostlists and counts, in turn.
    try:
        if "@" in text:
            raise InputError("put user names and ports in ~/.ssh/config")
        for hostlists, count in zip(pieces[::2], [*pieces[1::2], None]):
            # A count belongs to the last hostlist before it.
            start = max(
                (gap.end() for gap in re.finditer(r"[\s,](?![^\[]*\])", hostlists)), default=0
            )
            for host in expand_hostlist(hostlists[:start]):
                slots.setdefault(host, 0)
            counted = expand_hostlist(hostlists[start:])
            if count is not None and not (counted and 1 <= int(count) <= _MAX_COUNT):
                raise InputError(
                    f"a count follows a host, and is from 1 to {_MAX_COUNT}; "
                    "a port belongs in ~/.ssh/config"
                )
            for host in counted:
                slots[host] = slots.get(host, 0) + int(count or 0)
        if not slots:
            raise InputError("it lists no host")
    except InputError as error:
        raise InputError(f"{source} is {quoted(text)}: {error}") from None
    return slots
