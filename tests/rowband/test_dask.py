"""Dask arrays in and out, in this process. test_cluster.py has real workers."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from growing import Grower
from hypothesis import given
from hypothesis import strategies as st
from recurrent_reference import Net, nets, parts
from reference import assert_close, assert_same_bits
from scaffold import chain, conv, machine, noise, run_python, squeeze_excite, unet

import rowband as rb
from rowband._calls.requests import Options
from rowband._clusters import meshes
from rowband._dask import tasks
from rowband.engine import streaming


@pytest.fixture(autouse=True, scope="module")
def one_task_at_a_time():
    with dask.config.set(scheduler="synchronous"):
        yield


def random_chunks(rng, shape):
    """Uneven, and now and then empty."""
    cuts = (np.sort(rng.integers(0, size + 1, rng.integers(4))) for size in shape)
    return tuple(tuple(np.diff([0, *at, n]).tolist()) for at, n in zip(cuts, shape, strict=True))


def assert_declared_chunks(lazy):
    blocks = dask.compute(*lazy.to_delayed().ravel())
    for block, at in zip(blocks, np.ndindex(lazy.numblocks), strict=True):
        assert block.shape == tuple(sizes[i] for sizes, i in zip(lazy.chunks, at, strict=True))


@pytest.mark.parametrize("operators", [1, 5])
@given(seed=st.integers(0, 2**32))
def test_the_pieces_of_a_random_graph_have_the_bits_of_the_whole(operators, seed):
    grower = Grower(seed)
    net, _ = grower.grow(operators)
    last = grower.pick(False, True)
    x = np.moveaxis(grower.x, 1, -1) if last else grower.x
    x = grower.pick(x, x[0])
    lazy = da.from_array(x, random_chunks(grower.rng, x.shape))
    # A mesh forces pieces that are thinner than their halos.
    mesh = grower.pick(None, 7, (2, 3, 2))
    plan = mesh and net.plan(x.shape, channels_last=last, mesh=mesh)
    results = dask.compute(*net(lazy, channels_last=last, plan=plan))
    for result, expected in zip(results, net(x, channels_last=last), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("net", "chunks"),
    [
        (chain(), ((1, 1), (3,), (64, 64, 32), (96, 96))),
        (conv(3, 5, stride=2), ((1, 1), (5,), (32, 32, 16), (48, 48))),
        (rb.Upsample(2, "bilinear"), ((1, 1), (3,), (128, 128, 64), (192, 192))),
        (squeeze_excite(), ((1, 1), (3,), (64, 64, 32), (96, 96))),
    ],
)
def test_the_arriving_chunks_are_kept_where_the_rules_allow(net, chunks):
    x = noise(2, 3, 160, 192)
    y = net(da.from_array(x, (1, 1, 64, 96)))
    assert (y.chunks, y.dtype) == (chunks, np.float32)
    assert_declared_chunks(y)
    assert_same_bits(y.compute(), net(x))


def test_chunks_thinner_than_the_halo_are_joined():
    net, x = unet(), noise(3, 96, 40)
    y = net(da.from_array(x, (1, 1, 40)))
    assert 8 <= y.chunksize[1] < 96
    assert_same_bits(y.compute(), net(x))


def test_a_huge_chunk_is_cut_up_and_nothing_is_computed_early():
    y = chain()(da.zeros((3, 30_000, 30_000), chunks=-1))
    assert 4 * np.prod(y.chunksize) <= 128 << 20


def test_a_corner_computes_only_the_chunks_that_it_needs():
    seen = []

    def noted(block, block_id=None):
        seen.append(block_id)
        return block

    x = da.from_array(noise(3, 400, 400), (3, 100, 100))
    y = chain()(x.map_blocks(noted, meta=x._meta))
    assert not seen
    y[:, :50, :50].compute()
    assert sorted(seen) == [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1)]


def test_inputs_may_mix_dask_and_numpy_and_run_is_lazy_too():
    a, b = rb.Input(3, "a"), rb.Input(3, "b")
    joined = conv(3, 3)(a) + rb.Upsample(2)(b)
    net = rb.Model([a, b], {"full": joined, "small": rb.MaxPool2d(3)(joined)})
    feed = {"a": (noise(3, 90, 70) * 9).astype(">i2"), "b": noise(3, 45, 35)}
    (small,) = net.run(["small"], {**feed, "a": da.from_array(feed["a"], 32)})
    assert small.npartitions > 1
    assert_declared_chunks(small)
    assert_same_bits(small.compute(), net(feed)[1])


def test_a_lazy_result_feeds_another_call_on_dasks_threads():
    first, second, x = chain(), conv(3, 2, 5, stride=2), noise(3, 150, 150)
    y = second(first(da.from_array(x, 50)))
    assert_same_bits(y.compute(scheduler="threads"), second(first(x)))


def test_an_empty_batch_gives_an_empty_result():
    assert chain()(da.zeros((0, 3, 40, 40), chunks=20)).compute().shape == (0, 3, 40, 40)


def test_out_is_filled_at_once():
    net, x = chain(), noise(3, 50, 50)
    assert_same_bits(net(da.from_array(x, 20), out=np.empty_like(x)), net(x))


def test_the_smallest_limit_is_named_at_the_call_and_holds_in_every_task():
    net, x = chain(32), noise(3, 60, 90)
    with pytest.raises(rb.CapacityError) as refusal:
        net(da.from_array(x, 40), memory_limit=100)
    limit = refusal.value.smallest_limit_bytes
    with mock.patch.object(streaming, "run_streamed", wraps=streaming.run_streamed) as run:
        assert_same_bits(net(da.from_array(x, 40), memory_limit=limit).compute(), net(x))
    assert {call.args[0].workspace_bytes for call in run.call_args_list} == {limit}


@pytest.mark.parametrize(
    ("threads", "count", "slots", "expected"),
    [
        (None, 99, None, 1),
        (8, 99, None, 1),
        (None, 2, None, 4),
        (3, 1, None, 3),
        (None, 1, 2, 1),
        (8, 99, 2, 4),
        (8, 99, 16, 1),
    ],
)
def test_tasks_share_the_cores(threads, count, slots, expected):
    with (
        mock.patch.object(tasks, "this_machine", lambda: machine(cores=8)),
        mock.patch.object(tasks, "_cluster_slots", lambda: slots),
        dask.config.set(num_workers=8),
    ):
        assert tasks.task_threads(tasks.Limits(threads, None, count)) == expected


def test_a_worker_with_other_kernels_gets_the_regions_that_it_needs(tmp_path):
    import cloudpickle

    net, x = chain(32, 6), noise(3, 100, 100)
    (tmp_path / "job").write_bytes(cloudpickle.dumps((net, x, net(da.from_array(x, 50)))))
    code = """
        import pickle, sys
        net, x, y = pickle.loads(Path(sys.argv[1]).read_bytes())
        assert y.npartitions == 4 and np.array_equal(y.compute(), net(x))
    """
    run_python(code, tmp_path / "job", ROWBAND_ISA="baseline")


def test_bad_input_is_refused_at_the_call():
    net, x = chain(), da.ones((3, 40, 40), chunks=20)
    for array, options, error, message in [
        (x.astype(complex), {}, TypeError, "real numbers"),
        (da.ma.masked_less(x, 0), {}, TypeError, "mask"),
        (x[:, x[0, :, 0] > 0], {}, rb.GeometryError, "compute_chunk_sizes"),
        (x[:2], {}, rb.GeometryError, "channels"),
        (x[0], {}, rb.GeometryError, "CHW"),
        (x, {"threads": 0}, rb.GeometryError, "threads"),
        (x, {"progress": print}, rb.GeometryError, "progress"),
        (x, {"plan": net.plan((3, 9, 9), mesh=2)}, rb.GeometryError, "the plan is for"),
    ]:
        with pytest.raises(error, match=message):
            net(array, **options)


@pytest.mark.parametrize("chunks", [40, 80])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda block: block[:, :1], rb.GeometryError, "declares"),
        (lambda block: np.tile(block, (1, 2, 1)), rb.GeometryError, "declares"),
        (lambda block: np.ma.masked_less(block, 2), TypeError, "mask"),
        (lambda block: block + 1j, (TypeError, rb.GeometryError), "complex"),
    ],
)
def test_a_chunk_that_is_not_as_declared_is_an_error(chunks, change, error, message):
    x = da.ones((3, 80, 80), chunks=chunks).map_blocks(change, meta=np.ones((0, 0, 0)))
    with pytest.raises(error, match=message):
        chain()(x).compute()


@given(nets(), st.integers(0, 2**32), st.booleans(), st.booleans())
def test_a_recurrent_layer_splits_by_batch_with_the_same_bits(net, seed, batch_first, ragged):
    rng, layer = np.random.default_rng(seed), net.build(batch_first=batch_first)
    steps, batch = rng.integers(1, (7, 30)).tolist()
    x = noise(*((batch, steps) if batch_first else (steps, batch)), net.inputs)
    state = net.state(batch) if seed % 2 else None
    lengths = rng.integers(0, steps + 1, batch) if ragged else None
    y, last = layer(da.from_array(x, random_chunks(rng, x.shape)), state, lengths)
    assert y.numblocks[batch_first] == y.numblocks[2] == 1
    whole, whole_last = layer(x, state, lengths)
    results = dask.compute(y, *parts(last))
    for result, expected in zip(results, (whole, *parts(whole_last)), strict=True):
        assert_same_bits(result, expected)


def test_a_lazy_state_carries_on_and_later_weights_do_not_reach_it():
    net, x = Net("lstm", 3, 8), noise(10, 6, 3)
    layer, lazy = net.build(), da.from_array(x, (2, 4, 1))
    expected = layer(x)[0][5:]
    y, _ = layer(lazy[5:], layer(lazy[:5])[1])
    layer.load_state_dict(net.weights(seed=5))
    assert y.chunks[1] == (4, 2)
    assert_close(y.compute(), expected)
    with pytest.raises(rb.GeometryError, match="state h has shape"):
        layer(lazy, (da.zeros((1, 5, 8)), None))


@pytest.mark.parametrize("batch_sizes", [None, [3, 3, 1]])
def test_one_sequence_or_a_packed_batch_is_one_task(batch_sizes):
    layer, x = Net("gru", 3, 8).build(), noise(7, 3)
    results = dask.compute(*layer(da.from_array(x, 2), batch_sizes=batch_sizes))
    for result, expected in zip(results, layer(x, batch_sizes=batch_sizes), strict=True):
        assert_same_bits(result, expected)


class CountingStore:
    """Like a zarr array, it decodes every chunk that a slice touches."""

    def __init__(self, values, chunks):
        self.values, self.chunks, self.decoded, self.largest_read = values, chunks, 0, 0
        self.shape, self.dtype = values.shape, values.dtype

    def __getitem__(self, key):
        spans = zip(key, self.chunks, strict=True)
        self.decoded += np.prod([-(-s.stop // size) - s.start // size for s, size in spans])
        self.largest_read = max(self.largest_read, self.values[key].nbytes)
        return self.values[key].copy()


@pytest.mark.parametrize("chunks", [(3, 256, 300), (1, 300, 256)])
def test_a_large_stored_chunk_is_decoded_at_most_twice(chunks):
    net, x = chain(8), noise(3, 900, 900)
    store = CountingStore(x, chunks)
    (y,) = meshes.lazy_call(net, net._session, [store], Options())
    assert y.chunksize == (3, *chunks[1:])
    assert_same_bits(y.compute(), net(x))
    assert store.decoded <= 2 * np.prod(-(-np.array(x.shape) // chunks))


def test_a_stored_image_that_cannot_be_cut_is_read_within_the_limit():
    net, x = rb.Pipeline([conv(3, 8), rb.GlobalAvgPool2d()]), noise(3, 900, 900)
    store, plan = CountingStore(x, (3, 512, 512)), net.plan(x.shape, 1, "1MiB", mesh=2)
    assert plan.sharding.workers[1].idle and "between the pools" in str(plan)
    (y,) = meshes.lazy_call(net, net._session, [store], Options(plan=plan))
    assert_same_bits(y.compute(), net(x))
    assert 0 < store.largest_read <= 1 << 20
