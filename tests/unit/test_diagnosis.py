"""Failure detection, with plain values in place of processes and a clock."""

import math
import signal

import pytest

from disthelpers import Node
from disthelpers.job.schedulers import Standing
from disthelpers.job.transports import HostsFailed
from disthelpers.launch.agent.scanner import KEYWORDS
from disthelpers.launch.coordinator.node_states import NodeStates
from disthelpers.launch.diagnosis import losses
from disthelpers.launch.diagnosis.blame import diagnose
from disthelpers.launch.diagnosis.clues import ClueFinder
from disthelpers.launch.diagnosis.evidence import Evidence, NodeLoss, Process, ProcessExit
from disthelpers.launch.lifecycle.deadlines import (
    Limits,
    Progress,
    SavingTime,
    next_deadline,
    saving_time,
    with_exit,
)
from disthelpers.launch.lifecycle.layout import Layout
from disthelpers.system.clock import RunningClock

RESET = ClueFinder(KEYWORDS).feed("Connection reset by peer", 0)


def first_failure(exits, lost, node_count):
    hosts = [*lost, *(f"n{index}" for index in range(node_count) if f"n{index}" not in lost)]
    return diagnose(Evidence(exits, lost, dict.fromkeys(hosts[:node_count], 1)))


def rank_exit(rank, status, time=0, **more):
    return ProcessExit(Process(f"rank {rank}", rank), f"n{rank}", status, time, **more)


@pytest.mark.parametrize(
    ("exits", "lost", "expected"),
    [
        ([rank_exit(0, 0), rank_exit(1, 143, was_stopped=True)], [], None),
        ([rank_exit(0, 1, time=2), rank_exit(1, 7, time=1)], [], ("failed", "n1", 7)),
        ([rank_exit(0, 1, clues=RESET), rank_exit(1, 7, time=1)], [], ("failed", "n1", 7)),
        ([rank_exit(0, 5, clues=RESET)], ["n2"], ("node-lost", "n2", 1)),
        ([rank_exit(0, 5)], ["n2"], ("failed", "n0", 5)),
    ],
)
def test_the_first_failure(exits, lost, expected):
    verdict = first_failure(exits, dict.fromkeys(lost, NodeLoss("dead")), 3)
    assert (verdict and (verdict.outcome, verdict.failure.host, verdict.failure.status)) == expected


@pytest.mark.parametrize(("hosts", "suspect"), [("a", "a"), ("ab", None)])
def test_what_keeps_most_nodes_from_starting_is_no_nodes_fault(hosts, suspect):
    verdict = first_failure([], dict.fromkeys(hosts, NodeLoss("no", is_at_start=True)), 3)
    assert (verdict.outcome, verdict.failure.host) == ("not-started", suspect)


@pytest.mark.parametrize(
    ("silence", "own_node", "implicated", "lost"),
    [
        ({"a": 0, "b": 59, "c": 0}, "a", "", ""),
        ({"a": 0, "b": 60, "c": 0}, "a", "b", "b"),
        ({"a": 0, "b": 60, "c": 55, "d": 3}, "a", "bc", "bc"),
        ({"a": 0, "b": 60, "c": 55}, "a", "a", "abc"),
        ({"a": 60, "b": 60}, None, "", "ab"),
    ],
)
def test_silence(silence, own_node, implicated, lost):
    found = losses.silent_nodes(silence, 60, own_node)
    assert sorted(found) == list(lost)
    assert sorted(host for host in found if found[host].implicates_host) == list(implicated)


@pytest.mark.parametrize(("connected", "is_implicated"), [("", False), ("a", False), ("ac", True)])
def test_a_node_that_cannot_connect_is_suspect_only_if_another_host_can(connected, is_implicated):
    found = losses.unconnected_nodes({"b": "refused"}, connected, own_node="a")
    assert found["b"].implicates_host == is_implicated


def deadline_after(exits, limits, last_output_at=0, **saving):
    progress = Progress(started_at=10)
    for exit in exits:
        progress = with_exit(progress, exit, now=20)
    deadline = next_deadline(progress, limits, last_output_at, SavingTime(**saving))
    return deadline.at, deadline.verdict and deadline.verdict.outcome


def test_deadlines():
    assert deadline_after([rank_exit(0, 0)], Limits()) == (math.inf, None)
    assert deadline_after([rank_exit(0, 7)], Limits(timeout=100)) == (20, None)
    assert deadline_after([rank_exit(0, 1, clues=RESET)], Limits()) == (22, None)
    assert deadline_after([], Limits(timeout=100, exit_timeout=1)) == (110, "timeout")
    assert deadline_after([rank_exit(0, 0)], Limits(exit_timeout=1)) == (21, "timeout")
    assert deadline_after([], Limits(stall_timeout=5)) == (15, "stalled")
    assert deadline_after([], Limits(stall_timeout=5), last_output_at=30) == (35, "stalled")


