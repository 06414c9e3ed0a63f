"""What does not fit the memory limit goes to a scratch file, which changes nothing else."""

import contextlib
import errno
import functools
import itertools
import json
import os
import shutil
import tempfile
from unittest import mock

import dask.array as da
import numpy as np
import onnx.parser
import pytest
from drafting import Draft, Sliced
from growing import Grower
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_same_bits
from scaffold import chain, conv, in_scratch, machine, noise, run_python, squeeze_excite, with_norms

import rowband as rb
from rowband._calls.requests import SharedFolder
from rowband._graph import values

HUGE = 1, 3, 20000, 20000


@pytest.mark.parametrize("make", [with_norms, squeeze_excite])
def test_the_bits_are_the_same(make, tmp_path):
    net, x = make(), noise(2, 3, 150, 210)
    y = net(x)
    for plan in in_scratch(net, x.shape, tmp_path):
        assert plan.scratch_bytes
        assert_same_bits(net(x, plan=plan), y)
    out = Sliced(np.empty_like(y))
    net(Sliced(x), memory_limit="2MiB", scratch=tmp_path, out=out)
    assert_same_bits(out.array, y)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("groups", [1, 5, 20])
def test_moments_of_cells_lose_nothing_to_a_large_mean(groups):
    x = noise(2, 20, 37, 75) + np.float32(1000)
    grouped = x.astype(float).reshape(2, groups, -1)
    expected = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(
        grouped.var(2, keepdims=True) + 1e-5
    )
    layer = rb.GroupNorm(groups) if groups < 20 else rb.InstanceNorm2d()
    assert "moments" in str(layer.plan(x.shape))
    assert_close(layer(x), expected.reshape(x.shape), 1e-4)


def test_time_is_linear_in_depth_and_more_memory_is_slower_only_to_spare_the_disk(tmp_path):
    def plan(depth, limit):
        server = rb.Machine("avx512", 2, 48 << 10, 1 << 20, 32 << 20, 1 << 40)
        return with_norms(depth).plan(HUGE, 2, limit, server, scratch=tmp_path)

    deep = plan(12, "1GiB")
    # Recomputing pays only near the input, so it is a little over 2. With no scratch it is near 4.
    assert plan(24, "1GiB").predicted_seconds < 2.6 * deep.predicted_seconds
    plans = [plan(16, limit) for limit in ("16MiB", "1GiB", "30GiB", "60GiB", "200GiB")]
    for less, more in itertools.pairwise(plans):
        spares_disk = less.scratch_bytes and not more.scratch_bytes
        assert more.predicted_seconds <= (4 / 3 if spares_disk else 1.05) * less.predicted_seconds
    assert plans[0].scratch_bytes >= plans[1].scratch_bytes > plans[-1].scratch_bytes == 0
    assert json.loads(json.dumps(plans[1].to_dict()))["scratch_bytes"] == plans[1].scratch_bytes
    assert "GiB on disk" in str(deep)


def test_without_a_folder_no_disk_is_touched():
    net = with_norms()
    assert net.plan(HUGE, memory_limit="1GiB").scratch_bytes == 0
    with mock.patch("tempfile.TemporaryFile", side_effect=AssertionError):
        assert net(noise(3, 200, 200), memory_limit="1MiB").shape == (3, 200, 200)


def flipping():
    d = Draft()
    y = d("Conv", d.input(noise(1, 3, 64, 64)), noise(16, 3, 1, 1))
    return d, d("Conv", d("Slice", y, [-1], [-(2**62)], [2], [-1]), noise(3, 16, 1, 1))


def test_a_refusal_names_the_cause_and_what_would_help(tmp_path):
    draft, y = flipping()
    model, shape = draft.load(y), (1, 3, 3000, 4000)
    with pytest.raises(rb.CapacityError, match=r"that 'Slice\w+' reads; with scratch") as refusal:
        model.plan(shape, memory_limit="64MiB")
    assert model.plan(shape, memory_limit=refusal.value.smallest_limit_bytes).scratch_bytes == 0
    with pytest.raises(rb.CapacityError) as refusal:
        model.plan(shape, memory_limit="8KiB", scratch=tmp_path)
    least = refusal.value.smallest_limit_bytes
    assert (
        model.plan(shape, memory_limit=least, scratch=tmp_path).workspace_bytes == least < 4 << 20
    )
    stuck = draft.load(draft("Relu", draft("Transpose", draft("CumSum", y, 2), perm=[0, 1, 3, 2])))
    with pytest.raises(
        rb.CapacityError, match=r"'CumSum\w+' \(cumsum\), which runs on whole arrays$"
    ):
        stuck.plan(shape, memory_limit="64MiB", scratch=tmp_path)


def test_a_bad_folder(tmp_path):
    (tmp_path / "file").touch()
    bad = {
        tmp_path / "none": FileNotFoundError,
        tmp_path / "file": NotADirectoryError,
        7: TypeError,
    }
    for scratch, kind in bad.items():
        with pytest.raises(kind, match="scratch"):
            conv(3, 3)(noise(3, 8, 8), scratch=scratch)


