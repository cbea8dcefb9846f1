"""Lists of numbers with ranges, such as ``0-3,8``."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby


def compress_ranges(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
