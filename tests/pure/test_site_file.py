import os
from pathlib import Path

import pytest
from machines import dgx_h100

from disthelpers import DistHelpersError, fabric_env, load_fabric_env

pytestmark = pytest.mark.usefixtures("own_home")


def read(content):
    Path("site.env").write_bytes(content.encode() if isinstance(content, str) else content)
    return {k: v for k, v in fabric_env("none", "site.env").items() if "DISTHELPERS" not in k}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=1", "1"),
        ("\ufeff  export\tA = 1  \r\n\r\n", "1"),
        ("# A=0\nA=2\nA=1 # the last one wins, it's said", "1"),
        ("A='x # y'", "x # y"),
        ('A="AWS Libfabric"', "AWS Libfabric"),
        ("A=AWS Libfabric", "AWS Libfabric"),
        ("A==mlx5_0:1,mlx5_1", "=mlx5_0:1,mlx5_1"),
        ("A=a#b", "a#b"),
        ("A=", ""),
        ("A= # nothing", ""),
        ('LIST=a,b\nA=^${LIST},"$GIVEN"', "^a,b,$(x)"),
        ("A=${ABSENT:-fall back}", "fall back"),
        ("A=~/topo.xml", "HOME/topo.xml"),
        ("A=1".encode("utf-16"), "1"),
    ],
)
def test_files_as_people_type_them(line, value):
    os.environ["GIVEN"] = "$(x)"
    assert read(line)["A"] == value.replace("HOME", os.environ["HOME"])


@pytest.mark.parametrize(
    "line",
    [
        "A=$ABSENT",
        "A=$(touch ran)",
        'A="`touch ran`"',
        "A=1; touch ran",
        "A='$HOME'",
        "A=\\$HOME",
        "A=${HOME%/*}",
        "A=$1",
        'A="open',
        "A=\u201cx\u201d",
        "export A=1 B=2",
        "module load nccl",
        "1A=x",
        "A=$A/lib",
        "A=/a${OK:+:$OK}",
        "unset",
        "unset A=1",
        "unset -f A",
        "unset A; touch ran",
        "A=\0",
    ],
)
def test_anything_else_is_refused_by_its_line(line):
    with pytest.raises(DistHelpersError, match=r"site\.env, line 2"):
        read(f"OK=1\n{line}\n")
    assert not Path("ran").exists()


def test_a_value_cannot_outgrow_the_environment():
    with pytest.raises(DistHelpersError, match="grows beyond"):
        read("A=xxxxxxxx\n" + "A=$A$A$A$A\n" * 50)


def test_user_beats_site_beats_preset():
    tree = dgx_h100("tree")
    Path("a site").write_text("NCCL_IB_HCA=mlx5_0\nNCCL_IB_TC=41\nNCCL_IB_SL=1\n")
    Path("later").write_text("NCCL_IB_TC=52\n")
    os.environ.update(NCCL_IB_SL="0", DISTHELPERS_FABRIC="infiniband:a site, later")
    found = fabric_env(sysroot=tree)
    assert (found["NCCL_IB_HCA"], found["NCCL_IB_TC"]) == ("mlx5_0", "52")
    assert "UCX_NET_DEVICES" in found
    assert "NCCL_IB_SL" not in found
    forced = fabric_env(sysroot=tree, force=True)
    assert (forced["NCCL_IB_HCA"], forced["NCCL_IB_SL"]) == ("mlx5_0", "1")
    assert fabric_env("auto", sysroot=tree)["NCCL_IB_TC"] == "52"
    assert "NCCL_IB_TC" not in fabric_env("none", sysroot=tree)


def test_a_site_may_pick_the_interface():
    tree = dgx_h100("tree")
    tree.interface("ib0", network="0000010A")
    Path("site.env").write_text("DISTHELPERS_INTERFACE=ib0\n")
    assert fabric_env("site.env", sysroot=tree)["GLOO_SOCKET_IFNAME"] == "ib0"


