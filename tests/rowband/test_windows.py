"""Sliding windows against a float64 reference, and the promises that they keep."""

import errno
import itertools
import pickle
import re
from unittest import mock

import numpy as np
import pytest
import reference
import zarr
from drafting import Draft
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_same_bits
from scaffold import conv, machine, noise, run_python

import rowband as rb
from rowband.machine.system import system
from rowband.planner.window_plans import Blending
from rowband.planner.windows import Axis


def starts(size, patch, overlap, convention):
    if convention == "nnunet":
        count = int(np.ceil((size - patch) / (patch * (1 - overlap)))) + 1
        return np.linspace(0, size - patch, count).round().astype(int)
    found = [0]
    while found[-1] + patch < size:
        found.append(min(found[-1] + max(int(patch * (1 - overlap)), 1), size - patch))
    return found


def blended(nets, x, patch, overlap=0.5, blend="gaussian", mirror=(), convention="monai"):
    """Whole arrays in float64. Each of `nets` is a function of a batch of windows."""
    lacking = [max(p - n, 0) for n, p in zip(x.shape[2:], patch, strict=True)]
    kept = [slice(n // 2, n // 2 + size) for n, size in zip(lacking, x.shape[2:], strict=True)]
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *((n // 2, n - n // 2) for n in lacking)])
    centres = [p // 2 if convention == "nnunet" else (p - 1) / 2 for p in patch]
    distances = zip(np.indices(patch), centres, patch, strict=True)
    weights = np.exp(-sum(((i - centre) / (p / 8)) ** 2 for i, centre, p in distances) / 2)
    if convention == "nnunet":
        weights = (10 * weights).astype(np.float16).astype(float)
    weights = np.maximum(weights, weights[weights > 0].min() if convention == "nnunet" else 1e-3)
    weights = weights if blend == "gaussian" else np.ones(patch)
    flips = [c for n in range(4) for c in itertools.combinations([a + 2 for a in mirror], n)]
    sums, total = 0, np.zeros(x.shape[2:])
    every = (starts(n, p, overlap, convention) for n, p in zip(total.shape, patch, strict=True))
    for corner in itertools.product(*every):
        box = ..., *(slice(at, at + p) for at, p in zip(corner, patch, strict=True))
        runs = [np.flip(net(np.flip(x[box], axes)), axes) for net in nets for axes in flips]
        sums = sums + np.zeros((*runs[0].shape[:2], *total.shape))
        sums[box] += np.mean(runs, 0) * weights
        total[box] += weights
    return (sums / total)[..., *kept]


def normed(classes=5, seed=0, axes=2):
    """A network whose answer depends on the window, with its function in float64."""
    weight = noise(classes, 2, *[3] * axes, seed=seed)
    sides = tuple(range(2, 2 + axes))

    def exact(x):
        y = reference.conv(x, weight, None, padding=1)
        return (y - y.mean(sides, keepdims=True)) / np.sqrt(y.var(sides, keepdims=True) + 1e-5)

    layer, norm = (getattr(rb, f"{kind}{axes}d") for kind in ("Conv", "InstanceNorm"))
    return rb.Pipeline([layer(weight, padding=1), norm()]), exact


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def smallest_limit(model, shape, **options):
    with pytest.raises(rb.CapacityError) as refusal:
        model.plan(shape, memory_limit=1, **options)
    return refusal.value.smallest_limit_bytes


def algorithms(plan):
    return [layer["algorithm"] for stage in plan.to_dict()["stages"] for layer in stage["layers"]]


@pytest.mark.parametrize("convention", ["monai", "nnunet"])
@pytest.mark.parametrize(
    ("size", "patch", "options"),
    [
        ((50, 61), (16, 24), {}),
        ((50, 61), (15, 23), {"overlap": 0.75, "mirror": (1,)}),
        ((33, 48), (16, 16), {"overlap": 0, "blend": "constant"}),
        ((9, 40), (16, 12), {"overlap": 0.25, "mirror": (0, 1)}),
        ((1, 5), (8, 8), {}),
        ((16, 16), (16, 16), {}),
        ((19, 14, 25), (8, 9, 12), {}),
        ((5, 20, 1), (8, 12, 4), {"overlap": 0.25, "mirror": (0, 1, 2)}),
    ],
)
def test_windows_agree_with_the_reference(size, patch, options, convention):
    nets, functions = zip(*(normed(5, seed, len(size)) for seed in range(2)), strict=True)
    x, options = noise(2, 2, *size), {**options, "convention": convention}
    y = rb.SlidingWindow(nets, patch, **options)(x)
    assert_close(y, blended(functions, x, patch, **options), 1e-5)


def test_the_batch_and_the_order_of_axes_change_no_bit():
    model = rb.Pipeline([rb.Normalize([1, 2], 3), rb.SlidingWindow(normed()[0], 16), rb.Softmax()])
    y = model(x := noise(3, 2, 30, 41))
    assert np.array_equal(model(x[1]), y[1])
    assert np.array_equal(model(np.moveaxis(x, 1, -1), channels_last=True), np.moveaxis(y, 1, -1))
    assert np.array_equal(
        model(np.moveaxis(x[2], 0, -1), channels_last=True), y[2].transpose(1, 2, 0)
    )
    assert model(x[:0]).shape == (0, 5, 30, 41)


def test_pointwise_layers_on_both_sides_join_the_windows():
    (net, exact), source = normed(), rb.Input(3)
    head = rb.SelectChannels([2, 0])(rb.Normalize([90, 100, 110], 50)(source))
    scores = rb.SlidingWindow(net, (16, 40))(head)
    chances = rb.Softmax()(scores)
    model = rb.Model(source, [scores, chances * 2, rb.ArgMax()(chances)])
    x = np.random.default_rng(0).integers(0, 256, (1, 3, 45, 31), np.uint8)
    assert algorithms(model.plan(x.shape)) == ["5 windows"]
    expected = blended([exact], (x[:, [2, 0]] - np.reshape([110, 90], (2, 1, 1))) / 50, (16, 40))
    made, doubled, labels = model(x)
    assert_close(made, expected, 1e-5)
    assert_close(doubled, 2 * softmax(expected), 1e-5)
    assert np.array_equal(labels, doubled.argmax(1, keepdims=True))
    outs = [np.empty(made.shape), np.empty(made.shape, np.int8), np.empty(labels.shape, np.uint8)]
    model(x, out=outs)
    assert all(map(np.array_equal, outs, [made, doubled.round(), labels]))


def test_volumes_become_labels_in_any_order_of_axes():
    net, exact = normed(axes=3)
    layers = rb.Normalize([1, 2], [3, 4]), rb.SlidingWindow(net, 8), rb.Softmax(), rb.ArgMax()
    model, x = rb.Pipeline(layers), noise(2, 13, 9, 20)
    assert algorithms(model.plan(x.shape)) == ["24 windows"]
    normal = (x - np.reshape([1, 2], (2, 1, 1, 1))) / np.reshape([3, 4], (2, 1, 1, 1))
    assert np.array_equal(labels := model(x), blended([exact], normal[None], (8, 8, 8)).argmax(1))
    target = zarr.zeros((13, 9, 20, 1), chunks=(5, 5, 5, 1), dtype="uint8")
    model(zarr.array(np.moveaxis(x, 0, -1), chunks=(6, 6, 6, 2)), out=target, channels_last=True)
    assert np.array_equal(target[..., 0], labels[0])
    with pytest.raises(rb.GeometryError, match="must be CDHW or NCDHW"):
        model(x[:, 0])


def test_other_layers_run_on_whole_arrays_around_the_windows():
    (net, _), before, after, source = normed(), conv(3, 2), conv(8, 2), rb.Input(3)
    first, second = rb.SlidingWindow(net, 16), rb.SlidingWindow(conv(5, 5), (12, 20))
    inner = second(rb.Activation("tanh")(first(before(source))))
    model, x = rb.Model(source, after(rb.concat(inner, source))), noise(2, 3, 37, 30)
    expected = after(np.concatenate([second(np.tanh(first(before(x)))), x], 1))
    assert_close(model(x), expected, 1e-5)


def test_models_from_files_serve_as_a_net_of_one_size_and_as_the_tail():
    first, second = Draft(), Draft()
    patch = first.input(noise(1, 4, 12, 16))
    net = first.load(first("Mul", first("Reshape", patch, [1, 4, 12, 16]), gain := noise(12, 16)))
    scores = second("Add", second.input(noise(1, 4, 2, 2)), bias := noise(4, 1, 1))
    tail = second.load(second("ArgMax", scores, axis=1, keepdims=0), free=True)
    model, x = rb.Pipeline([rb.SlidingWindow(net, (12, 16)), tail]), noise(2, 4, 30, 9)
    assert algorithms(model.plan(x.shape)) == ["4 windows"]
    assert np.array_equal(model(x), (blended([lambda v: v * gain], x, (12, 16)) + bias).argmax(1))


def test_values_may_steer_shapes_after_the_windows_but_not_within():
    draft = Draft()
    found = draft("NonZero", draft("Greater", draft.input(x := noise(1, 2, 20, 20)), 1.0))
    steered = draft.load(draft("Cast", found, to=1), free=True)
    windows = rb.SlidingWindow(normed()[0], 8)
    assert np.array_equal(rb.Pipeline([windows, steered])(x), np.nonzero(windows(x) > 1))
    with pytest.raises(rb.UnsupportedError, match="depend on the values"):
        rb.SlidingWindow(steered, 8)(x)


def test_windows_may_be_the_net_of_others():
    net, exact = normed()
    nested, x = rb.SlidingWindow(rb.SlidingWindow(net, 8), 20), noise(1, 2, 31, 25)
    assert_close(nested(x), blended([lambda v: blended([exact], v, (8, 8))], x, (20, 20)), 1e-5)


@pytest.mark.parametrize("size", [(40, 52), (10, 52)])
def test_a_net_may_scale_its_patch(size):
    x = noise(1, 2, *size)
    larger, smaller = rb.Upsample(3), rb.AvgPool2d(2)
    assert_close(rb.SlidingWindow(larger, 16)(x), larger(x), 1e-6)
    if size[0] > 16:
        assert_close(rb.SlidingWindow(smaller, 16)(x), smaller(x), 1e-6)


@pytest.mark.parametrize(
    ("size", "patch", "convention"),
    [
        ((70, 150), (32, 24), "monai"),
        ((70, 150), (32, 24), "nnunet"),
        ((17, 21, 25), (8, 10, 12), "nnunet"),
    ],
)
@pytest.mark.parametrize("has_scratch", [False, True])
def test_no_limit_changes_a_bit_and_the_smallest_is_exact(
    size, patch, convention, has_scratch, tmp_path
):
    net = normed(20, 0, len(size))[0]
    windows = rb.SlidingWindow(net, patch, mirror=[0], convention=convention)
    model, x = rb.Pipeline([windows, rb.Softmax()]), noise(2, 2, *size)
    expected, options = model(x, threads=1), {"scratch": tmp_path if has_scratch else None}
    least, most = smallest_limit(model, x.shape, **options), model.plan(x.shape).workspace_bytes
    with pytest.raises(rb.CapacityError, match=f"smallest that works is {least} bytes"):
        model(x, memory_limit=least - 1, **options)
    for limit in (least, (3 * least + most) // 4):
        plan = model.plan(x.shape, 3, limit, machine(cores=3), **options)
        assert plan.workspace_bytes <= limit
        assert (plan.scratch_bytes > 0, "blocks" in algorithms(plan)[0]) == (
            has_scratch,
            not has_scratch,
        )
        assert np.array_equal(model(x, plan=plan), expected)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_scratch", [False, True])
@pytest.mark.parametrize("patch", [(96, 128), (24, 16, 32)])
def test_a_large_windows_result_comes_in_regions_if_it_must(patch, has_scratch, tmp_path):
    net = conv(1, 120) if len(patch) == 2 else rb.Conv3d(noise(120, 1, 3, 3, 3), padding=1)
    windows, x = rb.SlidingWindow(net, patch, mirror=[1]), noise(1, *(n + 3 for n in patch))
    limit = (8 if has_scratch else 12) << 20  # a window's result alone is 5.6 MiB
    y = windows(x, memory_limit=limit, scratch=tmp_path if has_scratch else None)
    assert np.array_equal(y, windows(x))


def test_threads_that_share_the_adding_change_no_bit():
    windows, x = rb.SlidingWindow(conv(1, 100, 1), 256), noise(1, 300, 260)
    assert np.array_equal(windows(x, plan=windows.plan(x.shape, 3, None, machine())), windows(x, 1))


@given(st.data(), st.integers(2, 3), st.sampled_from(["monai", "nnunet"]))
def test_the_account_bounds_the_live_cells(data, rank, convention):
    sizes = st.tuples(st.integers(1, 24), st.integers(4, 9), st.sampled_from([0, 0.3, 0.5, 0.7]))
    axes = [
        Axis(n, p, p, share, convention) for n, p, share in (data.draw(sizes) for _ in range(rank))
    ]
    cuts = [data.draw(st.sampled_from(list(axis.cuts()))) for axis in axes]
    bound = Blending(axes, 1, 0, 1, 0).sums_bytes(cuts) // 4
    live, finished = (np.zeros([axis.extent for axis in axes], int) for _ in range(2))
    for block in itertools.product(*(itertools.pairwise(cut.edges) for cut in cuts)):
        met = (axis.windows(*span) for axis, span in zip(axes, block, strict=True))
        for window in itertools.product(*met):
            each = list(zip(axes, window, block, strict=True))
            live[
                *(
                    slice(max(a.places[i], lo), min(a.places[i] + a.span, hi))
                    for a, i, (lo, hi) in each
                )
            ] = 1
            assert live.sum() <= bound
            done = tuple(slice(*np.maximum(a.finished(i, *span), 0)) for a, i, span in each)
            finished[done] += live[done]
            live[done] = 0
    assert (finished == 1).all()
    assert not live.any()


class Counting:
    """A zarr array that notes the slices that it is asked for."""

    def __init__(self, array):
        self.array, self.keys = array, []
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks

    def __getitem__(self, key):
        self.keys.append(key)
        return self.array[key]

    def __setitem__(self, key, values):
        self.keys.append(key)
        self.array[key] = values


def test_zarr_arrays_are_moved_by_chunks():
    model = rb.Pipeline([rb.SlidingWindow(normed()[0], 16), rb.ArgMax()])
    x = noise(90, 100, 2).astype(float)
    expected = model(x, channels_last=True)
    source = Counting(zarr.array(x, chunks=(32, 32, 2)))
    target = Counting(zarr.zeros(expected.shape, chunks=(40, 64, 1), dtype="uint8"))
    model(source, out=target, channels_last=True)
    assert np.array_equal(target.array[...], expected)
    assert len(target.keys) == 6
    assert len(source.keys) == 3
    target.array[...] = 0
    limit = smallest_limit(model, x.shape, channels_last=True, streamed=True)
    model(source, out=target, channels_last=True, memory_limit=limit)
    assert np.array_equal(target.array[...], expected)


@pytest.mark.parametrize("is_full", [False, True])
def test_chunks_beyond_the_limit_wait_in_scratch(is_full, tmp_path):
    windows = rb.SlidingWindow(rb.Conv3d(noise(1, 1, 3, 3, 3), padding=1), (4, 64, 64), 0.25)
    x, chunks = noise(2, 1, 9, 150, 170), (1, 1, 2, 150, 160)
    source = Counting(zarr.array(x, chunks=chunks))
    target = Counting(zarr.zeros(x.shape, chunks=chunks, dtype="float32"))
    limit = smallest_limit(windows, x.shape, streamed=True, scratch=tmp_path)
    full = OSError(errno.ENOSPC, "full") if is_full else None
    with mock.patch.object(system, "reserve", wraps=system.reserve, side_effect=full):
        windows(source, out=target, memory_limit=limit, scratch=tmp_path)
    assert_same_bits(target.array[...], windows(x))
    for moves in (source.keys, target.keys):
        assert len(moves) > 20 if is_full else len(moves) == 20


def test_dask_arrays_give_a_lazy_result():
    import dask.array as da

    windows, x = rb.SlidingWindow(normed()[0], 16), noise(2, 2, 30, 40)
    lazy = windows(da.from_array(x, (1, 2, 15, 20)))
    assert np.array_equal(lazy.compute(scheduler="synchronous"), windows(x))


def test_progress_rises_to_its_total_and_may_stop_the_run():
    windows, x, seen = rb.SlidingWindow(normed()[0], 16, mirror=[0]), noise(2, 40, 40), []
    expected = windows(x, progress=lambda *pair: seen.append(pair))
    done, totals = zip(*seen, strict=True)
    assert len(done) > 16
    assert list(done) == sorted(set(done))
    assert set(totals) == {done[-1]}

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        windows(x, progress=interrupt)
    assert np.array_equal(windows(x), expected)


def test_a_pickle_gives_the_same_bits():
    nets = [normed(seed=seed)[0] for seed in range(2)]
    windows = rb.SlidingWindow(nets, (12, 16), (0.5, 0.25), "constant", [1], "nnunet")
    model, x = rb.Pipeline([windows, rb.Softmax()]), noise(2, 30, 30)
    assert np.array_equal(pickle.loads(pickle.dumps(model))(x), model(x))


def test_the_precision_reaches_the_net():
    net, x = conv(32, 32), noise(1, 32, 32, 32)
    y = rb.SlidingWindow(net, 32, blend="constant")(x, precision="fast")
    assert np.array_equal(y, net(x, precision="fast"))


def test_a_dry_run_counts_every_run_and_allocates_nothing():
    net, shape = normed(classes=100)[0], (2, 40_000, 30_000)
    plain, mirrored = (
        rb.Pipeline([rb.SlidingWindow(net, 256, mirror=axes), rb.ArgMax()]).plan(shape, 1, "4GiB")
        for axes in ((), (0, 1))
    )
    assert plain.output_shape == (1, 40_000, 30_000)
    assert plain.predicted_seconds > 312 * 234 * net.plan((2, 256, 256), 1).predicted_seconds
    assert 3 < mirrored.predicted_seconds / plain.predicted_seconds <= 4
    assert "73,008 windows × 4 runs" in str(mirrored)
    assert "stage 1: sliding windows" in str(mirrored)
    assert plain.layer_by_layer_bytes > 100 * 4 * 40_000 * 30_000
    assert "<svg" in mirrored.to_svg()


@pytest.mark.resident
@pytest.mark.parametrize("has_scratch", [False, True])
def test_the_peak_keeps_to_the_limit(has_scratch, tmp_path):
    code = """
        import sys
        folder, limit = sys.argv[1], 24 << 20
        windows = rb.SlidingWindow(conv(1, 100, 1), 96, convention="nnunet")
        model = rb.Pipeline([rb.Normalize(1, 2), windows, rb.Softmax(), rb.ArgMax()])
        model(noise(1, 100, 100))
        rb.release_memory()
        x = noise(1, 200, 1500)
        out = np.lib.format.open_memmap(f"{folder}/y.npy", "w+", np.uint8, x.shape)
        scratch = folder if sys.argv[2] == "True" else None
        print(peak_growth(lambda: model(x, 1, limit, out, scratch=scratch)) - limit)
    """
    assert int(run_python(code, tmp_path, has_scratch)) < 2 << 20


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"net": []}, rb.GeometryError, "must not be an empty list"),
        ({"net": np.sin}, TypeError, "must be a layer or a model"),
        ({"net": rb.Model(x := rb.Input(), [x, -x])}, rb.GeometryError, "one input and one output"),
        ({"patch": (8,)}, rb.GeometryError, "must be (height, width) or"),
        ({"patch": (8, 0)}, rb.GeometryError, "patch=0 must be at least 1"),
        ({"patch": 8.0}, TypeError, "must be a whole number"),
        ({"overlap": 1}, rb.GeometryError, "less than 1"),
        ({"overlap": (0.5,) * 3}, rb.GeometryError, "each of the 2 axes"),
        ({"blend": "linear"}, rb.GeometryError, "use one of gaussian, constant"),
        ({"mirror": True}, TypeError, "must list axes"),
        ({"mirror": (2,)}, rb.GeometryError, "must be at most 1"),
        ({"mirror": (1, 1)}, rb.GeometryError, "repeats an axis"),
        ({"convention": "torch"}, rb.GeometryError, "use one of monai, nnunet"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        rb.SlidingWindow(**{"net": conv(2, 2), "patch": 8, **options})


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (conv(3, 2), "does not take a patch of (1, 2, 8, 8)"),
        (conv(2, 2, padding=0), "makes (6, 6) of a patch of (8, 8)"),
        ([conv(2, 2), conv(2, 3)], "must agree in their results' shapes"),
    ],
)
def test_a_net_that_does_not_suit_is_refused(net, message):
    with pytest.raises(rb.GeometryError, match=re.escape(message)):
        rb.SlidingWindow(net, 8).plan((2, 20, 20))
