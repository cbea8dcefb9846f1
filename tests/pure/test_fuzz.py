"""Whatever a parser is fed, it raises a DistHelpersError or gives a result with a known property.

`test_valid_input.py` shows that it does not just refuse everything.
"""

import json
import os
import re
from pathlib import Path

import pytest
from fuzzing import accepted, files, fuzz, soup
from hypothesis import example, given
from hypothesis import strategies as st
from machines import roce_node

from disthelpers import (
    compress_hostlist,
    expand_hostlist,
    read_hostfile,
    write_hostfile,
)
from disthelpers.fabric.explain import explain
from disthelpers.fabric.load import plan_fabric
from disthelpers.fabric.review import _RULES
from disthelpers.job.schedulers.slurm import scontrol
from disthelpers.job.schedulers.slurm.variables import gpu_request
from disthelpers.job.variables import compress_counts, parse_counts
from disthelpers.launch.containers.request import parse_container
from disthelpers.launch.protocol import frames, messages
from disthelpers.launch.protocol.lines import last_lines
from disthelpers.rendezvous import wire


@fuzz
@given(soup("n", "gpu", "[1-3]", "[01-02,5]", "[1-999999999]"))
@example("gpu[01-02,5]n[1-3],007")
def test_hostlists(text):
    if hosts := accepted(expand_hostlist, text):
        assert expand_hostlist(compress_hostlist(hosts)) == hosts


@fuzz
@given(soup("(x2)", "(x", "(x99999999999)"))
@example("4(x2),007")
def test_task_counts(text):
    if counts := parse_counts(text):
        assert parse_counts(compress_counts(counts)) == counts
        assert len(counts) == sum(map(int, re.findall(r"x(\d+)", text))) + len(
            [item for item in text.split(",") if "x" not in item]
        )


@fuzz
@given(soup("a100:", "gpu:"))
@example("gpu:a100:4")
def test_gpu_requests(text):
    if (count := accepted(gpu_request, {"REQUEST": text}, "REQUEST")) is not None:
        assert gpu_request({"REQUEST": f"{text},v100:3,{text}"}, "REQUEST") == 2 * count + 3


@fuzz
@given(
    soup("NodeList=", "   Nodes=", " CPU_IDs=", " GRES=gpu:", "gpu[1-2]", "JobId=", " NumTasks=")
)
@example(text="0 GRES=gpu:" + "9" * 5000)
@example(text="0-1 GRES=gpu:4")
def test_scontrols_answer(text):
    answer = f"JobId=1 JobName=x\n   NodeList=gpu[1-2]\n     Nodes=gpu[1-2] CPU_IDs={text}\n"
    for record in accepted(scontrol.parse_records, answer) or []:
        assert record.hosts == ["gpu1", "gpu2"]
        assert record.gpus == [0, 0] or f"{record.gpus[0]}" in text.partition("gpu:")[2]


@fuzz
@given(files("gpu1", " slots=", " max_slots=", "gpu1:2\n", "ada@", "fd00::", " port=", "/*", "*/"))
@example(b"gpu1:2\n4 slots=007")
def test_hostfiles(content):
    Path("file").write_bytes(content)
    if nodes := accepted(read_hostfile, "file"):
        assert read_hostfile(write_hostfile("again", hosts=nodes)) == nodes


@pytest.fixture
def tree(tmp_path, own_home):
    root = roce_node(tmp_path / "tree").root
    kinds = {path.name: path for path in sorted(root.rglob("*")) if path.is_file()}
    return root, list(kinds.values())


@fuzz
@given(st.integers(0, 99), files("4: ACTIVE", " Gb/sec", "Ethernet", "0x10de", "eth0\t", "ffff:"))
def test_sysfs_values(tree, index, content):
    root, paths = tree
    path = paths[index % len(paths)]
    before = path.read_bytes()
    path.write_bytes(content)
    try:
        plan = plan_fabric([], {}, sysroot=root)
        assert "Hardware" in explain(plan)
        for name, value in plan.changes({}).items():
            assert re.fullmatch(r"[\w=^:,./-]+", value), name
    finally:
        path.write_bytes(before)


@fuzz
@given(st.sampled_from(sorted(_RULES)), soup("mlx5_0", "eth0", "efa", "INFO"))
def test_values_of_fabric_variables(tree, name, value):
    plan = plan_fabric([], {name: value}, sysroot=tree[0])
    assert f"\n  {name}={value} (user): " in explain(plan).partition("Review")[2]
    assert name not in plan.changes({name: value})


@fuzz
@given(soup("/a", "ro", "A"))
@example("A")
def test_container_options(text):
    if container := accepted(parse_container, text):
        assert re.match(r"[\w/]", container.image)  # So no runtime takes it for an option.
    if container := accepted(parse_container, "image", mounts=[text], workdir="/"):
        (mount,) = container.mounts
        assert os.path.isabs(mount.source) and os.path.isabs(mount.target)
    if container := accepted(parse_container, "image", env=[text]):
        ((name, value),) = container.variables.items()
        assert name.isidentifier()
        assert text == (name if value is None else f"{name}={value}")


@fuzz
@given(
    files('{"=":', '"Done"}', '"Credit","size":', '"Hello","host":', '{"a":1}'), st.integers(0, 3)
)
@example(b'{"=":"Credit","size":4}', 0)
def test_a_frame_is_one_message_and_leaves_the_next_intact(payload, kind):
    buffer = bytearray(len(payload).to_bytes(4, "big") + bytes([kind]) + payload)
    if found := accepted(frames.decode, buffer + frames.encode(messages.Done())):
        assert found[1:] == [messages.Done()]
        assert type(found[0]).__name__.encode() in payload or found[0].data == payload


@fuzz
@given(files('{"rank":', "}", "[", '{"rank":1}'))
@example(b'{"rank":1}')
def test_a_line_of_the_ranks_meeting_is_its_json_object_or_empty(line):
    assert wire.decode(line) == {} or wire.decode(line) == json.loads(line)
    assert wire.decode(b"[" + line + b"]") == {}


@fuzz
@given(files("frame #1", "error\n" * 11, "x" * 400))
def test_last_lines_are_short_single_lines_of_the_output(output):
    lines = last_lines(output)
    assert len(lines) <= 10
    for line in lines:
        assert line in output.decode(errors="replace")
        assert re.fullmatch(r"[^\r\n]{1,300}", line)
