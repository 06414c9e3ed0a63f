"""The values of options, as people type them, and the options that `run` and `plan` share."""

import argparse
import math
import re
from collections.abc import Collection

from rowband._layers.fitting import PAD_MODES
from rowband.machine.errors import GeometryError
from rowband.machine.sizes import parse_bytes
from rowband.planner.requests import PRECISIONS


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number of at least 1")
    return int(text)


def counts(text: str) -> tuple[int, ...]:
    return tuple(count(part) for part in text.strip("()[] ").split(","))


def index(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, from 0")
    return int(text)


def size(text: str) -> int:
    try:
        return parse_bytes(text, "SIZE")
    except GeometryError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 256MiB or 2GB") from None


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} must be a number, such as 0.5")
    return value


def positive(text: str) -> float:
    if (value := number(text)) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be above 0")
    return value


def numbers(text: str) -> tuple[float, ...]:
    return tuple(number(part) for part in text.strip("()[] ").split(","))


def positives(text: str) -> tuple[float, ...]:
    return tuple(positive(str(value)) for value in numbers(text))


def percentiles(text: str) -> tuple[float, ...]:
    if len(pair := numbers(text)) != 2 or not 0 <= pair[0] < pair[1] <= 100:
        raise argparse.ArgumentTypeError(f"{text!r} must be LOW,HIGH from 0 to 100, such as 1,99.8")
    return pair


def region(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.strip("()[] ").split(",")]
    are_numbers = len(parts) in (4, 6) and all(map(str.isdecimal, parts))
    if not are_numbers or not all(map(int, parts[len(parts) // 2 :])):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be TOP,LEFT,HEIGHT,WIDTH in pixels, such as 0,1024,512,512, or for a "
            "3-D model FRONT,TOP,LEFT,DEPTH,HEIGHT,WIDTH"
        )
    return tuple(map(int, parts))


def voxel_order(text: str) -> str:
    if sorted(text.lower()) != list("xyz"):
        raise argparse.ArgumentTypeError(f"{text!r} must name x, y and z once each, such as xyz")
    return text.lower()


def page(text: str) -> int | str:
    if text not in ("all", "channels") and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} must be a number from 1, 'all' or 'channels'")
    return int(text) if text.isdecimal() else text


def shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    """[NAME=]1x3x480x640, or the same with commas. NAME= alone is a scalar."""
    name, named, sizes = text.rpartition("=")
    if named and not sizes.strip("()[] "):
        return name, ()
    parts = re.split(r"\s*[xX×*,]\s*|\s+", sizes.strip("()[], "))
    # A leading zero betrays a thousands separator, as in 1x3x8,000x8,000; so do mixed separators.
    mixed = "," in sizes and re.search("[xX×*]", sizes)
    if mixed or not all(re.fullmatch("0|[1-9][0-9]*", part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x3x480x640")
    return name if named else None, tuple(map(int, parts))


def split_name(text: str, names: Collection[str]) -> tuple[str | None, str]:
    """NAME=FILE, if it starts with one of the names; either part may hold = too."""
    name = max((name for name in names if text.startswith(f"{name}=")), key=len, default=None)
    return name, text if name is None else text[len(name) + 1 :]


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory-limit",
        type=size,
        metavar="SIZE",
        help="the most workspace to use, such as 256MiB (default: half of what is free)",
    )
    parser.add_argument(
        "--threads", type=count, metavar="N", help="the most threads to use (default: every core)"
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="fast lets products use 16-bit integers (default: float32)",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--scratch",
        metavar="DIR",
        help="the folder for what does not fit the memory limit (default: the output's)",
    )
    add("--no-scratch", action="store_true", help="compute that again instead, if it can be")


def add_padding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pad-to-fit",
        choices=tuple(PAD_MODES),
        help="pad to a size that the model takes, and crop the result (default for a picture: "
        "reflect)",
    )
    parser.add_argument(
        "--full-size",
        action="store_true",
        help="repeat the edges for a model that would lose a border",
    )
