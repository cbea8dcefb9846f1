import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import host_names

from disthelpers import DistHelpersError, compress_hostlist, expand_hostlist


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("", ""),
        ("jean-zay-ia[810-811]", "jean-zay-ia810 jean-zay-ia811"),
        ("alpha,beta,gamma", "alpha beta gamma"),
        ("n[009-011]", "n009 n010 n011"),
        ("n[008-11]", "n008 n009 n010 n011"),
        ("n[9-011]", "n9 n10 n11"),
        ("n[3,1,3],n1", "n3 n1 n3 n1"),
        ("n[1-2] m[1-2]", "n1 n2 m1 m2"),
        (" a,,b\r\n\tc\n", "a b c"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        ("r[1-2]s[3]n[4-5].x", "r1s3n4.x r1s3n5.x r2s3n4.x r2s3n5.x"),
        ("10.0.0.[9-10]", "10.0.0.9 10.0.0.10"),
    ],
)
def test_expansion(text, hosts):
    assert expand_hostlist(text) == hosts.split()


@pytest.mark.parametrize(
    ("hosts", "text"),
    [
        ("", ""),
        ("gpu1", "gpu1"),
        ("gpu1 gpu2 gpu3 gpu10", "gpu[1-3,10]"),
        ("n2 n1 n1", "n[2,1,1]"),
        ("n09 n10 n011 n12", "n[09-10,011,12]"),
        ("a1 b a2 a3", "a1,b,a[2-3]"),
        ("n n1 n2", "n,n[1-2]"),
        ("n1-ib n2-ib", "n1-ib,n2-ib"),
    ],
)
def test_compression(hosts, text):
    assert compress_hostlist(hosts.split()) == text


@given(st.lists(host_names | st.from_regex(r"[a0-9][a0-9.-]{0,22}", fullmatch=True), max_size=30))
def test_round_trip(hosts):
    assert expand_hostlist(compress_hostlist(hosts)) == hosts


@given(st.text("n10-,[] \n$", max_size=12))
def test_any_text_gives_names_or_our_error(text):
    try:
        hosts = expand_hostlist(text)
    except DistHelpersError as error:
        assert "^" in str(error)
    else:
        assert all(host[0] != "-" and not set(host) & set(",[] \n$") for host in hosts)


@pytest.mark.parametrize(
    ("text", "place", "problem"),
    [
        ("n[1-", 1, "unmatched '['"),
        ("n1]", 2, "unmatched ']'"),
        ("n[[1]]", 1, "unmatched '['"),
        ("n[]", 2, "expected N or N-M"),
        ("n[1,,2]", 4, "expected N or N-M"),
        ("n[1, 2]", 4, "expected N or N-M"),
        ("n[\u0663]", 2, "expected N or N-M"),
        ("n[1,5-3]", 4, "runs backwards"),
        ("a,-oProxyCommand", 2, "cannot start with '-'"),
        ("a;b", 1, "unexpected ';'"),
        ("a," + "n" * 256, 2, "longer than 255"),
    ],
)
def test_errors_point_at_the_place(text, place, problem):
    with pytest.raises(DistHelpersError) as caught:
        expand_hostlist(text)
    message, _, caret = str(caught.value).split("\n")
    assert problem in message
    assert caret == "  " + " " * place + "^"


@pytest.mark.parametrize(
    "text", ["n[0-1000000]", "a[1-600000],b[1-600000]", "r[1-1000]n[1-1001]", f"n[1-{10**17}]"]
)
def test_too_many_hosts_are_refused_before_any_is_built(text):
    tracemalloc.start()
    try:
        with pytest.raises(DistHelpersError, match="more than 1,000,000 hosts"):
            expand_hostlist(text)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_exactly_a_million_hosts_are_allowed():
    hosts = expand_hostlist("n[0000001-1000000]")
    assert (len(hosts), hosts[100_000], hosts[-1]) == (1_000_000, "n0100001", "n1000000")


@pytest.mark.parametrize("hosts", ["gpu1", ["a b"], ["n[1]"], [""], ["-x"], [7]])
def test_compression_refuses_what_is_no_list_of_names(hosts):
    with pytest.raises(DistHelpersError):
        compress_hostlist(hosts)
