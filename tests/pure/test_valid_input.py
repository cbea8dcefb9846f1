"""Each parser of `test_fuzz.py` on valid input that is made up together with its answer."""

import json
import os
from pathlib import Path

import pytest
from environments import BATCH, changed
from fuzzing import fuzz
from hypothesis import given
from hypothesis import strategies as st
from machines import roce_node
from strategies import awkward_text, prefixes

from disthelpers import current_job, expand_hostlist, read_hostfile
from disthelpers.fabric.site_file import read_site_files
from disthelpers.job.schedulers.slurm import scontrol
from disthelpers.job.schedulers.slurm.variables import gpu_request
from disthelpers.job.variables import parse_counts
from disthelpers.launch.containers.request import Mount, parse_container
from disthelpers.launch.protocol import frames, messages
from disthelpers.launch.protocol.lines import last_lines
from disthelpers.rendezvous import wire
from disthelpers.system.machine import read_machine

counts = st.integers(1, 9)
words = st.text("abcxyz019_", min_size=1, max_size=8)
names = st.text("ABCXYZ_", min_size=1, max_size=8)
runs = st.lists(st.tuples(counts, counts), min_size=1, max_size=4)  # Values, and their repeats.


def as_counts(runs):
    """Return Slurm's text, and the list that it stands for."""
    text = ",".join(f"{value}(x{times})" if times > 1 else str(value) for value, times in runs)
    return text, [value for value, times in runs for _ in range(times)]


@fuzz
@given(
    st.lists(
        st.tuples(prefixes, runs, st.integers(1, 3)),
        min_size=1,
        max_size=3,
        unique_by=lambda it: it[0],
    )
)
def test_hostlists(groups):
    parts, hosts = [], []
    for prefix, ranges, width in groups:
        spans = [
            range(20 * index + low, 20 * index + low + n) for index, (low, n) in enumerate(ranges)
        ]
        inside = ",".join(f"{span[0]:0{width}}-{span[-1]:0{width}}" for span in spans)
        parts.append(f"{prefix}[{inside}]")
        hosts += [f"{prefix}{number:0{width}}" for span in spans for number in span]
    assert expand_hostlist(",".join(parts)) == hosts


@fuzz
@given(runs)
def test_task_counts(runs):
    text, expected = as_counts(runs)
    assert parse_counts(text) == expected


@fuzz
@given(st.lists(st.tuples(st.sampled_from(["", "a100:", "gpu:h100:"]), counts), min_size=1))
def test_gpu_requests(parts):
    text = ",".join(f"{kind}{count}" for kind, count in parts)
    assert gpu_request({"REQUEST": text}, "REQUEST") == sum(count for _, count in parts)


@fuzz
@given(runs, st.data())
def test_a_tasks_environment(runs, data):
    text, tasks = as_counts(runs)
    node = data.draw(st.integers(0, len(tasks) - 1))
    local, hosts = tasks[node] - 1, f"n[0-{len(tasks) - 1}]"
    rank = sum(tasks[:node]) + local
    step = f"""SLURM_STEP_ID=0 SLURM_JOB_NODELIST={hosts} SLURM_STEP_NODELIST={hosts}
        SLURM_JOB_NUM_NODES={len(tasks)} SLURM_NNODES={len(tasks)} SLURM_STEP_NUM_NODES={len(tasks)}
        SLURM_STEP_NUM_TASKS={sum(tasks)} SLURM_STEP_TASKS_PER_NODE={text} SLURM_GTIDS=
        SLURM_TASKS_PER_NODE={text} SLURM_PROCID={rank} SLURM_LOCALID={local} SLURM_NODEID={node}
        SLURMD_NODENAME=n{node}"""
    job = current_job(changed(BATCH, step))
    assert (job.rank, job.local_rank, job.node_rank) == (rank, local, node)
    assert (job.world_size, [node.slots for node in job.nodes]) == (sum(tasks), tasks)


