"""Real resets, black holes, stalls and slow cancels: what `tests/simulation` takes for granted.

A fault that must last for a certain time is held with a sleep. Everything else is awaited.
"""

import json
import os
import re
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from cluster.outputs import SOURCE
from harness import Background, await_ranks, is_running, run, text_of, wait_for_line, wait_until

RUN = SOURCE + "dist_run --report report.json --wait 0 "
WORKER = """tr '\\0' '\\n' </proc/$PPID/cmdline | tail -n 1 >up$RANK.$DISTHELPERS_ATTEMPT
    line=0; until [ -e finish ]; do echo line $((line += 1)); sleep 0.02; done
    echo lines $line; [ $RANK = 0 ] || exit $(cat finish)"""


def summary():
    report = json.loads(text_of("report.json"))
    return report["outcome"], len(report["attempts"]), report["exclude"]


def start(cluster, options="", nodes=2):
    """Return the job, and the port that its agents have dialled."""
    Path("worker").write_text(WORKER)
    job = cluster.submit(f"-N{nodes}", f"{RUN}{options} sh worker")
    return job, await_ranks(nodes)[0][0]


def finish(status=0):
    Path("new").write_text(str(status))
    Path("new").rename("finish")


def assert_every_line_came_once(output):
    for label, count in re.findall(r"(\[\S+\]) lines (\d+)", output):
        assert re.findall(re.escape(label) + r" line (\d+)", output) == [
            str(number + 1) for number in range(int(count))
        ]
    assert output.count("] lines ") == 2


@contextmanager
def firewall(cluster, node, rule):
    rules = f"""add table inet wall
        add chain inet wall output {{ type filter hook output priority 0; }}
        add rule inet wall output {rule}"""
    cluster.run("nft", "--file", "-", input=rules, on=node)
    try:
        yield
    finally:
        cluster.run("nft", "delete", "table", "inet", "wall", on=node)


def own_ports(cluster, node, selection):
    listed = cluster.run("ss", "-Htn", "state", "established", *selection.split(), on=node).stdout
    return [line.split()[2].rpartition(":")[2] for line in listed.splitlines()]


@contextmanager
def stalled(hosts, node, pattern):
    pids = hosts.matching(node, pattern)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield pids
    finally:
        for pid in filter(is_running, pids):
            os.kill(pid, signal.SIGCONT)


def test_an_agent_whose_connection_is_reset_dials_again_and_loses_no_line(cluster):
    job, port = start(cluster)
    for _ in range(3):
        (old,) = wait_until(lambda: own_ports(cluster, "gpu2", f"dport {port}"), "a connection")
        with firewall(cluster, "gpu2", f"tcp sport {old} tcp flags != rst reject with tcp reset"):
            wait_until(lambda: old not in own_ports(cluster, "gpu2", ""), "the reset")  # noqa: B023
    finish()
    assert_every_line_came_once(cluster.wait(job).output)
    assert summary() == ("succeeded", 1, [])


def test_a_crash_behind_a_black_hole_is_reported(cluster):
    job, port = start(cluster, "--node-timeout 24")
    (old,) = own_ports(cluster, "gpu2", f"dport {port}")
    with firewall(cluster, "gpu2", f"tcp sport {old} drop"):
        finish(7)
        assert_every_line_came_once(cluster.wait(job, status=7).output)


def test_a_step_that_srun_aborts_for_a_lost_link_is_retried(cluster):
    job, _ = start(cluster, "--retries 1")
    cluster.run("ss", "-K", "dst", cluster.address("gpu1"), on="gpu2")
    wait_until(lambda: text_of("up1.2") or not cluster.run("squeue", "-h").stdout, "the retry")
    finish()
    cluster.wait(job)
    assert summary() == ("succeeded", 2, [])


@pytest.mark.long
@pytest.mark.parametrize("options", ["", "--retries 1"])
@pytest.mark.parametrize("fault", ["stall", "cut"])
def test_a_job_outlives_a_node_that_is_silent_for_90_seconds(cluster, fault, options):
    job, _ = start(cluster, options)
    silence = stalled(cluster, "gpu2", r".*agent\.main|sh worker")
    with silence if fault == "stall" else cluster.link_down("gpu2"):
        time.sleep(90)
    finish()
    assert_every_line_came_once(cluster.wait(job).output)
    assert summary() == ("succeeded", 1, [])


SAVER = """save() { echo "attempt $DISTHELPERS_ATTEMPT" >checkpoint; }
    [ $DISTHELPERS_ATTEMPT = 1 ] || { save; exit; }
    trap 'save; exit' TERM; echo >up$RANK.1; while :; do sleep 0.05; done"""


def test_over_ssh_a_stalled_rank_does_not_save_over_its_successor(ssh_hosts):
    Path("saver").write_text(SAVER)
    script = f"{RUN}--hosts node[1-3]:1 --spare 1 --node-timeout 4 sh saver"
    launch = Background(ssh_hosts.command("bash", "-c", script))
    await_ranks(2)
    with stalled(ssh_hosts, "node2", r"\S*python.*agent\.main|sh saver") as pids:
        launch.wait()
    wait_until(lambda: not any(map(is_running, pids)), "the old agent and rank to end")
    assert (text_of("checkpoint"), summary()) == ("attempt 2\n", ("succeeded", 2, ["node2"]))


