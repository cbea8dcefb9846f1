"""Writes the coordinator's standard input to the children, and tells how far they have read."""

from __future__ import annotations

import os
from collections import deque
from functools import partial

from ...system import streams
from ..protocol.messages import Input, InputRead, InputTaken
from .agent import Agent
from .child import Child

_MOST_BEHIND = 2**22  # A child may leave this much unread before it holds up the others.


class _Pipe:
    def __init__(self, descriptor: int) -> None:
        streams.shrink_pipe(descriptor)
        self.descriptor = descriptor
        self.pieces: deque[memoryview] = deque()  # Yet to be written. An empty one is the end.
        self.written = 0

    @property
    def read(self) -> int:
        return self.written - streams.unread(self.descriptor)


class InputWriter:
    """It never blocks. A child that does not read holds up the input, and nothing else."""

    def __init__(self, agent: Agent) -> None:
        """Begin to serve the children that have an input pipe."""
        self._agent = agent
        self._pipes = {it: _Pipe(it.input) for it in agent.children if it.input is not None}
        self._received = self._reported = 0
        self._owes_answer = False
        agent.on_exit = self._close
        agent.handle(Input, self._on_input)

    def _on_input(self, message: Input) -> None:
        self._received += len(message.data)
        for child, pipe in self._pipes.items():
            pipe.pieces.append(memoryview(message.data))
            self._agent.writers[pipe.descriptor] = partial(self._write, child)
        self._owes_answer = True
        self._answer()

    def _write(self, child: Child) -> None:
        """Serve a pipe that is empty, or that nobody reads any more."""
        pipe = self._pipes[child]
        if pipe.read < pipe.written or (pipe.pieces and not pipe.pieces[0]):
            self._close(child)
        elif not pipe.pieces:
            del self._agent.writers[pipe.descriptor]
            if pipe.written == self._received:
                self._report(pipe)
        else:
            try:
                size = os.write(pipe.descriptor, pipe.pieces[0])
            except BrokenPipeError:
                self._close(child)
                return
            pipe.written += size
            if rest := pipe.pieces.popleft()[size:]:
                pipe.pieces.appendleft(rest)
            child.note_answer()
            self._answer()

    def _close(self, child: Child) -> None:
        if pipe := self._pipes.pop(child, None):
            self._report(pipe)
            self._agent.writers.pop(pipe.descriptor, None)
            os.close(pipe.descriptor)
            self._answer()

    def _report(self, pipe: _Pipe) -> None:
        if (offset := pipe.read) > self._reported:
            self._reported = offset
            self._agent.send(InputRead(offset))

    def _answer(self) -> None:
        backlogs = (self._received - pipe.written for pipe in self._pipes.values())
        if self._owes_answer and max(backlogs, default=0) <= _MOST_BEHIND:
            self._owes_answer = False
            self._agent.send(InputTaken(wants_more=bool(self._pipes)))
