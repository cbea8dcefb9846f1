"""A launch on this machine while its reader, its log files, its limits or its own code fail it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    BIN,
    DEADLINE,
    await_ranks,
    cli,
    in_shell,
    is_running,
    run,
    text_of,
    wait_for_line,
    wait_until,
)

from disthelpers.launch.agent.child import HIDDEN, Child
from disthelpers.system import processes, procfs

IDLE = "while :; do sleep 0.02; done"


def test_a_crash_stops_the_others_while_nobody_reads_their_flood():
    Path("rank").write_text(
        """case $RANK in
        0) exec yes ;;
        1) until [ -s full ]; do sleep 0.02; done; exit 7 ;;
        2) trap 'echo >got-term; exit' TERM; echo >up; sleep 600 & wait ;;
        esac"""
    )
    command = [BIN / "disthelpers", "run", "--nproc-per-node=3", "--node-timeout=2", "sh", "rank"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            wait_for_line("up")
            process.stdout.read(1_000_000)  # The flood goes on, and fills every buffer.
            Path("full").write_text("\n")
            wait_for_line("got-term")
            assert process.poll() is None
            process.stdout.read()
            assert process.wait(DEADLINE) == 7
        finally:
            process.kill()


@pytest.mark.parametrize("has_reader", [False, True])
@pytest.mark.long(but=["False"])
def test_a_log_file_that_blocks_is_a_warning_and_spares_the_other_logs(has_reader):
    Path("logs").mkdir()
    os.mkfifo(fifo := "logs/local.attempt1.rank0.log")
    reader = os.open(fifo if has_reader else os.devnull, os.O_RDONLY | os.O_NONBLOCK)
    options = "--nproc-per-node=2", "--log-dir=logs", "--grace=0", "--retries=1", "--no-label"
    done = cli("run", *options, "seq", "300000")
    os.close(reader)
    assert done.stderr.count("cannot write to the log directory: nobody reads") == 1
    assert (
        done.stdout.count("\n")
        == 2 * text_of("logs/local.attempt1.rank1.log").count("\n")
        == 600000
    )


def test_no_duration_is_too_long():
    limits = "timeout stall-timeout exit-timeout start-timeout node-timeout grace checkpoint-time"
    options = [f"--{name}=1e18d" for name in limits.split()]
    assert cli("run", "--no-label", *options, "echo", "ran").stdout == "ran\n"
    cli("doctor", "--timeout=1e18d")


@pytest.mark.parametrize("launch", ["dist_run", "dist_each"])
@pytest.mark.parametrize("faults", [1, 1000], ids=["once", "also in the clean-up"])
def test_an_exception_in_the_coordinator_leaves_no_rank_and_swallows_no_signal(launch, faults):
    program = f"""if 1:
        import disthelpers, os, signal
        from disthelpers.launch.coordinator.channel import Channel
        poll, faults = Channel.serve, list(range({faults}))
        def failing_poll(self, seconds, also=()):
            if faults and os.path.exists("pid"):
                faults.pop()
                signal.raise_signal(signal.SIGUSR1)
                raise OverflowError
            return poll(self, min(seconds, 0.02), also)
        Channel.serve = failing_poll
        signal.signal(signal.SIGUSR1, lambda *_: print("handler"))
        rank = "trap '' TERM USR1; echo $$ >new; mv new pid; exec sleep 600"
        try:
            disthelpers.{launch}(["sh", "-c", rank], grace=0.1)
        except OverflowError:
            print(os.path.exists("/proc/" + open("pid").read().strip()))"""
    assert run(sys.executable, "-c", program).stdout == "handler\nFalse\n"


@pytest.mark.parametrize("command", ["run", "each", "retry"])
def test_a_signal_that_comes_before_the_library_is_called_cancels_the_launch(command):
    program = f"""if 1:
        import signal, sys
        from disthelpers import cli
        from disthelpers.system import arguments
        check = arguments.check_command
        arguments.check_command = lambda it: (signal.raise_signal(signal.SIGTERM), check(it))[1]
        sys.exit(cli.run_command_line(["{command}", "touch", "ran"]))"""
    run(sys.executable, "-c", program, status=143)
    assert not Path("ran").exists()


def test_an_agent_that_gave_up_on_a_stopped_coordinator_is_no_success():
    script = f"trap 'echo >saved; exit 0' TERM; echo $$ >up; {IDLE}"
    command = [
        BIN / "disthelpers",
        "run",
        "--node-timeout=0.5",
        "--report=report",
        "sh",
        "-c",
        script,
    ]
    with subprocess.Popen(command) as process:
        rank = wait_for_line("up")
        process.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: not is_running(rank), "the rank to be killed")
        finally:
            process.send_signal(signal.SIGCONT)
        assert process.wait(DEADLINE) == 1
    failure = json.loads(text_of("report"))["failure"]
    assert ("lost contact with this host" in failure["reason"], failure["host"]) == (True, None)
    assert not Path("saved").exists()


def test_a_cancel_does_not_wait_for_a_suspended_job_to_resume():
    script = "echo $$ >rank; echo $PPID >agent; exec sleep 600"
    command = [BIN / "disthelpers", "run", "--node-timeout=1", "sh", "-c", script]
    with subprocess.Popen(command) as process:
        agent = int(wait_for_line("agent"))
        os.kill(agent, signal.SIGTSTP)
        wait_until(lambda: "ShdPnd:\t0000000000000000" in text_of(f"/proc/{agent}/status"), "TSTP")
        os.kill(agent, signal.SIGSTOP)
        process.terminate()
        assert process.wait(DEADLINE) == 143
    os.killpg(int(wait_for_line("rank")), signal.SIGTERM)


def test_a_sweep_may_take_longer_than_the_node_time_out():
    script = "trap '' TERM; echo $$ >pid; kill -KILL $PPID; exec sleep 600"
    cli("run", "--node-timeout=0.6", "--grace=1.5", "sh", "-c", script, status=1)
    assert not is_running(text_of("pid").strip())


def test_what_a_rank_leaves_in_a_large_pipe_arrives():
    program = """if 1:
        import fcntl, os
        fcntl.fcntl(1, 1031, 2**20)  # F_SETPIPE_SZ. It is the default where pages have 64 KiB.
        os.write(1, (b"x" * 99 + b"\\n") * 20_000)
        open("written", "w").write("\\n")"""
    command = [BIN / "disthelpers", "run", "--no-label", sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        wait_for_line("written")
        wait_until(
            lambda: not text_of(f"/proc/{process.pid}/task/{process.pid}/children"), "the end"
        )
        assert (len(process.stdout.read()), process.wait(DEADLINE)) == (2_000_000, 0)


@pytest.mark.parametrize("line", ["dist_each --fold echo", "dist_run --dry-run true"])
def test_our_own_text_that_cannot_be_written_is_a_failure(line):
    assert "No space left" in in_shell("bash", f"{line} >/dev/full", status=1).stderr


def test_a_caller_that_blocks_signals_or_has_a_faulty_log_handler_loses_nothing():
    program = """if 1:
        import disthelpers, logging, os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # So that there is a warning.
        logging.basicConfig()
        logging.getLogger("disthelpers").addFilter(lambda record: 1 / 0)
        disthelpers.dist_run(["seq", "100000"], nproc_per_node=2).check()"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=DEADLINE)
    assert (done.returncode, done.stdout.count(b"\n")) == (0, 200_000)
    assert b"ZeroDivisionError" in done.stderr


