import dataclasses
import json

import numpy as np
import pytest
from scaffold import run_python

import rowband as rb
from rowband.machine.sizes import parse_bytes

VERSION_1 = """{"format": "rowband-machine", "version": 1, "isa": "baseline", "cores": 64,
"l1_bytes": 65536, "l2_bytes": 1048576, "l3_bytes": 33554432, "memory_bytes": 1000000000,
"architecture": "aarch64", "max_index": 9223372036854775807}"""


def test_a_profile_is_frozen_and_survives_saving(tmp_path):
    machine = rb.Machine.detect()
    machine.save(tmp_path / "machine.json")
    assert rb.Machine.load(tmp_path / "machine.json") == machine
    assert [path.name for path in tmp_path.iterdir()] == ["machine.json"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        machine.cores = 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "m.json").write_text(VERSION_1, encoding, newline="\r\n")
    assert rb.Machine.load(tmp_path / "m.json").to_dict() == json.loads(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2 is unknown"),
        ("rowband-machine", "rowband-costs", "not a rowband-machine file"),
        ('"cores": 64', '"cores": 0', "cores=0"),
        ('"cores": 64', '"cores": "64"', "cores='64'"),
        ('"cores": 64', '"cores": 64, "cores": 2', "given twice"),
        ('"cores": 64,', "", r"missing .*cores"),
        ("cores", "coers", r"unknown .*coers"),
        ("baseline", "avx2", "isa='avx2'"),
        ("}", "", "cannot be read as JSON"),
    ],
)
def test_a_bad_profile_is_explained(tmp_path, old, new, message):
    (tmp_path / "m.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(rb.FormatError, match=message):
        rb.Machine.load(tmp_path / "m.json")


def test_an_isa_that_cannot_run_is_refused_at_first_use():
    assert "ROWBAND_ISA='sve'" in run_python("rb.conv2d", succeed=False, ROWBAND_ISA="sve")


@pytest.mark.parametrize(
    ("value", "size"),
    [("256MiB", 256 << 20), (" 1.5 gib ", 3 << 29), ("64M", 64 << 20), ("2MB", 2_000_000),
     ("4096", 4096), (1e6, 1_000_000), (np.int64(7), 7)],
)  # fmt: skip
def test_sizes(value, size):
    assert parse_bytes(value, "limit") == size


@pytest.mark.parametrize("value", ["", "lots", "1,5GiB", "-1MiB", "12 parsecs", 0, -5, np.nan])
def test_bad_sizes(value):
    with pytest.raises(rb.GeometryError, match="limit="):
        parse_bytes(value, "limit")
