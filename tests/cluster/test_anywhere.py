"""One unchanged script under Slurm, Grid Engine, ssh and as three peers.

The fixtures check that no process is left.
"""

import re
import signal
from pathlib import Path

import pytest
from cluster.outputs import sums
from harness import Background, await_ranks, text_of

pytestmark = pytest.mark.framework

SCRIPT = "examples/anywhere.sh"
RANK = """trap 'echo stop >>got$RANK; exit 0' INT TERM
sleep 600 & hostname >up$RANK
[ $RANK != "$1" ] || { until [ -s up0 -a -s up2 ]; do sleep 0.02; done; echo boom >&2; exit 7; }
while :; do wait; done # Slurm signals the sleep first, which ends a single wait."""


class Slurm:
    def __init__(self, request, command):
        self._cluster = request.getfixturevalue("cluster")
        self._id = self._cluster.run("sbatch", "--parsable", "-N3", SCRIPT, *command).stdout.strip()

    def cancel(self):
        self._cluster.run("scancel", self._id)

    def wait(self):
        finished = self._cluster.wait(self._id, status=None)
        return finished.status, finished.output


class GridEngine:
    def __init__(self, request, command):
        self._cluster = request.getfixturevalue("grid_engine")
        qsub = f"qsub -sync y -V -cwd -j y -o output -pe ppn2 6 {SCRIPT}".split()
        self._qsub = Background(self._cluster.command(*qsub, *command))

    def cancel(self):
        self._cluster.run("qdel", "-u", "root")

    def wait(self):
        return self._qsub.wait(status=None).returncode, self._cluster.wait()


class Ssh:
    def __init__(self, request, command):
        hosts = request.getfixturevalue("ssh_hosts")
        self._shell = Background(hosts.command(SCRIPT, *command), DISTHELPERS_HOSTS="node[1-3]")

    def cancel(self):
        self._shell.send_signal(signal.SIGINT)

    def wait(self):
        done = self._shell.wait(status=None)
        return done.returncode, done.stdout + done.stderr


class Peers:
    def __init__(self, request, command):
        hosts = request.getfixturevalue("ssh_hosts")
        env = {"NNODES": 3, "MASTER_ADDR": "node1", "DISTHELPERS_SECRET": "sesame"}
        self._shells = [
            Background(hosts.command(SCRIPT, *command, on=f"node{rank + 1}"), NODE_RANK=rank, **env)
            for rank in (2, 0, 1)
        ]

    def cancel(self):
        self._shells[0].send_signal(signal.SIGTERM)

    def wait(self):
        ends = [shell.wait(status=None) for shell in self._shells]
        (status,) = {done.returncode for done in ends}
        return status, "".join(done.stdout + done.stderr for done in ends)


@pytest.fixture(params=[Slurm, GridEngine, Ssh, Peers])
def start(request):
    Path("rank").write_text(RANK)
    return lambda *command: request.param(request, command)


@pytest.mark.long(but=["Slurm"])
def test_all_reduce(start):
    status, output = start().wait()
    found = sums(output)
    assert status == 0, output
    assert [(rank, total) for rank, _, total in found] == [(0, 6), (1, 6), (2, 6)]
    assert len({host for _, host, _ in found}) == 3
    assert "warning" not in re.sub(r"\[\w+:\d\] .*", "", output)


def test_crash(start):
    status, output = start("sh", "rank", "1").wait()
    assert status == 7, output
    assert f"rank 1 on {text_of('up1').strip()} exited with status 7" in output
    assert "| boom" in output
    assert [text_of(f"got{rank}") for rank in (0, 2)] == ["stop\n"] * 2


def test_cancel(start):
    job = start("sh", "rank", "none")
    await_ranks(3, "up{}")
    job.cancel()
    status, output = job.wait()
    assert "if the hardware is at fault" not in output
    if not isinstance(job, GridEngine):  # qdel kills at once, and qsub then returns 0.
        assert status != 0, output
        assert [text_of(f"got{rank}") for rank in range(3)] == ["stop\n"] * 3
