"""Models of volumes keep the promises of pictures."""

import pickle

import dask.array as da
import numpy as np
import pytest
import reference
import zarr
from drafting import Draft, algorithms
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_same_bits
from scaffold import in_scratch, machine, noise, other_plans, run_python

import rowband as rb


def conv(inputs, outputs, size=3, **options):
    weight = noise(outputs, inputs, size, size, size) * np.sqrt(1.5 / (inputs * size**3))
    return rb.Conv3d(weight, noise(outputs) / 10, padding=size // 2, **options)


def unet(norm=False):
    x = rb.Input(2)
    fine = conv(2, 16, activation="relu")(x)
    coarse = conv(16, 24)(rb.MaxPool3d(2)(fine))
    coarse = rb.LeakyReLU()(rb.InstanceNorm3d()(coarse) if norm else coarse)
    back = rb.ConvTranspose3d(noise(24, 16, 2, 2, 2) / 5, stride=2)(coarse)
    return rb.Model(x, conv(32, 3)(rb.concat(fine, back)))


X = noise(2, 2, 20, 44, 18)


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "with a norm"])
def case(request):
    net = unet(request.param)
    return net, net(X)


def test_against_float64():
    def by(layer, x):
        return reference.conv(x, layer.weight, layer.bias, padding=1)

    fine = np.maximum(by(conv(2, 16), X), 0)
    coarse = reference.ACTIVATIONS["leaky_relu"](by(conv(16, 24), reference.max_pool(fine, 2)))
    back = reference.conv_transpose(coarse, noise(24, 16, 2, 2, 2) / 5, stride=2)
    expected = by(conv(32, 3), np.concatenate([fine, back], 1))
    assert_close(unet()(X), expected)
    assert_close(unet()(X, precision="fast"), expected, 2e-3)


def test_any_schedule_batch_and_pickle(case, tmp_path):
    net, y = case
    for plan in (*other_plans(net, X.shape, 6), *in_scratch(net, X.shape, tmp_path)):
        assert_same_bits(net(X, plan=plan), y)
    assert_same_bits(net(X[1]), y[1])
    assert_same_bits(pickle.loads(pickle.dumps(net))(X), y)


def test_any_layout_of_the_arrays(case):
    net, y = case
    last = np.ascontiguousarray(np.moveaxis(X, 1, -1))
    assert_same_bits(np.moveaxis(net(last, channels_last=True), -1, 1), y)
    assert_same_bits(np.moveaxis(net(last[0], channels_last=True), -1, 0), y[0])
    wide = np.pad(X, [(0, 0)] * 4 + [(1, 2)])
    for x in (
        np.asfortranarray(X),
        wide[..., 1:-2],
        X[..., ::-1].copy()[..., ::-1],
        X.astype(">f8"),
    ):
        assert_same_bits(net(x), y)
    room = np.zeros((*y.shape[:-1], 30), np.float32)
    for out in (np.empty(y.shape, np.float32, "F"), room[..., 5:23]):
        assert_same_bits(net(X, out=out), y)
    assert not room[..., :5].any() and not room[..., 23:].any()


def test_the_smallest_limit_is_exact(case, tmp_path):
    net, y = case
    with pytest.raises(rb.CapacityError) as refusal:
        net(X, memory_limit=1, scratch=tmp_path)
    least = refusal.value.smallest_limit_bytes
    assert_same_bits(net(X, memory_limit=least, scratch=tmp_path), y)
    with pytest.raises(rb.CapacityError):
        net(X, memory_limit=least - 1, scratch=tmp_path)


def test_zarr_and_dask(case):
    net, y = case
    source = zarr.array(X, chunks=(1, 2, 8, 16, 8))
    out = zarr.zeros(y.shape, chunks=(1, 3, 8, 8, 8), dtype="f")
    net(source, out=out, memory_limit="6MiB")
    assert_same_bits(out[...], y)
    lazy = net(da.from_array(X, (1, 2, 10, 22, 9)))
    assert lazy.npartitions > 2
    assert_same_bits(lazy.compute(scheduler="synchronous"), y)
    last = net(da.from_array(np.moveaxis(X[0], 0, -1), (10, 22, 9, 1)), channels_last=True)
    assert_same_bits(np.moveaxis(last.compute(scheduler="synchronous"), -1, 0), y[0])


def test_the_dry_run_of_a_huge_volume():
    plan = unet().plan((2, 2000, 3000, 1000), 2, "256MiB", machine(memory_bytes=1 << 40))
    assert plan.output_shape == (3, 2000, 3000, 1000) and plan.workspace_bytes <= 256 << 20
    assert "16x2000x3000x1000" in plan.report(full=True) and "<svg" in plan.to_svg()
    workers = unet().plan((2, 64, 64, 32), mesh=4).sharding.workers
    assert sum(np.prod(np.diff(each.piece["output"])) for each in workers) == 3 * 64 * 64 * 32