def load(content, **options):
    Path("site.env").write_text(content)
    load_fabric_env("none", "site.env", **options)
    return os.environ.get("X")


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("mine", [None, "", "/mine"])
@pytest.mark.parametrize(
    ("content", "alone", "with_mine"),
    [
        ("X=/a:$X", "/a", "/a:/mine"),
        ('export X="${X}":/a', "/a", "/mine:/a"),
        ("X=/a:$X:/b", "/a:/b", "/a:/mine:/b"),
        ("X=/a:${X:-}", "/a", "/a:/mine"),
        ("X=/a${X:+:${X}}", "/a", "/a:/mine"),
        ("X=${X:+$X:}/a", "/a", "/mine:/a"),
        ("X=$X,a", "a", "/mine,a"),
        ('X="-a $X"', "-a", "-a /mine"),
        ("X=/a:$X\nX=/b:$X", "/b:/a", "/b:/a:/mine"),
        ("OLD=${X:-/b}\nX=/a:$OLD", "/a:/b", "/a:/mine"),
        ("X=${X:-/a}", "/a", "/mine"),
        ("unset X\nX=/a:$X", "/a", "/a"),
        ("unset -v Y X  # both", None, None),
        ("X=/a\nunset X", None, None),
    ],
)
def test_extending_or_unsetting_happens_once_and_is_taken_back(
    content, alone, with_mine, mine, force
):
    if mine is not None:
        os.environ["X"] = mine
    before = dict(os.environ)
    for _ in range(3):
        assert load(content, force=force) == (with_mine if mine else alone)
    load_fabric_env("none")
    assert dict(os.environ) == before | {"DISTHELPERS_LOADED_FABRIC": "none"}


@pytest.mark.parametrize("content", ["X=/a # not $X", "X=/a\nX=/b:$X", "X=/a:$X\nX=/b", "X=$XY"])
def test_a_value_that_is_not_made_from_the_users_does_not_replace_it(content):
    os.environ.update(X="/mine", XY="/other")
    load("X=/earlier:$X")
    assert load(content) == "/mine"


def test_each_file_extends_what_the_one_before_made():
    os.environ["X"] = "/mine"
    Path("a").write_text("X=/a:$X")
    Path("b").write_text("X=/b:$X")
    for _ in range(2):
        assert load_fabric_env("none", "a", "b")["X"] == "/b:/a:/mine"
    assert load_fabric_env("none", "b")["X"] == "/b:/mine"


def test_a_file_can_use_a_value_of_the_load_before():
    load("ROOT=/site")
    assert load("X=$ROOT/lib") == "/site/lib"


@pytest.mark.parametrize("force", [False, True])
def test_a_list_that_the_user_has_added_to_is_not_extended_again(force):
    os.environ["X"] = "/mine"
    os.environ["X"] = "/module:" + load("X=/lib:$X")
    for _ in range(2):
        assert load("X=/lib:$X", force=force) == "/module:/lib:/mine"
    os.environ["X"] = "/lib:/mine"
    assert load("X=/lib:$X", force=force) == "/lib:/mine"
    os.environ["X"] = "/lib64"
    assert load("X=/lib:$X", force=force) == "/lib:/lib64"


@pytest.mark.parametrize("name", ["NCCL_DEBUG", "NCCL_UNKNOWN", "X"])
@pytest.mark.parametrize(
    "character", "\xa0\u202f\u2009\u3000\u200b\u200e\u2060\ufeff\xad\u3164\x7f"
)
def test_an_invisible_character_is_named(name, character, capsys):
    assert read(f'{name}="INFO{character}"') == {name: f"INFO{character}"}
    assert f"character 5 is U+{ord(character):04X}" in capsys.readouterr().err


def test_visible_text_draws_no_warning(capsys):
    read('NCCL_DEBUG_FILE="/tmp/Zoë à 日本\tx"')
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["efa"], "41 efa None"), (["mine"], "52 None Socket"), (["none", "mine"], "52 None None")],
)
def test_arguments_replace_only_the_sites_presets(arguments, expected):
    Path("site").write_text("NCCL_IB_TC=41\n")
    Path("mine").write_text("NCCL_IB_TC=52\n")
    os.environ["DISTHELPERS_FABRIC"] = "tcp:site"
    found = fabric_env(*arguments, sysroot=dgx_h100("tree"))
    shown = (str(found.get(name)) for name in ("NCCL_IB_TC", "FI_PROVIDER", "NCCL_NET"))
    assert " ".join(shown) == expected
