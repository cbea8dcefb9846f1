"""Two QEMU guests, gpu1 and gpu2, set up as production nodes are and wired only to each other.

Each has two NUMA nodes of two cores with two threads, and Slurm confines a job's cores, memory and
devices with cgroup v2. Soft-RoCE gives real verbs: rxe0 on eth0 at 10 Gb/s, rxe1 on eth1 at 100.
The four GPUs are device files that a control group can deny; nothing can compute on them.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from cluster.jobs import Jobs
from harness import ROOT, run, text_of, wait_for_line, wait_until

STATE = ROOT / ".test-envs/guests"  # What image/build.sh has made.
NODES = ["gpu1", "gpu2"]
USER = 1000
GUEST_PYTHON = "3.13"
KERNEL_OPTIONS = """root=/dev/vda rw console=ttyS0 quiet panic=-1 net.ifnames=0 mitigations=off
    no_timer_check nowatchdog init=/init.sh"""

# In the driver's order, which is that of the PCI bus: each GPU's bus, NUMA node and device file.
# Neither of the last two follows that order.
GPUS = [(0x41, 1, 2), (0x51, 1, 3), (0x61, 0, 0), (0x71, 0, 1)]
NUMA_CPUS = [{0, 1, 2, 3}, {4, 5, 6, 7}]

# The PCI devices are real, and so are their NUMA nodes. Their make and their driver are not.
DISGUISE = """
mkdir -p /run/disguise/driver/nvidia/gpus && cd /run/disguise
echo 0x10de >vendor && echo 0x030200 >class
while read -r address minor; do
    for file in vendor class; do mount --bind $file /sys/bus/pci/devices/$address/$file; done
    mkdir -p driver/nvidia/gpus/$address
    printf 'GPU UUID: \\t GPU-%s\\nDevice Minor: \\t %s\\n' $minor $minor \\
        >driver/nvidia/gpus/$address/information