@fuzz
@given(st.lists(st.integers(0, 8), min_size=1, max_size=5), st.sampled_from(["", "a100:"]))
def test_scontrols_answer(gpus, kind):
    lines = ["JobId=1 JobName=x", f"   NodeList=n[1-{len(gpus)}]"]
    for number, count in enumerate(gpus, start=1):
        gres = f"gpu:{kind}{count}(IDX:0-{count - 1})" if count else ""
        lines.append(f"     Nodes=n{number} CPU_IDs=0-3 Mem=0 GRES={gres}")
    (record,) = scontrol.parse_records("\n".join(lines) + "\n")
    assert (record.hosts, record.gpus) == ([f"n{n + 1}" for n in range(len(gpus))], gpus)


@fuzz
@given(
    st.lists(counts, min_size=1, max_size=5),
    st.sampled_from(["{} slots={}", "{}:{}", "  {}\tslots={}  # why"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_hostfiles(slots, line, end):
    expected = [(f"gpu{index}", count) for index, count in enumerate(slots)]
    Path("file").write_bytes(end.join(line.format(*it) for it in expected).encode())
    assert [(node.name, node.slots) for node in read_hostfile("file")] == expected


PIECES = {"$A.": "a.", "${A}": "a", "${C:-c}": "c", '"$A b"': "a b", "'b #'": "b #", "/x": "/x"}


@fuzz
@given(st.dictionaries(names.map("V".__add__), st.lists(st.sampled_from(list(PIECES)), min_size=1)))
def test_site_files(assignments):
    lines = (f"export {name}={''.join(pieces)}  # why\n" for name, pieces in assignments.items())
    Path("file").write_text("".join(lines))
    found = {name: it.value for name, it in read_site_files(["file"], {"A": "a"}, {}).items()}
    assert found == {name: "".join(map(PIECES.get, it)) for name, it in assignments.items()}


@pytest.fixture
def root(tmp_path):
    return roce_node(tmp_path / "tree").root


@fuzz
@given(st.sampled_from([10, 25, 56, 100, 400]), st.sampled_from(["4: ACTIVE", "1: DOWN"]))
def test_sysfs_values(root, rate, state):
    for port in root.glob("sys/class/infiniband/*/ports/1"):
        (port / "rate").write_text(f"{rate} Gb/sec (4X EDR)\n")
        (port / "state").write_text(f"{state}\n")
    ports = read_machine(str(root)).ports
    assert {(port.rate, port.is_active) for port in ports} == {(rate, state == "4: ACTIVE")}


@fuzz
@given(words, words, st.booleans(), names, awkward_text)
def test_container_options(image, target, is_read_only, name, value):
    mount = f"{os.getcwd()}:/{target}{':ro' * is_read_only}"
    found = parse_container(f"{image}:1", mounts=[mount], workdir="/", env=[f"{name}={value}"])
    assert (found.image, found.variables) == (f"{image}:1", {name: value})
    assert list(found.mounts) == [Mount(os.getcwd(), f"/{target}", is_read_only)]


@fuzz
@given(st.integers(), st.binary())
def test_frames(size, data):
    payload = b'{"=":"Credit","size":%d}' % size
    received = bytearray(len(payload).to_bytes(4, "big") + b"\0" + payload)
    received += len(data).to_bytes(4, "big") + b"\2" + data
    assert frames.decode(received) == [messages.Credit(size), messages.Output(2, data)]


@fuzz
@given(st.dictionaries(words, st.integers() | awkward_text))
def test_a_line_of_the_ranks_meeting(fields):
    assert wire.decode(json.dumps(fields).encode() + b"\n") == fields


@fuzz
@given(st.lists(words), st.sampled_from(["{}\n", "50%\r{}\r\n", "{}\n\nframe #0: f\n"]))
def test_last_lines(lines, form):
    assert last_lines("".join(map(form.format, lines)).encode()) == lines[-10:]
