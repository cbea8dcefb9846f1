"""Junk for parsers. FUZZ_EXAMPLES=100000 makes a long run of the tests that use it."""

import os

from hypothesis import settings
from hypothesis import strategies as st

from disthelpers import DistHelpersError

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "50")))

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