def test_a_node_is_suspected_only_after_the_others_have_had_time_to_fail_alike():
    progress = with_exit(Progress(10, has_peers=True), rank_exit(0, 7), now=11)
    for all_started_at, stop_at in [(10, 11.5), (14, 14.5), (math.inf, 20.5)]:
        started = progress.replace(all_started_at=all_started_at)
        assert next_deadline(started, Limits(), 0, SavingTime()).at == stop_at


def test_ranks_that_save_are_not_stopped_for_a_failure_or_for_silence():
    failed, limits = [rank_exit(0, 7)], Limits(timeout=100, stall_timeout=1)
    assert deadline_after(failed, Limits(), saving_until=75) == (75, None)
    assert deadline_after([], limits, saving_until=75) == (75, "stalled")
    assert deadline_after(failed, limits, saving_until=500) == (110, "timeout")
    assert deadline_after(failed, limits, saving_until=500, will_requeue=True) == (500, None)


@pytest.mark.parametrize(
    ("given", "left", "saving_until", "requeue_at"),
    [
        (None, 300, math.inf, 295),
        (None, 8, math.inf, 4),
        (90, 60, 90, 55),
        (None, 36000, 60, 35995),
        (None, math.inf, 60, math.inf),
    ],
)
def test_a_warning_leaves_all_the_time_that_the_job_has(given, left, saving_until, requeue_at):
    limits = Limits(checkpoint_time=given)
    progress = saving_time(limits, 0, Standing(left, ends_soon=left < 3600), will_requeue=True)
    assert (progress.saving_until, progress.requeue_at) == (saving_until, requeue_at)


@pytest.fixture
def states():
    states = NodeStates("abc", disconnect=lambda host: None)
    states.is_starting = False
    return states


def test_a_signal_for_one_agent_loses_its_node_and_for_two_is_a_cancel(states):
    states.on_signal("a", signal.SIGTERM, now=0, real_time=0)
    states.check_explanations(0.9)
    assert not states.lost
    states.check_explanations(1)
    assert (states.lost["a"].reason, states.cancelled_by) == ("its agent got SIGTERM", None)
    assert "a" in states.running  # It can still end its ranks.
    for host in "bc":
        states.on_signal(host, signal.SIGTERM, now=5, real_time=5)
    states.check_explanations(9)
    assert (list(states.lost), states.cancelled_by) == (["a"], signal.SIGTERM)


def test_a_closed_connection_waits_for_the_transports_explanation(states):
    for host in "ab":
        states.on_connection_closed(host, now=0)
    states.on_hosts_failed(HostsFailed(["a"], "killed", has_agent_ended=True), now=0.5)
    states.check_explanations(1)
    assert {host: loss.reason for host, loss in states.lost.items()} == {
        "a": "killed",
        "b": "its agent ended",
    }
    assert all(loss.needs_sweep for loss in states.lost.values())
    assert states.running == {"c"}


def test_agents_that_the_transport_kills_for_another_nodes_fault_are_not_lost(states):
    states.is_starting = True
    states.on_hosts_failed(HostsFailed(["b", "c"], "killed", True, was_killed=True), now=0)
    states.on_hosts_failed(HostsFailed(["a"], "cannot launch"), now=0.1)
    states.check_explanations(2)
    assert (list(states.lost), states.running, states.cancelled_by) == (["a"], set(), None)


def test_a_job_is_suspended_while_most_agents_say_so(states):
    seen = []
    for host, name in [("a", "SIGTSTP"), ("b", "SIGTSTP"), ("a", "SIGCONT")]:
        states.on_signal(host, signal.Signals[name], now=0, real_time=0)
        seen.append(states.is_suspended)
    assert seen == [False, True, False]


def test_agents_that_go_on_speaking_after_sigtstp_are_not_suspended(states):
    for host in "abc":
        states.on_signal(host, signal.SIGTSTP, now=0, real_time=100)
    for real_time, is_suspended in [(102, True), (106, False)]:
        for host in "abc":
            states.on_message(host, now=0, real_time=real_time)
        assert states.is_suspended == is_suspended


def test_the_running_clock_skips_pauses_and_the_time_in_which_we_were_stopped(monkeypatch):
    times = iter([100, 101, 102, 500])
    monkeypatch.setattr(
        "disthelpers.system.clock.time", type("", (), {"monotonic": times.__next__})
    )
    clock, seen = RunningClock(longest_step=2), []
    for is_paused in (False, True, False):
        clock.tick(is_paused=is_paused)
        seen.append(clock.now)
    assert seen == [1, 1, 3]


def test_a_spare_takes_the_place_of_the_failed_node_and_matches_its_size():
    layout = Layout((Node("a", 4), Node("b", 2)), (Node("c", 2), Node("d", 4)))
    assert layout.with_spare_for("a") == Layout((Node("d", 4), Node("b", 2)), (Node("c", 2),))
