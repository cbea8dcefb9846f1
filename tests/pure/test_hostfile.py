from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import host_names

from disthelpers import DistHelpersError, Node, read_hostfile, write_hostfile


@given(
    st.dictionaries(host_names, st.integers(1, 9), min_size=1, max_size=8),
    st.sampled_from(["openmpi", "deepspeed", "mpich", "intel", "pbs"]),
)
def test_round_trip(slots, format):
    nodes = [Node(*item) for item in slots.items()]
    assert read_hostfile(write_hostfile("hosts", format=format, hosts=nodes)) == nodes


# Open MPI 4.1 and 5.0 report these hosts and slots for each file.
OPEN_MPI_FILES = [
    ("a max_slots=4\nada@b slots=2\nc slots=0", "a=4 b=2 c=0"),
    ("a cpu=2\nb count=3\nc slots = 4\nd slots=02", "a=2 b=3 c=4 d=2"),
    ("a max-slots=2\nb slots-max=3\nc slots_max=4\nd cpu_max=5", "a=2 b=3 c=4 d=5"),
    ("e max-cpu=6\nf count-max=7\ng max_count=8", "e=6 f=7 g=8"),
    ("a max_slots=4 slots=2\nb slots=0 max_slots=3", "a=2 b=0"),
    ("a\na max_slots=4\nb max_slots=4\nb\nc slots=0\nc", "a=2 b=5 c=1"),
    ("a username=ada port=2222 slots=2\nb user-name=ada\nc user_name=ada", "a=2 b=1 c=1"),
    ("ada@a\nbob@a\nada@10.0.0.1 slots=2", "a=2 10.0.0.1=2"),
    ("fd00::1 slots=3\nada@fd00::2 slots=2\nfd00::1:4", "fd00::1=3 fd00::2=2 fd00::1:4=1"),
    ("::1 slots=2\nfd00:0:0:0:0:0:0:5", "::1=2 fd00:0:0:0:0:0:0:5=1"),
    ("a slots=2 // c\n// d\n/* x\ny */ b slots=3\nc /* x */\nd # /*\ne", "a=2 b=3 c=1 d=1 e=1"),
]


@pytest.mark.parametrize(("content", "expected"), OPEN_MPI_FILES)
def test_files_mean_what_they_mean_to_open_mpi(content, expected):
    Path("hosts").write_text(content)
    nodes = read_hostfile("hosts")
    assert " ".join(f"{node.name}={node.slots}" for node in nodes) == expected
    assert read_hostfile(write_hostfile("again", hosts=nodes)) == nodes


@pytest.mark.parametrize("format", ["deepspeed", "mpich", "intel", "pbs", "plain"])
def test_a_host_without_slots_gets_no_rank_in_any_format(format):
    path = write_hostfile("hosts", format=format, hosts=[Node("a", 0), "b"])
    assert read_hostfile(path) == [Node("b", 1)]
    with pytest.raises(DistHelpersError, match="every host has 0 slots"):
        write_hostfile("hosts", format=format, hosts=[Node("a", 0)])


def test_an_ipv6_address_is_refused_only_where_a_colon_starts_the_count():
    for format in ("openmpi", "deepspeed", "pbs", "plain"):
        path = write_hostfile("hosts", format=format, hosts=["fd00::1"])
        assert read_hostfile(path) == [Node("fd00::1", 1)]
    for format in ("mpich", "intel"):
        with pytest.raises(DistHelpersError, match="cannot express the IPv6 address fd00::1"):
            write_hostfile("hosts", format=format, hosts=["fd00::1"])


@pytest.mark.parametrize(
    "line",
    [
        *("a b", "a 4", "-a", "ada@-a", "@a", "a@b@c", "n[1-2]", "a\0", "^a", "a /* open"),
        *("a slots=", "a slots=-1", "a:-1", "a:0", "a:2:3", "a:2 slots=2", "a slots=2 cpu=2"),
        *("a max_slots=0", "ok max_slots=1", "a max_slots=99999999", "a port=ssh", "a cores=2"),
        *("[fd00::1]", "fe80::1%eth0", "fd00:::1", "fd00::1 :2", "fd00::1:12345"),
    ],
)
def test_anything_else_is_named_by_its_line(line):
    Path("hosts").write_text(f"# first\nok\n{line}\n")
    with pytest.raises(DistHelpersError, match="hosts, line 3"):
        read_hostfile("hosts")


def test_a_reader_keeps_the_old_content_and_links_and_modes_survive():
    Path("real").write_text("old")
    Path("real").chmod(0o640)
    Path("link").symlink_to("real")
    with open("real") as reader:
        write_hostfile("link", hosts="a")
        assert reader.read() == "old"
    assert Path("real").read_text() == "a slots=1\n"
    assert Path("real").stat().st_mode & 0o777 == 0o640
