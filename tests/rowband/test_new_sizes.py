"""A new size repeats none of the work that needs no size, keeps next to nothing, and its history
and its batch change no bit."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from drafting import Draft
from reference import assert_same_bits
from scaffold import noise, run_python, squeeze_excite, unet

import rowband as rb
from rowband._importers.onnx.translator import OnnxBody
from rowband.engine.weights import Parameters
from rowband.planner.schedule import classes
from rowband.planner.sizes import table_bytes

SIDES = [(40, 48), (44, 52), (48, 40), (52, 56), (36, 60)]


def imported():
    """With batch norm to fold, and shape arithmetic."""
    d = Draft()
    x = d.input(noise(1, 3, 8, 8))
    y = d("Conv", x, noise(16, 3, 3, 3), pads=[1] * 4, strides=[2, 2])
    y = d("BatchNormalization", y, noise(16), noise(16), noise(16), 1 + abs(noise(16)))
    sizes = d("Concat", [1, 16], d("Shape", x, start=2), axis=0)
    y = d("Conv", d("Resize", d("Relu", y), "", "", sizes, mode="linear"), noise(3, 16, 1, 1))
    return d.check(d("InstanceNormalization", y, noise(3), noise(3)))


def counted(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_file_is_translated_once_and_its_weights_are_reordered_once():
    """Once for each algorithm, that is: a size may call for another."""
    with counted(Parameters, "_filters") as reorders:
        model = imported()  # which runs it once
        with counted(OnnxBody, "build") as builds:
            for sides in SIDES:
                model(noise(1, 3, *sides), 1)
    forms = [(step.name, step.method.label) for (_, step), _ in reorders.call_args_list]
    assert builds.call_count == 1
    assert 2 <= len(forms) == len(set(forms))


def test_norms_need_no_other_trace_from_one_cell_to_thousands():
    d = Draft()
    y = d("Conv", d.input(noise(1, 3, 8, 8)), noise(4, 3, 3, 3), pads=[1] * 4)
    y = d("InstanceNormalization", y, noise(4), noise(4))
    model = d.load(d("Conv", y, noise(3, 4, 1, 1)), free=True)
    with counted(OnnxBody, "build") as builds:
        for sides in (6, 6), (8, 200), (200, 20), (300, 300), (600, 700):
            model(noise(1, 3, *sides), 1)
    assert builds.call_count == 1


def test_similar_sizes_share_a_search():
    net = unet()
    with counted(classes, "best_schedule") as searches:
        for side in range(400, 440, 4):
            net(noise(3, side, 480), 1)
    assert searches.call_count <= 1


@pytest.mark.parametrize("make", [imported, unet, squeeze_excite])
def test_earlier_sizes_change_no_bit(make):
    used = make()
    for sides in [*SIDES, (4, 4), (8, 400), (200, 200), *SIDES[:2]]:
        x = noise(1, 3, *sides)
        assert_same_bits(used(x), make()(x, plan=make().plan(x.shape)))


def test_the_sizes_of_a_class_are_planned_once():
    net = unet()
    with counted(classes.Loan, "__init__") as made, counted(classes, "best_schedule") as searches:
        for sides in [(36, 40), (64, 36), (48, 60), (40, 64), (64, 64)]:
            net(noise(3, *sides), 1)
    assert made.call_count == 1 and searches.call_count <= 1


def test_a_limit_holds_for_a_larger_size_of_the_class():
    net, x = unet(), noise(3, 128, 128)
    with pytest.raises(rb.CapacityError) as refusal:
        net.plan(x.shape, 1, 1)
    least = refusal.value.smallest_limit_bytes
    net(x[:, :68, :68], 1, least - 1)
    with pytest.raises(rb.CapacityError):
        net(x, 1, least - 1)
    assert_same_bits(net(x, 1, least), net(x))


def test_threads_share_the_schedules_of_a_class():
    used, images = imported(), [noise(1, 3, side, 98 - side) for side in range(34, 64)]
    fresh = imported()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(used, images * 8))
    for result, x in zip(results, images * 8, strict=True):
        assert_same_bits(result, fresh(x))


def encoder(texts=2, length=9, width=32, heads=4):
    """Attention with a mask over the tokens, and then their mean."""
    d = Draft()
    x, mask = d.input(noise(texts, length, width)), d.input(noise(texts, length))

    def project(x, seed, columns=width):
        return d("MatMul", x, noise(width, columns, seed=seed) / 6)

    def split(seed, order):
        return d("Transpose", d("Reshape", project(x, seed), [0, 0, heads, -1]), perm=order)

    scores = d("MatMul", split(1, [0, 2, 1, 3]), split(2, [0, 2, 3, 1]))
    weights = d("Softmax", d("Add", scores, d("Unsqueeze", mask, [1, 2])), axis=-1)
    mixed = d("Transpose", d("MatMul", weights, split(3, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    y = d("LayerNormalization", d("Add", d("Reshape", mixed, [0, 0, width]), x), noise(width))
    outputs = y, d("Sigmoid", project(d("ReduceMean", project(y, 4), [1], keepdims=0), 5, 3))
    d.check(*outputs)
    return d.load(*outputs, free=True)


def test_a_batch_of_texts_is_translated_once_and_has_the_bits_of_each_text():
    model = encoder()
    with counted(OnnxBody, "build") as builds:
        for texts, length in (3, 7), (2, 40), (70, 12), (2, 700):
            feed = noise(texts, length, 32), noise(texts, length)
            for batch, alone in zip(model(feed), model([x[-1:] for x in feed]), strict=True):
                assert_same_bits(batch[-1:], alone)
    assert builds.call_count == 2  # for one text, and for several


@pytest.mark.parametrize("outputs", [1, 3, 24, 40, 100])
@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_a_flat_batch_has_the_bits_of_each_row(outputs, precision):
    d, x = Draft(), noise(3000, 300)
    y = d("Tanh", d("Gemm", d.input(x[:2]), noise(300, 6) / 9, noise(6)))
    model = d.load(d("Sigmoid", d("MatMul", y, noise(6, outputs))), free=True)
    for rows in 1, 5, 64:
        assert_same_bits(model(x[:rows], precision=precision), model(x, precision=precision)[:rows])


def test_a_pad_that_is_nothing_at_one_size_changes_no_bit_there():
    d = Draft()
    x = d.input(noise(1, 3, 30, 30))
    extra = d("Mod", d("Neg", d("Shape", x, start=2)), [8])
    y = d("Conv", x, noise(16, 3, 3, 3), pads=[1] * 4)
    y = d("Pad", y, d("Concat", [0] * 6, extra, axis=0), mode="reflect")
    y = d("Conv", y, noise(8, 16, 1, 1))
    used, x = d.load(y, free=True), noise(1, 3, 32, 32)
    used(x[..., :30, :30])
    assert_same_bits(used(x), d.load(y, free=True)(x))


def with_constants_for_each_length():
    """The length lies in the channels, so the gains are written out along it."""
    d = Draft()
    y = d("Softmax", d.input(noise(1, 64, 50)), axis=2)
    return d.load(d("Mul", y, noise(1, 64, 1)), free=True)


def test_the_constants_of_a_size_count_towards_the_limit_and_are_not_kept():
    model, length = with_constants_for_each_length(), 20_000
    gain_bytes = 4 * 64 * length
    assert model.plan((1, 64, length), 1).workspace_bytes > gain_bytes
    tracemalloc.start()
    try:
        for more in range(1, 8):
            model(np.ones((1, 64, length + more), np.float32), 1)
        gc.collect()
        assert gain_bytes < tracemalloc.get_traced_memory()[0] < 2 * gain_bytes
        rb.release_memory()
        assert tracemalloc.get_traced_memory()[0] < gain_bytes / 8
    finally:
        tracemalloc.stop()


def test_broadcasts_that_are_joined_are_held_once():
    d, side, count = Draft(), 340, 8
    x = d.input(noise(1, 1, side, side))
    planes = (d("Expand", [float(level)], d("Shape", x)) for level in range(count))
    model = d.load(d("Add", x, d("Concat", *planes, axis=1)), free=True)
    sized, _ = model._session.sized(d.shape(x), False)
    assert table_bytes(sized.slots) < 1.5 * count * d.feed[x].nbytes
    levels = np.arange(count, dtype=np.float32)[:, None, None]
    assert_same_bits(model(d.feed[x]), d.feed[x] + levels)


@pytest.mark.resident
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_long_signal_is_resized_within_a_small_limit(mode):
    code = f"""
        from drafting import Draft

        def mebibytes(key):
            lines = open("/proc/self/status").read().splitlines()
            return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024

        d, weight = Draft(), np.ones((1, 1, 1))
        y = d.input(noise(1, 1, 9))
        y = d.known("Conv", [y, weight], [None])[0]
        y = d.known("Resize", [y, "", [1, 1, 2.7]], [None], mode="{mode}")[0]
        model, x = d.load(y, free=True), np.arange(4_000_000, dtype=np.float32)[None, None]
        out = np.ones(model.plan(x.shape, 1, "8MiB").output_shape, np.float32)
        open("/proc/self/clear_refs", "w").write("5")
        before = mebibytes("VmRSS")
        model(x, 1, "8MiB", out)
        assert mebibytes("VmHWM") - before < 12
        assert abs(out[0, 0] - np.arange(out.size) / np.float32(2.7)).max() < 2
    """
    run_python(code)
