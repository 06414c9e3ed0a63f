"""`rowband decode`."""

import json
import re
import subprocess
import sys

import pytest
from miopen_logs import CONV, GRU, Net, logged, only

from rowband._cli import main

LOG = 3 * logged(f"conv {CONV}") + logged(f"rnn {GRU}", "LogCmdRNN")


@pytest.fixture
def run(tmp_path, capsys):
    def run(log, *options):
        (tmp_path / "log").write_text(log)
        return main(["decode", str(tmp_path / "log"), *options]), *capsys.readouterr()

    return run


def test_the_table_has_counts_and_commands(run):
    status, out, err = run(LOG + logged(f"conv {CONV}", "LogCmdFindConvolution"))
    rows = [line.split(None, 2) for line in out.splitlines() if "MIOpenDriver" in line]
    assert (status, err) == (0, "")
    assert [(count, line, only(command)) for count, line, command in rows] == [
        ("4", "1", only(f"MIOpenDriver conv {CONV}")),
        ("1", "4", only(f"MIOpenDriver rnn {GRU}")),
    ]
    assert "1 of the calls only query" in out and out.endswith("5 calls, 2 distinct problems\n")


def test_the_table_shows_doubts_and_exact_sizes(run):
    _, out, _ = run(Net().block("BackwardWeights", hxDesc=(1, 5, 12)))
    assert "contradiction: hxDesc" in out and "per-step batch sizes" in out
    assert out.count(f"({Net().workspace})") == 2


def test_json_lists_problems_and_errors(run):
    status, out, err = run(LOG + "MIOpenDriver conv -n x\n", "--json")
    report = json.loads(out)
    assert [(p["count"], p["kind"]) for p in report["problems"]] == [(3, "conv"), (1, "rnn")]
    assert (status, report["error_count"], report["errors"][0]["line"]) == (0, 1, 5)
    assert "warning: line 5" in err


def test_utf16_on_standard_input():
    command = [sys.executable, "-m", "rowband", "decode", "-"]
    result = subprocess.run(command, input=LOG.encode("utf-16"), capture_output=True, check=True)
    assert b"4 calls, 2 distinct problems" in result.stdout


@pytest.mark.parametrize("log", ["", "loss = 0.5\n", "MIOpenDriver conv -n x\n"])
def test_a_log_without_problems_says_so(run, log):
    status, out, err = run(log)
    assert (status, out) == (1, "") and "no MIOpen problem found" in err
    assert json.loads(run(log, "--json")[1])["problems"] == []


def test_wrong_usage(run, tmp_path, capsys):
    for option in ("--threads=0", "--memory-limit=lots", "--seed=-1"):
        assert run(LOG, option)[:2] == (2, "")
    assert main(["decode", str(tmp_path / "absent")]) == 1
    assert "No such file" in capsys.readouterr().err


def test_a_refusal_leaves_the_other_problems_running(run):
    log = "\n".join(
        f"MIOpenDriver conv {each}" for each in ("-m trans -Y 1", "-n 2000000000", CONV)
    )
    status, out, err = run(log, "--run", "--json")
    odd, huge, small = json.loads(out)["problems"]
    assert "output padding" in odd["refused"] and "is available" in huge["refused"]
    assert small["run"]["seconds"]["fwd"] > 0 and "run" not in huge
    assert status == 1 and "2 of 3 problems refused" in err


def test_a_plan_sets_our_sizes_beside_miopens_and_runs_nothing(run):
    net = Net()
    _, out, _ = run(f"MIOpenDriver {net.command()}", "--plan", "--json")
    (entry,) = json.loads(out)["problems"]
    assert entry["miopen_bytes"]["reserve"] == net.reserve and "run" not in entry
    assert entry["rowband_bytes"]["reserve"] == entry["plan"]["reserve_bytes"] > 0
    _, out, _ = run(f"MIOpenDriver {net.command()}", "--plan")
    assert re.search(r"MIOpen: +weights.*\n +rowband: weights.*reserve", out) and "run:" not in out


def test_a_run_prints_each_passes_time(run):
    status, out, _ = run(f"MIOpenDriver {Net().command()}", "--run", "--threads=1")
    assert status == 0 and re.search(r"run: +fwd \d.*, bwd_data \d.*, bwd_weights \d", out)
