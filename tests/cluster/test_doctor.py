"""Each fault goes into one node, and the report must name that node and no other."""

import json
import os
import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from cluster.outputs import SOURCE, expected_sums, sums
from harness import text_of, wait_for_line
from machines import dgx_a100, dgx_h100
from sysfs_tree import Tree

ALL = ["gpu1", "gpu2", "gpu10", "gpu11"]
ON_IB = "export DISTHELPERS_INTERFACE=ib0\n"  # Slurm goes on using eth0.


@pytest.fixture(params=["gpu10", "gpu1"])
def node(request):
    return request.param


def doctor(cluster, options="", *, before="", job="-N4", status=1):
    cluster.sbatch(job, f"{SOURCE}{before}dist_doctor --json {options} >report", status)
    return json.loads(text_of("report"))


def named(report):
    """Return the nodes that each check names."""
    findings = ((c["name"], finding) for c in report["checks"] for finding in c["findings"])
    found = {}
    for name, finding in findings:
        found.setdefault(name, set()).update(finding["nodes"])
    return found


def assert_fails(report, check, node):
    assert named(report) == {check: {node}}, report
    assert (report["ok"], report["bad_nodes"], report["exclude"]) == (False, [node], [node])


@contextmanager
def changed(cluster, node, do, undo):
    cluster.run("sh", "-ec", do, on=node)
    try:
        yield
    finally:
        cluster.run("sh", "-ec", undo, on=node)


def exporting(node, *assignments):
    """Return an option that sets variables on one node alone."""
    lines = "".join(f"echo 'export {assignment}'\n" for assignment in assignments)
    Path("prolog").write_text(f"#!/bin/sh\n[ $SLURMD_NODENAME = {node} ] || exit 0\n{lines}")
    Path("prolog").chmod(0o755)
    return f"--srun-arg=--task-prolog={os.getcwd()}/prolog"


@pytest.mark.parametrize("job", ["-N4 --gpus-per-node=2 -c2", "-N1", "-N1 : -N2 --gpus=2"])
def test_a_healthy_cluster_gives_no_warning(cluster, job):
    output = cluster.salloc(job, SOURCE + "dist_doctor --check-cmd true -- python").stdout
    *checks, verdict = output.splitlines()
    assert {line.split()[0] for line in checks} == {"ok"}
    assert verdict.startswith("0 failure(s) and 0 warning(s)")


def test_a_link_that_is_down(cluster, node):
    with cluster.link_down(node, "ib0"):
        assert_fails(doctor(cluster, before=ON_IB), "interface", node)
        assert named(doctor(cluster, status=0)) == {"interface": {node}}


def doctor_after(cluster, fault, options=""):
    """Return the report of a job that had started before the fault, which would prevent that."""
    os.mkfifo("go")
    script = f"echo >up; read _ <go; dist_doctor {options} --json >report; echo $? >done"
    job = cluster.submit("-N4", f"{SOURCE}set +e; {script}")
    wait_for_line("up")
    with fault:
        Path("go").write_text("\n")
        assert wait_for_line("done") == "1"
    cluster.wait(job)
    return json.loads(text_of("report"))


@pytest.mark.long
def test_slurms_own_link_is_down(cluster, node):
    # The healthy nodes get a quarter of this for their second start, which a busy machine needs.
    assert_fails(doctor_after(cluster, cluster.link_down(node), "--timeout 30"), "answer", node)


@pytest.mark.parametrize("rule", ["input iifname ib0", "output oifname ib0 tcp flags == syn"])
@pytest.mark.long(but_first=True)
def test_dropped_packets(cluster, node, rule):
    hook = rule.split()[0]
    drop = f"""nft add table inet fault
        nft add chain inet fault {hook} '{{ type filter hook {hook} priority 0; }}'
        nft add rule inet fault {rule} drop"""
    with changed(cluster, node, drop, "nft delete table inet fault"):
        assert_fails(doctor(cluster, before=ON_IB), "connections", node)


@pytest.mark.long
def test_a_throttled_link(cluster):
    # The others are throttled too, or the load on this machine would decide their speed.
    with ExitStack() as stack:
        for host in ALL:
            rate = "5mbit" if host == "gpu10" else "100mbit"
            throttle = f"tc qdisc add dev ib0 root tbf rate {rate} burst 128kb latency 50ms"
            stack.enter_context(changed(cluster, host, throttle, "tc qdisc del dev ib0 root"))
        report = doctor(cluster, "--bandwidth", before=ON_IB)
    assert_fails(report, "bandwidth", "gpu10")
    assert re.search(r"0\.00\d+ Gb/s, where the others have 0\.0\d", json.dumps(report))


def test_a_wrong_mtu(cluster, node):
    with changed(cluster, node, "ip link set eth0 mtu 1400", "ip link set eth0 mtu 1500"):
        output = cluster.sbatch("-N4", SOURCE + "dist_doctor", status=1).output
    assert re.search(rf"FAIL  mtu +{node}: MTU 1400, where the others have MTU 1500\n +rem", output)
    assert output.endswith(f"--exclude={node}\n")
    assert set(re.findall(r"gpu[\d\[]+", output)) == {node}


