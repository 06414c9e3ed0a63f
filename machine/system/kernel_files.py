"""The small text files under /proc and /sys. One that cannot be read counts as empty."""

import os


def read(*parts: str) -> str:
    try:
        with open(os.path.join(*parts), "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""


def count(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def entry(text: str, key: str) -> int | None:
    """The number after `key` in a file of "key value" lines."""
    for line in text.splitlines():
        words = line.split()
        if len(words) > 1 and words[0] == key:
            return count(words[1])
    return None
