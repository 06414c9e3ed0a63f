"""From lines to the two things that a log holds: API blocks and driver commands."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from rowband.miopen._lines import MAX_LINE_LENGTH, LogError

# These bound the memory that a log of any size can make us hold.
_MOST_OPEN_BLOCKS = 64
_MOST_ARGUMENTS = 64

# No pattern here may backtrack over more than a bounded stretch: lines can be very long.
# The prefix has the backend, the elapsed time and the date, each if MIOpen was asked for it.
_PREFIX = re.compile(
    r"MIOpen(?:\(\w{1,12}\))?(?: {0,12}\d{1,12}\.\d{3})?(?: {1,12}\([\dT:.Z-]{0,32}\))?:"
)
_CLOCK = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d|\d\d?:\d\d:\d\d(?:[.,]\d+)?|(?<![\w.])\d{1,12}\.\d+(?![\d.])"
)
_MESSAGE = re.compile(r"\s*+(?:Info2?|Warning|Error|Fatal|Trace|Command)\b")
_OPENING = re.compile(r"(miopenStatus_t\s{1,8})?\b(miopen[A-Z]\w{1,80}) ?\(")
_NAME = re.compile(r"[A-Za-z_][\w.]*$")
_OPERATION = r"(?:conv|rnn_seq|rnn)(?:(?:b?fp|int|tf)\d\w{0,8})?"
_DRIVER = re.compile(
    rf"""MIOpenDriver(?:\.exe)?[}}"'`:,]{{0,3}}\s++["']?({_OPERATION})(?![\w-])["']?""", re.I
)
_BARE = re.compile(rf"(?<![\w/.-])({_OPERATION})(?=\s++--?[A-Za-z]\w*+\s++\w)")
_LOGGED = re.compile(r"\[(LogCmd\w{1,40})\]|\bCommand \[(?!LogCmd\w)")
_FLAG = re.compile(r"""(?<!\S)["']?--?\\?[A-Za-z_!@#$^%]""")
_LAST_FLAG = re.compile(r"--?[A-Za-z_!@#$^%]\w*|.*MIOpenDriver(?:\.exe)?|.*,")
_WRAPPED = re.compile(
    r"[>\s]*+(?:\w[\w,.]*+\s*+)?(?:--?[A-Za-z_!@#$^%]\w*+\s*+(?:-?\d[\d,.]*+|\w++)?\s*+)*+[\\`\"']*+"
)
_SHELL = re.compile(r"(?:[/\\]|[$#%+]\s*|[A-Z_]{4}=\S*\s+)$")
_PROSE = re.compile(r"""\b[A-Za-z]+ [a-z]+ [`"']?[./\w]*$""")
_PROSE_AFTER = re.compile(r"""[`"']*+\s++[A-Za-z]""")
_DIGITS = re.compile(r"[0-9,]+")
_QUOTES = "`\"' \t"


class Form(Enum):
    """How a call came to be in the log. One call may be there in several forms."""

    BLOCK = auto()  # by MIOPEN_ENABLE_LOGGING
    LOGGED = auto()  # by MIOPEN_ENABLE_LOGGING_CMD, on stderr
    BARE = auto()  # its copy on stdout, which has no program name
    TYPED = auto()  # with a path or a prompt
    PLAIN = auto()  # "MIOpenDriver ..." alone, which is how the driver echoes its command


@dataclass
class Block:
    line: int
    function: str
    prefixed: bool
    braced: bool
    arguments: dict[str, str] = field(default_factory=dict)
    closed: bool = False
    # Whether a later line repeated the first one's prefix, which therefore names a process.
    owned: bool = False


class Command(NamedTuple):
    line: int
    form: Form
    call: str
    operation: str
    flags: str
    # How many lines of other text lie between the previous command and this one.
    gap: int


Record: TypeAlias = Block | Command | LogError


class _Blocks:
    """The open blocks. Processes that share a log are told apart by what precedes their lines."""

    def __init__(self) -> None:
        self._open: dict[str, Block] = {}

    def read(self, number: int, line: str) -> Iterator[Record]:
        prefix = _PREFIX.search(line)
        body = line[prefix.end() :] if prefix else line
        if prefix and _MESSAGE.match(body):
            return
        process = " ".join(_CLOCK.sub("", line[: prefix.start()][-200:]).split()) if prefix else ""
        body = body.strip(_QUOTES)
        opening = _OPENING.search(body) if "(" in body else None
        if opening and (opening[1] or body.endswith("{")):
            if process in self._open:
                yield self._open.pop(process)
            elif len(self._open) == _MOST_OPEN_BLOCKS:
                yield self._open.pop(next(iter(self._open)))
            function = opening[2].removesuffix("_impl")
            self._open[process] = Block(number, function, bool(prefix), body.endswith("{"))
        elif body.endswith("}") and "{" not in body:
            if (owner := self._owner(process)) is not None:
                self._open[owner].closed = True
                yield self._open.pop(owner)
        elif "=" in body:
            left, _, value = body.rpartition("=")
            if name := _NAME.search(left.rstrip()[-40:]):
                yield from self._argument(number, process, name[0], value.strip())

    def _owner(self, process: str) -> str | None:
        if process in self._open:
            self._open[process].owned = bool(process)
            return process
        latest = next(reversed(self._open), None)
        return None if latest is None or self._open[latest].owned else latest

    def _argument(self, number: int, process: str, name: str, value: str) -> Iterator[Record]:
        owner = self._owner(process)
        if owner is not None and name.endswith("Desc") and name in self._open[owner].arguments:
            yield self._open.pop(owner)  # its end and the next block's opening are both lost
            owner = None
        if owner is None:
            if name in ("rnnDesc", "convDesc") and "," in value:
                yield LogError(
                    number, f"{name} is in no block: the line naming the call is missing"
                )
        elif len(self._open[owner].arguments) < _MOST_ARGUMENTS:
            self._open[owner].arguments.setdefault(name, value)

    def remaining(self) -> Iterable[Block]:
        return self._open.values()