@pytest.mark.heavy
def test_the_process_keeps_to_the_limit(tmp_path):
    run_python(
        """
        import sys
        first, second = (rb.Conv3d(noise(24, n, 3, 3, 3), padding=1) for n in (1, 24))
        net = rb.Pipeline([first, rb.InstanceNorm3d(), second, rb.InstanceNorm3d(), rb.ArgMax()])
        x, out = noise(1, 96, 96, 96), np.ones((1, 96, 96, 96), np.uint8)
        net(x[:, :9, :9, :9])
        growth = peak_growth(lambda: net(x, 2, "16MiB", out, scratch=sys.argv[1]))
        assert growth < 24 << 20, growth
        """,
        tmp_path,
    )


def test_pad_to_fit_and_the_nearest_sizes():
    x = X[:, :, :19, :, :17]
    with pytest.raises(rb.GeometryError, match=r"depth 18 or 20 \(not 19\), width 16 or 18"):
        unet()(x)
    padded = reference.pad(x, ((0, 1), (0, 0), (0, 1)), "reflect")
    assert_close(unet()(x, pad_to_fit="reflect"), unet()(padded)[:, :, :19, :, :17], 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rb.conv3d(noise(4, 4, 4), noise(1, 1, 1, 1, 1)), "CDHW or NCDHW; a gray"),
        (lambda: rb.conv2d(noise(1, 1, 4, 4, 4), noise(1, 1, 1, 1)), "CHW or NCHW"),
        (lambda: rb.Conv3d(noise(1, 1, 3, 3)), "depth, height, width"),
        (lambda: rb.Conv3d(noise(1, 1, 3, 3, 3), stride=(1, 2)), "each of depth, height and width"),
        (lambda: conv(1, 1).plan((2, 4, 4, 4)), "2 channels"),
        (lambda: rb.conv3d(noise(1, 2, 9, 9), noise(1, 1, 3, 3, 3)), "kernel depth 3"),
        (lambda: rb.Pipeline([conv(1, 1), rb.MaxPool2d(2)])(noise(1, 4, 4, 4)), "must be NCHW"),
        (lambda: rb.Pipeline([conv(1, 4), rb.PixelShuffle(2)])(noise(1, 4, 4, 4)), "must be NCHW"),
        (lambda: rb.Pipeline([conv(1, 1), rb.Pad((1, 2))])(noise(1, 4, 4, 4)), "must be NCHW"),
    ],
)
def test_a_picture_is_not_taken_for_a_volume(call, message):
    with pytest.raises(rb.GeometryError, match=message):
        call()


def test_the_other_layers_take_volumes_as_they_are():
    x = noise(4, 5, 6, 7)
    layers = rb.BatchNorm3d(np.zeros(4), np.ones(4), eps=0), rb.Pad(1), rb.Upsample(2), rb.Crop(2)
    y = rb.Pipeline([*layers, rb.Resize((5, 6, 7)), rb.SelectChannels([2, 0])])(x)
    assert_same_bits(y, x[[2, 0]])


def _spatial(draft, x, draw, values):
    return [draw(st.sampled_from(values)) for _ in draft.shape(x)[2:]]


def _gate(draft, x, draw):
    axes = draw(st.sampled_from([[2, 3, 4], [1], [2], [3, 4], [4]]))
    return draft("Mul", x, draft("Sigmoid", draft("ReduceMean", x, np.int64(axes))))


