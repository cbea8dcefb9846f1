"""A service beside the ranks, on this machine."""

import json
import os
import signal
from pathlib import Path

import pytest
from harness import BIN, ROOT, Background, cli, is_running, text_of, wait_for_line

from disthelpers import InputError, dist_run, get_unused_port
from disthelpers.launch.diagnosis.blame import diagnose_with_service
from disthelpers.launch.diagnosis.evidence import Evidence, Process, ProcessExit

SERVE = f"python {ROOT}/examples/serve.py"
ASK = ["python", ROOT / "examples/ask_server.py"]
IS_UP = {"ready_command": "test -e up"}


def test_the_ranks_wait_for_the_port_and_their_status_counts():
    service = f"echo $$ >pid; sleep 0.3; exec {SERVE}"
    done = cli("run", "--service", service, "--nproc-per-node=2", "--", *ASK)
    assert done.stdout.count(f"was served by {os.uname().nodename}") == 2
    assert done.stderr.count(":service] 127.0.0.1 - - ") == 2
    assert not is_running(int(text_of("pid")))


def test_a_failing_rank_is_the_cause():
    service = "trap 'exit 3' TERM; touch up; sleep 600 & wait"
    result = dist_run(["sh", "-c", "exit 7"], service=service, **IS_UP)
    assert (result.status, result.failure.rank) == (7, 0)
    assert [rank.status for rank in result.attempts[0].ranks] == [7]


@pytest.mark.parametrize(("status", "expected"), [(0, 1), (9, 9)])
def test_a_service_that_ends_first_fails_the_attempt(status, expected):
    service = f"touch up; until [ -e asked ]; do sleep 0.02; done; echo why >&2; exit {status}"
    result = dist_run(["sh", "-c", "touch asked; exec sleep 600"], service=service, **IS_UP)
    failure = result.failure
    assert (result.status, failure.rank, failure.last_lines) == (expected, None, ("why",))
    assert f"the service on {os.uname().nodename} exited with status {status}" in failure.reason


def test_a_retry_starts_the_service_anew_on_another_port():
    service = f"echo $SERVICE_PORT >>ports; [ $DISTHELPERS_ATTEMPT = 2 ] && exec {SERVE}"
    result = dist_run(ASK, service=service, retries=1, wait=0)
    assert [attempt.status for attempt in result.attempts] == [1, 0]
    assert result.attempts[0].failure.reason.endswith("before it was ready")
    assert len(set(text_of("ports").split())) == 2


@pytest.mark.parametrize(
    ("options", "seen"),
    [([], "the connection is refused"), (["--ready-cmd=echo loading; false"], "(loading)")],
)
@pytest.mark.long(but_first=True)
def test_a_service_that_is_never_ready(options, seen):
    words = ["--service=sleep 600", "--ready-timeout=0.5", *options, "touch", "started"]
    stderr = cli("run", *words, status=124).stderr
    assert "the service was not ready within 0.5 s" in stderr
    assert seen in stderr
    assert not Path("started").exists()


def test_a_chatty_service_hides_no_stall():
    service = "touch up; while :; do echo alive; sleep 0.05; done"
    result = dist_run(["sleep", "600"], service=service, stall_timeout=0.5, **IS_UP)
    assert result.outcome == "stalled"
    assert [group.ranks for group in result.failure.stacks] == [(0,)]


@pytest.mark.parametrize("trap", ["", "trap 'touch warned' USR1;"])
def test_a_warning_signal_reaches_only_a_service_that_handles_it(trap):
    service = f"{trap} touch up; while :; do sleep 600 & wait; done"
    rank = "trap 'sleep 0.3; exit 0' USR1; echo >started; sleep 600 & wait"
    words = ["run", "--service", service, "--ready-cmd=test -e up", "sh", "-c", rank]
    launch = Background([BIN / "disthelpers", *words])
    wait_for_line("started")
    launch.send_signal(signal.SIGUSR1)
    launch.wait()
    assert Path("warned").exists() == bool(trap)


def test_a_warning_signal_before_the_ranks_start_is_reported():
    words = ["--service=echo >up; sleep 600", "--ready-cmd=test -e go", "true"]
    launch = Background([BIN / "disthelpers", "run", *words])
    wait_for_line("up")
    launch.send_signal(signal.SIGUSR1)
    Path("go").touch()
    stderr = launch.wait().stderr
    assert "before the ranks had started" in stderr
    assert "if they only saved" not in stderr


def test_among_peers():
    place = ["--nnodes=2", "--master-addr=localhost", f"--master-port={get_unused_port()}"]
    calls = [
        Background(
            [BIN / "disthelpers", "run", *place, "--service-nodes=1", "--service", line, *ASK],
            NODE_RANK=rank,
        )
        for rank, line in enumerate(["exit 1", SERVE])
    ]
    head, other = (call.wait() for call in calls)
    assert "rank 0 was served" in head.stdout
    assert "GET /" in other.stderr


@pytest.mark.parametrize(
    ("service_status", "service_time", "status"), [(137, 1.0, 137), (137, 2.2, 137), (0, 2.2, 7)]
)
def test_a_crashing_service_may_exit_after_its_client(service_status, service_time, status):
    service = ProcessExit(
        Process("the service", is_service=True), "b", service_status, service_time
    )
    exits = [ProcessExit(Process("rank 0", 0), "a", 7, 2.0), service]
    verdict = diagnose_with_service(Evidence(exits, {}, {"a": 1, "b": 0}), has_started=True)
    assert (verdict.failure.status, verdict.failure.host) == (status, "a" if status == 7 else "b")


def test_the_report_and_a_dry_run():
    cli("run", "--service=exit 3", "--report=report", "true", status=3)
    assert json.loads(text_of("report"))["attempts"][0]["ranks"] == []
    assert "service   ray\n" in cli("run", "--for=ray", "--dry-run", "true").stdout


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"service": " "}, "must be a shell line"),
        ({"service_nodes": 1}, "need `service`"),
        ({"service": "a", "service_nodes": 1}, "leaves none of 1 node"),
        ({"service": "a", "service_nodes": 0}, "service_nodes"),
        ({"service": "a", "framework": "ray"}, "is a service itself"),
        ({"service": "a", "mpirun": ["mpirun"]}, "cannot be used with `mpirun`"),
        ({"framework": "spark"}, "ray, dask"),
    ],
)
def test_mistakes(options, problem):
    with pytest.raises(InputError, match=problem):
        dist_run(["true"], **options)
