"""plan(shape, mesh=...): what it decides and reports, with no cluster."""

import json

import numpy as np
import pytest
from recurrent_reference import Net
from reference import assert_same_bits
from scaffold import chain, conv, machine, noise, squeeze_excite, unet

import rowband as rb


def slices(box):
    return tuple(slice(*span) for span in box)


@pytest.mark.parametrize("net", [chain(), unet(), conv(3, 5, 5, stride=2), squeeze_excite()])
@pytest.mark.parametrize("mesh", [5, (2, 3)])
def test_pieces_cover_the_output_once_and_read_only_their_regions(net, mesh):
    x = noise(2, 3, 72, 88)
    whole, plan = net(x), net.plan(x.shape, mesh=mesh)
    covered = np.zeros(whole.shape, int)
    for worker in plan.sharding.workers:
        if not worker.idle:
            piece, region = slices(worker.piece["output"]), slices(worker.region["input"])
            covered[piece] += 1
            own = np.full_like(x, np.nan)
            own[region] = x[region]
            assert_same_bits(net(own)[piece], whole[piece])
    assert (covered == 1).all()
    assert_same_bits(net(x, plan=plan), whole)


def test_a_worker_is_told_its_halo_memory_and_traffic():
    net = rb.Pipeline([conv(3, 4, 5, algorithm="direct"), conv(4, 2, algorithm="direct")])
    plan = net.plan((3, 900, 100), mesh=3)
    first, middle, _ = plan.sharding.workers
    assert middle.piece == {"output": ((0, 2), (300, 600), (0, 100))}
    assert middle.region == {"input": ((0, 3), (297, 603), (0, 100))}
    assert (first.halo["input"][1], middle.halo["input"][1]) == ((0, 3), (3, 3))
    assert middle.traffic_bytes == 2 * first.traffic_bytes == 4 * 3 * 6 * 100
    arrays = 4 * 100 * (3 * 306 + 2 * 300)
    assert middle.memory_bytes == arrays + plan.workspace_bytes + plan.weight_bytes
    assert plan.predicted_seconds == middle.predicted_seconds > first.predicted_seconds
    assert json.loads(json.dumps(plan.to_dict())) == plan.to_dict()
    assert "[0:2, 300:600, 0:100]  3+3" in str(plan)


@pytest.mark.parametrize(
    ("shape", "splits"),
    [((8, 3, 500, 500), (4, 1, 1)), ((3, 9000, 90), (1, 4, 1)), ((3, 90, 9000), (1, 1, 4))],
)
def test_the_split_with_the_least_halo_wins(shape, splits):
    assert tuple(chain().plan(shape, mesh=4).sharding.splits.values()) == splits


@pytest.mark.parametrize("given", ["input_mapping", "output_mapping"])
def test_a_layout_at_either_end_passes_through_channels_last_to_the_other(given):
    def placed(price):
        options = {"mesh": 4, "costs": rb.Costs(network_byte=price), given: [-1, -1, 0, -1]}
        return unet().plan((4, 2048, 2048, 3), channels_last=True, **options).sharding

    kept, changed = placed(1e-7), placed(0)
    assert kept.input_mappings["input"] == kept.output_mappings["output"] == [-1, -1, 0, -1]
    assert {tuple(each) for each in kept.layer_mappings.values()} == {(-1, -1, -1, 0)}
    assert not kept.repartitions
    assert changed.splits["batch"] == 4
    assert [move.operation for _, move in changed.repartitions] == ["all-to-all"]


def test_a_split_of_channels_is_not_kept():
    found = chain(ends=4).plan((4, 200, 200), mesh=2, input_mapping=[0, -1, -1]).sharding
    assert found.input_mappings["input"][0] == -1
    assert "partial sums" in str(found)


def test_a_global_pool_splits_by_batch_only():
    plan = squeeze_excite().plan((3, 3, 100, 120), mesh=4)
    assert [worker.idle for worker in plan.sharding.workers] == [False] * 3 + [True]
    assert "splits by batch only: global_pool is a global pool" in str(plan)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_recurrent_layer_splits_by_batch_only(batch_first):
    layer = Net("lstm", 4, 32).build(batch_first=batch_first)
    shape, axis = ((5, 90, 4), 0) if batch_first else ((90, 5, 4), 1)
    plan = layer.plan(shape, mesh=2, lengths=[1, 1, 1, 90, 90])
    short, long = plan.sharding.workers
    assert [each.piece["output"][axis] for each in (short, long)] == [(0, 3), (3, 5)]
    assert short.predicted_seconds < long.predicted_seconds == plan.predicted_seconds
    assert plan.output_shape == (*shape[:2], 32)
    assert "splits by batch only" in str(plan)
    assert plan.to_dict()["sharding"]["splits"] == {"batch": 2}
    with pytest.raises(rb.UnsupportedError, match="inference"):
        layer.plan(shape, mesh=2, training=True)


def test_threads_use_the_words_of_workers():
    options = {"threads": 4, "machine": machine(cores=4), "costs": rb.Costs(repartition_byte=0)}
    stages = squeeze_excite(64).plan((3, 300, 300), **options).to_dict()["stages"]
    arrivals = [(stage["arrival"], stage) for stage in stages if stage["arrival"]]
    assert arrivals
    for arrival, stage in arrivals:
        assert (arrival["operation"] == "keep") == (arrival["arriving_split"] == stage["split"])
        assert stage["mapping"].index(0) == ["batch", "channels", "rows", "columns"].index(
            stage["split"]
        )


def test_a_limit_caps_each_workers_workspace():
    plan = chain(64, 8).plan((3, 100_000, 100_000), memory_limit="2MiB", mesh=64)
    assert 0 < max(worker.workspace_bytes for worker in plan.sharding.workers) <= 2 << 20


@pytest.mark.parametrize(
    "options",
    [
        *({"mesh": mesh} for mesh in (0, -1, (), (2, 0), 2.0, True, "4", 10**9)),
        {"input_mapping": [-1, 0, -1]},
        {"mesh": 2, "input_mapping": [-1, 1, -1]},
        {"mesh": 2, "output_mapping": [-1, 0, 0]},
        {"mesh": 2, "output_mapping": [0]},
    ],
)
def test_a_bad_mesh_or_mapping_is_refused(options):
    with pytest.raises(rb.GeometryError, match=r"mesh|mapping"):
        chain().plan((3, 50, 50), **options)