def _may_be_command(line: str) -> bool:
    return "miopendriver" in line.lower() or (" -" in line and bool(_BARE.search(line)))


def _form(before: str, driver: str) -> tuple[Form, str]:
    if logged := _LOGGED.search(before):
        return Form.LOGGED, logged[1] or "LogCmd"
    typed = _SHELL.search(before[-200:]) or ".exe" in driver
    return Form.TYPED if typed else Form.PLAIN, "MIOpenDriver"


def _commands(number: int, text: str, gap: int) -> Iterator[Command]:
    found = list(_DRIVER.finditer(text))
    if not found and (bare := _BARE.search(text)) and "miopendriver" not in text.lower():
        # Other programs have a `conv` argument too; before ours there is at most a log's prefix.
        before = text[: bare.start()].rstrip(_QUOTES)
        if not before[-1:].isalpha() or before[-2:-1].isdigit() or before[-2:].isupper():
            yield Command(number, Form.BARE, "LogCmd", bare[1], text[bare.end() :], gap)
    for index, match in enumerate(found):
        start = found[index - 1].end() if index else 0
        end = found[index + 1].start() if index + 1 < len(found) else len(text)
        before, after = text[start : match.start()], text[match.end() : end]
        # A sentence that names the driver, and gives no flags, does not run it.
        if _FLAG.search(after) or not (_PROSE.search(before[-200:]) or _PROSE_AFTER.match(after)):
            yield Command(number, *_form(before, match[0]), match[1].lower(), after, gap)


class _Joined:
    """A command that may go on: after sh's, cmd's or PowerShell's mark, or wrapped without one."""

    def __init__(self, number: int, line: str, gap: int) -> None:
        self._number, self._gap = number, gap
        self._pieces: list[str] = []
        self._length, self._last_word = 0, ""
        self._add(line, "")

    def _add(self, piece: str, separator: str = " ") -> None:
        self._marked = piece.endswith(("\\", " ^", " `"))
        self._inside_number = piece.endswith("\\") and piece[-2:-1].isdigit()
        piece = piece[: len(piece) - self._marked].rstrip("\\ \t")
        self._last_word = (piece[-200:].split() or [self._last_word])[-1]
        self._length += len(separator + piece)
        if self._length <= MAX_LINE_LENGTH:
            self._pieces.append(separator + piece)

    def take(self, line: str) -> bool:
        """Whether the line continues the command."""
        if not (self._marked or _WRAPPED.fullmatch(line)):
            return False
        if "MIOpenDriver" in line or "miopenStatus_t" in line or _PREFIX.search(line):
            return False
        flag = _FLAG.search(line)
        start = flag.start() if flag else len(line.rstrip("\\^` "))
        # Of the words before the first flag, all but an awaited value are the line's prefix.
        words = line[:start].replace(">", " ").split()
        awaited = words[-1:] if _LAST_FLAG.fullmatch(self._last_word) else []
        if not (self._marked or awaited or (flag and not words)):
            return False
        if self._inside_number and _DIGITS.fullmatch(line[:start].rstrip()):
            self._add(line, "")
        else:
            self._add(
                " ".join([*awaited, line[start:].strip()]).rstrip() if words else line[start:]
            )
        return True

    def records(self) -> Iterable[Record]:
        if self._length > MAX_LINE_LENGTH:
            reason = f"skipped: the continued command has over {MAX_LINE_LENGTH:,} characters"
            return [LogError(self._number, reason)]
        return _commands(self._number, "".join(self._pieces), self._gap)


def read_records(lines: Iterable[tuple[int, str] | LogError]) -> Iterator[Record]:
    """Each record, as soon as it has ended."""
    blocks, command, gap = _Blocks(), None, 0
    for item in lines:
        if command is not None:
            if not isinstance(item, LogError) and command.take(item[1]):
                continue
            yield from command.records()
            command = None
        if isinstance(item, LogError):
            yield item
        elif _may_be_command(item[1]):
            command, gap = _Joined(*item, gap), 0
        else:
            gap += 1
            yield from blocks.read(*item)
    yield from blocks.remaining()
    if command is not None:
        yield from command.records()
