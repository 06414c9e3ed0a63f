"""From the text after a driver's operation to the values of its flags."""

import re
from collections.abc import Iterator, Mapping

from rowband.machine.errors import FormatError
from rowband.miopen._values import LARGEST_INT, number, shown

_MOST_IGNORED = 8
_MOST_VALUES = 8

_LIST_SEPARATOR = re.compile(r"""["'], ?["']""")  # as Python prints a subprocess's arguments
_LOST_LINE_BREAK = re.compile(r"[\\^](?<!-\^)(?=\s)")  # a continued command, pasted as one line
_SPACED_COMMA = re.compile(r"(?<=\d),\s++(?=\d)")
_WORD = re.compile(
    r"""\s*+(?:"(?P<double>[^"]*+)"|'(?P<single>[^']*+)'"""
    r"""|(?P<bare>(?!#|\d?>)(?:\$\([^()]{0,200}\)|\[[\w, ]{0,200}\]|[^\s"'`|;&<>()\]])++))"""
)
_FLAG = re.compile(r"--?\\?([A-Za-z_][\w-]*+|[!@#$^%?])(?:=(.*))?")
_NAME = re.compile(r"\w{1,20}", re.ASCII)


class FlagTable:
    """An operation's flags. Each row is "letter long_name default"; "?" marks one we don't need."""

    def __init__(self, rows: str) -> None:
        table = [row.split() for row in rows.split(",")]
        self.long_names = {name: row[1] for row in table for name in row[:2]}
        self.defaults: Mapping[str, str] = {row[1]: "".join(row[2:]) for row in table}


def _words(text: str) -> Iterator[str]:
    """A shell's words, up to a pipe, a redirection, a comment or the end of a quotation."""
    text = _SPACED_COMMA.sub(",", _LOST_LINE_BREAK.sub("", _LIST_SEPARATOR.sub(" ", text)))
    position = 0
    while match := _WORD.match(text, position):
        if match.lastgroup != "bare" and text[position] in "\"'" and text[position - 1] != "=":
            return  # a quote that touches the previous word closes one around the whole command
        position = match.end()
        yield match[match.lastgroup or 0]


def _after_operation(text: str) -> str:
    return re.sub(r"""^,\s*["']""", " ", text) if text.startswith(",") else f" {text}"


class Flags:
    """The flags of one command. The last repeat wins, and the command ends where prose begins."""

    def __init__(self, text: str, table: FlagTable) -> None:
        self._table = table
        self._given: dict[str, str] = {}
        self._ignored: dict[str, None] = {}
        self.is_call = True
        self.remarks: tuple[str, ...] = ()
        words = list(_words(_after_operation(text)))
        index, after_unknown = 0, False
        while index < len(words):
            word, index = words[index], index + 1
            flag = _FLAG.fullmatch(word)
            if flag is None:
                if word.startswith(("$", "%", "-")):
                    self._ignore(word)
                    continue
                # A flag that we don't know may take several values.
                if after_unknown and any(map(_FLAG.fullmatch, words[index : index + _MOST_VALUES])):
                    continue
                self._check_end(word, words[index:], index == 1)
                break
            value = flag[2]
            if not value and index < len(words) and not _FLAG.fullmatch(words[index]):
                value, index = words[index], index + 1
            self._set(word, flag[1], value)
            after_unknown = flag[1] not in table.long_names

    def _check_end(self, word: str, rest: list[str], first: bool) -> None:
        has_flags = any(map(_FLAG.fullmatch, rest))
        if first and word != "." and not has_flags:
            self.is_call = False
        elif word[:1].isdigit() and rest and _FLAG.fullmatch(rest[0]):
            raise FormatError(f"{shown(word)} follows no flag; each flag takes one value")
        elif has_flags and first:
            raise FormatError(f"{shown(word)} comes before the first flag")
        elif has_flags:
            self.remarks = (f"the command is read up to {shown(word)}; later flags are left out",)

    def _ignore(self, word: str) -> None:
        if len(self._ignored) < _MOST_IGNORED:
            self._ignored[shown(word)[1:-1]] = None

    def _set(self, word: str, name: str, value: str | None) -> None:
        long_name = self._table.long_names.get(name)
        if name in ("h", "help", "?"):
            self.is_call = False
        elif long_name is None:
            if name[0] in self._table.long_names and name[1:].isdigit():
                raise FormatError(f"{shown(word)} needs a space between the flag and its value")
            self._ignore(word)
        elif self._table.defaults[long_name] != "?":
            if not value:
                raise FormatError(f"{word} has no value; is the command cut off?")
            self._given[long_name] = value.rstrip(".,:*") or value

    @property
    def ignored(self) -> tuple[str, ...]:
        return tuple(self._ignored)

    def has(self, flag: str) -> bool:
        return self._table.long_names[flag.lstrip("-")] in self._given

    def text(self, flag: str) -> str:
        name = self._table.long_names[flag.lstrip("-")]
        return self._given.get(name, self._table.defaults[name])

    def label(self, flag: str) -> str:
        long_form = f"--{self._table.long_names[flag.lstrip('-')]}"
        return flag if flag == long_form else f"{flag} ({long_form})"

    def number(self, flag: str, least: int = 1, most: int = LARGEST_INT) -> int:
        return number(self.text(flag), self.label(flag), least, most)

    def switch(self, flag: str) -> bool:
        return bool(self.number(flag, 0, 1))

    def one_of(self, flag: str, *options: str) -> str:
        for option in options:
            if option.lower() == self.text(flag).lower():
                return option
        raise FormatError(
            f"{self.label(flag)} is {shown(self.text(flag))}, not one of {', '.join(options)}"
        )

    def name(self, flag: str) -> str:
        if not _NAME.fullmatch(self.text(flag)):
            raise FormatError(f"{self.label(flag)} is {shown(self.text(flag))}, not a plain name")
        return self.text(flag)
