"""The values in a log: numbers, lists and descriptors. A bad one raises a FormatError."""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from rowband.machine.errors import FormatError
from rowband.miopen._records import Block

_T = TypeVar("_T")

LARGEST_INT = 2**31 - 1
LARGEST_SIZE = 2**64 - 1

_NUMBER = re.compile(r"[+-]?[0-9]{1,20}")
_BRACED = re.compile(r"\{([^{}]*+)\}")
_ABSENT = re.compile(r"nullptr|\(nil\)|0|0x[0-9a-fA-F]+|[0-9A-F]{16}|")


def shown(text: str) -> str:
    """A log's text, safe and short enough for a message."""
    return ascii(text if len(text) <= 60 else text[:57] + "...")


def number(text: str, name: str, least: int = 1, most: int = LARGEST_INT) -> int:
    if not _NUMBER.fullmatch(text) or not least <= int(text) <= most:
        raise FormatError(f"{name} is {shown(text)}, not a whole number from {least} to {most}")
    return int(text)


def numbers(text: str, name: str, least: int = 1, most: int = LARGEST_INT) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    return tuple(number(word, f"an entry of {name}", least, most) for word in words)


def choice(text: str, name: str, options: Sequence[_T]) -> _T:
    return options[number(text, name, 0, len(options) - 1)]


def braced(text: str) -> list[str]:
    return _BRACED.findall(text)


def required(block: Block, *names: str) -> tuple[str, str]:
    """The name and the text of the first of these arguments that the block has."""
    for name in names:
        if name in block.arguments:
            return name, block.arguments[name]
    raise FormatError(f"{' or '.join(names)} is missing")


def byte_count(block: Block, name: str) -> int | None:
    text = block.arguments.get(name)
    return None if text is None else number(text, name, 0, LARGEST_SIZE)


class Tensor(NamedTuple):
    name: str
    lengths: tuple[int, ...]
    strides: tuple[int, ...] = ()


def tensor(name: str, text: str) -> Tensor:
    """From `3, 4, 5` or `{3, 4, 5}, {20, 5, 1}, packed,`. A null or unset one has no lengths."""
    if _ABSENT.fullmatch(text):
        return Tensor(name, ())
    lengths, strides, *_ = *(braced(text) or [text]), "", ""
    return Tensor(
        name, numbers(lengths, name, 1, LARGEST_SIZE), numbers(strides, name, 0, LARGEST_SIZE)
    )