def test_an_agent_has_no_thread_for_each_rank():
    script = """echo >up$RANK; [ $RANK = 0 ] || exec sleep 600
        until [ -s up63 ]; do sleep 0.02; done; ls /proc/$PPID/task; exit 9"""
    done = cli("run", "--nproc-per-node=64", "--log-dir=logs", "sh", "-c", script, status=9)
    assert 1 <= len(done.stdout.splitlines()) <= 3


def test_a_warning_signal_for_many_wrapped_ranks_takes_one_scan_of_proc(monkeypatch):
    Path("rank").write_text("trap 'echo >got$1; kill $!' USR1; sleep 600 & echo $$ >up$1; wait")
    wrappers = [["sh", "-c", f"sh rank {rank}; :"] for rank in range(8)]
    children = [Child(wrapper, os.environ, HIDDEN, "") for wrapper in wrappers]
    trees = [child.tree for child in children]
    try:
        pids = await_ranks(8, "up{}")
        scans = []
        monkeypatch.setattr(
            processes, "ProcessTable", lambda *_: scans.append(1) or procfs.ProcessTable()
        )
        processes.signal_trees(trees, signal.SIGUSR1)
        assert [wait_until(child.reap, "an exit") and child.tree.status for child in children] == [
            0
        ] * 8
        await_ranks(8, "got{}")
        assert (len(scans), any(is_running(pid) for (pid,) in pids)) == (1, False)
    finally:
        processes.signal_trees(trees, signal.SIGTERM)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compress </dev/zero", "larger than 64 MiB"),
        ("compress < <(yes ab | head -c 60000000)", "more than 1,000,000 hosts"),
        (
            "compress < <(printf 'n['; yes 1, | tr -d '\\n' | head -c 60000000 || echo 1])",
            "1,000,000 hosts",
        ),
        ("hostfile --from /dev/zero", "larger than 64 MiB"),
        ("fabric site.env", "add up to more than 4,000,000 characters"),
    ],
)
@pytest.mark.long(but_first=True)
def test_endless_input_is_refused_in_little_memory(line, message):
    copies = "".join(f"B{number}=$A\n" for number in range(15_000))  # They would take 1.5 GB.
    Path("site.env").write_text(f"A={'x' * 99_000}\n{copies}")
    assert message in in_shell("bash", f"ulimit -v 1000000; disthelpers {line}", status=2).stderr
