"""Where each node runs the command, a node joins only its own launch."""

import os
import signal
import sys
from pathlib import Path

import pytest
from harness import Background, await_ranks, shell_command, text_of

from disthelpers import get_unused_port, get_unused_ports

WORK = "dist_run --start-timeout {} --nproc-per-node 1 -- sh -c 'echo $0 >>done$NODE_RANK' {}"
PREPARE, TRAIN = WORK.format(60, "prepare"), WORK.format(60, "train")


@pytest.fixture
def node(tmp_path):
    """Start a script on one of two nodes."""
    place = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": get_unused_port()}

    def start(rank, script, **env):
        command = shell_command("bash", script) if isinstance(script, str) else script
        return Background(command, NODE_RANK=rank, TMPDIR=tmp_path, **place, **env)

    return start


def work_done():
    return [text_of(f"done{rank}").split() for rank in range(2)]


@pytest.mark.parametrize("form", ["{}", "{} | cat", "(timeout 60 {})"])
def test_a_restarted_node_does_not_join_a_later_launch_even_of_the_same_command(node, form):
    line = form.format(TRAIN.replace("dist_run", "disthelpers run"))
    head = node(0, f"{line}; {line}")
    node(1, f"{line}; :").wait()
    restarted = node(1, f"{line}; {line}").wait(2)
    assert "it is at launch 1 of its script, and the head at launch 2" in restarted.stderr
    assert work_done() == [["train"], ["train"]]
    head.send_signal(signal.SIGTERM)
    assert "turned away node rank 1" in head.wait(143).stderr


def test_a_restarted_node_that_goes_on_past_the_refusal_finds_its_place(node):
    head = node(0, f"{PREPARE}; {TRAIN}")
    node(1, PREPARE).wait()
    assert "its command is not the head's" in node(1, f"{PREPARE} || {TRAIN}").wait().stderr
    head.wait()
    assert work_done() == [["prepare", "train"]] * 2


@pytest.mark.long
def test_a_node_that_skips_a_line_does_no_work_and_the_head_says_why(node):
    head = node(0, f"{WORK.format(4, 'prepare')}; {TRAIN}")
    node(1, TRAIN).wait(2)
    assert "did not join within 4 s; turned away was node rank 1" in head.wait(124).stderr
    assert work_done() == [[], []]


@pytest.mark.parametrize(
    ("line", "env", "difference"),
    [
        (PREPARE, {}, "its command is not the head's"),
        (TRAIN, {"SKYPILOT_TASK_ID": "8"}, "it is of job 8, and the head of 7"),
        ("dist_doctor", {}, "it is to run the doctor"),
        (TRAIN.replace(" -- ", " --launch-name x -- "), {}, "its launch is named 'x'"),
    ],
)
def test_a_stranger_is_told_what_differs_and_the_head_waits_for_its_own(
    node, line, env, difference
):
    ours = {"SKYPILOT_TASK_ID": "7"}
    head = node(0, TRAIN, **ours)
    assert difference in node(1, line, **ours | env).wait(2).stderr
    node(1, TRAIN, **ours).wait()
    head.wait()
    assert work_done() == [["train"]] * 2


def test_commands_may_differ_in_the_nodes_rank_or_under_one_name(node):
    named = PREPARE.replace(" -- ", " --launch-name first -- ")
    script = f"{named}$RANDOM; {TRAIN} --node-rank=$NODE_RANK log.$NODE_RANK --lr 0.1"
    for call in [node(rank, script) for rank in range(2)]:
        call.wait()
    assert [done[1:] for done in work_done()] == [["train"]] * 2


def test_a_try_of_run_with_retry_keeps_its_place_in_the_script(node):
    line = "disthelpers run --nproc-per-node 1 -- sh -c 'test -e restarted'"
    head = node(0, f"run_with_retry --wait 0 -- {line}")
    node(1, f"{line}; :").wait(1)
    Path("restarted").touch()
    node(1, f"{line}; :").wait()
    head.wait()