def free_space(size_bytes):
    usage = shutil.disk_usage(".")._replace(free=size_bytes)
    return mock.patch("shutil.disk_usage", return_value=usage)


def smallest_limit(run):
    with pytest.raises(rb.CapacityError) as refusal:
        run(memory_limit=1)
    return refusal.value.smallest_limit_bytes


@contextlib.contextmanager
def scratch_files():
    with mock.patch("tempfile.TemporaryFile", wraps=tempfile.TemporaryFile) as opened:
        yield opened


def test_each_call_keeps_to_the_free_space_that_it_finds(tmp_path):
    net, x = with_norms(20), noise(3, 280, 280)
    limits = {"memory_limit": "4MiB", "threads": 1, "scratch": tmp_path}
    y, wanted = net(x), net.plan(x.shape, **limits).scratch_bytes
    assert wanted
    for free, uses_disk in [(wanted, True), (1000, False), (1 << 40, True)]:
        with free_space(free), scratch_files() as opened:
            assert_same_bits(net(x, **limits), y)
            assert opened.called == uses_disk
            assert net.plan(x.shape, **limits).scratch_bytes == wanted * uses_disk


def test_free_space_that_makes_no_difference_costs_nothing(tmp_path):
    net, x = with_norms(20), noise(3, 280, 280)
    plans = []
    for free in (1 << 30, 1 << 29, 1 << 40):
        with free_space(free):
            plans.append(net.plan(x.shape, 1, "4MiB", scratch=tmp_path))
    assert plans[0].scratch_bytes and plans[0] is plans[1] is plans[2]
    net(x, scratch=tmp_path)
    with mock.patch("shutil.disk_usage", side_effect=AssertionError):
        net(x, scratch=tmp_path)


@pytest.mark.posix
def test_a_new_memmap_for_the_result_has_first_claim_on_the_disk(tmp_path):
    net, x = with_norms(20), noise(3, 280, 280)
    limits = {"memory_limit": "4MiB", "threads": 1, "scratch": tmp_path}
    out = np.memmap(tmp_path / "out", np.float32, "w+", shape=x.shape)
    if os.stat(out.filename).st_blocks * 512 >= out.nbytes:
        pytest.skip("this file system leaves no holes")
    wanted = net.plan(x.shape, **limits).scratch_bytes
    with free_space(out.nbytes), scratch_files() as opened:
        net(x, out=out, **limits)
        assert not opened.called
    assert_same_bits(out, net(x))
    with free_space(wanted):
        assert net.plan(x.shape, **limits).scratch_bytes == wanted
        shared = limits | {"scratch": SharedFolder(str(tmp_path), 1)}
        assert net.plan(x.shape, **shared).scratch_bytes < wanted


def test_a_disk_that_takes_only_some_images_still_lowers_the_smallest_limit(tmp_path):
    draft, x = Draft(), noise(1, 3, 400, 400)
    first = draft.input(x)
    images = [draft.known("Conv", [first, noise(16, 3, 1, 1, seed=i)], [None])[0] for i in range(4)]
    flipped = [draft.known("Slice", [y, [-1], [-(2**62)], [2], [-1]], [None])[0] for y in images]
    run = functools.partial(draft.load(*draft.known("Max", flipped, [None])), x, scratch=tmp_path)
    y, image_bytes, limits = run(), 4 * 16 * 400 * 400, []
    for images_free in (0, 2.5, 10):
        with free_space(int(images_free * image_bytes)):
            limits.append(smallest_limit(run))
            assert_same_bits(run(memory_limit=limits[-1]), y)
    assert limits[0] - image_bytes > limits[1] > limits[2] + image_bytes / 2
    with free_space(0), pytest.raises(rb.CapacityError, match=r"with more room in scratch=.* 0 B"):
        run(memory_limit=limits[2])


@pytest.mark.parametrize("limit", ["16MiB", "256MiB", "2GiB"])
@pytest.mark.parametrize("make", [lambda: chain(64, 30), with_norms, squeeze_excite])
def test_disk_is_used_only_where_it_saves_a_quarter_of_the_time(make, limit, tmp_path):
    plan = functools.partial(make().plan, (3, 4000, 6000), 2, limit, machine(cores=2))
    offered, without = plan(scratch=tmp_path), plan()
    share = 0.75 if offered.scratch_bytes else 1
    assert offered.predicted_seconds <= share * without.predicted_seconds


@given(seed=st.integers(0, 2**32))
def test_the_smallest_limit_that_a_refusal_names_runs(seed, tmp_path_factory):
    grower = Grower(seed)
    net, x = grower.grow(grower.pick(2, 4, 8))[0], grower.x
    wrap, outs = grower.pick(np.asarray, Sliced), [np.full_like(y, np.nan) for y in net(x)]
    scratch = grower.pick(None, *[tmp_path_factory.getbasetemp()] * 3)
    options = {"threads": grower.pick(1, 2, 3), "scratch": scratch, "out": list(map(wrap, outs))}
    run = functools.partial(net, wrap(x), **options)
    with free_space(grower.pick(0, 100_000, 1 << 40, 1 << 40)):
        run(memory_limit=smallest_limit(run))
    for out, y in zip(outs, net(x), strict=True):
        assert_same_bits(out, y)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_smallest_limit_runs_when_a_small_image_goes_to_scratch(threads, tmp_path):
    net, x = rb.Pipeline([conv(3, 64), conv(64, 8, 7)]), noise(1, 3, 30, 30)
    run = functools.partial(net, x, threads, scratch=tmp_path)
    assert_same_bits(run(memory_limit=smallest_limit(run)), net(x))


