"""The kernel's limits on arguments, variables and descriptors."""

import json
import socket
import subprocess
import sys

import pytest
from harness import DEADLINE, in_shell, wait_until

from disthelpers import DistHelpersError, Job, dist_run, run_with_retry
from disthelpers.rendezvous.frameworks import FRAMEWORKS, RankContext, WorkerNode
from disthelpers.rendezvous.meeting import meeting_ports
from disthelpers.system.limits import check_sizes


def test_the_longest_argument_passes_and_one_more_byte_is_named():
    assert run_with_retry(["true", "é" * 65535 + "x"]) == 0
    with pytest.raises(DistHelpersError, match=r"argument 'éé.* 131,072 bytes"):
        run_with_retry(["true", "é" * 65536])


def test_a_variable_that_is_too_long_for_the_ranks_is_named():
    result = dist_run(["true"], env={"LONG": "x" * 131072}, retries=3)
    assert (result.status, len(result.attempts)) == (126, 1)
    assert "the variable 'LONG=" in result.failure.reason


def test_tf_config_outgrows_the_limit_with_a_clear_error():
    def check(count):
        peers = [WorkerNode("n", 1, "10.100.100.100", 20000)] * count
        context = RankContext(Job("slurm", "task", "srun"), {}, 1, peers)
        check_sizes((), FRAMEWORKS["tensorflow"].variables(context))

    check(5000)
    with pytest.raises(DistHelpersError, match="the variable 'TF_CONFIG="):
        check(7000)


HEAD = """
import resource, sys
from disthelpers.rendezvous.meeting import RankReport, host_meeting
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
decide = lambda all: [{"count": len(all)}] * len(all)
host_meeting(sys.argv[1], RankReport("n"), 1500, decide, local_only=True, timeout=120)
"""


@pytest.mark.long
def test_the_head_serves_more_ranks_than_it_has_descriptors(tmp_path):
    key = str(tmp_path)

    def report(rank):
        for port in meeting_ports(key):
            with socket.socket() as connection:
                connection.settimeout(DEADLINE)
                if connection.connect_ex(("127.0.0.1", port)) == 0:
                    stream = connection.makefile("rwb", buffering=0)
                    if stream.readline() == json.dumps({"meeting": key}).encode() + b"\n":
                        message = {"meeting": key, "rank": rank, "node": "n"}
                        stream.write(json.dumps(message).encode() + b"\n")
                        return stream
        return None

    with subprocess.Popen([sys.executable, "-c", HEAD, key]) as head:
        try:
            waiting = [wait_until(lambda: report(1), "the head"), *map(report, range(2, 257))]
            for rank in range(257, 1500):  # The head hangs up on these, and they call again.
                with report(rank) as stream:
                    assert stream.readline() == b""
            answers = [stream.readline() for stream in waiting]
            answers += [report(rank).readline() for rank in range(257, 1500)]
            assert answers == [b'{"count": 1500}\n'] * 1499
            assert head.wait(DEADLINE) == 0
        finally:
            head.kill()


def test_a_node_may_have_more_ranks_than_its_agent_had_descriptors():
    script = "ulimit -Sn 40; dist_run --nproc-per-node 30 --log-dir logs -- echo up"
    assert in_shell("bash", script).stdout.count("up\n") == 30
