"""The connections between the coordinator and its agents, under real faults.

A fault that must last for a certain time is held with a sleep. Everything else is awaited.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import pytest
from cluster.outputs import SOURCE, expected_sums, sums
from harness import ROOT, await_ranks, run, text_of, wait_for_line, wait_until

RUN = SOURCE + "dist_run --report report.json "
UNTIL_FINISH = " -- sh -c 'echo >up$RANK; until [ -e finish ]; do echo; sleep 0.1; done'"


def report():
    return json.loads(text_of("report.json"))


@pytest.mark.heavy
@pytest.mark.long
def test_a_chatty_job_loses_no_node(cluster_of):
    Path("rank").write_text("if [ $((RANK % 2)) = 0 ]; then timeout 10 yes; else sleep 10; fi; :")
    cluster_of(12).sbatch("-N12", RUN + "--node-timeout 5 -- sh rank >/dev/null")
    assert report()["outcome"] == "succeeded"


def test_a_crash_stops_the_others_while_nobody_reads_their_flood(cluster):
    Path("rank").write_text(
        """case $RANK in
        0 | 3) exec yes ;;
        1) until [ -s full ]; do sleep 0.02; done; exit 7 ;;
        2) trap 'echo >got-term; exit' TERM; echo >up; sleep 600 & wait ;;
        esac"""
    )
    reader = """until [ -s up ]; do sleep 0.02; done; head -c 9000000 >/dev/null; echo >full
        until [ -s got-term ]; do sleep 0.02; done; cat >/dev/null"""
    cluster.sbatch("-N4", f"set -o pipefail; {RUN} sh rank 2>&1 | {{ {reader}; }}", status=7)
    assert (report()["outcome"], report()["failure"]["rank"]) == ("failed", 1)


@pytest.mark.long
def test_a_node_survives_a_cut_that_is_shorter_than_the_time_out(cluster):
    """TCP's own next retransmission comes only 51 s after the cut."""
    job = cluster.submit("-N3", RUN + "--quiet --node-timeout 40" + UNTIL_FINISH)
    await_ranks(3, "up{}")
    with cluster.packets_lost("gpu2"):
        time.sleep(30)
    Path("finish").touch()
    assert "disthelpers" not in cluster.wait(job).output


@pytest.mark.parametrize("way", ["sbatch", "salloc"])
@pytest.mark.long
def test_a_suspended_job_goes_on(cluster, way):
    limits = "--stall-timeout 7 --node-timeout 6"
    Path("job").write_text(
        f"#!/bin/bash\n{RUN}{limits}{UNTIL_FINISH} >output 2>&1; echo $? >status"
    )
    start = {"sbatch": "sbatch -N2 job", "salloc": "salloc -N2 bash job >/dev/null 2>&1 &"}[way]
    cluster.run("sh", "-c", start, as_user=True)
    await_ranks(2, "up{}")
    job = cluster.run("squeue", "-ho", "%i").stdout.strip()
    cluster.run("scontrol", "suspend", job)
    time.sleep(14)
    cluster.run("scontrol", "resume", job)
    printed = len(text_of("output"))
    wait_until(lambda: len(text_of("output")) > printed + 200 or text_of("status"), "more output")
    Path("finish").touch()
    assert wait_for_line("status") == "0", text_of("output")


@pytest.mark.long
def test_the_wait_for_a_stuck_epilog_ends_at_its_deadline_or_a_signal(cluster_of, tmp_path):
    Path("epilog").write_text(  # Slurm also runs it after the batch script, which has no step id.
        f"""#!/bin/sh
        [ "$SLURM_STEP_ID" ] || exit 0; echo >{tmp_path}/stuck$SLURM_JOB_ID; exec sleep 600"""
    )
    Path("epilog").chmod(0o755)
    cluster = cluster_of(3, f"TaskEpilog={tmp_path}/epilog")
    late = cluster.submit("-wn1", f"{SOURCE}dist_run --node-timeout 10 true")
    signalled = {
        name: cluster.submit(f"-w{node}", f"{SOURCE}dist_run --node-timeout 1h true")
        for name, node in [("TERM", "n2"), ("USR1", "n3")]
    }
    for name, job in signalled.items():
        wait_until(Path(f"stuck{job}").exists, "the epilog")
        cluster.run("scancel", "--batch", f"--signal={name}", job)
    assert "ending srun, which still runs 15 s after the launch" in cluster.wait(late).output
    for job in signalled.values():
        assert "disthelpers: warning" not in cluster.wait(job, status=None).output


@pytest.mark.parametrize("has_slurm_conf", [True, False])
def test_salloc_from_behind_a_firewall_that_admits_only_sruns_ports(cluster_of, has_slurm_conf):
    cluster = cluster_of(3, "SrunPortRange=60001-60020")
    slurmctld = 6817  # The test cluster's controller runs on the login host.
    rules = f"""add table inet wall
        add chain inet wall input {{ type filter hook input priority 0; }}
        add rule inet wall input iifname lo accept
        add rule inet wall input tcp dport {{ {slurmctld}, 60001-60020 }} accept
        add rule inet wall input tcp flags == syn drop"""
    cluster.run("nft", "--file", "-", input=rules)
    script = """dist_run -- python examples/sum_ranks.py >run
        dist_each --fold true; dist_doctor >/dev/null"""
    if not has_slurm_conf:  # As with "configless" Slurm, only Slurm's own programs have the file.
        for program in ("srun", "scontrol"):
            conf = cluster.env["SLURM_CONF"]
            Path(program).write_text(f'#!/bin/sh\nSLURM_CONF={conf} exec /usr/bin/{program} "$@"')
            Path(program).chmod(0o755)
        script = f"export PATH=$PWD:$PATH SLURM_CONF=/nowhere; {script}"
    cluster.salloc("-N3", SOURCE + script)
    assert sums(text_of("run")) == expected_sums("n1", "n2", "n3")


