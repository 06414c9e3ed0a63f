"""MIOpenDriver command lines."""

import pytest
from miopen_logs import CONV, GRU, logged, only, refusal, split

from rowband.miopen import MAX_SEQUENCE_LENGTH, decode

ALL = ["fwd", "bwd_data", "bwd_weights"]

FIELDS = {
    "rnn": dict(
        kind="rnn", mode="tanh", dtype="float32", input_size=32, hidden_size=32, num_layers=1,
        seq_len=1, batch_sizes=[4], bidirectional=False, bias=False, passes=ALL, w_desc=[64, 32],
    ),
    "rnnfp16 -m lstm -W 10 -H 6 -l 3 -r 1 -b 1": dict(dtype="float16", w_desc=[58, 48]),
    "rnn -m gru -W 6 -H 6 -l 2 -p 1": dict(skip_input=True, w_desc=[18, 18]),
    "rnn -n 5,3 -k 4": dict(batch_sizes=[5, 3, 3, 3], total_rows=14, max_batch=5),
    "rnn -n 5,3,2,9 -k 2": dict(batch_sizes=[5, 3]),
    "rnn -n 2,0 -k 3": dict(batch_sizes=[2, 0, 0], total_rows=2),
    "rnn -F 4 -H 9 -F 3 --hid_h 7": dict(passes=ALL[:2], hidden_size=7),
    "rnn -c 1 -F 1": dict(training=False),
    "rnn -l 2 -U 1 -P 0.250000 -L 4294967295 -M 1": dict(dropout=0.25),
    "rnn -l 2 -P 0.25": dict(dropout=0),
    "rnn_seq": dict(seq_len=10, total_rows=40),
    "rnn_seqfp16 --batch_size 3 --in_vec 5 -k 4 -K 2,4,1 -I 3": dict(
        input_size=5, batch_sizes=[3, 2, 1, 1], sample_lengths=[2, 4, 1], padded=True
    ),
    "conv": dict(
        kind="conv", dtype="float32", layout="NCHW", x_nchw=[100, 3, 32, 32], w=[32, 3, 3, 3],
        y_nchw=[100, 32, 30, 30], pad=[0, 0], stride=[1, 1], dilation=[1, 1], groups=1, passes=ALL,
    ),
    "convbfp16 -n 2 -c 6 -H 11 -W 20 -k 9 -y 2 -x 5 -p 3 -q 1 -u 2 -v 3 -l 4 -j 2 -g 3": dict(
        dtype="bfloat16", w=[9, 2, 2, 5], y_nchw=[2, 9, 7, 5], pad=[3, 1], dilation=[4, 2]
    ),
    "convint8 --in_layout NHWC -f NHWC": dict(
        dtype="int8", layout="NHWC", w_layout="NHWC", y_layout="NCHW", x_nchw=[100, 3, 32, 32]
    ),
    "conv --spatial_dim 2 --conv_stride_d 0 --dilation_d 0 --batchsize=7": dict(
        x_nchw=[7, 3, 32, 32]
    ),
    "conv -z same -H 9 -W 8 -y 5 -x 5 -u 2 -v 2": dict(pad=[2, 1]),
    "conv -g 0": dict(groups=1, w=[32, 3, 3, 3]),
    "conv -g -1 -m trans": dict(groups=1),
    "conv -z valid -p 2 -q 2": dict(pad=[0, 0]),
    "conv -z valid -p 2 -q 2 -l 2": dict(pad=[2, 2]),
    "conv -m trans -c 4 -k 6 -g 2 -H 5 -W 5 -u 2 -v 2 -p 1 -Y 1": dict(
        transposed=True, w=[4, 3, 3, 3], y_nchw=[100, 6, 10, 11]
    ),
    "conv -_ 3 -! 5 -@ 2 -# 2 -$ 1 -^ 3": dict(
        kind="conv3d", x_ncdhw=[100, 3, 5, 32, 32], w=[32, 3, 2, 3, 3], y_ncdhw=[100, 32, 2, 30, 30]
    ),
}  # fmt: skip


@pytest.mark.parametrize("command", FIELDS)
def test_flags_and_defaults(command):
    problem = only(f"./bin/MIOpenDriver {command}")
    assert {key: problem.to_dict()[key] for key in FIELDS[command]} == FIELDS[command]
    assert only(problem.driver_command()).to_dict() == problem.to_dict()


@pytest.mark.parametrize(
    ("short", "long"),
    [
        (
            "rnn -n 3 -k 2 -W 5 -H 5 -l 2 -m gru -r 1 -b 1 -p 1 -a 1 -c 1 -F 1 -q 1 -U 1 -P .5",
            "batchsize seq_len in_h hid_h num_layer mode bidirection bias inputmode rnnalgo "
            "fwdtype forw use_padding use_dropout dropout",
        ),
        (
            "conv -n 2 -c 4 -k 6 -H 17 -W 19 -y 2 -x 4 -p 1 -q 5 -u 2 -v 3 -l 3 -j 2 -g 2 -F 2",
            "batchsize in_channels out_channels in_h in_w fil_h fil_w pad_h pad_w conv_stride_h "
            "conv_stride_w dilation_h dilation_w group_count forw",
        ),
    ],
)
def test_long_flags(short, long):
    operation, *words = short.split()
    flags = [f"--{name} {value}" for name, value in zip(long.split(), words[1::2], strict=True)]
    assert only(" ".join(["MIOpenDriver", operation, *flags])) == only(f"MIOpenDriver {short}")


