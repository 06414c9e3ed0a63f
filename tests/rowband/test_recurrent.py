"""The recurrent layers as users call them."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal
from recurrent_reference import Net, assert_close, parts
from scaffold import ROOT, machine, noise, run_python

import rowband as rb

LSTM, GRU = Net("lstm", 3, 4), Net("gru", 3, 4, way="both")


def test_batch_first_and_unbatched_are_the_same_run():
    net, x = Net("lstm", 5, 20, 2, "both"), noise(6, 3, 5)
    (y, (h, c)), first = net.build()(x, net.state(3)), net.state(3)
    swapped = net.build(batch_first=True)(x.swapaxes(0, 1), first)
    assert_equal(swapped, (y.swapaxes(0, 1), (h, c)))
    alone = net.build(batch_first=True)(x[:, 1], (first[0][:, 1], first[1][:, 1]))
    assert_equal(alone, (y[:, 1], (h[:, 1], c[:, 1])))


@pytest.mark.parametrize("net", [Net("lstm", 5, 20, 2, projection=3), Net("gru", 5, 20, 2)])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_steps_make_the_sequence(net, batch):
    layer, x, state, ys = net.build(), noise(6, *batch, 5), None, []
    for row in x:
        y, state = layer.step(row, state)
        ys.append(y)
    assert_equal((np.stack(ys), state), layer(x))


def test_packed_rows_are_the_padded_run():
    net, lengths, sizes = Net("lstm", 3, 4, 2, "both"), [4, 3, 3, 1], [4, 3, 3, 1, 0]
    layer, x, dy = net.build(), noise(5, 4, 3), noise(5, 4, 8)
    real = np.arange(5)[:, None] < lengths
    y, state, reserve = layer.forward_training(x, net.state(4), lengths)
    assert_equal(layer(x[real], net.state(4), batch_sizes=sizes), (y[real], state))
    dx, *rest = layer.backward(reserve, dy)
    *_, packed = layer.forward_training(x[real], net.state(4), batch_sizes=sizes)
    assert_equal(layer.backward(packed, dy[real]), (dx[real], *rest))
    assert not y[~real].any() and not dx[~real].any()


def test_a_sequence_of_no_steps_keeps_its_state():
    state = np.ones((1, 2, 4)), np.ones((1, 2, 4))
    y, (h, c) = LSTM.build()(noise(3, 2, 3), state, [0, 3])
    assert (h[0, 0] == 1).all() and (c[0, 0] == 1).all() and not y[:, 0].any()
    assert (h[0, 1] != 1).all()


@pytest.mark.parametrize(("steps", "samples"), [(5, 0), (0, 2), (0, 0)])
def test_empty_input(steps, samples):
    layer, state = GRU.build(), GRU.state(samples)
    y, last, reserve = layer.forward_training(noise(steps, samples, 3), state)
    assert y.shape == (steps, samples, 8)
    assert_equal(last, state)
    dx, dstate, dweights = layer.backward(reserve, y, state)
    assert dx.shape == (steps, samples, 3)
    assert_equal(dstate, state)
    assert_equal(dweights, {key: 0 * weight for key, weight in GRU.weights().items()})


@pytest.mark.parametrize("net", [LSTM, GRU, Net("tanh", 3, 4)])
@pytest.mark.parametrize("size", [1e4, 1e30])
def test_saturated_gates_stay_finite(net, size):
    layer, x = net.build(), noise(5, 2, 3) * np.float32(size)
    y, _, reserve = layer.forward_training(x)
    assert_close(y, net.run(net.weights(), x)[0])
    dx, _, dweights = layer.backward(reserve, np.ones_like(y))
    assert all(np.isfinite(gradient).all() for gradient in (dx, *dweights.values()))


def test_nan_stays_in_its_own_sample():
    x = noise(4, 3, 3)
    x[2, 1, 0] = np.nan
    spoilt = np.isnan(LSTM.build()(x)[0])
    assert spoilt[2:, 1].all() and spoilt.sum() == 8


def test_clip_bounds_the_gates_and_not_the_cell():
    weights = {"weight_ih": np.full((4, 1), 10), "weight_hh": np.zeros((4, 1))}
    y, _ = rb.LSTM(weights, clip=0.5)([[1]], (None, [[5]]))
    assert y.item() == pytest.approx(0.62107, abs=1e-5)


def test_the_output_peephole_sees_the_new_cell():
    zeros = np.zeros((4, 1))
    layer = rb.LSTM({"weight_ih": zeros, "weight_hh": zeros, "weight_peephole": [1, 3, 2]})
    _, (h, c) = layer([[0]], (None, [[1]]))
    assert (h.item(), c.item()) == pytest.approx((0.644974, 0.952574), abs=1e-6)


def test_any_real_array_will_do():
    layer, x, h = GRU.build(), np.round(noise(5, 2, 3) * 4), np.round(GRU.state(2))
    forms = [
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.int8),
        lambda a: a.tolist(),
        lambda a: a[::-1, :, ::-1].copy()[::-1, :, ::-1],
        lambda a: np.frombuffer(b"." + a.tobytes(), np.float32, offset=1).reshape(a.shape),
    ]
    for form in forms:
        assert_equal(layer(form(x), form(h)), layer(x, h))
    for refused in (x.astype(complex), np.ma.array(x)):
        with pytest.raises(TypeError, match="GRU: x"):
            layer(refused)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": noise(5, 2, 4)}, r"x has shape \(5, 2, 4\), but must be \(steps, batch, 3\)"),
        ({"x": noise(3)}, "x has shape"),
        ({"state": noise(2, 2, 4)}, "state must be a pair"),
        ({"state": (None, noise(1, 3, 4))}, r"state c has shape \(1, 3, 4\).*\(1, 2, 4\)"),
        ({"lengths": [1, 6]}, r"lengths\[1\]=6 must be from 0 to 5"),
        ({"lengths": [-1, 2]}, r"lengths\[0\]=-1"),
        ({"lengths": [1]}, "lengths has 1 entries"),
        ({"batch_sizes": [2]}, "with batch_sizes, x must be"),
        ({"x": noise(3, 3), "batch_sizes": [1, 2]}, "must never rise"),
        ({"x": noise(3, 3), "batch_sizes": [2, 2]}, "add up to 4, but x has 3 rows"),
        ({"x": noise(3, 3), "batch_sizes": [3], "lengths": [1]}, "not both"),
        ({"threads": 0}, "threads=0"),
    ],
)
def test_bad_calls(arguments, message):
    with pytest.raises(rb.GeometryError, match=message):
        LSTM.build()(**{"x": noise(5, 2, 3), **arguments})


def test_other_refusals():
    with pytest.raises(TypeError, match="lengths must hold whole numbers"):
        LSTM.build()(noise(5, 2, 3), lengths=[1.5, 2])
    with pytest.raises(rb.GeometryError, match="bidirectional"):
        GRU.build().step(noise(3))
    with pytest.raises(rb.GeometryError, match="must be h alone"):
        GRU.build()(noise(5, 2, 3), LSTM.state(2))
    with pytest.raises(rb.CapacityError, match="results and the workspace"):
        LSTM.build()(np.broadcast_to(np.float32(0), (10**12, 1, 3)))


@pytest.mark.parametrize(
    ("net", "name"),
    [
        (Net("lstm", 3, 4, peepholes=True), "peepholes"),
        (Net("tanh", 3, 4, clip=1.0), "clip"),
        (Net("gru", 3, 4, reset_after=False), "reset_after=False"),
    ],
)
def test_inference_only_options_are_refused_by_name(net, name):
    with pytest.raises(rb.UnsupportedError, match=name):
        net.build().forward_training(noise(2, 1, 3))


def test_backward_in_two_halves_and_again():
    layer, dy = GRU.build(), noise(5, 2, 8)
    x = noise(5, 2, 3)
    y, _, reserve = layer.forward_training(x)
    with pytest.raises(rb.GeometryError, match="backward_data"):
        layer.backward_weights(reserve)
    whole = layer.backward(reserve, dy)
    x[:], y[:] = np.nan, np.nan
    assert_equal((*layer.backward_data(reserve, dy), layer.backward_weights(reserve)), whole)
    assert reserve.nbytes == layer.plan(x.shape, training=True).reserve_bytes
    assert_equal(
        layer.backward(reserve, dy, layout="miopen")[2], rb.GRU(whole[2]).to_flat("miopen")
    )
    assert_equal(
        layer.backward(reserve, None, GRU.state(2)), layer.backward(reserve, 0 * dy, GRU.state(2))
    )


def test_a_reserve_serves_only_its_own_weights():
    layer = GRU.build()
    y, _, reserve = layer.forward_training(noise(5, 2, 3))
    with pytest.raises(rb.GeometryError, match="dy has shape"):
        layer.backward(reserve, y[1:])
    with pytest.raises(rb.GeometryError, match="reserve is from another network"):
        GRU.build().backward(reserve, y)
    layer.load_state_dict(GRU.weights(seed=1))
    with pytest.raises(rb.GeometryError, match="before these weights"):
        layer.backward(reserve, y)


def test_one_layer_needs_no_more_workspace_for_more_steps():
    layer = Net("lstm", 64, 64, way="both").build()
    short, long = (layer.plan((steps, 4, 64), 1).workspace_bytes for steps in (10**3, 10**9))
    assert short == long


@pytest.mark.parametrize("training", [False, True])
def test_the_smallest_limit_is_exact(training):
    layer, x = Net("gru", 30, 40, 2).build(), noise(9, 20, 30)
    run = layer.forward_training if training else layer
    with pytest.raises(rb.CapacityError) as refusal:
        run(x, memory_limit=100)
    smallest = refusal.value.smallest_limit_bytes
    assert layer.plan(x.shape, memory_limit=smallest, training=training).workspace_bytes == smallest
    assert_equal(run(x, memory_limit=smallest)[0], layer(x)[0])
    with pytest.raises(rb.CapacityError):
        run(x, memory_limit=smallest - 1)


@pytest.mark.parametrize(
    ("net", "shape", "split"),
    [
        (Net("lstm", 8, 8), (2, 1, 8), "nothing"),
        (Net("lstm", 64, 64, way="both"), (200, 1, 64), "directions"),
        (Net("lstm", 64, 64), (200, 64, 64), "batch"),
        (Net("lstm", 512, 1024), (50, 1, 512), "hidden units"),
    ],
)
def test_what_threads_split(net, shape, split):
    plan = net.build().plan(shape, machine=machine(cores=2))
    assert plan.split == json.loads(json.dumps(plan.to_dict()))["split"] == split
    assert (f"split by {split}" in str(plan)) == (plan.threads == 2)


def test_a_reserve_that_cannot_fit_is_refused_by_the_plan():
    with pytest.raises(rb.CapacityError, match="reserve"):
        LSTM.build().plan((10**9, 4, 3), memory_limit="1TiB", training=True)


def test_pickles():
    net, x = Net("gru", 3, 4, 2, "reverse", clip=0.5, reset_after=False), noise(2, 5, 3)
    layer = net.build(batch_first=True)
    stored = Path(__file__).with_name("recurrent_version_1.pickle").read_bytes()
    for data in (pickle.dumps(layer), stored):
        assert_equal(pickle.loads(data)(x), layer(x))


def test_several_threads_call_one_layer():
    layer, inputs = Net("lstm", 64, 128, 2).build(), [noise(n, 6, 64) for n in range(5, 45)]
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(layer, inputs)), list(map(layer, inputs)))


def test_denormals_are_flushed_in_the_call_only():
    layer = rb.RNN({"weight_ih": [[1]], "weight_hh": [[0.5]]}, nonlinearity="identity")
    y, h = layer(np.zeros((140, 1)), [[1]])
    assert y[120, 0] > 0 and parts(h)[0].item() == 0
    assert np.float32(1e-40) * np.float32(1) != 0


@pytest.mark.resident
def test_an_interrupt_stops_a_long_run():
    run_python("""
        import signal
        from recurrent_reference import Net
        layer, x = Net("lstm", 1, 1024).build(), noise(9, 1, 1)
        before = layer(x)[0]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            layer(np.zeros((400_000, 1, 1), np.float32))
        except KeyboardInterrupt:
            assert resident_bytes("VmHWM") < 800 << 20, "most of the output was written"
            assert (layer(x)[0] == before).all()
        else:
            raise SystemExit("not interrupted")
    """)


def test_the_example_learns():
    printed = run_python(f"exec(open({str(ROOT / 'examples/train_rnn.py')!r}).read())")
    losses = [float(line.split()[-1]) for line in printed.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 10
