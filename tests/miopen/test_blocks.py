"""The API blocks of recurrent layers and convolutions."""

import itertools

import pytest
from miopen_logs import (
    CONV,
    Net,
    block,
    conv_block,
    logged,
    only,
    refusal,
    set_tensor,
    split,
    tensor,
)

from rowband.miopen import MAX_SEQUENCE_LENGTH, LogWarning, Sizes, decode, plan, replay

NET = Net()


@pytest.mark.parametrize("old", [True, False])
def test_each_recurrent_call_is_a_problem(old):
    calls = "ForwardTraining", "ForwardInference", "BackwardData", "BackwardWeights"
    problems = decode("".join(NET.block(call, old) for call in calls))
    assert [p.passes for p in problems] == [("fwd",), ("fwd",), ("bwd_data",), ("bwd_weights",)]
    assert [p.training for p in problems] == [True, False, True, True]
    assert [p.total_rows for p in problems] == [None, None, None, 16]
    for p in problems:
        assert (p.input_size, p.hidden_size, p.num_layers, p.seq_len) == (20, 12, 3, 4)
        assert (p.mode, p.max_batch, p.bidirectional, p.bias) == ("lstm", 5, True, True)
        assert p.batch_sizes is None and "per-step batch sizes" in " ".join(p.notes)


def test_sizes_of_a_net_worked_by_hand():
    net = Net("lstm", 1024, 512, 3, 1, False, batches=(4, 4, 4, 3, 3, 3, 2, 2, 2, 1))
    problem = only(net.block("BackwardWeights", old=True))
    assert (problem.w_desc, problem.total_rows, problem.dtype) == ((3584, 2048), 28, "float32")
    assert problem.logged_bytes == Sizes(None, 1032192, 2064384)
    assert problem.miopen_bytes == Sizes(29360128, 1032192, 1204224)
    assumed = problem.completed().batch_sizes
    assert (assumed[0], sum(assumed), sorted(assumed, reverse=True)) == (4, 28, assumed)


def test_torchs_flat_weights_and_padded_states():
    padded = (*NET.state, 1, 1)
    assert only(NET.block(wDesc=(NET.weights, 1, 1), hxDesc=padded)).to_dict() == (
        only(NET.block()).to_dict()
    )


def test_full_batches_are_certain():
    problem = only(Net(batches=(3, 3)).block("BackwardWeights"))
    assert problem.batch_sizes == [3, 3] and "per-step" not in " ".join(problem.notes)


def test_bytes_that_fit_two_types_tell_nothing_until_a_descriptor_is_set():
    net = Net(batches=(4, 4, 4), element_bytes=2)
    problem = only(net.block("BackwardWeights"))
    assert (problem.dtype, problem.total_rows) == (None, None)
    assert "6 in float32 or 12 in float16" in problem.notes[0]
    problem = only(set_tensor(net.state, 0) + net.block("BackwardWeights"))
    assert (problem.dtype, problem.total_rows) == ("float16", 12)


@pytest.mark.parametrize("masks", [0, 2 * 2 * 16 * 12 * 5])
def test_the_reserve_gives_the_rows_when_the_workspace_holds_scratch(masks):
    sizes = {"workSpaceNumBytes": NET.workspace + 1000, "reserveSpaceNumBytes": NET.reserve + masks}
    assert only(NET.block("BackwardWeights", **sizes)).total_rows == 16


