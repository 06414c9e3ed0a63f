"""What does not fit the memory limit goes to a scratch file, which changes nothing else."""

import errno
import itertools
import json
import os
import shutil
from unittest import mock

import dask.array as da
import numpy as np
import pytest
from drafting import Draft, Sliced
from reference import assert_close, assert_same_bits
from scaffold import conv, in_scratch, noise, run_python, squeeze_excite, with_norms

import rowband as rb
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
    with mock.patch.object(values, "LARGE_ELEMENTS", 1):
        layer = rb.GroupNorm(groups) if groups < 20 else rb.InstanceNorm2d()
        assert "moments" in str(layer.plan(x.shape))
        assert_close(layer(x), expected.reshape(x.shape), 1e-4)


def test_time_is_linear_in_depth_and_more_memory_is_never_slower(tmp_path):
    def plan(depth, limit):
        server = rb.Machine("avx512", 2, 48 << 10, 1 << 20, 32 << 20, 1 << 40)
        return with_norms(depth).plan(HUGE, 2, limit, server, scratch=tmp_path)

    deep = plan(12, "1GiB")
    assert plan(24, "1GiB").predicted_seconds < 2.3 * deep.predicted_seconds
    plans = [plan(4, limit) for limit in ("16MiB", "1GiB", "30GiB", "60GiB", "200GiB")]
    seconds = [each.predicted_seconds for each in plans]
    assert all(more <= 1.05 * less for less, more in itertools.pairwise(seconds))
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


def test_a_full_disk_is_found_before_the_work(tmp_path):
    net, x = with_norms(), noise(3, 150, 210)
    plan, out = in_scratch(net, x.shape, tmp_path)[0], np.zeros_like(x)
    full = shutil.disk_usage(tmp_path)._replace(free=plan.scratch_bytes - 1)
    with (
        mock.patch("shutil.disk_usage", return_value=full),
        pytest.raises(rb.CapacityError, match=r"must hold .* free; choose another"),
    ):
        net(x, plan=plan, out=out)
    assert not out.any()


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
        net, x = with_norms(8), noise(3, 1000, 1000)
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
