"""The first Ctrl-C leaves the ranks their time, whatever came before it. The second does not."""

import os
import signal
import sys
import time

import pytest
from harness import BIN, Background, await_ranks, is_running, text_of, wait_until

from disthelpers import get_unused_port

# A rank that notes each signal, and goes on.
STUBBORN = """
import os, signal
numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
rank = os.environ["RANK"]
print(os.getpid(), file=open(f"up{rank}.1", "w"), flush=True)
while True:
    print(signal.Signals(signal.sigwait(numbers)).name, file=open(f"got{rank}", "a"), flush=True)
"""


def start(*options):
    command = [BIN / "disthelpers", "run", "--grace=1h", *options]
    return Background([*command, "--", sys.executable, "-c", STUBBORN], DISTHELPERS_SECRET="sesame")


def await_signal(name, pid):
    wait_until(lambda: name in text_of("got0") or not is_running(pid), f"{name} in rank 0")
    assert is_running(pid)


def check_that_only_a_second_ctrl_c_kills(call, pid):
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # An order to kill would be ahead of these.
        call.send_signal(number)
        await_signal(number.name, pid)
    time.sleep(0.2)  # The gap between two key presses.
    call.send_signal(signal.SIGINT)
    wait_until(lambda: not is_running(pid), "the end of rank 0")


@pytest.mark.parametrize("before", ["nothing", "a crash", "SIGTERM"])
def test_only_a_second_ctrl_c_kills(before):
    call = start("--nproc-per-node=2")
    (survivor,), (other,) = await_ranks(2)
    if before != "nothing":
        if before == "a crash":
            os.kill(int(other), signal.SIGKILL)
        else:
            call.send_signal(signal.SIGTERM)
        await_signal("SIGTERM", survivor)
    call.send_signal(signal.SIGINT)
    check_that_only_a_second_ctrl_c_kills(call, survivor)
    call.wait(143 if before == "SIGTERM" else 130)


def test_one_ctrl_c_on_each_peer_is_no_second_one():
    place = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={get_unused_port()}"
    head, follower = (start(*place, f"--node-rank={rank}") for rank in range(2))
    (pid,), _ = await_ranks(2)
    follower.send_signal(signal.SIGINT)
    await_signal("SIGINT", pid)
    head.send_signal(signal.SIGINT)
    check_that_only_a_second_ctrl_c_kills(head, pid)
    for call in (head, follower):
        call.wait(130)