@pytest.mark.long
def test_nor_does_one_on_a_node_that_stalls_with_its_slurmd(cluster):
    Path("saver").write_text(SAVER)
    script = f"{RUN}--spare 1 --node-timeout 4 sh saver; echo >ended; exec sleep 600"
    job = cluster.submit("-N3 --no-kill", script)
    await_ranks(2)
    with stalled(cluster, "gpu2", r"slurm|.*agent\.main|sh saver"):
        wait_for_line("ended")
    wait_until(lambda: "sh saver" not in cluster.strays(), "the old rank to end")
    cluster.run("scancel", job)
    assert (text_of("checkpoint"), summary()) == ("attempt 2\n", ("succeeded", 2, ["gpu2"]))


def test_a_killed_step_on_one_node_is_a_cancel(cluster):
    job, _ = start(cluster, "--retries 1", nodes=1)
    cluster.run("scancel", "--signal=KILL", f"{job}.0")
    cluster.wait(job, status=137)
    assert summary() == ("cancelled", 1, [])


@pytest.mark.parametrize("name", ["KILL", "TERM"])
@pytest.mark.long(but=["KILL"])
def test_a_cancel_that_one_slurmd_passes_on_late_is_not_retried(cluster, name):
    job, _ = start(cluster, "--retries 1")
    with cluster.slurmd_paused("gpu2"):
        cancel = Background(cluster.command("scancel", f"--signal={name}", f"{job}.0"))
        time.sleep(7)
    cancel.wait(None)
    cluster.wait(job, status=128 + signal.Signals[f"SIG{name}"])
    assert summary() == ("cancelled", 1, [])


def test_a_stranger_that_gets_a_finished_ranks_id_gets_no_signal(cluster):
    """The hosts have a namespace of process ids to themselves, in which we choose the next."""
    Path("rank").write_text(
        "echo $$ >up$RANK.1; [ $RANK = 0 ] || until [ -e finish ]; do sleep 0.02; done"
    )
    job = cluster.submit("-N1", f"{RUN}--nproc-per-node 2 sh rank")
    (pid,), _ = await_ranks(2)
    take_its_id = f"""while :; do echo $(({pid} - 1)) >/proc/sys/kernel/ns_last_pid
        setsid sh -c '[ $$ = {pid} ] && echo >stranger && until [ -e go ]; do sleep 0.02; done' &
        [ $! != {pid} ] || {{ wait $!; exit; }}; done"""
    stranger = Background(cluster.command("sh", "-c", take_its_id, on="gpu1"))
    wait_for_line("stranger")
    finish()
    cluster.wait(job)
    Path("go").touch()
    stranger.wait()


@pytest.mark.long
@pytest.mark.parametrize(("lines", "seconds"), [(100_000, 15), (10, 70)])
def test_every_line_is_logged_once_a_frozen_file_system_is_back(cluster, lines, seconds):
    run("sh", "-ec", "truncate -s 64M disk; mkfs.ext4 -q disk; mkdir logs")
    cluster.run("sh", "-ec", "mount -o loop disk logs; chmod 777 logs", on="gpu1")
    try:
        rank = f"echo >up0.1; until [ -e finish ]; do sleep 0.02; done; seq -f %79g {lines}"
        job = cluster.submit("-N1", f"{RUN}--log-dir logs sh -c '{rank}' >/dev/null")
        await_ranks(1)
        cluster.run("fsfreeze", "--freeze", "logs", on="gpu1")
        finish()
        time.sleep(seconds)
        cluster.run("fsfreeze", "--unfreeze", "logs", on="gpu1")
        assert "warning" not in cluster.wait(job).output
        assert cluster.run("sh", "-c", "cat logs/*.log", on="gpu1").stdout.count("\n") == lines
    finally:
        cluster.run("fsfreeze", "--unfreeze", "logs", on="gpu1", status=None)
        cluster.run("umount", "logs", on="gpu1")


STUCK = {
    "thread": "threading.Thread(target=time.sleep, args=[600]).start(); raise ValueError('mine')",
    "finally": "dist.all_reduce(torch.ones(1), async_op=True); raise ValueError",
}
TRAINING = """import os, threading, time, torch, torch.distributed as dist
dist.init_process_group("gloo"); other = dist.new_group()
try:
    if dist.get_rank() == 1:
        {}
    dist.barrier(other)
finally:
    {}
"""


@pytest.mark.framework
@pytest.mark.parametrize("how", STUCK)
@pytest.mark.parametrize("launcher", ["python", "torchrun"])
@pytest.mark.long(but=["python-finally"])
def test_a_rank_that_has_raised_and_cannot_exit_fails_the_job(cluster, launcher, how):
    last = "dist.destroy_process_group()" if how == "finally" else "pass"
    Path("train.py").write_text(TRAINING.format(STUCK[how], last))
    cluster.sbatch("-N2", f"{RUN}--timeout 100 {launcher} train.py", status=1)
    failure = json.loads(text_of("report.json"))["failure"]
    assert (failure["rank"], failure["cause"], summary()) == (1, "program", ("failed", 1, []))
    assert re.match("rank 1 on gpu2 has (failed, but did not exit|left its)", failure["reason"])


@pytest.mark.long
def test_a_traceback_that_was_caught_and_printed_ends_nothing(cluster):
    lines = "try: 1 / 0", "except Exception: traceback.print_exc()", "time.sleep(50)"
    Path("train.py").write_text("\n".join(["import time, traceback", *lines]))
    cluster.sbatch("-N2", f"{RUN}python train.py")