def _slice(draft, x, draw):
    axis, step = draw(st.integers(2, 4)), draw(st.sampled_from([1, 2, -1]))
    start, end = (-1, -99) if step < 0 else (draft.shape(x)[axis] // 3, 99)
    return draft("Slice", x, *(np.int64([n]) for n in (start, end, axis, step)))


def _pad(draft, x, draw):
    before, after = (_spatial(draft, x, draw, [0, 1]) for _ in range(2))
    mode = draw(st.sampled_from(["constant", "edge", "wrap"]))
    return draft("Pad", x, np.int64([0, 0, *before, 0, 0, *after]), mode=mode)


def _resize(draft, x, draw):
    sizes = np.int64([*draft.shape(x)[:2], *_spatial(draft, x, draw, [1, 4, 6, 7])])
    return draft("Resize", x, "", "", sizes, mode=draw(st.sampled_from(["linear", "nearest"])))


def _add_constant(draft, x, draw):
    return draft("Add", x, noise(*(draw(st.sampled_from([1, n])) for n in draft.shape(x)[1:])))


def _tokens(draft, x, _):
    images, channels, *sides = draft.shape(x)
    tokens = draft("Transpose", draft("Reshape", x, np.int64([0, 0, -1])), perm=[0, 2, 1])
    mixed = draft("Transpose", draft("MatMul", tokens, noise(channels, 8) / 3), perm=[0, 2, 1])
    return draft("Reshape", mixed, np.int64([images, 8, *sides]))


def _groups(draft, x, _):
    rows = draft("Reshape", x, np.int64([0, 2, -1]))
    rows = draft("InstanceNormalization", rows, noise(2), noise(2, seed=1), epsilon=0.1)
    return draft("Reshape", rows, np.int64(draft.shape(x)))


def _convolve(draft, x, _):
    return draft("Conv", x, noise(8, draft.shape(x)[1], 3, 1, 3) / 8, pads=[1, 0, 1] * 2)


ON_BANDS = [_gate, _slice, _pad, _resize, _add_constant, _tokens, _groups, _convolve]
ON_BANDS.append(lambda draft, x, _: draft("Softmax", x, axis=1))
OTHERS = [
    lambda draft, x, draw: draft("Transpose", x, perm=[0, 1, *draw(st.permutations([2, 3, 4]))]),
    lambda draft, x, draw: draft("Concat", x, x, axis=draw(st.integers(1, 4))),
    lambda draft, x, draw: draft("Softmax", x, axis=draw(st.integers(2, 4))),
    lambda draft, x, _: draft("MatMul", x, draft("Transpose", x, perm=[0, 1, 2, 4, 3])),
]


@pytest.mark.parametrize("whole", [False, True])
@given(data=st.data())
def test_onnx_graphs(whole, data):
    draft, sides = Draft(), data.draw(st.tuples(*[st.sampled_from([2, 5, 6] + [1] * whole)] * 3))
    x = _convolve(draft, draft.input(noise(data.draw(st.integers(1, 2)), 3, *sides)), None)
    steps = data.draw(st.lists(st.sampled_from(ON_BANDS + OTHERS * whole), min_size=1, max_size=4))
    for step in steps:
        x = step(draft, x, data.draw)
    model = draft.check(x)
    assert_close(draft.load(x, free=True)(draft.feed), model(draft.feed), 1e-5)
    if not whole and len(steps) == 1:
        used = algorithms(model, {name: each.shape for name, each in draft.feed.items()})
        assert not any("NumPy" in each for each in used), used


def test_a_quantised_convolution_is_exact():
    rng, draft = np.random.default_rng(0), Draft()
    x = draft.input(rng.integers(0, 256, (1, 12, 5, 6, 7), np.uint8))
    weight = rng.integers(-127, 128, (9, 12, 3, 2, 3), np.int8)
    draft.check(draft("ConvInteger", x, weight, np.uint8(7), pads=[1] * 6), tolerance=0)


@pytest.mark.parametrize("axis", [1, 2, 3, 4])
def test_what_comes_before_a_convolution_ignores_the_batch(axis):
    draft, x = Draft(), noise(2, 8, 5, 6, 7)
    net = draft.load(_convolve(draft, draft("Softmax", draft.input(x), axis=axis), None), free=True)
    assert_same_bits(net(x[1:]), net(x)[1:])


@pytest.mark.parametrize(
    "layer", [rb.InstanceNorm3d(), rb.Upsample(2, mode="trilinear"), rb.ReduceChannels("mean")]
)
def test_a_lone_layer_keeps_a_batch_of_volumes_on_bands(layer):
    x = noise(2, 4, 6, 10, 12)
    assert_same_bits(layer(x[1:]), layer(x)[1:])
    assert "NumPy" not in layer.plan((2, 4, 200, 200, 200), memory_limit="1GiB").report(full=True)


@pytest.mark.parametrize("amounts", [(4, 4), (0, 3)])
def test_a_pad_of_channels_stays_on_bands(amounts):
    draft = Draft()
    x = _convolve(draft, draft.input(noise(2, 3, 5, 6, 7)), None)
    pads = np.int64([[0, count, 0, 0, 0] for count in amounts]).ravel()
    model = draft.check(_convolve(draft, draft("Pad", x, pads, np.float32(2)), None))
    used = algorithms(model, {name: each.shape for name, each in draft.feed.items()})
    assert not any("NumPy" in each for each in used), used


def test_channels_last_changes_no_bit_of_a_shuffled_result():
    draft, x = Draft(), noise(1, 16, 3, 1, 2)
    y = draft("Conv", draft.input(x), noise(3, 16, 3, 3, 1), noise(3), pads=[1, 1, 0] * 2)
    y = draft("Reshape", draft("Conv", y, noise(4, 3, 1, 1, 1)), np.int64([1, 2, 2, 3, 1, 2]))
    y = draft("Reshape", draft("Transpose", y, perm=[0, 1, 3, 4, 2, 5]), np.int64([1, 2, 3, 2, 2]))
    net = draft.load(draft("BatchNormalization", y, *[noise(2)] * 3, abs(noise(2)) + 1))
    last = net(np.moveaxis(x, 1, -1).copy(), channels_last=True)
    assert_same_bits(np.moveaxis(last, -1, 1), net(x))