def test_unknown_flags_are_listed_and_skipped():
    problem = only(
        f"MIOpenDriver conv --check 1 --bare --dims 1 2 --set [1, 2] --tag=b {CONV} -S -1"
    )
    assert problem == only(f"MIOpenDriver conv {CONV}")
    assert problem.ignored_flags == ("--check", "--bare", "--dims", "--set", "--tag=b")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("conv -n $BATCH", "-n (--batchsize) is '$BATCH'"),
        ("conv -u 0", "-u (--conv_stride_h) is '0'"),
        ("conv -n -4", "is '-4'"),
        (f"conv -n {'9' * 5000}", "not a whole number"),
        ("conv -n 2 -c", "cut off"),
        ("conv -n16", "needs a space"),
        ("conv -n 1 6 -c 3", "'6' follows no flag"),
        ("conv ... -c 3", "before the first flag"),
        ("conv -c 3 -g 2", "2 groups must divide"),
        ("conv -H 2", "leaves no output"),
        ("conv -F 8", "from 0 to 7"),
        ("convfp64 -n 1", "data type is unknown"),
        ("convint8x4 -n 1", "data type is unknown"),
        ("conv -I '$(id)'", "not a plain name"),
        ("rnnint8 -n 1", "cannot be int8"),
        ("rnn -m \x07lstm", r"'\x07lstm', not one of relu, tanh, lstm, gru"),
        ("rnn -n 3,4 -k 2", "rises from 3 to 4"),
        ("rnn -n 0", "positive batch"),
        ("rnn -U 1 -P nan", "not from 0 to 1"),
        (f"rnn -k {MAX_SEQUENCE_LENGTH + 1}", f"from 1 to {MAX_SEQUENCE_LENGTH}"),
        ("rnn_seq -k 3 -K 4", "the longest must be from 1 to 3"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_command_names_its_line_and_fault(command, message):
    error = refusal(f"noise\n\nMIOpenDriver {command}\n")
    assert error.startswith("line 3: ") and message in error and len(error) < 200


def test_doubts_are_noted():
    assert "read up to '...'" in only("MIOpenDriver conv -n 2 ... -F 1").notes[0]
    assert "cut off" in only(logged("conv -n 2 -c 8")).notes[0]
    assert "5 and 6" in only("MIOpenDriver rnn -p 1 -W 5 -H 6").contradictions[0]


def test_a_logged_transposed_command_gives_one_groups_channels():
    problem = only(logged("conv -m trans -c 4 -k 3 -g 2 -F 1"))
    assert problem.w == (4, 3, 3, 3) and "output padding" in problem.notes[0]
    assert only(problem.driver_command()) == problem


def test_the_longest_batch_list_is_read_back():
    sizes = ",".join(map(str, range(2**31 - 1, 2**31 - 1 - MAX_SEQUENCE_LENGTH, -1)))
    problem = only(f"MIOpenDriver rnn -n {sizes} -k {MAX_SEQUENCE_LENGTH}")
    assert sizes in problem.driver_command().split()


@pytest.mark.parametrize(
    "text",
    [
        "Run MIOpenDriver conv to see it",
        "I ran it with MIOpenDriver conv",
        "`MIOpenDriver rnn` crashes",
        "./bin/MIOpenDriver rnn --help",
        logged("pool -n 1", "Pooling_logging_cmd"),
        "./profiler conv -n 3 -c 2",
        "error: miopenStatus_t miopenConvolutionForward(miopenHandle_t, void *) is undefined",
    ],
)
def test_a_mention_is_not_a_call(text):
    assert split(text) == ([], [])


FORMS = {
    "typed": f"$ ./bin/MIOpenDriver rnn {GRU}\n",
    "set": f"MIOPEN_LOG_LEVEL=5 MIOpenDriver rnn {GRU}\n",
    "echo": f"MIOpenDriver rnn {GRU}\n",
    "colon": f"MIOpenDriver: rnn {GRU}\n",
    "bare": f"rnn {GRU} -t 1\n",
    "logged": logged(f"rnn {GRU}", "LogCmdRNN"),
    "other": f"MIOpenDriver conv {CONV}\n",
    "noise": "PRNG seed: 1\n",
}


@pytest.mark.parametrize(
    ("forms", "calls"),
    [
        ("typed echo", 1),
        ("typed colon", 1),
        ("echo echo", 1),
        ("set noise echo", 1),
        ("typed echo noise typed echo", 2),
        ("typed typed", 2),
        ("typed other echo", 3),
        ("echo noise echo", 2),
        ("echo echo echo", 3),
        ("echo " * 40, 40),
        ("bare logged", 1),
        ("logged bare", 1),
        ("bare logged " * 20, 20),
        ("logged logged logged bare bare bare", 3),
        ("logged logged", 2),
        ("bare bare", 2),
        ("typed echo bare logged bare logged", 3),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_echo_counts_once_and_a_repeat_twice(forms, calls):
    assert len(decode("".join(FORMS[name] for name in forms.split()))) == calls


@pytest.mark.parametrize(
    ("flags", "reserve"),
    [("lstm -a 0", 28), ("lstm -a 1", 48), ("lstm -a 2", 48), ("gru -a 0", 32), ("gru -a 2", 32)],
)
def test_only_the_default_lstm_has_the_short_reserve(flags, reserve):
    for operation in ("rnn", "rnn_seq"):
        problem = only(f"MIOpenDriver {operation} -n 1 -k 1 -W 1 -H 1 -m {flags}")
        assert problem.miopen_bytes.reserve == reserve
