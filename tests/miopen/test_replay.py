"""Plans and replays of decoded problems."""

import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from miopen_logs import CONV, MODES, Net, only, split
from scaffold import noise, run_python

import rowband as rb
from rowband.miopen import LogError, plan, replay


def problem(command):
    return only(f"MIOpenDriver {command}")


def test_a_convolutions_plan_is_the_layers_own():
    layer = rb.Conv2d(noise(4, 4, 3, 3), padding=1, stride=(2, 1), groups=2)
    own = layer.plan((2, 9, 7, 8), channels_last=True)
    dry = plan(problem(f"conv {CONV} -u 2 -g 2 -I NHWC"))
    assert dry.sizes == (own.weight_bytes, own.workspace_bytes, 0)
    assert dry.plan.output_shape == own.output_shape == (2, 5, 7, 4)


@pytest.mark.parametrize("training", [False, True])
def test_a_recurrent_plan_is_the_layers_own(training):
    net = Net(batches=(5, 5, 4, 2, 0))
    layer = rb.LSTM.from_flat(np.zeros(net.weights), 20, 12, 3, layout="miopen", bidirectional=True)
    own = layer.plan((16, 20), batch_sizes=net.batches, training=training)
    dry = plan(problem(f"{net.command(1)} -c {int(not training)}"))
    assert dry.sizes == (own.weight_bytes, own.workspace_bytes, own.reserve_bytes)
    assert dry.plan.predicted_seconds == own.predicted_seconds
    assert (dry.sizes.reserve > 0) == training


@pytest.mark.parametrize(
    ("command", "passes"),
    [
        (f"convfp16 {CONV} -F 4 -b 1", 1),
        (f"conv {CONV} -I NHWC -g 4 -l 2", 1),
        (f"conv {CONV} -m trans -u 2 -Y 1 -g 2", 1),
        ("rnn -m gru -k 3 -c 1 -F 1", 1),
        ("rnn -m gru -k 3 -F 1", 1),
        ("rnnfp16 -m lstm -k 3 -F 2", 2),
        ("rnn_seq -K 0,3,10,1 -I 3", 3),
        *[(Net(mode).command(4), 3) for mode in MODES],
        (Net("gru", inputs=12, layers=1, skip=True, batches=(3, 1, 0)).command(), 3),
    ],
)
def test_a_replay_runs_its_passes_on_seeded_data(command, passes):
    first, again, other = (replay(problem(command), seed=seed) for seed in (1, 1, 2))
    assert list(first.seconds) == ["fwd", "bwd_data", "bwd_weights"][:passes]
    assert first.largest == again.largest != other.largest
    assert all(0 < value < 100 for value in first.largest.values())


def test_a_block_that_hides_its_batches_is_replayed():
    assert len(replay(only(Net().block("BackwardWeights", old=True))).seconds) == 3


@pytest.mark.parametrize(
    ("command", "error", "message"),
    [
        ("conv -n 2000000000", rb.CapacityError, "available"),
        ("conv -c 1000000 -k 1000000", rb.CapacityError, "available"),
        ("conv -m trans -Y 1", rb.GeometryError, "output padding"),
        ("conv -m trans -y 2000000000", rb.UnsupportedError, "taps"),
        ("rnn -n 100000 -k 100000 -m lstm", rb.CapacityError, "available"),
        ("rnn -H 2000000 -c 1 -F 1", rb.CapacityError, "available"),
        ("rnn -l 2000000000 -H 1 -W 1", rb.CapacityError, "available"),
        ("rnn -p 1 -W 5", rb.GeometryError, "skip input"),
    ],
)
def test_a_refusal_comes_before_any_allocation(command, error, message):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            replay(problem(command))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_the_memory_limit_reaches_the_plan():
    for command in ("conv", "rnn"):
        with pytest.raises(rb.CapacityError, match="memory_limit"):
            replay(problem(command), memory_limit=64)


@pytest.mark.parametrize(
    "command", ["conv -n 8 -c 64 -k 64 -H 128 -W 128", "rnn -m lstm -n 32 -k 20 -H 512 -l 2"]
)
def test_a_replay_holds_no_more_than_its_capacity_check_counts(command):
    run_python(
        f"""
        from rowband.miopen import decode, plan, replay
        small, large = decode("./MIOpenDriver {command.split()[0]}\\n./MIOpenDriver {command}")
        replay(small)
        assert peak_growth(lambda: replay(large)) < plan(large).total_bytes + (6 << 20)
        """
    )


SIZES = st.sampled_from([1, 2, 3, 17, 10**5, 2**31 - 1])
REFUSALS = {
    LogError: r"leaves no output from an input|\(--seq_len\) is .* not a whole number",
    rb.CapacityError: r"machine has .*available|this machine indexes|has a side over",
    rb.GeometryError: r"stride .* must multiply to at most",
    rb.UnsupportedError: r"a transposed filter .* taps a side",
}


@given(st.sampled_from(["conv", "conv -m trans", "rnn -m lstm", "rnn -c 1 -F 1"]), st.data())
def test_any_sizes_are_planned_or_refused_for_a_known_reason(operation, data):
    letters = "nckHWyxpquvlj" if "conv" in operation else "nkHWl"
    flags = data.draw(st.dictionaries(st.sampled_from(letters), SIZES))
    problems, errors = split(
        f"MIOpenDriver {operation} " + " ".join(f"-{k} {v}" for k, v in flags.items())
    )
    for each in problems:
        try:
            assert plan(each).total_bytes > 0
        except rb.RowbandError as error:
            errors.append(error)
    assert problems or errors
    for error in errors:
        assert re.search(REFUSALS[type(error)], str(error)), error
