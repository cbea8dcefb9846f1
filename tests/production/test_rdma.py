"""Real verbs, over Soft-RoCE."""

import json

from harness import text_of

SOURCE = "source dist_helpers.sh\n"
# UCX distrusts Soft-RoCE, and emulated nodes are slow.
OVER_VERBS = """export OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any
export UCX_UD_VERBS_ETH_DGID_CHECK=n UCX_UD_VERBS_TIMEOUT=120s
"""


def packets(guests):
    """Return how many packets gpu1's adapters have sent."""
    files = [f"/sys/class/infiniband/rxe{n}/ports/1/hw_counters/sent_pkts" for n in (0, 1)]
    return [int(count) for count in guests.run("cat", *files).stdout.split()]


def findings(name):
    (check,) = (it for it in json.loads(text_of("report"))["checks"] if it["name"] == name)
    return check["findings"]


def test_an_all_reduce_goes_over_the_adapter_that_the_preset_chose(guests):
    before = packets(guests)
    script = f"{SOURCE}{OVER_VERBS}dist_mpirun -- python3 allreduce.py"
    output = guests.sbatch("-N2 -c2 --mem=1G", script).output
    slow, fast = (now - then for now, then in zip(packets(guests), before))
    assert output.count("sum {2} over rxe1:1,eth0") == 2
    assert "disthelpers: warning" not in output
    assert (slow, fast > 500) == (0, True)  # A mebibyte takes a thousand packets.


def test_ucx_can_still_be_told_to_use_tcp(guests):
    before = packets(guests)
    script = f"{SOURCE}{OVER_VERBS}UCX_TLS=tcp,self dist_mpirun -- python3 allreduce.py"
    assert guests.sbatch("-N2 -c2 --mem=1G", script).output.count("sum {2}") == 2
    assert packets(guests) == before


def test_a_healthy_cluster_and_its_bandwidth(guests):
    before = packets(guests)
    output = guests.sbatch("-N2 -c2", f"{SOURCE}dist_doctor --bandwidth --timeout 200").output
    assert "0 failure(s) and 0 warning(s)" in output, output
    assert "Gb/s on each RDMA port" in output
    assert packets(guests)[1] > before[1]


def test_the_limit_on_locked_memory(guests):
    doctor = "dist_doctor --json --timeout 200 >report"
    guests.sbatch("-N2 -c2", f"{SOURCE}ulimit -Sl 64; {doctor}; dist_run sh -c 'ulimit -l' >raised")
    assert [it["status"] for it in findings("memlock")] == ["warning"]
    assert text_of("raised").count("unlimited") == 2

    # With this hard limit, verbs really fail.
    lower = "prlimit --pid $(pidof slurmd) --memlock="
    with guests.changed(f"{lower}65536", f"{lower}unlimited"):
        guests.sbatch("-N2 -c2", f"{SOURCE}{doctor.replace('--json', '--json --bandwidth')}", 1)
    assert "the test failed (ib_write_bw: " in findings("bandwidth")[0]["text"]
    (finding,) = findings("memlock")
    assert (finding["status"], finding["text"]) == ("failure", "RDMA may lock only 64 KiB")
