"""Transfers at given offsets, which leave a file's own position alone."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rowband.engine._files import read_at, read_runs, write_runs

DATA = np.random.default_rng(0).bytes(100_000)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    with open(tmp_path / "data", "r+b") as opened:
        yield opened


def test_a_buffered_reader_goes_on_from_its_own_place(file):
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda place: read_at(file, 9, place), range(0, 90_000, 50))
        assert b"".join(iter(lambda: file.read(77), b"")) == DATA
        assert list(found) == [DATA[place : place + 9] for place in range(0, 90_000, 50)]


def test_a_read_falls_short_at_the_end(file):
    assert read_at(file, 10, len(DATA) - 4) == DATA[-4:]
    assert read_at(file, 10, len(DATA) + 4) == read_at(file, 0, 3) == b""
    assert read_runs(file.fileno(), np.empty((3, 10), np.uint8), [0, len(DATA) - 4, 20]) == 14


def test_runs_go_to_their_offsets(file):
    write_runs(file.fileno(), np.frombuffer(b"ab\r\n\x1a\n", np.uint8), [7, 0, len(DATA)])
    assert file.read() == b"\r\n" + DATA[2:7] + b"ab" + DATA[9:] + b"\x1a\n"


def test_an_offset_has_64_bits(file):
    assert read_at(file, 4, (1 << 32) + 8) == b""


@pytest.mark.posix
def test_a_failure_has_its_errno(file):
    with open(file.name, "rb") as reader, pytest.raises(OSError, match=os.strerror(9)):
        write_runs(reader.fileno(), b"abc", [0])
