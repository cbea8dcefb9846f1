"""Whatever a parser is fed, it raises a DistHelpersError or gives a result with a known property.

FUZZ_EXAMPLES=100000 makes a long run of it.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from environments import BATCH, OPENMPI, SALLOC, STEP, TORCHRUN
from hypothesis import example, given, settings
from hypothesis import strategies as st
from machines import roce_node

from disthelpers import (
    DistHelpersError,
    compress_hostlist,
    current_job,
    expand_hostlist,
    read_hostfile,
    write_hostfile,
)
from disthelpers.fabric.explain import explain
from disthelpers.fabric.load import plan_fabric
from disthelpers.fabric.review import _RULES
from disthelpers.fabric.site_file import read_site_files
from disthelpers.job.schedulers.slurm import scontrol
from disthelpers.job.schedulers.slurm.variables import gpu_request
from disthelpers.job.variables import compress_counts, parse_counts
from disthelpers.launch.containers.request import parse_container
from disthelpers.launch.protocol import frames, messages
from disthelpers.launch.protocol.lines import last_lines
from disthelpers.rendezvous import wire

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")))

NUMBERS = ["0", "1", "4", "007", "-1", "65536", "99999999999", "9" * 5000, "²", "٣", "1e9", "nan"]
PUNCTUATION = [*"[](),:=-^$#{}\"'\\/.% \t\r\n", "\ufeff", "\udcff", "[" * 2000]


def soup(*tokens):
    """Text from the parser's own vocabulary, which reaches far deeper than random characters."""
    pieces = st.sampled_from([*tokens, *tokens, *NUMBERS, *PUNCTUATION])
    return st.lists(pieces, max_size=12).map("".join)


def files(*tokens):
    return soup(*tokens, "\0").map(os.fsencode) | st.binary(max_size=40)


def accepted(function, *arguments, **keywords):
    """Return the function's result, or None if it refuses. Any other exception fails the test."""
    try:
        return function(*arguments, **keywords)
    except DistHelpersError:
        return None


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


JOB_VARIABLES = sorted(
    {*STEP, *TORCHRUN, *OPENMPI, "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK"}
    | {f"SLURM_GPUS{ending}" for ending in ("", "_PER_NODE", "_PER_TASK", "_ON_NODE")}
    | {"SLURM_JOB_CPUS_PER_NODE", "SLURM_HET_SIZE", "SLURM_DISTRIBUTION", "CUDA_VISIBLE_DEVICES"}
)


@fuzz
@given(
    st.sampled_from([{}, SALLOC, BATCH, STEP, STEP | TORCHRUN, BATCH | OPENMPI]),
    st.dictionaries(st.sampled_from(JOB_VARIABLES), soup("gpu1", "(x3)", "a100:"), max_size=2),
)
def test_a_jobs_environment(env, damage):
    os.environ["PATH"] = "/nowhere"  # No scontrol.
    if job := accepted(current_job, env | damage):
        assert (job.rank is None) == (job.launcher is None)
        assert job.rank is None or 0 <= job.rank < job.world_size
        assert not job.nodes or len(job.nodes) == job.num_nodes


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


@fuzz
@given(soup("$A", "${A}", "${A:-", "${C:-c}", '"$A b"', "'a b'", "$A$A$A$A" * 40))
@example("${C:-c}\"$A b\"'#' # why")
def test_a_site_files_value_is_the_one_that_a_shell_assigns(text):
    Path("file").write_bytes(line := os.fsencode(f"B={text}"))
    values = accepted(read_site_files, ["file"], {"A": "a"}, {})
    # We also take unquoted spaces and other line ends, which a shell reads in its own way.
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'| #.*", "", text)
    if values and not re.search(r"\s", unquoted) and not re.search(r"[\r\n]|:-[^}]*[\"']", text):
        shown = subprocess.check_output(
            ["/bin/sh", "-c", line + b'\nprintf %s "$B"'], env={"A": "a"}
        )
        assert os.fsencode(values["B"].value) == shown


@fuzz
@given(files("export ", "unset A", "A=", "B=", "$B", "$A", "${A}", "${A:-", "A=$A$A$A$A\n" * 40))
@example(b"export B=$A")
def test_site_files_give_variables_that_a_program_can_have(content):
    Path("file").write_bytes(content)
    for name, entry in (accepted(read_site_files, ["file"], {"A": "a"}, {}) or {}).items():
        subprocess.run(["/bin/true"], env={name: entry.value or ""}, check=True)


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