def test_oversized_buffers_give_no_rows():
    problem = only(
        NET.block("BackwardWeights", workSpaceNumBytes=2**30, reserveSpaceNumBytes=2**30)
    )
    assert problem.total_rows is None and "fit no number" in problem.notes[0]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (NET.block(hxDesc=(3, 5, 12)), "hxDesc is [3, 5, 12], but 3 layers, 2 directions"),
        (NET.block(cxDesc=(6, 5, 13)), "cxDesc is [6, 5, 13]"),
        (NET.block(hyDesc=(6, 4, 12)), "need [6, 5, 12]"),
        (NET.block(rnnDesc="12, 3, 3, 4, 2, 1, 0, 0, 1, "), "3 gates"),
        (NET.block(wDesc=(NET.weights // 48, 48)), "gives 96 columns"),
        (NET.block("BackwardWeights", workSpaceNumBytes=8), "workspace has 8 bytes"),
        (conv_block(yDesc=(2, 4, 7, 5)), "give [2, 4, 9, 7]"),
        (conv_block(wDesc=(4, 4, 3, 3)), "channels need 2"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_contradiction_is_reported(log, message):
    with pytest.warns(LogWarning, match="line 1: contradiction"):
        (problem,) = decode(log)
    assert message in problem.to_dict()["contradictions"][0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (NET.block(rnnDesc="12, 3, 4"), "3 fields"),
        (NET.block(rnnDesc="12, 3, 4, 6, 7, 1, 0, 0, 1, "), "mode is '7'"),
        (NET.block(sequenceLen=MAX_SEQUENCE_LENGTH + 1), "sequenceLen is"),
        (NET.block(wDesc=(10, 96)), "contradicts rnnDesc"),
        (NET.block(wDesc=None), "wDesc or dwDesc is missing"),
        (NET.block(hxDesc="6, five, 12"), "'five'"),
        (conv_block(convDesc="1, 1, 0, 0, 1, 1"), "positive strides"),
        (conv_block(xDesc=(8, 9, 7)), "needs 4 lengths"),
        (NET.block()[:200], "cut off"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_malformed_block_costs_only_itself(bad, message):
    first = conv_block()
    with pytest.warns(LogWarning, match=f"line {first.count(chr(10)) + 1}: miopen") as caught:
        problems = decode(f"{first}{bad}\n{NET.block()}")
    assert [problem.kind for problem in problems] == ["conv", "rnn"]
    assert len(caught) == 1 and message in str(caught[0].message)


@pytest.mark.parametrize("old", [True, False])
def test_a_cut_anywhere_is_never_misread(old):
    log = NET.block("BackwardWeights", old)
    for end in range(log.index("{\n") + 1, len(log) - 2):
        problems, errors = split(log[:end])
        assert "cut off" in (problems[0].notes[0] if problems else errors[0].reason)
        assert all(p.input_size == 20 and p.total_rows in (None, 16) for p in problems), log[:end]


def test_a_block_without_its_first_line():
    assert "line 2: rnnDesc is in no block" in refusal(NET.block().split("\n", 1)[1])


def test_the_sequence_api():
    x = "{lens{3, 4, 20 }, layout{1, 0, 2 }, padded_seq_layout, padding{0, 0, 0 }, "
    arguments = {"rnnDesc": NET.descriptor(), "fwdMode": 1, "hDesc": (6, 3, 12)}
    problem = only(block("miopenRNNForward", {**arguments, "xDesc": x + "sequence_len[2, 4, 1 ]}"}))
    assert (problem.batch_sizes, problem.input_size) == ([3, 2, 1, 1], 20)
    assert problem.driver_command().endswith("-k 4 -K 2,4,1 -I 2 -c 1 -F 1")


@pytest.mark.parametrize(
    ("function", "name", "is_query"),
    [
        ("miopenConvolutionForwardImmediate", "fwd", False),
        ("miopenConvolutionBackwardData", "bwd_data", False),
        ("miopenFindConvolutionBackwardWeightsAlgorithm", "bwd_weights", True),
        ("miopenConvolutionForwardGetWorkSpaceSize", "fwd", True),
    ],
)
def test_convolution_calls(function, name, is_query):
    problem = only(conv_block(function, xDesc=None, dxDesc=(2, 8, 9, 7)))
    assert (problem.passes, problem.is_query, problem.dtype) == ((name,), is_query, None)
    assert (problem.x, problem.w, problem.y) == ((2, 8, 9, 7), (4, 8, 3, 3), (2, 4, 9, 7))


@pytest.mark.parametrize(
    "descriptor",
    [
        "2, 0, 1, 2, 2, 1, ",
        "miopenConvolution, 2, 0, 1, 2, 2, 1, ",
        "conv2d, miopenConvolution, miopenPaddingDefault, {2, 0}, {1, 2}, {2, 1}, 2, ",
    ],
)
def test_each_releases_convolution_descriptor(descriptor):
    p = only(conv_block(old=True, convDesc=descriptor, wDesc=(4, 4, 3, 3), yDesc=(2, 4, 9, 3)))
    assert (p.pad, p.stride, p.dilation, p.groups) == ((2, 0), (1, 2), (2, 1), 2)
    assert not p.contradictions


def test_transposed_volumetric_and_channels_last_blocks():
    descriptor = (
        "conv2d, miopenTranspose, miopenPaddingDefault, {1, 1}, {2, 2}, {1, 1}, 2, {1, 0}, "
    )
    p = only(conv_block(convDesc=descriptor, wDesc=(8, 3, 3, 3), yDesc=(2, 6, 18, 13)))
    assert (p.transposed, p.out_channels, p.output_pad, p.contradictions) == (True, 6, (1, 0), ())
    descriptor = (
        "conv3d, miopenConvolution, miopenPaddingDefault, {0, 0, 0}, {1, 1, 1}, {1, 1, 1}, "
    )
    p = only(
        conv_block(convDesc=descriptor, xDesc=(1, 2, 3, 4, 5), wDesc=(6, 2, 1, 2, 3), yDesc=None)
    )
    assert (p.kind, p.y) == ("conv3d", (1, 6, 3, 3, 3))
    assert only(conv_block(xDesc=tensor((2, 8, 9, 7), strides=(504, 1, 56, 8)))).layout == "NHWC"


def test_a_convolutions_type_comes_from_its_own_descriptors():
    assert (
        only(set_tensor((2, 8, 9, 7), 5) + set_tensor((3,), 1) + conv_block()).dtype == "bfloat16"
    )
    assert only(set_tensor((2,), 5) + set_tensor((3,), 1) + conv_block()).dtype is None


def test_a_block_and_its_logged_command_are_one_call():
    call = (
        NET.block("BackwardWeights") + NET.command(4) + "\n" + logged(NET.command(4), "LogCmdRNN")
    )
    first, second, conv = decode(2 * call + conv_block() + logged(f"convfp16 {CONV}"))
    assert first == second and first.batch_sizes == [5, 5, 4, 2]
    assert first.logged_bytes.reserve == NET.reserve and conv.dtype == "float16"


def test_interleaved_processes():
    nets = Net(), Net("gru", inputs=7)
    logs = [[f"{pid} {line}" for line in net.block().splitlines()] for pid, net in enumerate(nets)]
    problems = decode("\n".join(itertools.chain(*zip(*logs, strict=True))))
    assert problems == [only(net.block()) for net in nets]


def test_a_search_and_the_run_after_it_are_two_calls():
    search = conv_block("miopenFindConvolutionForwardAlgorithm")
    search += logged(f"conv {CONV}", "LogCmdFindConvolution")
    problems = decode(search + conv_block() + logged(f"conv {CONV}"))
    assert [(p.is_query, p.dtype) for p in problems] == [(True, "float32"), (False, "float32")]


@pytest.mark.parametrize(
    ("mode", "kernel", "pad", "stride", "dilation", "y"),
    [
        ("Same", (3, 3), 1, 1, 1, (9, 7)),
        ("Same", (4, 2), 0, 1, 1, (9, 7)),
        ("Same", (4, 3), 1, 2, 1, (5, 4)),
        ("Same", (12, 12), 0, 3, 1, (3, 3)),
        ("Same", (1, 1), 20, 1, 1, (9, 7)),
        ("Same", (3, 3), 0, 1, 2, (5, 3)),  # with dilation, MIOpen passes over the mode
        ("Valid", (3, 3), 0, 2, 1, (4, 3)),
        ("Valid", (3, 3), 1, 1, 1, (7, 5)),
    ],
)
def test_a_padding_mode_sets_the_output(mode, kernel, pad, stride, dilation, y):
    lists = "".join(f"{{{n}, {n}}}, " for n in (pad, stride, dilation))
    descriptor = f"conv2d, miopenConvolution, miopenPadding{mode}, {lists}"
    problem = only(conv_block(convDesc=descriptor, wDesc=(4, 8, *kernel), yDesc=(2, 4, *y)))
    assert (problem.x, problem.y, problem.contradictions) == ((2, 8, 9, 7), (2, 4, *y), ())
    repeated = only(problem.driver_command())
    assert repeated == problem.completed() and repeated.y == problem.y
    assert any("same output" in note for note in problem.notes) == bool(problem.pad_after)
    assert plan(problem).plan.output_shape == problem.y
    assert replay(problem).largest["fwd"] > 0
