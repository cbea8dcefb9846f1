"""Hypothesis strategies that several test files use."""

from hypothesis import strategies as st

prefixes = st.sampled_from(["n", "gpu", "jean-zay-ia", "r1n", "a_b.c"])
numbers = st.builds(str.zfill, st.integers(0, 12).map(str), st.integers(1, 3))
host_names = st.tuples(
    prefixes, st.one_of(numbers, st.just("")), st.sampled_from(["", "", "", "-ib", ".x.org"])
).map("".join)

_ranges = st.one_of(
    numbers,
    st.builds(lambda low, more: f"{low}-{int(low) + more}", numbers, st.integers(0, 4)),
)
bracket_groups = st.lists(_ranges, min_size=1, max_size=3).map(lambda r: f"[{','.join(r)}]")

_HAZARDS = ["'", '"', "$(touch pwned)", "`x`", "\n", " ", "\\", "*", "=", "~", "-n", "!", "\udcff"]
awkward_text = st.lists(
    st.sampled_from(_HAZARDS) | st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=6
).map("".join)
