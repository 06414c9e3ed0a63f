"""Seeded properties of the decoder."""

import json
import re
import shlex

from hypothesis import given, settings
from hypothesis import strategies as st
from miopen_logs import CONV, GRU, MODES, Net, conv_block, logged, only, set_tensor, split

import rowband as rb
from rowband.miopen import Sizes

MANY = settings(max_examples=5 * settings().max_examples)

SEEDS = [
    Net().block(old=True),
    set_tensor(Net().state, 1) + Net().block("BackwardWeights"),
    Net(skip=True, inputs=12).block("BackwardData"),
    Net().block("Forward", xDesc="{lens{5, 4, 20 }, layout{1, 0, 2 }, sequence_len[4, 2 ]}"),
    conv_block() + logged(f"conv {CONV}"),
    conv_block(old=True, convDesc="miopenTranspose, {1, 1}, {1, 1}, {1, 1}, 2, {0, 0}, "),
    f"./MIOpenDriver conv {CONV} \\\n -_ 3 -m trans -z same -g 2 -I NHWC -Z 1\n",
    f"rnn {GRU} -U 1 -P 0.5 -l 2\nMIOpenDriver rnn_seq -n 3 -K 1,2 -k 2 -I 2\n",
]
ODD = [*"\n\r\\\"'`{}[](),=-$;# \0\x1b\ud800²٣", "", "-1", "0", "1", "2", "3", str(2**31), "9" * 30]


@st.composite
def damaged_logs(draw):
    tokens = re.findall(
        r"\w+|\W", "".join(draw(st.lists(st.sampled_from(SEEDS), min_size=1, max_size=2)))
    )
    numbers = [index for index, token in enumerate(tokens) if token.isdigit()]
    places = st.sampled_from(numbers) | st.integers(0, len(tokens) - 1)
    for place in draw(st.lists(places, max_size=5)):
        tokens[place] = draw(st.sampled_from(ODD) | st.sampled_from(tokens) | st.text(max_size=3))
    return "".join(tokens[: draw(st.none() | places)])


def check(log):
    problems, errors = split(log)
    for error in errors:
        assert isinstance(error, rb.RowbandError) and error.line > 0 and str(error).isprintable()
    for problem in problems:
        json.dumps(problem.to_dict(), allow_nan=False)
        command = problem.driver_command()
        assert re.fullmatch(r"[\w ,.+-]+", command, re.ASCII) and str(problem).isprintable()
        assert shlex.split(command) == command.split()
        assert only(command) == problem.completed()


@MANY
@given(st.text(st.characters()) | st.binary().map(b" ".__add__))
def test_arbitrary_text_raises_nothing(log):
    check(log)


@MANY
@given(damaged_logs())
def test_a_damaged_log_gives_errors_or_problems_that_read_back(log):
    check(log)


@MANY
@given(damaged_logs())
def test_damage_does_not_reach_the_next_block(log):
    problems, _ = split(f"{log}\n{Net('gru', inputs=77).block()}")
    assert [p.input_size for p in problems if p.kind == "rnn" and p.mode == "gru"].count(77) == 1


@st.composite
def nets(draw):
    hidden, skip = draw(st.integers(1, 300)), draw(st.booleans())
    return Net(
        mode=draw(st.sampled_from(MODES)),
        inputs=hidden if skip else draw(st.integers(1, 300)),
        hidden=hidden,
        layers=draw(st.integers(1, 5)),
        directions=draw(st.integers(1, 2)),
        bias=draw(st.booleans()),
        skip=skip,
        batches=sorted(draw(st.lists(st.integers(1, 40), min_size=1, max_size=9)), reverse=True),
        element_bytes=draw(st.sampled_from([2, 4])),
    )


@MANY
@given(nets(), st.booleans())
def test_a_block_and_a_command_give_the_net_that_wrote_them(net, old):
    typed = set_tensor(net.state, net.element_bytes // 4)
    command = only(f"MIOpenDriver {net.command(4)}")
    assert command.batch_sizes == net.batches
    for p in command, only(typed + net.block("BackwardWeights", old)):
        assert (p.mode, p.input_size, p.hidden_size) == (net.mode, net.inputs, net.hidden)
        assert (p.num_layers, p.directions, p.bias) == (net.layers, net.directions, net.bias)
        assert (p.skip_input, p.total_rows, p.contradictions) == (net.skip, sum(net.batches), ())
        assert p.miopen_bytes == Sizes(net.weights * net.element_bytes, net.workspace, net.reserve)
    assert only(net.block("BackwardWeights", old)).total_rows in (None, sum(net.batches))
