"""Sharing out cores on made-up machines."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from machines import aurora_like, lumi_like
from sysfs_tree import Tree

from disthelpers.job.binding import as_shares, gpus_of_ranks, share_out, split_evenly, split_near
from disthelpers.system.cpus import parse_cpu_list
from disthelpers.system.gpus import local_gpus
from disthelpers.system.ranges import compress_ranges


@st.composite
def jobs(draw):
    """Return the cores that a job holds, and the CPUs that are near each of its ranks."""
    nodes, per_node, threads = (draw(st.integers(1, most)) for most in (4, 6, 4))
    numbers = draw(st.permutations(range(nodes * per_node * threads)))
    cores = [tuple(numbers[start : start + threads]) for start in range(0, len(numbers), threads)]
    numa = [set().union(*cores[n * per_node : (n + 1) * per_node]) for n in range(nodes)]
    held = draw(st.sets(st.sampled_from(cores), min_size=1) | st.just(set(cores)))
    near = draw(st.lists(st.sampled_from(numa), min_size=1, max_size=9))
    return [core for core in cores if core in held], near


@given(jobs(), st.booleans())
def test_ranks_get_whole_cores_of_the_job_and_share_one_only_if_they_must(job, near_gpu):
    cores, near = job
    runs = split_near(cores, near)[0] if near_gpu else split_evenly(cores, len(near))
    users = Counter(core for run in runs for core in run)
    assert len(runs) == len(near)
    assert all(runs)
    assert set(users) <= set(cores)
    assert max(users.values()) == -(-len(near) // len(cores))
    for run, share in zip(runs, as_shares(runs)):
        assert set(share.cpus) == set().union(*run)
        assert share.threads == max(1, len(share.cpus) // users[run[0]])


@given(jobs())
def test_an_even_split_uses_every_core(job):
    cores, near = job
    runs = split_evenly(cores, len(near))
    assert {core for run in runs for core in run} == set(cores)
    assert max(map(len, runs)) - min(map(len, runs)) <= 1


@given(jobs())
def test_a_rank_is_near_its_gpu_wherever_there_is_room_and_is_named_otherwise(job):
    cores, near = job
    runs, far = split_near(cores, near)
    for rank, run in enumerate(runs):
        assert (set().union(*run) <= near[rank]) == (rank not in far)
    pools = [[core for core in cores if core[0] in cpus] for cpus in near]
    if all(len(pool) >= pools.count(pool) for pool in pools):
        assert far == []
        assert {core for run in runs for core in run} == {core for pool in pools for core in pool}


@given(st.sets(st.integers(0, 300)))
def test_cpu_lists_read_back(cpus):
    assert parse_cpu_list(compress_ranges(cpus)) == cpus


def near_gpus(tree, ranks, cpus, **env):
    root = str(tree.root)
    shares = share_out(set(cpus), ranks, gpus_of_ranks(ranks, env, root), root=root)
    return [compress_ranges(share.cpus) for share in shares]


def test_a_machine_whose_gpus_are_not_in_the_order_of_its_numa_nodes(capsys):
    tree = lumi_like("tree", cores=8)
    without_first_cores = [cpu for cpu in range(64) if cpu % 4]  # The system keeps them.
    firsts = [25, 29, 9, 13, 1, 5, 17, 21]
    expected = [f"{cpu}-{cpu + 2},{cpu + 32}-{cpu + 34}" for cpu in firsts]
    assert near_gpus(tree, 8, without_first_cores) == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"ROCR_VISIBLE_DEVICES": "4,0"}, ["0-1,8-9", "6-7,14-15"]),
        (
            {"ROCR_VISIBLE_DEVICES": "2,4,6", "HIP_VISIBLE_DEVICES": "2,0"},
            ["4-5,12-13", "2-3,10-11"],
        ),
        ({"CUDA_VISIBLE_DEVICES": "7"}, ["4,12", "5,13"]),
    ],
)
def test_masks_come_first(masks, expected):
    assert near_gpus(lumi_like("tree"), 2, range(16), **masks) == expected


def test_gpus_outside_the_control_group_are_not_counted():
    tree = Tree("tree")
    tree.processors(numa_nodes=2, cores=1)
    for bus, numa, minor in [("10", 0, 2), ("20", 0, 1), ("90", 1, 0)]:
        tree.gpu(f"{bus}:00.0", numa=numa, minor=minor)
    (tree.root / "dev/nvidia2").unlink()
    assert near_gpus(tree, 2, range(4), CUDA_VISIBLE_DEVICES="0,1") == ["0,2", "1,3"]
    assert near_gpus(tree, 2, range(4), CUDA_VISIBLE_DEVICES="GPU-90,GPU-20-0") == ["1,3", "0,2"]


def test_intel_gpus_count_by_their_tiles():
    tree = aurora_like("tree")
    tree.processors(numa_nodes=2, cores=6, threads=1)
    assert local_gpus({}, str(tree.root))[0] == 12
    assert local_gpus({"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}, str(tree.root))[0] == 6
    assert local_gpus({"ZE_AFFINITY_MASK": "0.0,0.1,3"}, str(tree.root))[0] == 3
    assert near_gpus(tree, 12, range(12)) == list(map(str, range(12)))
    assert near_gpus(tree, 2, range(12), ZE_AFFINITY_MASK="6,5") == ["6-11", "0-5"]


@pytest.mark.parametrize(
    ("numa", "mask", "warning"),
    [
        (1, "0,1", "too few cores near the GPU of local rank 1,"),
        (-1, "0,1", "cannot tell which NUMA node"),
        (1, "MIG-a,MIG-b", "cannot tell which GPU"),
    ],
)
def test_falling_back_to_an_even_split(numa, mask, warning, capsys):
    tree = Tree("tree")
    tree.processors(numa_nodes=2, cores=2)
    tree.gpu("10:00.0", numa=0)
    tree.gpu("90:00.0", numa=numa)
    assert near_gpus(tree, 2, [0, 1, 4, 5], CUDA_VISIBLE_DEVICES=mask) == ["0,4", "1,5"]
    assert warning in capsys.readouterr().err
