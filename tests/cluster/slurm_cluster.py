"""A real Slurm cluster on this machine: slurmctld on a login host, and one slurmd for each node.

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

from cluster.jobs import Jobs
from harness import ROOT, run, text_of, wait_until

NODES = ["gpu1", "gpu2", "gpu10", "gpu11"]
# As in a cloud: Slurm's names for these nodes are not their host names, and neither resolves.
CLOUD_NODES = {"cloud1": "ip-a", "cloud2": "ip-b"}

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

CONFIG = """
ClusterName=test
SlurmctldHost=login({login})
SlurmUser=root
AuthInfo=socket={state}/munge.socket,cred_expire={credential_seconds}
StateSaveLocation={state}/controller
SlurmdSpoolDir={state}/spool-%n
SlurmctldPidFile={state}/slurmctld.pid
SlurmdPidFile={state}/slurmd-%n.pid
SlurmctldLogFile={state}/slurmctld.log
SlurmdLogFile={state}/slurmd-%n.log
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters={counted}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu,dcu
ReturnToService=2
KillWait=5
{settings}
NodeName=DEFAULT {shape} RealMemory=65536 Gres=gpu:a100:4,dcu:4
{nodes}
PartitionName=main Nodes={main} Default=YES State=UP
PartitionName=low Nodes={main} PriorityTier=0 GraceTime=100 State=UP
PartitionName=cloud Nodes={cloud} State=UP
"""


class Cluster(Jobs):
    def __init__(
        self,
        state,
        nodes=NODES,
        user="root",
        settings="",
        shape="CPUs=16",
        counts_memory=False,
        tracking="linuxproc",
    ):
        self.shape, self.counts_memory, self.tracking = shape, counts_memory, tracking
        self.settings = settings  # More lines for slurm.conf.
        self.user = pwd.getpwnam(user)
        self.state = Path(state)
        self.nodes = [*nodes, *CLOUD_NODES]
        self.hostnames = {"login": "login", **{node: node for node in nodes}, **CLOUD_NODES}
        self.env = {"SLURM_CONF": self.state / "slurm.conf"}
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
        self._write_configuration()
        namespaces = ["unshare", "--net", "--pid", "--fork", "--kill-child"]
        self._switch = self._hold(*namespaces, sys.executable, "-c", INIT)
        self._ip(self._switch, *(f"link add {name}-net up type bridge" for name in ("eth0", "ib0")))
        for host in self.hostnames:
            self._add_host(host)
        munge_files = [f"--{kind}-file={self.state}/munge.{kind}" for kind in ("key", "pid", "log")]
        munge_files += [f"--seed-file={self.state}/munge.seed"]
        self.run("munged", "--force", f"--socket={self.state}/munge.socket", *munge_files)
        self.run("slurmctld")
        for node in self.nodes:
            self.run("slurmd", "-N", node, on=node)
        self.wait_until_idle()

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
        path = f"PATH={os.environ['PATH']}:/usr/sbin"
        settings = ["env", f"--chdir={os.getcwd()}", path, f"SLURM_CONF={self.env['SLURM_CONF']}"]
        if as_user or any(re.match(r"(sbatch|salloc|srun)\b", str(word)) for word in command[:3]):
            ids = f"--reuid={self.user.pw_uid}", f"--regid={self.user.pw_gid}", "--clear-groups"
            settings += ["setpriv", *ids]
        return [*enter, "--root", *settings, *map(str, command)]

    def run(self, *command, on="login", as_user=False, **options):
        return run(*self.command(*command, on=on, as_user=as_user), **options)

    def finish_requeued(self, job_id):
        """Wait for a job that is to be requeued once and then succeed, and return its output."""
        output = self.wait(job_id).output
        assert " Restarts=1 " in self.run("scontrol", "show", "job", job_id).stdout, output
        return output

    def preempt(self):
        """Submit a short job that needs the nodes of every job in the partition `low`."""
        self.submit(f"-N{len(self.nodes) - len(CLOUD_NODES)} --exclusive", "true")

    def set_time_left(self, job_id, seconds):
        self.run("scontrol", "update", f"JobId={job_id}", f"EndTime=now+{seconds}")

    def set_hosts(self, host, *first_lines):
        """Put lines before the usual ones in one host's /etc/hosts, replacing those of a name."""
        replaced = {name for line in first_lines for name in line.split()[1:]}
        known = [name for name in self.hostnames if name not in (*CLOUD_NODES, *replaced)]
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
    def packets_lost(self, node):
        """Drop a node's packets in the switch, so that neither end of a connection is told."""
        port = f"link set eth0-{self._pids[node]}"
        self._ip(self._switch, f"{port} nomaster")
        try:
            yield
        finally:
            self._ip(self._switch, f"{port} master eth0-net")

    @contextmanager
    def slurmd_stopped(self, node):
        pid = text_of(self.state / f"slurmd-{node}.pid").strip()
        self.run("sh", "-c", f"kill -KILL {pid}; while kill -0 {pid}; do sleep 0.01; done", on=node)
        try:
            yield
        finally:
            self.run("slurmd", "-N", node, on=node)

    @contextmanager
    def slurmd_paused(self, node):
        pid = text_of(self.state / f"slurmd-{node}.pid").strip()
        self.run("kill", "-STOP", pid, on=node)
        try:
            yield
        finally:
            self.run("kill", "-CONT", pid, on=node)

    @contextmanager
    def controller_stopped(self):
        pid = text_of(self.state / "slurmctld.pid").strip()
        self.run("sh", "-c", f"kill {pid}; while kill -0 {pid}; do sleep 0.01; done")
        try:
            yield
        finally:
            self.run("slurmctld")

    @contextmanager
    def node_down(self, node):
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        try:
            yield
        finally:
            # It may have returned by itself.
            self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", status=None)

    def kill_agent(self, node):
        (pid,) = (
            pid
            for pid, line in self._processes([node]).items()
            if "launch.agent.main" in line and not line.startswith("srun")
        )
        os.kill(pid, signal.SIGKILL)

    def strays(self):
        """Return the command lines of the processes on the nodes, but for Slurm's own."""
        lines = self._processes(self.nodes).values()
        return [line for line in lines if not re.match(r"$|slurmd |sleep infinity$", line)]

    def reset(self, kill_strays=False):
        """End all jobs. Bare srun can leave processes, but ours must not."""
        self.run("scancel", f"--user={self.user.pw_name}")
        for pid, line in self._processes(self.nodes).items() if kill_strays else ():
            if "programs/" in line:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for host in self.hostnames:
            self.set_hosts(host)
        self.wait_until_idle()
        wait_until(lambda: not self.strays(), "all processes to leave the nodes")

    def wait_until_idle(self):
        def states():
            return self.run("sinfo", "-hNo", "%T", "-pmain,cloud", status=None).stdout.split()

        wait_until(lambda: states() == ["idle"] * len(self.nodes), f"idle nodes; see {self.state}")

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

    def _write_configuration(self):
        for directory in ("cgroup", "controller"):
            (self.state / directory).mkdir()
        (self.state / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (self.state / "munge.key").touch(0o600)
        (self.state / "munge.key").write_bytes(os.urandom(128))
        (self.state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for index in range(8):  # Slurm hands these out; nothing can compute on them.
            run("mknod", self.state / f"device{index}", "c", "1", "3")
        (self.state / "gres.conf").write_text(
            f"Name=gpu Type=a100 File={self.state}/device[0-3]\n"
            f"Name=dcu File={self.state}/device[4-7]\n"
        )
        nodes = (
            f"NodeName={node} NodeHostname={self.hostnames[node]} NodeAddr={self.address(node)}"
            f" Features=any,is-{node}"
            for node in self.nodes
        )
        self.env["SLURM_CONF"].write_text(
            CONFIG.format(
                state=self.state,
                settings=self.settings,
                shape=self.shape,
                tracking=self.tracking,
                counted="CR_Core_Memory\nDefMemPerCPU=100" if self.counts_memory else "CR_Core",
                # A requeue waits this long, but a launch on many nodes must fit into it.
                credential_seconds=max(5, len(self.nodes) - len(CLOUD_NODES)),
                login=self.address("login"),
                nodes="\n".join(nodes),
                main=",".join(node for node in self.nodes if node not in CLOUD_NODES),
                cloud=",".join(CLOUD_NODES),
            )
        )
