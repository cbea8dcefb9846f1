"""Hosts made of namespaces: a login host and some nodes, on which a subclass starts its services.

Every host has its own network, host name, /etc/hosts and /dev/shm. eth0 and ib0 are two shared
networks; docker0 is listed first, has the same address everywhere and leads nowhere. Nothing has a
route to the outside. All processes share one PID namespace, which ends when our pipe to it closes.
"""

import os
import pwd
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import ROOT, run, wait_until

INIT = """
import os, signal, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(os.readlink("/proc/self"), flush=True)
sys.stdin.read()
"""

HOST = """
read -r outer_pid _ </proc/self/stat
hostname "$1"
mount -t proc proc /proc
mount --rbind /sys/fs/cgroup "$2/cgroup"
mount -t sysfs sysfs /sys
mount --move "$2/cgroup" /sys/fs/cgroup
mount -t tmpfs tmpfs /dev/shm
mount --bind "$3" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
echo "$outer_pid"
exec sleep infinity
"""


class Hosts:
    daemons = "$"  # Matches the command lines of the services on the nodes.

    def __init__(self, state, hostnames, user="root"):
        """`hostnames` has each node's. Where it is not the node's name, neither resolves."""
        self.state, self.user = Path(state), pwd.getpwnam(user)
        self.nodes, self.hostnames = list(hostnames), {"login": "login", **hostnames}
        self.env = {}
        self._pids = {}
        self._holders = []

    def address(self, host, interface="eth0"):
        return f"10.88.{['eth0', 'ib0'].index(interface)}.{list(self.hostnames).index(host) + 1}"

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.state.chmod(0o755)
        (self.state / "cgroup").mkdir()
        databases = ("passwd", "group", "shadow", "hosts", "services")
        (self.state / "nsswitch.conf").write_text("".join(f"{it}: files\n" for it in databases))
        namespaces = ["unshare", "--net", "--pid", "--fork", "--kill-child"]
        self._switch = self._hold(*namespaces, sys.executable, "-c", INIT)
        self._ip(self._switch, *(f"link add {name}-net up type bridge" for name in ("eth0", "ib0")))
        for host in self.hostnames:
            self._add_host(host)
        self.start_services()

    def start_services(self):
        pass

    def stop(self):
        for holder in self._holders:
            holder.stdin.close()
        for holder in self._holders:
            holder.wait(30)
            holder.stdout.close()

    def prepare_directory(self):
        """Make the working directory look like a checkout that belongs to the jobs' user."""
        for name in ("shell", "examples"):
            Path(name).symlink_to(ROOT / name)
        if self.user.pw_uid:
            os.umask(0)
            os.chown(".", self.user.pw_uid, self.user.pw_gid)
            for parent in Path.cwd().parents:
                if "pytest-of-" in str(parent):
                    parent.chmod(0o755)

    def command(self, *command, on="login", as_user=False):
        enter = ["nsenter", f"--target={self._pids[on]}", "--net", "--uts", "--mount", "--pid"]
        variables = {"PATH": f"{os.environ['PATH']}:/usr/sbin", **self.env}
        settings = ["env", f"--chdir={os.getcwd()}", *(f"{k}={v}" for k, v in variables.items())]
        if as_user:
            ids = f"--reuid={self.user.pw_uid}", f"--regid={self.user.pw_gid}", "--clear-groups"
            settings += ["setpriv", *ids]
        return [*enter, "--root", *settings, *map(str, command)]

    def run(self, *command, on="login", as_user=False, **options):
        return run(*self.command(*command, on=on, as_user=as_user), **options)

    def set_hosts(self, host, *first_lines):
        """Put lines before the usual ones in one host's /etc/hosts, replacing those of a name."""
        replaced = {name for line in first_lines for name in line.split()[1:]}
        known = [name for name, own in self.hostnames.items() if name == own not in replaced]
        lines = [*first_lines, "127.0.0.1 localhost", *(f"{self.address(n)} {n}" for n in known)]
        (self.state / f"hosts-{host}").write_text("\n".join(lines) + "\n")

    @contextmanager
    def hardware(self, node, tree):
        """Show a node the devices of a reconstructed tree, over its own /sys."""
        links = tree.root / "links"
        links.mkdir()
        for kind in ("class", "bus"):
            (links / kind).mkdir()
            for entry in (tree.root / "sys" / kind).iterdir():
                if entry.name not in ("net", "infiniband_verbs"):
                    (links / kind / entry.name).symlink_to(entry)
            self.run("mount", "--bind", links / kind, f"/sys/{kind}", on=node)
        try:
            yield
        finally:
            self.run("umount", "/sys/class", "/sys/bus", on=node)

    @contextmanager
    def link_down(self, node, interface="eth0"):
        self.run("ip", "link", "set", interface, "down", on=node)
        try:
            yield
        finally:
            self.run("ip", "link", "set", interface, "up", on=node)

    @contextmanager
    def renamed(self, host, interface, name):
        def rename(old, new):
            steps = f"link set {old} down", f"link set {old} name {new}", f"link set {new} up"
            self._ip(self._pids[host], *steps)

        rename(interface, name)
        try:
            yield
        finally:
            rename(name, interface)

    @contextmanager
    def packets_lost(self, node):
        """Drop a node's packets in the switch, so that neither end of a connection is told."""
        port = f"link set eth0-{self._pids[node]}"
        self._ip(self._switch, f"{port} nomaster")
        try:
            yield
        finally:
            self._ip(self._switch, f"{port} master eth0-net")

    def matching(self, node, pattern):
        """Return the processes on a host whose command lines start with the pattern."""
        return [pid for pid, line in self._processes([node]).items() if re.match(pattern, line)]

    def kill(self, node, pattern, number=signal.SIGKILL):
        """Signal the one process on a host whose command line starts with the pattern."""
        (pid,) = self.matching(node, pattern)
        os.kill(pid, number)

    def kill_agent(self, node):
        self.kill(node, r"\S*python\S* .*launch\.agent\.main")

    def strays(self, hosts=None):
        """Return the command lines of the processes on the nodes, but for their services."""
        lines = self._processes(hosts or self.nodes).values()
        return [line for line in lines if not re.match(f"$|sleep infinity$|{self.daemons}", line)]

    def reset(self):
        """Undo a test's changes, and check that it has left no process."""
        for host in self.hostnames:
            self.set_hosts(host)
        wait_until(lambda: not self.strays(), "all processes to leave the nodes", self.strays)

    def _processes(self, nodes):
        networks = {os.readlink(f"/proc/{self._pids[node]}/ns/net") for node in nodes}
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(process / "ns/net") in networks:
                    line = (process / "cmdline").read_text(errors="replace").replace("\0", " ")
                    found[int(process.name)] = line.strip()
        return found

    def _hold(self, *command):
        """Start a process that keeps namespaces open, and return the pid that it prints."""
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        return int(holder.stdout.readline())

    def _ip(self, pid, *commands):
        run("nsenter", f"--target={pid}", "--net", "ip", "-batch", "-", input="\n".join(commands))

    def _add_host(self, host):
        self.set_hosts(host)
        pid = self._pids[host] = self._hold(
            *("nsenter", f"--target={self._switch}", "--pid", "unshare", "--net", "--uts"),
            *("--mount", "sh", "-ec", HOST, "sh", self.hostnames[host], self.state),
            self.state / f"hosts-{host}",
        )
        self._ip(pid, "link set lo up", "link add docker0 up type bridge")
        self._ip(pid, "address add 172.17.0.1/16 dev docker0")
        for name in ("eth0", "ib0"):
            link = f"link add {name}-{pid} up master {name}-net type veth peer {name} netns {pid}"
            self._ip(self._switch, link)
            address = f"address add {self.address(host, name)}/24 dev {name}"
            self._ip(pid, address, f"link set {name} up")