done <<<"$1"
mount --bind driver /proc/driver
"""

DOCKER = """
containerd &>/var/log/containerd.log & # Under emulation, dockerd would not wait for its own.
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
dockerd --iptables=false --ip6tables=false --bridge=none &>/var/log/docker.log &
until grep -qs 'API listen' /var/log/docker.log; do sleep 1 && kill -0 $!; done
"""


class Guests(Jobs):
    def __init__(self):
        self.shared = STATE / "shared"  # The guests see it at the same path.
        self._machines = []
        self._runtimes = set()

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
        shutil.rmtree(self.shared, ignore_errors=True)
        (self.shared / "commands").mkdir(parents=True)
        self._sockets = tempfile.mkdtemp()  # A socket's path must be short.
        for number, node in enumerate(NODES, start=1):
            os.mkfifo(self.shared / f"{node}.in")
            os.mkfifo(self.shared / f"{node}.out")
            command = ["setpriv", "--pdeathsig=KILL", *self._qemu(number)]
            self._machines.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))

        def are_up():
            assert all(it.poll() is None for it in self._machines), f"see {STATE}/gpu*.log"
            return all((self.shared / f"{node}.up").exists() for node in NODES)

        wait_until(are_up, "the guests to boot")
        self.install()
        self.wait_until_idle()

    def stop(self):
        for machine in self._machines:
            machine.kill()
            machine.wait()
        if self._machines:
            shutil.rmtree(self._sockets)

    def install(self):
        """Install this checkout with pip. The guests have no network, and would take minutes."""
        root, pip = STATE / "root", [sys.executable, "-m", "pip", "--quiet"]
        shutil.rmtree(root / "wheels", ignore_errors=True)
        run(*pip, "wheel", f"--wheel-dir={root}/wheels", f"{ROOT}[stacks]")
        for_guest = [f"--python-version={GUEST_PYTHON}", "--no-deps", f"--dest={root}/wheels"]
        run(*pip, "download", *for_guest, "netifaces-plus")
        inside = ["env", "-i", "PATH=/usr/bin:/usr/sbin", "chroot", root]
        options = ["--break-system-packages", "--force-reinstall", "--no-index", "-f/wheels"]
        run(*inside, "pip", "install", *options, "disthelpers[stacks]")
        run("tar", "-C", root, "-cf", self.shared / "installed.tar", "usr/local")
        self.everywhere(f"tar -C / -xf {self.shared}/installed.tar")

    def begin(self, *command, on="gpu1", as_user=False, env=None):
        """Start a command in our working directory. Return a function that waits for its end."""
        if as_user or command[0] in ("sbatch", "salloc", "srun", "scancel"):
            user = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--init-groups"]
            command = [*user, "env", "HOME=/home/ada", "USER=ada", *command]
        command = ["env", *(f"{name}={value}" for name, value in (env or {}).items()), *command]
        directory = Path.cwd() if self.shared in Path.cwd().parents else "/"
        script = self.shared / "commands" / os.urandom(8).hex()
        script.write_text(f"cd {shlex.quote(str(directory))} && {shlex.join(map(str, command))}")
        (self.shared / f"{on}.in").write_text(f"{script}\n")

        def finish(status=0):
            code = int(wait_for_line(f"{script}.status"))
            stdout, stderr = text_of(f"{script}.out"), text_of(f"{script}.err")
            assert status in (None, code), f"{code}\n{stdout}\n{stderr}"
            assert not re.search(r'File "[^"]*/disthelpers/', stderr), stderr
            return subprocess.CompletedProcess(command, code, stdout, stderr)

        return finish

    def run(self, *command, status=0, **options):
        return self.begin(*command, **options)(status)

    def everywhere(self, script, *arguments, **options):
        """Run a bash script on both nodes at once, and return what they print."""
        command = ["bash", "-ec", script, "bash", *arguments]
        started = [self.begin(*command, on=node, **options) for node in NODES]
        return "".join(finish().stdout for finish in started)

    def wait_for_end(self, job_id):
        # Asking as often as we do on other clusters would take most of this one's time.
        self.run("sh", "-c", f'while [ "$(squeue -hj {job_id})" ]; do sleep 2; done')

    def wait_until_idle(self):
        self.run("sh", "-c", 'until [ "$(sinfo -ht idle -o %D)" = 2 ]; do sleep 1; done')

    def start_runtime(self, name):
        """Give Docker, or the user's Podman, the image `mini`."""
        if name not in self._runtimes:
            self._runtimes.add(name)
            if name == "docker":
                self.everywhere(f"docker version &>/dev/null || {{ {DOCKER} }}")
            self.everywhere(f"tar -C /srv/mini -c . | {name} import - mini", as_user=True)

    @contextmanager
    def changed(self, script, undo, *arguments):
        """Change both nodes for the length of a block."""
        try:
            self.everywhere(script, *arguments)
            yield
        finally:
            self.everywhere(undo)

    def nvidia_driver(self):
        """Have sysfs and /proc show the GPUs as NVIDIA's driver would."""
        gpus = "\n".join(f"0000:{bus:02x}:00.0 {minor}" for bus, _, minor in GPUS)
        undo = "umount /proc/driver /sys/bus/pci/devices/0000:[4-7]1:00.0/{vendor,class}"
        return self.changed(DISGUISE, undo, gpus)

    def _qemu(self, number):
        node, other, root = NODES[number - 1], 3 - number, STATE / "root"
        # Without the processor's help, /dev/kvm may open and yet never boot a kernel.
        has_kvm = os.access("/dev/kvm", os.W_OK) and re.search("vmx|svm", text_of("/proc/cpuinfo"))
        options = [
            ("-machine", "q35"),
            ("-accel", "kvm" if has_kvm else "tcg,thread=single"),
            ("-cpu", "Nehalem,vendor=GenuineIntel"),
            ("-smp", "sockets=2,cores=2,threads=2"),
            ("-m", "4G"),
            ("-kernel", root / "vmlinuz"),
            ("-initrd", root / "initrd.img"),
            ("-append", f"{' '.join(KERNEL_OPTIONS.split())} node={number} shared={self.shared}"),
            ("-serial", f"file:{STATE}/{node}.log"),
            ("-serial", f"pipe:{self.shared}/{node}"),
            ("-drive", f"file={STATE}/disk,format=raw,if=none,id=disk,snapshot=on"),
            ("-device", "virtio-blk,bus=pcie.0,drive=disk"),
            ("-fsdev", f"local,id=shared,path={self.shared},security_model=passthrough"),
            ("-device", "virtio-9p,bus=pcie.0,fsdev=shared,mount_tag=shared"),
        ]
        for index, speed in enumerate([10000, 100000]):
            ends = {"local": number, "remote": other}.items()
            cable = ",".join(
                f"{end}.type=unix,{end}.path={self._sockets}/{n}.{index}" for end, n in ends
            )
            link = f"mac=52:54:00:00:0{index}:0{number},speed={speed},duplex=full"
            options += [
                ("-object", f"memory-backend-ram,id=ram{index},size=2G"),
                ("-numa", f"node,memdev=ram{index},cpus={4 * index}-{4 * index + 3}"),
                ("-netdev", f"dgram,id=eth{index},{cable}"),
                ("-device", f"virtio-net,bus=pcie.0,netdev=eth{index},{link},romfile="),
            ]
        for bus, numa, _ in GPUS:
            options += [
                ("-device", f"pxb-pcie,bus=pcie.0,id=root{bus},bus_nr={bus - 1},numa_node={numa}"),
                ("-device", f"pcie-root-port,bus=root{bus},id=port{bus},chassis={bus}"),
                ("-device", f"pci-testdev,bus=port{bus}"),
            ]
        words = [str(word) for option in options for word in option]
        return ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot", *words]
