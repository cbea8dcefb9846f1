from hypothesis import given
from hypothesis import strategies as st
from strategies import bracket_groups, host_names, prefixes

from disthelpers import compress_hostlist, expand_hostlist

# What every Slurm reads alike: no suffix, no newline, at most two bracket groups.
names = st.one_of(
    host_names,
    st.tuples(prefixes, bracket_groups).map("".join),
    st.tuples(prefixes, bracket_groups, prefixes, bracket_groups).map("".join),
)


def scontrol_hostnames(cluster, hosts):
    return cluster.run("scontrol", "show", "hostnames", hosts).stdout.split()


@given(st.lists(names, min_size=1, max_size=5), st.sampled_from([",", " ", ", ", ",,", "\t"]))
def test_expansion_agrees_with_scontrol(cluster, items, separator):
    hosts = separator.join(items)
    assert expand_hostlist(hosts) == scontrol_hostnames(cluster, hosts)


@given(st.lists(host_names, min_size=1, max_size=20))
def test_scontrol_reads_back_what_we_compress(cluster, hosts):
    assert scontrol_hostnames(cluster, compress_hostlist(hosts)) == hosts
