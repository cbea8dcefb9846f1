"""The transport where the command already runs on every node. It starts nothing but our own agent.

The other nodes dial the head's port, once for each set of agents, and each runs its own command.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...system import settings, timing
from ..launchers import LAUNCHERS
from ..schedulers.platforms import encode_options
from ..variables import TORCHRUN_VARIABLES
from .base import RemoteCommand, Transport

# The platform's values describe its nodes, and the port is in use for as long as we run.
_OF_THE_NODES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", *TORCHRUN_VARIABLES)


class EveryNode(Transport):
    program = "its agent"
    has_pipes = False
    starts_own_node_directly = True
    sends_commands = False
    start_timeout = timing.ARRIVAL  # A platform may take minutes to start its last node.

    def commands(self, hosts: Sequence[str], name: str) -> list[RemoteCommand]:
        return []

    def environment(self) -> dict[str, str]:
        dropped = {
            *_OF_THE_NODES,
            *(name for it in LAUNCHERS for name in it.variables_in(self.env)),
        }
        env = {name: value for name, value in self.env.items() if name not in dropped}
        place = self.job.num_nodes, self.job.node_rank, *self.scheduler.given_head()
        return env | {settings.SCHEDULER: "peers", settings.PEERS: encode_options(*place)}
