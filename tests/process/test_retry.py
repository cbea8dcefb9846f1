import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import BIN, DEADLINE, cli, is_running, text_of, wait_for_line, wait_until

from disthelpers import DistHelpersError, run_with_retry
from disthelpers.retry import RetryPolicy
from disthelpers.retry.srun import SrunMessages
from disthelpers.system.signals import SignalInbox

COUNT = "echo $DISTHELPERS_ATTEMPT >>attempts"
IDLE = "while :; do sleep 0.02; done"


def sh(script):
    return ["sh", "-c", script]


def start(*options, script):
    command = [BIN / "disthelpers", "retry", *options, "--", *sh(script)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


@pytest.mark.parametrize(
    ("script", "options", "status", "attempts"),
    [
        ("true", {}, 0, 1),
        ("[ $DISTHELPERS_ATTEMPT = 2 ]", {}, 0, 2),
        ("exit 1$DISTHELPERS_ATTEMPT", {}, 13, 3),
        ("exit 7", {"tries": 1}, 7, 1),
        ("exit $DISTHELPERS_ATTEMPT", {"retry_on": [1, 3]}, 2, 2),
        ("kill -KILL $$", {"tries": 2}, 137, 2),
        ("sleep 600", {"tries": 2, "timeout": 0.3}, 124, 2),
    ],
)
def test_the_last_status_is_returned(script, options, status, attempts):
    assert run_with_retry(sh(f"{COUNT}; {script}"), wait=0, **options) == status
    assert text_of("attempts").split() == [str(n + 1) for n in range(attempts)]


def pauses_of(policy):
    class Recorder(SignalInbox):
        def sleep(self, seconds):
            pauses.append(seconds)

    pauses = []
    policy.run(lambda _: 1, Recorder(), lambda: "it failed")
    return pauses


def test_backoff_and_its_limit():
    assert pauses_of(RetryPolicy()) == [4, 4]
    assert pauses_of(RetryPolicy(tries=6, wait=1, backoff=3, max_wait=20)) == [1, 3, 9, 20, 20]


def test_jitter_differs_between_ranks_with_one_seed():
    pauses = []
    for _ in range(2):
        random.seed(0)
        pauses += pauses_of(RetryPolicy(wait=2, jitter=1))
    assert len(set(pauses)) == 4
    assert all(2 <= pause <= 3 for pause in pauses)


def test_options_reach_the_policy_and_messages_go_to_stderr():
    options = ["--tries=4", "--wait=0.01", "--backoff=2", "--max-wait=0.03", "--retry-on=5,6"]
    done = cli("retry", *options, "--", *sh("echo out; exit 5"), status=5)
    assert done.stdout == "out\n" * 4
    assert re.findall(r"retrying in (\S+) s", done.stderr) == ["0.01", "0.02", "0.03"]
    assert "(try 4 of 4); giving up" in done.stderr


def test_output_is_live_and_input_is_passed_on():
    with start(script='echo ready; read word; echo "$word"') as process:
        assert process.stdout.readline() == "ready\n"
        assert process.communicate("hello\n", DEADLINE) == ("hello\n", "")


def test_a_time_out_stops_the_whole_tree():
    record = f"trap '' TERM; echo \\$\\$ >>pids; {IDLE}"
    script = f"""
        sh -c "{record}" &
        (setsid sh -c "{record}" &)
        env -i setsid sh -c "{record}" &
        sh -c "{record}"
    """
    done = cli("retry", "--tries=1", "--timeout=1", "--grace=0.1", "--", *sh(script), status=124)
    pids = text_of("pids").split()
    assert len(pids) == 4
    assert not any(map(is_running, pids))
    assert "outlived SIGTERM" in done.stderr


def test_what_a_failed_command_leaves_gets_sigterm_parents_first(monkeypatch):
    """A shell whose child died first would leave `wait` and exit before its trap had run."""
    Path("chain").write_text(
        """if [ $1 = 0 ]; then echo >ready; exec sleep 600; fi
        trap 'echo >>trapped; exit' TERM; echo $$ >>chained
        for _ in 1 2 3 4 5 6 7 8; do (:); done # Spreads the ids, so that no order holds by chance.
        sh chain $(($1 - 1)) & wait"""
    )
    os.mkfifo("ready")
    sent, kill = [], os.kill
    monkeypatch.setattr(os, "kill", lambda *signalled: sent.append(signalled) or kill(*signalled))
    run_with_retry(sh("sh chain 20 & read _ <ready; exit 1"), tries=1)
    terminated = [str(pid) for pid, number in sent if number == signal.SIGTERM]
    assert terminated[:20] == text_of("chained").split()
    assert text_of("trapped") == "\n" * 20


@pytest.mark.parametrize("status", [0, 1])
def test_only_the_children_of_a_successful_command_outlive_it(status):
    script = f"""
        sleep 600 & echo $! >child
        mkfifo ready; setsid sh -c 'echo $$ >daemon; echo >ready; exec sleep 600' &
        read _ <ready; exit {status}
    """
    run_with_retry(sh(script), tries=1)
    for pid in (int(text_of("child")), int(text_of("daemon"))):
        assert is_running(pid) == (status == 0)
        if status == 0:
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT"])
def test_a_stop_signal_is_forwarded_and_ends_the_retries(name):
    with start("--wait=0", script=f"ulimit -c 0; trap 'exit 9' {name}; {COUNT}; {IDLE}") as process:
        wait_for_line("attempts")
        process.send_signal(signal.Signals[f"SIG{name}"])
        assert process.wait(DEADLINE) == 9
    assert text_of("attempts") == "1\n"


def test_a_signal_ends_the_pause():
    with start("--wait=600", script=f"{COUNT}; exit 1") as process:
        assert "retrying in 600 s" in process.stderr.readline()
        process.terminate()
        assert process.wait(DEADLINE) == 143
    assert text_of("attempts") == "1\n"


def test_a_warning_signal_reaches_the_command_but_not_its_children():
    child = "sh -c 'echo >ready; read _ <go; echo alive'"
    os.mkfifo("go")
    with start(script=f"trap 'echo >go' USR1; {child} & wait; wait") as process:
        wait_for_line("ready")
        process.send_signal(signal.SIGUSR1)
        assert process.communicate(timeout=DEADLINE) == ("alive\n", "")


def test_ctrl_c_reaches_a_python_caller_after_the_command():
    script = f"trap 'echo >saved; exit 1' INT; {COUNT}; {IDLE}"
    program = f"import disthelpers; disthelpers.run_with_retry({sh(script)!r}, wait=0)"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        wait_for_line("attempts")
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=DEADLINE)[1]
    assert (text_of("attempts"), text_of("saved")) == ("1\n", "\n")