def misled(nodes, address):
    """Return an option with which these nodes dial another address than the coordinator's."""
    line = f"echo export SLURM_LAUNCH_NODE_IPADDR={address}"
    Path("prolog").write_text(f"#!/bin/sh\ncase $SLURMD_NODENAME in {nodes}) {line} ;; esac\n")
    Path("prolog").chmod(0o755)
    return f"--srun-arg=--task-prolog={os.getcwd()}/prolog"


def test_an_agent_that_cannot_connect_says_why_and_is_named(cluster):
    refused = misled("gpu2", cluster.address("gpu10"))
    output = cluster.sbatch("-N4", f"{RUN}{refused} --spare 1 --wait 0 true").output
    cause = (
        r"gpu2: its agent cannot connect to the coordinator at \S+, TCP port \d+: Connection refu"
    )
    assert re.search(cause, output)
    assert [it["outcome"] for it in report()["attempts"]] == ["not-started", "succeeded"]
    assert report()["exclude"] == ["gpu2"]

    output = cluster.sbatch("-N3", f"{SOURCE}dist_each {refused} echo here", status=1).output
    assert re.search(cause, output)
    assert sorted(re.findall(r"\[(\w+)\] here", output)) == ["gpu1", "gpu10"]
    assert re.search(cause, cluster.sbatch("-N3", f"{SOURCE}dist_doctor {refused}", 1).output)


@pytest.mark.long
def test_when_no_other_host_can_connect_no_node_is_blamed(cluster):
    unreachable = misled("gpu2|gpu10", "10.88.0.200")
    cluster.sbatch("-N3", f"{RUN}{unreachable} --start-timeout 12 true", status=1)
    assert report()["failure"]["reason"].startswith("gpu[2,10]: its agent cannot connect")
    assert (report()["outcome"], report()["exclude"]) == ("not-started", [])
    cluster.sbatch(
        "-N3", f"{SOURCE}dist_doctor {unreachable} --timeout 24 --json >doctor", status=1
    )
    doctor = json.loads(text_of("doctor"))
    assert (doctor["bad_nodes"], doctor["exclude"]) == (["gpu2", "gpu10"], [])


STRANGERS = """if 1:
    import socket, sys
    crowd = [socket.create_connection((sys.argv[1], int(sys.argv[2]))) for _ in range(300)]
    for caller in crowd[::2]:
        try:
            caller.sendall(b"\\0\\0\\0\\2\\0{}" * 1000)
        except OSError:
            pass
    open("finish", "w").close()
    while not open("status").read():
        pass"""


def test_strangers_disturb_nothing_and_the_secret_stays_with_the_agents(cluster):
    Path("rank").write_text(
        """tr '\\0' '\\n' </proc/$PPID/environ | sed -n 's/^DISTHELPERS_AGENT_SECRET=//p' >secret
        env >env$RANK; ps -eww -o args >>env$RANK; tr '\\0' '\\n' </proc/$PPID/cmdline >up$RANK
        until [ -e finish ]; do sleep 0.02; done"""
    )
    Path("status").touch()
    Path("status").chmod(0o666)
    job = cluster.submit("-N2", RUN + "--log-dir logs --srun-arg=-vvv sh rank; echo $? >status")
    port = await_ranks(2, "up{}")[0][-1]
    cluster.run(sys.executable, "-c", STRANGERS, cluster.address("gpu1"), port)
    output = cluster.wait(job).output
    secret = wait_for_line("secret")
    assert (text_of("status"), len(secret)) == ("0\n", 64)
    assert secret not in output + text_of("env0") + text_of("env1") + text_of("report.json")


def simulate(count, function, **keywords):
    """Return the output of a launch on that many simulated nodes, and its traffic in bytes."""
    script = ROOT / "tests/simulated.py"
    output = run(
        sys.executable, script, "launch", str(count), function, json.dumps(keywords)
    ).stdout
    return output, int(text_of("traffic"))


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        ("dist_run", {}),
        ("dist_run", {"mpirun": ["mpirun"]}),
        ("dist_each", {}),
        ("dist_doctor", {}),
    ],
    ids=["run", "mpirun", "each", "doctor"],
)
@pytest.mark.heavy
@pytest.mark.long(but_first=True)
def test_four_thousand_agents_under_1024_descriptors_with_linear_traffic(function, keywords):
    _, few = simulate(100, function, **keywords)
    output, many = simulate(4000, function, **keywords)
    assert len(set(output.split())) == (0 if function == "dist_doctor" else 4000)
    assert many / 4000 < 1.05 * few / 100


@pytest.mark.framework
def test_no_value_of_the_users_is_sent_readable(cluster):
    trace = "strace -f -qq -yy -s99999 -e trace=sendto -o trace"
    script = f"{trace} disthelpers run --env A=hunter2 -- sh -c 'test ${{#A}} = 7'"
    cluster.sbatch("-N2", script)
    sent = [line for line in text_of("trace").splitlines() if "<TCP" in line]
    assert sum("LaunchSpec" in line for line in sent) == 2
    assert not [line for line in sent if "hunter2" in line]
