"""How a rank's output is cut into lines and labelled."""

import re

from hypothesis import given
from hypothesis import strategies as st

from disthelpers.launch.protocol.lines import LONGEST_LINE, LineBuffer, last_lines

pieces = st.lists(st.sampled_from([b"\n", b"\r", b"a", b"\xff", b"\r\n", b"b\nc"]), max_size=20)


@given(pieces)
def test_labels_do_not_depend_on_how_output_is_cut(chunks):
    buffer, whole = LineBuffer(b"> "), b"".join(chunks)
    plain, labelled = (b"".join(parts) for parts in zip(*map(buffer.feed, [*chunks, b""])))
    assert plain == whole + b"\n" * (whole[-1:] not in b"\n")
    assert labelled == b"".join(
        b"> " + line for line in re.findall(rb"[^\r\n]*(?:\r\n?|\n)", plain)
    )


@given(st.integers(1, 30))
def test_only_whole_lines_of_noise_are_dropped_however_output_is_cut(size):
    buffer, whole = LineBuffer(b"> ", noise=rb"hum \d"), b"hum 1\na hum 2\nhum 3\nhum 45\nhum 6\n"
    chunks = [whole[start : start + size] for start in range(0, len(whole), size)]
    assert b"".join(buffer.feed(data)[1] for data in [*chunks, b""]) == b"> a hum 2\n> hum 45\n"


def test_an_endless_line_takes_bounded_memory():
    buffer, part = LineBuffer(b"> "), b"x" * (LONGEST_LINE // 2)
    out = [buffer.feed(data)[1] for data in (part, part, b"end", b"")]
    assert out == [b"", b"> " + part * 2, b"", b"end\n"]


def test_last_lines_are_what_a_terminal_shows():
    assert last_lines(b"10%\r99%\r\n\nError\nframe #0: c10\n") == ["99%", "Error"]
