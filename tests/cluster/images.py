"""Container images, built from this machine's files, for a real Podman and a real Apptainer."""

import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

from harness import ROOT, run

APPTAINER = ROOT / ".test-envs/apptainer/bin/apptainer"
RUNTIMES = ["podman", "apptainer"]
SYSTEM_PYTHON = "/usr/bin/python3"  # Debian's mpi4py belongs to it.
# What an image may set that would mislead a rank.
IMAGE_ENV = {"NCCL_SOCKET_IFNAME": "images", "RANK": "99", "OWN": "images"}

# Limits cannot be raised everywhere that the tests run, and there may be no systemd.
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
cgroups = "enabled"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
tmp_dir = "{directory}/libpod"
"""
STORAGE_CONF = """
[storage]
driver = "{driver}"
graphroot = "{directory}/graph"
runroot = "{directory}/run"
[storage.options.overlay]
skip_mount_home = "true"
"""


class Store:
    def __init__(self, directory):
        self.directory = directory
        (directory / "tmp").mkdir()
        (directory / "containers.conf").write_text(CONTAINERS_CONF.format(directory=directory))
        is_nested = run("stat", "-fc", "%T", directory).stdout.strip() == "overlayfs"
        storage = STORAGE_CONF.format(directory=directory, driver="vfs" if is_nested else "overlay")
        (directory / "storage.conf").write_text(storage)
        self.env = {
            "CONTAINERS_CONF": str(directory / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(directory / "storage.conf"),
            "APPTAINER_CACHEDIR": str(directory / "cache"),
            "APPTAINER_USERNS": "1",
            "APPTAINER_SILENT": "true",
            "TMPDIR": str(directory / "tmp"),
            "PATH": f"{os.environ['PATH']}:{APPTAINER.parent}",
        }
        self.image = cache(self._build)

    def leftovers(self):
        containers = run("podman", "ps", "--all", "--quiet", env=self.env).stdout.split()
        volumes = run("podman", "volume", "ls", "--quiet", env=self.env).stdout.split()
        return [*containers, *volumes, *self.directory.glob("tmp/disthelpers-*")]

    def _build(self, kind, runtime):
        """Return what to give to --container."""
        root = self.directory / kind
        if not root.exists():
            for name in ("tmp", "etc", "proc", "sys", "dev", "root", ".singularity.d/env"):
                (root / name).mkdir(parents=True)
            (root / "tmp").chmod(0o1777)
            users = "root:x:0:0::/root:/bin/sh\nother:x:1000:0::/tmp:/bin/sh\n"
            (root / "etc/passwd").write_text(users)
            (root / "etc/group").write_text("root:x:0:\n")
            exports = "".join(f"export {name}={value}\n" for name, value in IMAGE_ENV.items())
            (root / ".singularity.d/env/90-environment.sh").write_text(exports)
            for name in ("99-base.sh", "99-runtimevars.sh"):  # Every built image has these.
                (root / ".singularity.d/env" / name).touch()
            {"shell": _add_shell, "mpi": _add_mpi, "hollow": _add_links}[kind](root)
        if runtime == "apptainer":
            return str(root)
        run("tar", "-C", root, "-cf", f"{root}.tar", ".")
        changes = [f"--change=ENV {name}={value}" for name, value in IMAGE_ENV.items()]
        changes += ["--change=ENV PATH=/usr/bin:/bin", '--change=ENTRYPOINT ["/bin/false"]']
        run("podman", "import", *changes, f"{root}.tar", f"localhost/{kind}", env=self.env)
        return f"localhost/{kind}"


def frameworks_mounts():
    """What makes the hollow image one with our Python and its frameworks, too large to copy."""
    return {"APPTAINER_BIND": f"/usr,{sys.prefix},{sys.base_prefix}"}


def _add_links(root):
    for name in ("bin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")


def _add_shell(root):
    """No Python, and no disthelpers."""
    _add_links(root)
    shutil.copy(shutil.which("busybox"), root / "bin/busybox")
    for name in set(run("busybox", "--list").stdout.split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")


def _add_mpi(root):
    """Open MPI, Python and mpi4py."""
    _add_shell(root)
    where = "import mpi4py, os; print(os.path.dirname(os.__file__), mpi4py.__path__[0])"
    directories = [Path(path) for path in run(SYSTEM_PYTHON, "-c", where).stdout.split()]
    directories += [*Path("/usr/lib").glob("*/openmpi/lib"), *Path("/usr/lib").glob("*/pmix2")]
    directories += [Path("/usr/share/openmpi"), Path("/etc/openmpi")]
    unneeded = shutil.ignore_patterns("*ucx*", "*ofi*", "*psm*", "*openib*", "*.a", "test")
    for path in directories:
        target = root / path.relative_to("/")
        shutil.copytree(path, target, ignore=unneeded, ignore_dangling_symlinks=True)
    programs = {"python3": SYSTEM_PYTHON, "mpirun": "/usr/bin/orterun", "orted": "/usr/bin/orted"}
    for name, path in programs.items():
        shutil.copy(path, root / "bin" / name)
    linked = run("ldd", *programs.values(), *root.glob("usr/**/*.so"), status=None).stdout
    for library in set(re.findall(r"(/\S+) \(0x", linked)):
        target = root / library.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, target)
