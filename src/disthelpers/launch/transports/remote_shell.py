"""What the transports have in common that run one command for each host, as ssh does."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...job.addresses import address_to_publish
from ...system import settings
from ...system.gpus import VISIBILITY_MASKS
from .base import HostsFailed, Meaning, RemoteCommand, Transport

# These describe one host or one login, so each node keeps its own.
_OF_ONE_HOST = re.compile(
    r"HOST|HOSTNAME|HOSTTYPE|MACHTYPE|OSTYPE|SHLVL|_|OLDPWD|MAIL|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY"
    r"|SSH_\w+|XDG_(RUNTIME_DIR|SEAT|SESSION_\w+|VTNR)|DBUS_\w+|KRB5CCNAME|GPG_TTY|TMUX\w*|STY"
)
_ONLY_IF_MISSING = ("HOME", "USER", "LOGNAME", "SHELL")
_NOT_INSTALLED = r"python[^ ]*'?: (not found|No such file)|No module named '(disthelpers|netifaces)"

# Schedulers kill a task's process group, and some end the whole job if a task dies of a signal or
# fails. This shell takes their signals, and the agent under it lives on to end its ranks.
SHIELD = ("sh", "-c", 'trap : HUP INT QUIT TERM USR1 USR2 ALRM XCPU; "$@"; exit 0', "sh")


class RemoteShell(Transport):
    """A subclass gives the words for one host. None of the environment need arrive there."""

    def words(self, host: str) -> list[str]:
        raise NotImplementedError

    def commands(self, hosts: Sequence[str], name: str) -> list[RemoteCommand]:
        return [RemoteCommand([host], self.words(host)) for host in hosts]

    def command_line(self, words: Sequence[str], command: Sequence[str]) -> list[str]:
        # What the command needs before it is sent the rest.
        names = ("LD_LIBRARY_PATH", settings.RESTORE, settings.INTERFACE)
        env = self.starting_environment()
        assignments = [f"{name}={env[name]}" for name in names if name in env]
        return self.join(words, ["env", *assignments, *command] if assignments else command)

    def join(self, words: Sequence[str], command: Sequence[str]) -> list[str]:
        return [*words, *command]

    def launch_address(self) -> str | None:
        return address_to_publish(self.job, self.env).ip

    def variables_to_fill_in(self) -> dict[str, str]:
        # A scheduler that hands out GPUs sets each node's mask. Any other is the user's.
        names = (*_ONLY_IF_MISSING, *VISIBILITY_MASKS)
        return {name: self.env[name] for name in names if name in self.env}

    def variables_to_override(self) -> dict[str, str]:
        def is_of_one_host(name: str) -> bool:
            is_listed = name in _ONLY_IF_MISSING or name in VISIBILITY_MASKS
            is_the_schedulers = name.startswith(self.scheduler.node_variables)
            return is_listed or is_the_schedulers or bool(_OF_ONE_HOST.fullmatch(name))

        names = (name for name in self.env if name not in self.scheduler.private_variables)
        return {name: self.env[name] for name in names if not is_of_one_host(name)}

    def interpret(self, line: str) -> Meaning | None:
        if re.search(_NOT_INSTALLED, line):
            return HostsFailed(
                (), f"it lacks this installation of disthelpers, at this path ({line})"
            )
        return None
