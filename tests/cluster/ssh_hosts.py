"""Three hosts with a real sshd each, and throw-away keys. The user has a home of its own there."""

import os
import re
from pathlib import Path

from cluster.hosts import Hosts
from harness import run

NODES = {name: name for name in ("node1", "node2", "node3")}


class SshHosts(Hosts):
    daemons = r"sshd: \S+sshd .*listener"

    def __init__(self, state, nodes=NODES):
        super().__init__(state, nodes)
        self.home, self.etc = self.state / "home", self.state / "ssh"
        self.env = {"HOME": self.home}

    def start_services(self):
        (self.home / ".ssh").mkdir(parents=True)
        self.etc.mkdir()
        for key in (self.etc / "host_key", self.home / ".ssh/id_ed25519"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        (self.home / ".ssh/known_hosts").write_text(f"* {(self.etc / 'host_key.pub').read_text()}")
        settings = {
            "HostKey": self.etc / "host_key",
            "AuthorizedKeysFile": ".ssh/id_ed25519.pub",
            "KexAlgorithms": "curve25519-sha256",  # The default takes ten times the CPU.
            "StrictModes": "no",
            "PidFile": "none",
        }
        (self.etc / "sshd_config").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
        users = Path("/etc/passwd").read_text()
        root = f"root:*:0:0::{self.home}:/bin/bash"
        (self.state / "passwd").write_text(re.sub("^root:.*", root, users, flags=re.MULTILINE))
        script = f"""mount --bind {self.state}/passwd /etc/passwd; mount --bind {self.etc} /etc/ssh
            mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd
            [ $(hostname) = login ] || /usr/sbin/sshd -E {self.state}/sshd.log"""
        for host in self.hostnames:
            self.run("sh", "-ec", script, on=host)

    def reset(self):
        for name in (".bashrc", ".ssh/config"):
            (self.home / name).unlink(missing_ok=True)
        assert sorted(os.listdir(self.home / ".ssh")) == [
            "id_ed25519",
            "id_ed25519.pub",
            "known_hosts",
        ]
        super().reset()
        assert not self.strays(["login"])