def test_names_on_loopback(cluster, node):
    cluster.set_hosts(node, f"127.0.1.1 {node}")
    assert named(doctor(cluster, status=0)) == {"names": {node}}
    cluster.set_hosts(node, "127.0.0.1 gpu2")
    assert_fails(doctor(cluster), "names", node)


def test_missing_files(cluster, node):
    others = ",".join(other for other in ALL if other != node)
    make = f"dist_each --nodes {others} -- sh -c 'mkdir /dev/shm/d; ln -s /bin/true /dev/shm/d'\n"
    try:
        report = doctor(cluster, "--path /dev/shm/d -- /dev/shm/d/true", before=make)
    finally:
        for other in ALL:
            cluster.run("rm", "-rf", "/dev/shm/d", on=other)
    assert_fails(report, "files", node)
    assert json.dumps(report).count("is missing") == 2


def test_a_working_directory_that_only_the_batch_host_has(cluster):
    script = 'here=$PWD; mkdir /dev/shm/w; cd /dev/shm/w; dist_doctor || :; rmdir "$PWD"'
    output = cluster.sbatch("-N2", SOURCE + script).output
    assert "gpu2: the working directory /dev/shm/w is missing" in output


def test_a_full_dev_shm(cluster, node):
    fill = "mount -t tmpfs -o size=16m tmpfs /dev/shm; fallocate -l 16m /dev/shm/full"
    with changed(cluster, node, fill, "umount /dev/shm"):
        assert_fails(doctor(cluster), "shm", node)


@pytest.mark.long
def test_a_stopped_slurmd(cluster, node):
    assert_fails(doctor_after(cluster, cluster.slurmd_stopped(node)), "answer", node)


def test_a_different_adapter_tree(cluster, node, tmp_path):
    with ExitStack() as stack:
        for host in ALL:
            tree = (dgx_a100 if host == node else dgx_h100)(tmp_path / host)
            stack.enter_context(cluster.hardware(host, tree))
        report = doctor(cluster)
    assert (named(report)["adapters"], report["exclude"]) == ({node}, [node])
    assert "at 200 Gb/s, where the others have 8 x InfiniBand at 400 Gb/s" in json.dumps(report)


def test_a_missing_gpu(cluster, node, tmp_path):
    with ExitStack() as stack:
        for host in ALL:
            tree = Tree(tmp_path / host)
            for index in range(1 if host == node else 2):
                tree.gpu(f"0{index + 1}:00.0")
            stack.enter_context(cluster.hardware(host, tree))
        assert_fails(doctor(cluster, job="-N4 --gpus-per-node=2 -c2"), "gpus", node)


def test_too_few_cores(cluster):
    assert named(doctor(cluster, job="-N4 --gpus=7", status=0)) == {"cores": {"gpu1"}}


@pytest.mark.parametrize(
    ("check", "options"),
    [
        ("masks", lambda: exporting("gpu2", "HIP_VISIBLE_DEVICES=0")),
        ("settings", lambda: exporting("gpu2", "GLOO_SOCKET_IFNAME=eth7")),
        ("check-cmd", lambda: "--check-cmd 'test $SLURMD_NODENAME != gpu2'"),
        ("check-cmd", lambda: "--timeout 15 --check-cmd 'test $(hostname) != gpu2 || sleep 600'"),
    ],
)
@pytest.mark.long(but_first=True)
def test_faults_in_one_nodes_environment(cluster, check, options):
    assert_fails(doctor(cluster, options(), job="-N4 --gpus-per-node=2 -c2"), check, "gpu2")


def test_a_wrong_clock(cluster, node):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
    fake = f"LD_PRELOAD={library}", "FAKETIME=-90s", "FAKETIME_DONT_FAKE_MONOTONIC=1"
    report = doctor(cluster, exporting(node, *fake), status=0)
    assert named(report) == {"clocks": {node}}
    assert re.search(r"it is (8[5-9]|9[0-5]) s behind", json.dumps(report))  # Load blurs it.


def test_a_setting_that_all_nodes_share_excludes_none(cluster):
    report = doctor(cluster, before="export MASTER_ADDR=127.0.0.1\n")
    assert (report["bad_nodes"], report["exclude"]) == (ALL, [])


def test_dist_run_leaves_out_a_node_that_fails_or_refuses_to_start(cluster):
    run = SOURCE + "dist_run --report report --check-cmd 'test $(hostname) != gpu1' "
    output = cluster.sbatch("-N4", run + "--spare 1 python examples/sum_ranks.py").output
    assert sums(output) == expected_sums("gpu11", "gpu2", "gpu10")
    report = json.loads(text_of("report"))
    assert (len(report["attempts"]), report["exclude"]) == (1, ["gpu1"])

    cluster.sbatch("-N4", run + "touch started", status=1)
    assert json.loads(text_of("report"))["outcome"] == "check-failed"
    assert not Path("started").exists()
