"""From text, bytes or an open file to numbered lines, a chunk at a time."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

from rowband.machine.errors import FormatError

Source: TypeAlias = str | bytes | bytearray | IO[Any]

# Room for a batch list of the longest sequence, so that every command we write can be read back.
MAX_LINE_LENGTH = 2_000_000

_CHUNK = 1 << 16

_ARCHIVES = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip",
    b"\xfd7zX": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}

# What editors, chat programs and web pages make of ASCII.
_TYPOGRAPHY = {
    **dict.fromkeys("\ufeff\u200b\u200c\u200d\u200e\u200f\u2060", ""),
    **dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " "),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
}
# Windows-1252 has a byte for some of them, which UTF-8's decoder leaves as a lone surrogate.
_TO_PLAIN = str.maketrans(
    _TYPOGRAPHY
    | {
        chr(0xDC00 + byte): plain
        for character, plain in _TYPOGRAPHY.items()
        for byte in character.encode("cp1252", "ignore")
    }
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")


class LogError(FormatError):
    """A part of a log that could not be decoded. `line` counts from 1."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line, self.reason = line, reason

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}"


def _chunks(source: Source) -> Iterator[Any]:
    if isinstance(source, str | bytes | bytearray):
        for start in range(0, len(source), _CHUNK):
            yield source[start : start + _CHUNK]
    elif hasattr(source, "read"):
        while chunk := source.read(_CHUNK):
            yield chunk
    else:
        raise TypeError(f"a log must be text, bytes or an open file, not {type(source).__name__}")


def _decoder(head: bytes) -> codecs.IncrementalDecoder:
    for magic, name in _ARCHIVES.items():
        if head.startswith(magic):
            raise FormatError(f"the log is compressed with {name}; unpack it first")
    # This tells UTF-8, -16 and -32 apart in any text that begins with a mark or with ASCII. A log
    # that was truncated while open begins with zeros instead.
    encoding = json.detect_encoding(head if any(head[:4]) else b"")
    errors = "surrogateescape" if "8" in encoding else "replace"
    return codecs.getincrementaldecoder(encoding)(errors)


def _texts(source: Source) -> Iterator[str]:
    """Pieces of text in which every line, the last one too, ends with a line feed."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder = None
    for chunk in _chunks(source):
        if not isinstance(chunk, str):
            decoder = decoder or _decoder(chunk)
            chunk = decoder.decode(chunk)
        # Without its zeros, UTF-16 that was appended to UTF-8 is plain ASCII.
        yield newlines.decode(chunk.replace("\0", ""))
    yield "\n"


def _plain(line: str) -> str:
    if not line.isascii():
        line = line.translate(_TO_PLAIN)
    if "\x1b" in line:
        line = _COLOUR.sub("", line)
    if '\\n"' in line:  # a JSON string, as in a notebook or a container's log
        line = line.partition('\\n"')[0].rpartition('"')[2].replace("\\t", " ").removesuffix("\\r")
    return line.strip()


def read_lines(source: Source) -> Iterator[tuple[int, str] | LogError]:
    """Each line that is not blank, stripped, with its number."""
    number, unfinished = 0, ""
    for text in _texts(source):
        *lines, rest = text.split("\n")
        for line in lines:
            number, line, unfinished = number + 1, unfinished + line, ""
            if len(line) > MAX_LINE_LENGTH:
                yield LogError(number, f"skipped: it has over {MAX_LINE_LENGTH:,} characters")
            elif line := _plain(line):
                yield number, line
        if len(unfinished) <= MAX_LINE_LENGTH:
            unfinished += rest
