"""Finds a framework's launcher in a command: behind wrappers, in `bash -c`, or in a script."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from ..system.files import read_text
from ..system.record import Record

_PYTHON = r"python[\d.]*t?"
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_NO_WRAPPERS = """[ [[ cat cd cp echo export for grep ln ls mkdir ml module mv pgrep pip pip3 pkill
    printf rm rsync tar test touch type which""".split()  # noqa: SIM905
# After only such words, the next is a program.
_LEADS_TO_PROGRAM = r"(?s)\w+=.*|env|exec|nohup|time|if|then|else|do|!|\{"
# A launcher's name after one of these options is its value, as in `uv run --with deepspeed`.
_NAMING_OPTION = r"-n|--[\w-]*(name|with|extra|group|package|from|strategy|launcher|backend)"
_OPTION_WITHOUT_VALUE = r"--|--no-.*|--frozen|--locked|-[^-].+|.*=.*"
_ALSO_A_NAME = "deepspeed"  # Of a package, and of many a directory and environment.
_PYTHON_OPTIONS_WITH_VALUE = ("-X", "-W")
_TO_RUN = r".*\.py|-m|--module|--no[-_]python"  # What a launcher is given to run.
# A script that reads these expects to run once for each rank.
_KNOWS_ITS_RANK = r"\$\{?\w*LOCAL_?(RANK|ID)|-[nzv] +\"?\$?\{?(RANK|WORLD_SIZE)\b"
_TEST = ("[", "[[", "test")
_TOKEN = r"""(?xs) \\\n | [^\S\n]+ | \#[^\n]* | (?P<end>[;&|()\n])
    | (?P<word>(?:'[^']*' | "(?:\\.|[^"\\])*" | \\[^\n] | [^\s;&|()'"\\])+) | ."""
_HERE_DOCUMENT = r"""(?s)(?<!<)<<-? *['"]?(\w+)['"]?([^\n]*\n)(.*?\n)??\t*\1(?=\n|$)"""
_MAX_SCRIPTS, _MAX_SCRIPT_BYTES = 20, 2**16
_MAX_DEPTH = 3  # Of scripts that call scripts.


class Call(Record):
    """A place where a command seems to start a launcher."""

    launcher: str
    arguments: Sequence[str]
    is_sure: bool
    # Where more options can go: after the word with this index, or at `offset` within that word.
    # Both are None in a script, which we cannot change.
    index: int | None
    offset: int | None = None
    script: str | None = None

    def option(self, name: str) -> str | None:
        """Return the value of one of the launcher's own long options, or "" if it has none."""
        own = list(takewhile(lambda word: not re.fullmatch(_TO_RUN, word), self.arguments))
        for word, following in zip(own, [*own[1:], ""]):
            option, has_value, value = word.partition("=")
            if option.startswith("--") and option[2:].replace("-", "_") == name:
                return value if has_value else following
        return None

    def has_option(self, *names: str) -> bool:
        """Say whether the call has one of these long options, with dashes or with underscores."""
        given = (word[2:].partition("=")[0] for word in self.arguments if word.startswith("--"))
        return any(option.replace("-", "_") in names for option in given)


class CommandSearch:
    """Looks for launchers, each given as the words that start it, such as ``accelerate launch``."""

    def __init__(
        self, launchers: Sequence[str], directory: str | None, doubt: str = _KNOWS_ITS_RANK
    ) -> None:
        """Scripts are read relative to ``directory``, and without one not at all.

        No call is sure in shell code that has the pattern ``doubt`` in it.
        """
        self._launchers, self._directory, self._doubt = launchers, directory, doubt
        self._read: set[str] = set()

    def find(self, words: Sequence[str], depth: int = 0) -> Call | None:
        """Return the first call of a launcher that is sure, or else the first that is not."""
        return _best(self._calls(words, depth))

    def _calls(self, words: Sequence[str], depth: int) -> Iterator[Call | None]:
        is_program = True
        for index, word in enumerate(words):
            name, before = os.path.basename(word), words[index - 1] if index else ""
            if is_program and re.fullmatch(_LEADS_TO_PROGRAM, word):
                continue
            if is_program and (
                name in _NO_WRAPPERS or words[index : index + 2] == ["command", "-v"]
            ):
                return
            if re.fullmatch(_PYTHON, name) and before not in ("-p", "--python"):
                # What follows its script or module is that program's own affair.
                yield self._launcher_at(words, _after_python_options(words, index), is_run=True)
                return
            if not re.fullmatch(_NAMING_OPTION, before):
                yield self._launcher_at(words, index, is_run=is_program)
                if depth < _MAX_DEPTH:
                    yield self._in_shell_code(words, index, depth)
            if name.endswith(".py") and " " not in word:
                return
            is_program = False

    def script_of(self, words: Sequence[str], index: int, depth: int = 0) -> str | None:
        """Return the text of the shell script that the word with this index names, if it does."""
        word, has_shell = words[index], _shell_before(words, index)
        if self._directory is None or word.startswith("-") or len(self._read) >= _MAX_SCRIPTS:
            return None
        if index == depth == 0 and "/" not in word:
            paths = [os.path.join(directory, word) for directory in os.get_exec_path()]
        else:
            paths = [os.path.join(self._directory, word)] if has_shell or "/" in word else []
        # Other words name data, which may lie on tape.
        runnable = (path for path in paths if has_shell or os.access(path, os.X_OK))
        path = next(filter(os.path.isfile, runnable), None)
        if path is None or path in self._read:
            return None
        self._read.add(path)
        text = read_start(path)
        interpreter = re.match(r"#!.*?\b(\w*sh)\b", text)
        return text if has_shell or (interpreter and interpreter[1] in _SHELLS) else None

    def _launcher_at(self, words: Sequence[str], index: int, *, is_run: bool) -> Call | None:
        """Return the call that starts at this index. If the word ``is_run``, it is a program."""
        rest = [*map(os.path.basename, words[index : index + 1]), *words[index + 1 :]]
        for launcher in self._launchers:
            length = len(launcher.split())
            arguments = rest[length:]
            if rest[:length] != launcher.split() or not (arguments or index == 0):
                continue
            is_sure = is_run or _is_run_by_wrapper(words, index, arguments)
            if is_sure is not None:
                return Call(launcher, arguments, is_sure, index + length - 1)
        return None

    def _in_shell_code(self, words: Sequence[str], index: int, depth: int) -> Call | None:
        """Look into the word with this index, if it is the code of `sh -c` or names a script."""
        is_code = _shell_before(words, index) and re.fullmatch(r"-\w*c\w*", words[index - 1])
        text = words[index] if is_code else self.script_of(words, index, depth)
        found = _best(self._in_text(text, depth + 1)) if text else None
        if found and is_code:
            return found.replace(index=None if found.offset is None else index)
        return found and found.replace(index=None, offset=None, script=found.script or words[index])

    def _in_text(self, text: str, depth: int) -> Iterator[Call]:
        conditions, knows_its_rank = 0, re.search(self._doubt, text)
        commands = list(_simple_commands(text))
        for (words, ends), (before, _) in zip(commands, [([""], []), *commands]):
            conditions += (words[0] in ("if", "case")) - (words[0] in ("fi", "esac"))
            if call := self.find(words, depth):
                is_plain = call.index is not None and call.offset is None
                # As in `[ -n "$X" ] || exec torchrun a.py; python a.py`.
                is_one_way = before[0] in _TEST and _is_also_run_by_python(call, text)
                yield call.replace(
                    is_sure=call.is_sure and conditions <= 0 and not (knows_its_rank or is_one_way),
                    offset=ends[call.index] if is_plain and call.index is not None else None,
                )
            # A variable may hold the line, as in LAUNCH="torchrun --nnodes 2".
            for value in (word.partition("=")[2] for word in words if re.match(r"\w+=.* ", word)):
                if call := self._launcher_at(value.split(), 0, is_run=True):
                    yield call.replace(is_sure=False, index=None)


def _is_also_run_by_python(call: Call, text: str) -> bool:
    scripts = (re.escape(word) for word in call.arguments if word.endswith(".py"))
    return any(re.search(rf"\b{_PYTHON}( +-\w+)* +{script}", text) for script in scripts)


def _best(calls: Iterable[Call | None]) -> Call | None:
    unsure = None
    for call in filter(None, calls):
        if call.is_sure:
            return call
        unsure = unsure or call
    return unsure


def _is_run_by_wrapper(words: Sequence[str], index: int, arguments: Sequence[str]) -> bool | None:
    """Say whether a launcher's name among a program's arguments is surely run. None means no."""
    word, before = words[index], words[index - 1]
    is_other_path = "/" in word and os.path.basename(os.path.dirname(word)) != "bin"
    if "=" in word or is_other_path or re.fullmatch(_PYTHON, os.path.basename(arguments[0])):
        return None
    if word != _ALSO_A_NAME:
        return True
    may_be_a_value = before.startswith("-") and not re.fullmatch(_OPTION_WITHOUT_VALUE, before)
    return not may_be_a_value and any(re.fullmatch(_TO_RUN, word) for word in arguments)


def runs_python(words: Sequence[str], directory: str) -> bool:
    """Say whether the command, or a script that it names, plainly starts a Python program."""
    return bool(re.search(rf"(^|[\s/]){_PYTHON}(\s|$)|\.py\b", code_of(words, directory)))


def code_of(words: Sequence[str], directory: str) -> str:
    """Return the command's words and the shell scripts that it names, without their comments."""
    search = CommandSearch((), directory)
    scripts = (search.script_of(words, index) or "" for index in range(len(words)))
    return re.sub(r"(?m)(^|\s)#.*", "", "\n".join([*words, *scripts]))


def interpreted_script(words: Sequence[str]) -> list[str]:
    """Return the file, if any, that the Python or the shell at the command's start is to run."""
    name = os.path.basename(words[0]) if words else ""
    if re.fullmatch(_PYTHON, name):
        index = _after_python_options(words, 0)
        has_code = any(re.fullmatch(r"-[A-Za-z]*[cm].*", word) for word in words[1 : index + 1])
        return [] if has_code else [word for word in words[index : index + 1] if word != "-"]
    # A shell also looks for a bare name on PATH.
    return [word for word in words[1:2] if name in _SHELLS and "/" in word and word[0] != "-"]


def read_start(path: str) -> str:
    """Return the beginning of a file, or nothing if it cannot be read."""
    return read_text(path, _MAX_SCRIPT_BYTES)


def _after_python_options(words: Sequence[str], index: int) -> int:
    """Return the index of ``-m``, or of the script, after the interpreter with this index."""
    index += 1
    while index < len(words) and words[index].startswith("-") and words[index] not in ("-m", "-c"):
        index += 2 if words[index] in _PYTHON_OPTIONS_WITH_VALUE else 1
    return index


def _shell_before(words: Sequence[str], index: int) -> bool:
    """Say whether only options stand between a shell and the word with this index."""
    for at in reversed(range(index)):
        is_value = at and re.fullmatch(r"[-+]\w*[oO]", words[at - 1])  # As in `-euo pipefail`.
        if not words[at].startswith("-") and not is_value:
            return os.path.basename(words[at]) in _SHELLS
    return False


def _simple_commands(text: str) -> Iterator[tuple[list[str], list[int]]]:
    """Yield each command's words without their quotes, and where in the text each word ends."""
    words: list[str] = []
    ends: list[int] = []
    code = re.sub(_HERE_DOCUMENT, lambda document: " " * len(document[0]), text)
    for token in re.finditer(_TOKEN, f"{code}\n"):
        if token["word"]:
            words.append(re.sub(r"""'([^']*)'|"((?:\\.|[^"\\])*)\"""", r"\1\2", token["word"]))
            ends.append(token.end())
        elif token["end"] and words:
            yield words, ends
            words, ends = [], []
