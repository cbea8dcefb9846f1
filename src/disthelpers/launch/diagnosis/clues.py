"""Picks the lines that matter out of a process's output, with the tracebacks that lead to them."""

from __future__ import annotations

import re
from collections import deque

from .evidence import Clue, WorkerExit
from .signatures import SIGNATURES, Signature, recognise

_LONGEST_LINE, _SHOWN_WIDTH, _SHOWN_LINES = 2000, 500, 10
_MOST_FRAMES = 200
_RANK_PREFIX = re.compile(r"\[rank(\d{1,9})\]: ?")  # PyTorch's.
_FRAME = re.compile(r'[\s|]+File "(.*)", line (\d+),? in (\S+)')
_OWN_EXCEPTION = Signature("", "program", "Python")  # It ends a traceback, whatever its name.
# What torchrun and mpirun say about their workers.
_FIRST_WORKER = re.compile(r"failed \(exitcode: -?\d+\) local_rank: (\d+)")
_WORKER = re.compile(r" +rank +: (\d+) \(local_rank: (\d+)\)")
_WORKER_STATUS = re.compile(r" +exitcode +: (-?\d+)")
_MPI_ABORT = re.compile(
    r"MPI_ABORT was invoked on rank (\d+)|Abort\((-?\d+)\) on node \d+ \(rank (\d+) .*MPI_Abort"
)
_LAUNCHERS_OWN = ("torch/distributed/run.py", "torch/distributed/launcher/", "accelerate/commands/")


class _Speaker:
    """One rank's part of the output, or all that names no rank."""

    def __init__(self) -> None:
        self.frames: deque[str] = deque(maxlen=_MOST_FRAMES)
        self.lines: deque[str] = deque(maxlen=_SHOWN_LINES - 1)
        self.is_in_traceback = False


class ClueFinder:
    """Reads one process's lines. A launcher's are those of all its workers."""

    def __init__(self, keywords: tuple[str, ...]) -> None:
        """Outside a traceback, only lines with one of the lower-case ``keywords`` are examined."""
        self._keywords = re.compile("|".join(map(re.escape, keywords)))
        self._speakers: dict[int | None, _Speaker] = {}
        self._clues: dict[tuple[int | None, int], Clue] = {}  # The latest of each kind.
        self._fatal_error: tuple[int | None, int] | None = None  # Its stack follows it.
        self._workers: dict[int, WorkerExit] = {}  # By local rank.
        self._described: tuple[int, int] | None = None
        self._first_worker: int | None = None
        self._time = 0.0

    @property
    def clues(self) -> list[Clue]:
        return list(self._clues.values())

    @property
    def workers(self) -> list[WorkerExit]:
        """The workers whose end their launcher has described."""
        first = self._first_worker
        return [exit.replace(is_first=local == first) for local, exit in self._workers.items()]

    @property
    def expects_more(self) -> bool:
        """Whether the next lines matter even without a keyword."""
        is_in_traceback = any(speaker.is_in_traceback for speaker in self._speakers.values())
        return is_in_traceback or self._described is not None

    def feed(self, text: str, now: float) -> list[Clue]:
        """Read whole lines, and return the clues in them."""
        found = []
        for line in text.splitlines():
            self._time = max(self._time + 1e-6, now)  # It keeps their order.
            if clue := self._read(line[:_LONGEST_LINE].rstrip()):
                self._clues[clue.rank, clue.precedence] = clue
                found.append(clue)
        return found

    def _read(self, line: str) -> Clue | None:
        prefix = _RANK_PREFIX.search(line, 0, 100)
        rank, text = (int(prefix[1]), line[prefix.end() :]) if prefix else (None, line)
        speaker = self._speakers.setdefault(rank, _Speaker())
        if text.endswith("Traceback (most recent call last):"):
            speaker.frames.clear()
            speaker.lines.clear()
            speaker.is_in_traceback = True
        elif frame := _FRAME.match(text):
            self._on_frame(speaker, f"{frame[3]} ({frame[1]}:{frame[2]})")
        elif not text.startswith(" ") or not speaker.is_in_traceback:
            self._on_other_line(text)
            return self._clue(rank, speaker, line, text)
        speaker.lines.append(line[:_SHOWN_WIDTH])
        return None

    def _on_frame(self, speaker: _Speaker, frame: str) -> None:
        if speaker.is_in_traceback:
            speaker.frames.appendleft(frame)
        elif (
            self._fatal_error and len((clue := self._clues[self._fatal_error]).stack) < _MOST_FRAMES
        ):
            self._clues[self._fatal_error] = clue.replace(stack=[*clue.stack, frame])

    def _on_other_line(self, text: str) -> None:
        if text.startswith("Current thread 0x"):
            fatal = (key for key, clue in self._clues.items() if "Fatal Python error" in clue.line)
            self._fatal_error = max(fatal, key=lambda key: self._clues[key].time, default=None)
            return
        self._fatal_error = None
        if worker := _WORKER.match(text):
            self._described = int(worker[1]), int(worker[2])
        elif self._described and (status := _WORKER_STATUS.match(text)):
            (rank, local_rank), self._described = self._described, None
            self._workers[local_rank] = WorkerExit(rank, int(status[1]))
        elif first := _FIRST_WORKER.search(text):
            self._first_worker = int(first[1])
            self._workers.clear()  # They may be from before a restart of the workers.
        elif (abort := _MPI_ABORT.search(text)) and not self._workers:
            self._first_worker = 0
            open_mpi_rank, code, hydra_rank = abort.groups()
            # Without a code, or with one that reads as success, mpirun's status stands in.
            returncode = int(code or 0) % 256 or None
            self._workers[0] = WorkerExit(int(open_mpi_rank or hydra_rank), returncode)

    def _clue(self, rank: int | None, speaker: _Speaker, line: str, text: str) -> Clue | None:
        # Other lines can land in the middle of a traceback. Its own last line is a name.
        ends_traceback = speaker.is_in_traceback and re.match(r"[\w.]+(:|$)", text) is not None
        speaker.is_in_traceback &= not ends_traceback
        stack = list(speaker.frames) if ends_traceback else []
        if (
            any(path in frame for frame in stack for path in _LAUNCHERS_OWN)
            and "torch.dist" in text
        ):
            return None  # It only says that a worker has failed.
        signature = (
            recognise(text) if ends_traceback or self._keywords.search(text.lower()) else None
        )
        if signature is None and (not ends_traceback or text.startswith("KeyboardInterrupt")):
            return None
        precedence = SIGNATURES.index(signature) if signature else len(SIGNATURES)
        signature = signature or _OWN_EXCEPTION
        return Clue(
            rank=rank,
            lines=[*(speaker.lines if ends_traceback else ()), line[:_SHOWN_WIDTH]],
            cause=signature.cause,
            role=signature.role,
            advice=signature.advice,
            precedence=precedence,
            time=self._time,
            stack=stack,
        )