def test_it_restores_handlers_and_works_in_a_thread():
    before = signal.getsignal(signal.SIGTERM)
    assert run_with_retry([Path("/bin/true")]) == 0
    assert signal.getsignal(signal.SIGTERM) is before
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run_with_retry, ["false"], 2, 0).result() == 1


@pytest.mark.parametrize(
    "options",
    [
        {"command": "touch ran"},
        {"command": []},
        {"command": ["touch", 1]},
        {"tries": 0},
        {"wait": -1},
        {"wait": float("nan")},
        {"backoff": 0.5},
        {"timeout": 0},
        {"retry_on": [0]},
        {"retry_on": 1},
        {"retry_on": iter([1])},
    ],
)
def test_bad_options_run_nothing(options):
    with pytest.raises(DistHelpersError) as caught:
        run_with_retry(**{"command": ["touch", "ran"], **options})
    assert caught.value.exit_status == 2
    assert not os.listdir()


def test_a_second_ctrl_c_is_no_echo():
    with start(script=f"trap 'echo >>interrupts' INT; {COUNT}; {IDLE}") as process:
        wait_for_line("attempts")
        process.send_signal(signal.SIGINT)
        wait_for_line("interrupts")
        time.sleep(0.2)  # The gap between two key presses.
        process.send_signal(signal.SIGINT)
        wait_until(lambda: text_of("interrupts") == "\n\n", "the second interrupt")
        process.terminate()


def test_a_cancel_kills_after_the_grace_and_is_no_success():
    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        script = f"trap '' TERM; {COUNT}; {IDLE}"
        call = pool.submit(run_with_retry, sh(script), cancel=cancel, grace=0.1)
        wait_for_line("attempts")
        cancel.set()
        assert call.result(DEADLINE) == 137
    assert text_of("attempts") == "1\n"


def test_a_command_that_exits_with_0_when_told_to_stop_is_not_done():
    with start(script=f"trap 'exit 0' TERM; {COUNT}; {IDLE}") as process:
        wait_for_line("attempts")
        process.terminate()
        assert process.wait(DEADLINE) == 143


def test_a_child_finishes_the_file_of_a_successful_command():
    os.mkfifo("go")
    script = "seq 5000 > >(read _ <go; cat >out; echo >finished)"
    command = [BIN / "disthelpers", "retry", "--", "bash", "-c", script]
    assert subprocess.call(command, stdin=subprocess.DEVNULL) == 0
    Path("go").write_text("\n")
    wait_for_line("finished")
    assert len(text_of("out").split()) == 5000


@pytest.mark.parametrize(
    ("lines", "is_cancel"),
    [
        (
            ["srun: Job step aborted: Waiting up to 7 seconds", "srun: error: a: task 0: Killed"],
            True,
        ),
        (["slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 2026-01-01T00:00:00 ***"], True),
        (["srun: error: a: task 0: Exited with exit code 1", "srun: Job step aborted"], False),
        (["*** STEP 7.0 ON a CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"], False),
        (["srun: error: a: task 0: Killed"], False),
    ],
)
def test_sruns_messages_tell_a_cancel_from_a_crash(lines, is_cancel):
    messages = SrunMessages()
    for line in lines:
        messages.on_line(line.encode())
    assert messages.show_a_cancel == is_cancel
