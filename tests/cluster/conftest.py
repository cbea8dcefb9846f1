import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from cluster import images
from cluster.grid_engine import GridEngine
from cluster.slurm_cluster import Cluster
from cluster.ssh_hosts import SshHosts
from harness import ROOT, wait_until

MPIRUNS = {
    "openmpi4": "mpirun.openmpi --bind-to none",
    "openmpi5": f"{ROOT}/.test-envs/openmpi5/bin/mpirun --bind-to none",
    "mpich": "mpirun.mpich",
    "intelmpi": f"{ROOT}/.test-envs/intelmpi/bin/mpirun",
    "mvapich": f"{ROOT}/.test-envs/mvapich/bin/mpirun",
}


def pytest_itemcollected(item):
    if {"mpirun", "store", "running_ssh_hosts", "running_grid_engine"} & set(item.fixturenames):
        item.add_marker("framework")


def running(kind, daemon, **options):
    if os.geteuid() != 0 or not shutil.which(daemon, path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip(f"needs root and {daemon}; see tests/run --cluster")
    with tempfile.TemporaryDirectory(prefix="cluster-") as state, kind(state, **options) as hosts:
        yield hosts


def in_use(hosts):
    """Yield the idle hosts, with the working directory looking like a checkout."""
    hosts.prepare_directory()
    yield hosts
    hosts.reset()


@pytest.fixture(scope="session")
def running_cluster(request):
    yield from running(Cluster, "slurmd", user=request.config.getoption("--job-user"))


@pytest.fixture(scope="session")
def running_ssh_hosts():
    yield from running(SshHosts, "sshd")


@pytest.fixture(scope="session")
def running_grid_engine():
    yield from running(GridEngine, "sge_execd")


@pytest.fixture
def cluster(running_cluster):
    yield from in_use(running_cluster)


@pytest.fixture
def ssh_hosts(running_ssh_hosts):
    yield from in_use(running_ssh_hosts)


@pytest.fixture
def grid_engine(running_grid_engine):
    yield from in_use(running_grid_engine)


@pytest.fixture
def cluster_of(running_cluster):
    """Starts a cluster for this test alone, with the nodes n1, n2, ... and more settings."""
    with ExitStack() as stack:

        def start(count, settings="", **options):
            state = stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-"))
            nodes = [f"n{number}" for number in range(1, count + 1)]
            user = running_cluster.user.pw_name
            cluster = stack.enter_context(Cluster(state, nodes, user, settings, **options))
            cluster.prepare_directory()
            stack.callback(cluster.reset)
            return cluster

        yield start


@pytest.fixture(params=MPIRUNS)
def mpirun(request):
    command = MPIRUNS[request.param]
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{request.param} is not installed; see tests/run --cluster")
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    if request.param == "intelmpi":  # What Intel's set-up script does.
        prefix = ROOT / ".test-envs/intelmpi"
        os.environ.update(I_MPI_ROOT=str(prefix), PATH=f"{prefix}/bin:{os.environ['PATH']}")
        os.environ.update(FI_PROVIDER_PATH=f"{prefix}/lib", LD_LIBRARY_PATH=f"{prefix}/lib")
    return command


@pytest.fixture(scope="session")
def image_store(tmp_path_factory):
    if os.geteuid() != 0 or not shutil.which("podman") or not images.APPTAINER.exists():
        pytest.skip("needs root, Podman and Apptainer; see tests/run --cluster")
    with tempfile.TemporaryDirectory(prefix="images-") as directory:
        yield images.Store(Path(directory))


@pytest.fixture
def store(image_store):
    """Both runtimes, ready for use. Afterwards no container or temporary file may be left."""
    os.environ.update(image_store.env)
    yield image_store
    wait_until(lambda: not image_store.leftovers(), "containers and their files to go")