@pytest.mark.long
def test_a_node_that_is_started_anew_takes_part_in_the_retry(node):
    rank = "echo >up$RANK.$DISTHELPERS_ATTEMPT; [ $DISTHELPERS_ATTEMPT = 2 ] || exec sleep 600"
    script = f"dist_run --nproc-per-node 1 --retries 1 --wait 0 -- sh -c '{rank}'"
    head, first = node(0, script), node(1, script)
    await_ranks(2)
    first.send_signal(signal.SIGKILL)
    first.wait(137)
    node(1, script).wait()
    head.wait()


@pytest.mark.parametrize("slow", [0, 1])
@pytest.mark.long(but_first=True)
def test_a_slow_reader_on_one_node_costs_no_line_and_no_status(node, slow):
    launch = "dist_run --nproc-per-node 1 --node-timeout 2 --no-label -- seq 20000"
    reader = "{ until [ -e read ]; do sleep 0.02; done; sleep 3; cat; }"  # Beyond the time-out.
    calls = [node(rank, f"{launch} | {reader if rank == slow else 'cat'}") for rank in range(2)]
    if slow:
        calls[0].wait()
    Path("read").touch()
    for call in calls[slow:]:
        assert call.wait().stdout.count("\n") == 20000


def test_output_that_one_node_cannot_write_fails_all(node):
    launch = "dist_run --nproc-per-node 1 -- yes"
    for call in (node(0, f"{launch} >/dev/null"), node(1, f"{launch} | head -n 1")):
        assert "cannot write to stdout" in call.wait(141).stderr


def test_a_second_node_of_a_rank_fails_in_its_own_time_and_leaves_no_thread(node):
    rank = "echo >up$RANK.1; until [ -e finish ]; do sleep 0.02; done"
    program = f"""if 1:
        import disthelpers, sys, threading
        command = ["sh", "-c", {rank!r}]
        try:
            disthelpers.dist_run(command, nproc_per_node=1, start_timeout=int(sys.argv[1]))
        except disthelpers.DistHelpersError as error:
            sys.exit(f"{{error}}; {{threading.active_count()}} thread")"""
    calls = [node(number, [sys.executable, "-c", program, "60"]) for number in range(2)]
    await_ranks(2)
    error = node(1, [sys.executable, "-c", program, "2"]).wait(1).stderr
    assert "has the same rank as one on" in error
    assert error.endswith("; 1 thread\n")
    Path("finish").touch()
    for call in calls:
        call.wait()


def test_the_count_of_a_script_that_has_ended_is_removed(node, tmp_path):
    for _ in range(2):
        node(1, WORK.format(0.01, "x")).wait(124)
    assert len(os.listdir(tmp_path / f"disthelpers-launches-{os.getuid()}")) == 1


def test_a_try_that_fails_before_its_launch_does_not_shift_the_count(node):
    stage = '[ "$NODE_RANK$DISTHELPERS_ATTEMPT" != 11 ]'
    script = f"{TRAIN}; f() {{ {stage} && {TRAIN}; }}; run_with_retry f 2 0"
    for call in [node(rank, script) for rank in range(2)]:
        call.wait()


def test_launches_on_different_ports_may_come_in_any_order(node):
    first, second = (f"dist_run --master-port {port} true" for port in get_unused_ports(2))
    head = node(0, f"{first} & {second}; wait $!")
    node(1, f"{second}; {first}").wait()
    head.wait()


def test_another_users_launch_is_turned_away(node):
    program = """if 1:
        import disthelpers.cli, os, sys
        os.getuid = lambda: 54321  # Only root could really become another user.
        sys.exit(disthelpers.cli.run_command_line(["run", "true"]))"""
    head = node(0, "dist_run true")
    assert "it is a launch of user 54321" in node(1, [sys.executable, "-c", program]).wait(2).stderr
    node(1, "dist_run true").wait()
    head.wait()
