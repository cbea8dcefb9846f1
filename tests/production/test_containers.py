"""A Docker engine and rootless Podman, for a plain user's jobs."""

import json
from pathlib import Path

import pytest
from harness import await_ranks, text_of, wait_for_line

SOURCE = "source dist_helpers.sh\n"
# The image has BusyBox alone. With the node's /usr, it has Open MPI and Python too.
LAUNCHES = {"run": "dist_run --no-label", "mpi": "dist_mpirun --mount /usr:ro"}


def launch(runtime, kind="run"):
    return f"{SOURCE}{LAUNCHES[kind]} --runtime {runtime} --container mini"


def test_a_nodes_ranks_share_tmp_and_get_the_sites_settings(guests, runtime):
    Path("rank").write_text(
        """mkdir /tmp/by$RANK; until [ -e /tmp/by$((RANK ^ 1)) ]; do sleep 1; done
        echo $RANK $(ls -d /tmp/by*) $(cat /tmp/own) $NCCL_IB_HCA $NCCL_IB_TC $NCCL_NET_PLUGIN \\
            $(cat $NCCL_TOPO_FILE) $(ls /dev/infiniband/uverbs1)"""
    )
    settings = "NCCL_IB_HCA=rxe1 NCCL_IB_TC=41 NCCL_NET_PLUGIN=ofi NCCL_TOPO_FILE=/etc/hostname"
    configure = f"echo topology >/etc/hostname; printf '%s\\n' {settings} >/etc/nccl.conf"
    with guests.changed(configure, "rm /etc/nccl.conf"):
        # Docker's client gives up with 125 if the emulated daemon takes two seconds to answer.
        options = "--nproc-per-node 2 --timeout 300 --retries 3 --retry-on 125"
        guests.sbatch("-N2 -c2", f"{launch(runtime)} {options} -- sh rank >out")
    rest = "the image's rxe1 41 topology /dev/infiniband/uverbs1"
    assert sorted(text_of("out").splitlines()[-4:]) == [
        f"{rank} /tmp/by{rank & 2} /tmp/by{rank | 1} {rest}" for rank in range(4)
    ]


@pytest.mark.parametrize("options", ["", "--env PATH=/nowhere"], ids=["plain", "without true"])
def test_mount_points_in_tmp_are_made_before_the_ranks_could_race(guests, runtime, options):
    """In place of each rank, a wrapper of the runtime runs a container that has only the volume."""
    Path("bin").mkdir()
    Path("bin", runtime).write_text(
        f"""#!/bin/sh
        for word; do case $word in --volumes-from=*) volume=$word ;; esac; last=$word; done
        [ $last != rank ] || set -- run --rm --network=none $volume mini ls -d /tmp/deep/mount
        exec /usr/bin/{runtime} "$@"
        """
    )
    Path("bin", runtime).chmod(0o755)
    options += " --mount /etc:/tmp/deep/mount --nproc-per-node 2"
    output = guests.sbatch("-c2", f"PATH=$PWD/bin:$PATH\n{launch(runtime)} {options} rank").output
    assert output.count("/tmp/deep/mount\n") == 2, output


def test_a_crash_ends_all_containers(guests, runtime):
    Path("rank").write_text(
        """if [ $RANK = 0 ]; then trap '' TERM; echo >up; sleep 3600; fi
        until [ -s up ]; do sleep 1; done; exit 7"""
    )
    output = guests.sbatch("-N2", f"{launch(runtime)} --grace 1 -- sh rank", status=7).output
    assert "rank 1 on gpu2 exited with status 7" in output


@pytest.mark.parametrize("kind", LAUNCHES)
def test_a_warning_signal_and_scancel(guests, runtime, kind):
    job = guests.submit("-N2 -c2", f"{launch(runtime, kind)} -- sh saver.sh")
    await_ranks(2, "up{}")
    guests.run("scancel", "--batch", "--signal=USR1", job)
    assert [wait_for_line(f"got{rank}") for rank in range(2)] == ["USR1"] * 2
    guests.run("scancel", job)
    output = guests.wait(job, status=None).output
    got = [text_of(f"got{rank}").split() for rank in range(2)]
    assert got == [["USR1", "TERM", "saved"]] * 2, output


def test_a_warning_reaches_the_saver_behind_a_wrapper(guests, runtime):
    job = guests.submit("-c2", f"{launch(runtime)} -- sh -c 'sh saver.sh; echo >ended'")
    await_ranks(1, "up{}")
    guests.run("scancel", "--batch", "--signal=USR1", job)
    assert wait_for_line("got0") == "USR1"
    guests.run("scancel", job)
    output = guests.wait(job, status=None).output
    assert text_of("got0").split()[:2] == ["USR1", "TERM"], output


def test_a_nodes_containers_together_stay_within_the_jobs_memory(guests):
    guests.start_runtime("docker")
    script = f"{launch('docker')} --nproc-per-node 2 -- cat /sys/fs/cgroup/memory.max >out"
    guests.sbatch("-c2 --mem=400M", script)
    assert text_of("out").split() == [str(200 * 2**20)] * 2


def test_a_rank_has_the_jobs_cpus_and_memory(guests, runtime):
    Path("rank").write_text(
        """grep Cpus_allowed_list /proc/self/status
        exec dd if=/dev/zero of=/dev/null bs=600M count=1"""
    )
    script = f"{launch(runtime)} --report report -- sh rank"
    output = guests.sbatch("-c2 --mem=200M", script, status=137).output
    assert "Cpus_allowed_list:\t0-1\n" in output
    report = json.loads(text_of("report"))
    assert (report["failure"]["cause"], report["exclude"]) == ("memory", []), output


@pytest.mark.parametrize("names", ["GPU-$minor", "$number"])
def test_podman_gets_the_jobs_gpu_and_not_the_one_with_slurms_number(guests, names):
    guests.start_runtime("podman")
    cdi = f"""mkdir -p /etc/cdi; exec >/etc/cdi/nvidia.yaml; number=0
        printf 'cdiVersion: 0.5.0\\nkind: nvidia.com/gpu\\ndevices:\\n'
        for minor in 2 3 0 1; do
            echo "- {{name: '{names}', containerEdits: {{deviceNodes: [path: /dev/nvidia$minor]}}}}"
            number=$((number + 1))
        done"""
    script = f"{launch('podman')} -- sh -c 'ls /dev/nvidia?; true <>/dev/nvidia0' >out"
    with guests.nvidia_driver(), guests.changed(cdi, "rm -r /etc/cdi"):
        guests.sbatch("--gpus=1", script)
    assert text_of("out") == "/dev/nvidia0\n"
