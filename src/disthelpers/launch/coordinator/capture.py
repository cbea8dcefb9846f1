"""Keeps output in memory, in place of printing it."""

from __future__ import annotations

from collections import defaultdict

from ..protocol.messages import Output


class CapturedOutput:
    def __init__(self) -> None:
        self._streams: dict[int, bytearray] = defaultdict(bytearray)

    def add(self, _host: str, output: Output) -> None:
        self._streams[output.stream] += output.data

    def data(self, stream: int) -> bytes:
        return bytes(self._streams[stream])

    def text(self, stream: int) -> str:
        """Return a stream as UTF-8. Other bytes survive as in `os.fsdecode`."""
        return self._streams[stream].decode(errors="surrogateescape")
