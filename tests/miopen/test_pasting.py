"""Logs as people paste and save them, and logs that are very large."""

import gc
import gzip
import io
import json
import tracemalloc

import pytest
from miopen_logs import CONV, GRU, PREFIX, Net, conv_block, logged, only, split

import rowband as rb
from rowband.miopen import MAX_LINE_LENGTH, decode, scan

LOG = (
    Net().block(old=True)
    + f"{PREFIX}Info2 [Find] wDesc = 1, 2 }}\n"
    + Net("gru").block("BackwardWeights")
    + conv_block()
    + f"rnn {GRU}\n"
    + logged(f"rnn {GRU}", "LogCmdRNN")
    + "$ ./bin/MIOpenDriver convfp16 -n 2 \\\n  -c 5 -k \\\n  7\n"
)


def each_line(pattern):
    return "".join(pattern.format(line, n=n) + "\n" for n, line in enumerate(LOG.splitlines()))


PASTED = {
    "crlf": LOG.replace("\n", "\r\n"),
    "cr": LOG.replace("\n", "\r"),
    "bom": "\ufeff" + LOG,
    "utf-8-sig": LOG.encode("utf-8-sig"),
    "powershell": LOG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + LOG).encode("utf-16-be"),
    "utf-16 without a mark": LOG.encode("utf-16-le"),
    "utf-32": LOG.encode("utf-32"),
    "windows-1252": ("café\n" + LOG.replace(" ", "\xa0")).encode("cp1252"),
    "windows-1252 dashes": LOG.replace(" -", " \u2013").encode("cp1252"),
    "utf-16 dashes without a mark": LOG.replace(" -", " \u2013").encode("utf-16-be"),
    "truncated while open": bytes(100) + LOG.encode(),
    "date": LOG.replace(PREFIX, "host 11 MIOpen(HIP) (2026-01-02T03:04:05.678Z): "),
    "elapsed and date": LOG.replace(PREFIX, "MIOpen(HIP)12345.678 (2026-01-02T03:04:05.678Z): "),
    "no date to be had": LOG.replace(PREFIX, "MIOpen (): "),
    "indented": each_line("    {}  "),
    "blank lines": each_line("{}\n"),
    "quoted": each_line("> {}"),
    "fenced": f"```\n{LOG}```",
    "timestamps": each_line("2031-05-06T07:08:{n:02}.123Z {}"),
    "rank": each_line("[rank3]: {}"),
    "container": each_line("train_1  | {}"),
    "colours": each_line("\x1b[31m{}\x1b[0m"),
    "elapsed": LOG.replace(PREFIX, "4711 MIOpen(OpenCL)   0.025: "),
    "tabs as spaces": LOG.expandtabs(),
    "dashes": LOG.replace(" -", " \u2013"),
}


@pytest.mark.parametrize("name", PASTED)
def test_a_pasted_log_decodes_alike(name):
    expected = [problem.to_dict() for problem in decode(LOG)]
    problems, errors = split(PASTED[name])
    assert len(expected) == 5 and not errors
    assert [problem.to_dict() for problem in problems] == expected


@pytest.mark.parametrize(
    "text",
    [
        f"It fails with `MIOpenDriver.exe conv {CONV}` on my card.",
        f'"./bin/MIOpenDriver conv {CONV}",',
        f"| 3 | **MIOpenDriver conv {CONV}** | 3.2 ms |",
        f"user@host:~$ A=1 /opt/rocm/bin/MIOpenDriver conv {CONV} 2>&1 | grep -c 5",
        f"MIOpenDriver conv {CONV} # -n 5",
        f"& 'C:\\Program Files\\MIOpenDriver.exe' conv {CONV.replace(' -H', ' `NL -H')}",
        f"MIOpenDriver.exe conv {CONV.replace(' -H', ' ^NL -H')}",
        f"MIOpenDriver conv {CONV.replace('-H ', '-H NL')}",
        "MIOpenDriver \\\n conv " + CONV.replace(" -H", " \\ -H"),
        f"MIOpenDriver conv {CONV} -H 0\\\n9",
        f"MIOpenDriver conv -C 'my cache' {CONV} -n \"2\"",
        f"MIOpenDriver conv \\\n -C ~/MIOpen/cache {CONV}",
        str(["./MIOpenDriver", "conv", *CONV.split()]),
        json.dumps({"log": logged(f"conv {CONV}"), "stream": "stderr"}),
    ],
)
def test_a_pasted_command(text):
    assert only(text.replace("NL", "\n")) == only(f"MIOpenDriver conv {CONV}")


@pytest.mark.parametrize(
    "processes", [("host 11", "host 12"), ("node1 11", "node11 1"), ("10.0.0.1 7", "10.0.0.2 7")]
)
def test_dated_blocks_of_two_processes_may_interleave(processes):
    blocks = conv_block(), Net().block()
    lines = [
        (n, line.replace(PREFIX, f"{process} MIOpen(HIP) (2026-01-02T03:04:{n:02}.678Z): "))
        for process, text in zip(processes, blocks, strict=True)
        for n, line in enumerate(text.splitlines())
    ]
    assert decode("\n".join(line for _, line in sorted(lines))) == list(map(only, blocks))


class Trickle(io.BytesIO):
    def read(self, size):
        return super().read(5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_chunks_may_end_anywhere(encoding):
    problems = decode(Trickle(LOG.replace(" ", "\xa0").replace("\n", "\r\n").encode(encoding)))
    assert [(p, p.line) for p in problems] == [(p, p.line) for p in decode(LOG)]


def test_what_is_not_a_log():
    assert decode("") == decode(b"\x89PNG\xff\x00") == []
    with pytest.raises(rb.FormatError, match="gzip"):
        decode(gzip.compress(LOG.encode()))
    with pytest.raises(TypeError, match="text, bytes or an open file"):
        decode(None)


def test_a_line_over_the_limit_is_skipped():
    command = f"MIOpenDriver conv {CONV}"
    log = f"{command:>{MAX_LINE_LENGTH}}\n{command:>{MAX_LINE_LENGTH + 1}}\n./{command}"
    problems, (error,) = split(log)
    assert [problem.line for problem in problems] == [1, 3] and error.line == 2


class Repeated:
    """A file that is never held whole."""

    def __init__(self, pieces):
        self.pieces = iter(pieces)

    def read(self, size):
        gc.collect()  # which empties the interpreter's free lists: they would look like growth
        return next(self.pieces, "")


STREAMS = {
    "calls": (lambda i: LOG, 30),
    "one line": (lambda i: "x" * 60_000, 50),
    "one command": (lambda i: "MIOpenDriver conv \\\n" * (not i) + "-n 1 " * 12_000 + "\\\n", 50),
    "open blocks": (lambda i: f"p{i} {PREFIX}miopenStatus_t miopenCreate(int){{\n", 300),
    "one block": (lambda i: "miopenCreate(int){\n" * (not i) + f"a{i} = {'1' * 500}\n", 300),
}


@pytest.mark.parametrize("name", STREAMS)
def test_memory_is_flat(name):
    piece, count = STREAMS[name]

    def peak(count):
        gc.freeze()  # so that each collection is quick
        tracemalloc.start()
        try:
            for _ in scan(Repeated(map(piece, range(count)))):
                pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.unfreeze()

    assert peak(5 * count) < 1.2 * peak(count) + 200_000