@pytest.mark.parametrize("with_scratch", [False, True])
def test_the_smallest_limit_of_a_loop_runs(with_scratch, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20]>
        g (float[1, 8, H, W] x) => (float[1, 8, H, W] y)
        <int64 rounds = {2}, bool on = {1}, int64[1] last = {-1}, int64[1] far = {-9999},
         int64[1] rows = {2}> {
            y = Loop (rounds, on, x) <body = b (int64 i, bool c, float[1, 8, H, W] s)
                => (bool d, float[1, 8, H, W] t) {
                d = Identity (c)
                p = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (s)
                f = Slice (p, last, far, rows, last)
                t = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (f)
            }>
        }""")
    net, x = rb.load(model.SerializeToString()), noise(1, 8, 300, 300)
    run = functools.partial(net, x, scratch=tmp_path if with_scratch else None)
    assert_same_bits(run(memory_limit=smallest_limit(run)), net(x))


def test_a_full_disk_is_found_before_the_work(tmp_path):
    net, x = with_norms(), noise(3, 150, 210)
    plan, out = in_scratch(net, x.shape, tmp_path)[0], np.zeros_like(x)
    with (
        free_space(plan.scratch_bytes - 1),
        pytest.raises(rb.CapacityError, match=r"must hold .* free; choose another"),
    ):
        net(x, plan=plan, out=out)
    assert not out.any()


@pytest.mark.posix
def test_a_disk_that_fills_meanwhile_stops_the_run_and_keeps_nothing(tmp_path):
    code = """
        import os, resource, sys
        net, x = with_norms(), noise(3, 150, 210)
        plan = in_scratch(net, x.shape, sys.argv[1])[0]
        resource.setrlimit(resource.RLIMIT_FSIZE, (plan.scratch_bytes // 3, -1))
        before = os.listdir("/proc/self/fd")
        try:
            net(x, plan=plan)
        except rb.CapacityError as error:
            print(error, os.listdir("/proc/self/fd") == before)
    """
    said = run_python(code, tmp_path)
    assert f"ran out: {os.strerror(errno.EFBIG)}" in said and said.endswith("True\n")


def test_no_file_outlives_a_killed_process(tmp_path):
    code = """
        import os, sys
        net, x = with_norms(), noise(3, 150, 210)
        plan = in_scratch(net, x.shape, sys.argv[1])[0]
        net(x, plan=plan, progress=lambda *_: os.kill(os.getpid(), 9))
    """
    run_python(code, tmp_path, succeed=False)
    assert not os.listdir(tmp_path)


def test_a_small_input_that_is_repeated_is_never_whole():
    draft, x = Draft(), noise(1, 3, 400, 500)
    (y,) = draft.known("Unsqueeze", [draft.input(x), np.array([2])], [None])
    (y,) = draft.known("Tile", [y, np.array([1, 1, 16, 1, 1])], [None])
    (y,) = draft.known("Reshape", [y, np.array([1, 48, 400, 500])], [None])
    (y,) = draft.known("DepthToSpace", [y], [None], blocksize=4, mode="CRD")
    assert_same_bits(draft.load(y)(x, memory_limit="4MiB"), x.repeat(4, 2).repeat(4, 3))


@pytest.mark.resident
def test_resident_memory_stays_within_the_limit(tmp_path):
    code = """
        import sys
        net, x = with_norms(20), noise(3, 1000, 1000)
        out, plan = np.ones_like(x), net.plan(x.shape, memory_limit="8MiB", scratch=sys.argv[1])
        print(plan.scratch_bytes, peak_growth(lambda: net(x, plan=plan, out=out)))
    """
    on_disk, growth = map(int, run_python(code, tmp_path).split())
    assert growth < 12 << 20 < 60 << 20 < on_disk


@pytest.mark.resident
def test_the_search_keeps_little_of_the_tilings_that_lost(tmp_path):
    code = """
        import sys
        net = with_norms(8)
        net.plan((3, 64, 64))
        print(peak_growth(lambda: net.plan((3, 4000, 4000), 1, "64MiB", scratch=sys.argv[1])))
    """
    assert int(run_python(code, tmp_path)) < 10 << 20


@pytest.mark.parametrize("make", [with_norms, squeeze_excite])
@pytest.mark.parametrize("large", [1, values.LARGE_ELEMENTS])
def test_dask_shares_out_the_sums(make, large):
    with mock.patch.object(values, "LARGE_ELEMENTS", large):
        net, x = make(), noise(2, 3, 150, 210)
        y = net(da.from_array(x, (1, 3, 80, 70)))
        assert y.numblocks == (2, 1, 2, 3)
        assert_same_bits(y.compute(), net(x))
