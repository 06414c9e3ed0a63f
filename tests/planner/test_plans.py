"""What the planner chooses, and what it refuses."""

import dataclasses
import tracemalloc

import pytest
from drafting import Draft
from scaffold import chain, conv, machine, noise, squeeze_excite, unet

import rowband as rb
from rowband.planner.costs import PRICE_NAMES

SERVER = rb.Machine("avx512", 16, 48 << 10, 1 << 20, 32 << 20, 64 << 30)


def stages(net, shape, **options):
    return net.plan(shape, **{"machine": SERVER, **options}).to_dict()["stages"]


def algorithms(net, shape, **options):
    layers = [layer for stage in stages(net, shape, **options) for layer in stage["layers"]]
    return {layer["name"]: layer["algorithm"] for layer in layers if layer["kind"] == "layer"}


@pytest.mark.parametrize(
    ("layer", "shape", "algorithm"),
    [
        (conv(64, 64), (64, 56, 56), "winograd"),
        (conv(64, 64, algorithm="direct"), (64, 14, 14), "direct gemm"),
        (conv(256, 64, 1), (256, 14, 14), "1x1 gemm"),
        (conv(3, 8), (3, 200, 200), "direct planar"),
        (conv(1, 1, 7), (1, 500, 500), "stencil"),
        (conv(256, 256, groups=256), (256, 5, 5), "depthwise"),
    ],
)
def test_each_kind_of_layer_gets_its_kernel(layer, shape, algorithm):
    assert algorithms(layer, shape)["conv"].startswith(algorithm)


def test_algorithms_ignore_all_that_may_not_change_the_bits():
    net, free = unet(), rb.Costs(**dict.fromkeys(PRICE_NAMES, 0.0) | {"transform": 1.0})
    expected = algorithms(net, (3, 400, 400))
    small = dataclasses.replace(SERVER, l2_bytes=1 << 16, l3_bytes=1 << 18, cores=3)
    for options in ({"costs": free}, {"threads": 1}, {"memory_limit": "1MiB"}, {"machine": small}):
        assert algorithms(net, (3, 400, 400), **options) == expected
    assert algorithms(net, (9, 400, 400, 3), channels_last=True) == expected


@pytest.mark.parametrize(
    ("layer", "shape", "splits"),
    [
        (conv(3, 4), (3, 8, 8), {"none"}),
        (conv(512, 512), (512, 7, 7), {"channels"}),
        (conv(64, 64), (32, 64, 12, 12), {"batch"}),
        (conv(16, 16), (16, 900, 900), {"rows", "columns"}),
    ],
)
def test_threads_split_the_axis_that_pays(layer, shape, splits):
    (stage,) = stages(layer, shape, threads=4)
    assert stage["split"] in splits
    assert stage["threads"] == (1 if splits == {"none"} else 4)


def test_prices_change_the_schedule():
    dear = rb.Costs(wake=10.0)
    assert chain().plan((3, 900, 900), machine=SERVER).threads > 1
    assert chain().plan((3, 900, 900), machine=SERVER, costs=dear).threads == 1


def test_a_stage_keeps_the_arriving_split_when_moving_is_dear():
    def moved(price):
        found = stages(
            squeeze_excite(64), (3, 300, 300), threads=4, costs=rb.Costs(repartition_byte=price)
        )
        return [stage["arrival"]["moved_bytes"] for stage in found if stage["arrival"]]

    assert moved(1e-6) == [0] * len(moved(1e-6)) != []


def test_a_predicted_time_is_its_units_at_their_prices():
    plan = squeeze_excite().plan((3, 3, 300, 300), machine=SERVER, costs=rb.Costs())
    prices = (getattr(rb.Costs(), name) for name in PRICE_NAMES)
    total = sum(
        units * price for units, price in zip(plan._parts[0].work_units(), prices, strict=True)
    )
    assert total == pytest.approx(plan.predicted_seconds)


@pytest.mark.parametrize("net", [conv(3, 32), chain(32, 6), unet(3), squeeze_excite()])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_smallest_limit_is_exact(net, streamed):
    shape = 2, 3, 640, 4000
    with pytest.raises(rb.CapacityError, match="smallest that works") as refusal:
        net.plan(shape, memory_limit=100, streamed=streamed)
    smallest = refusal.value.smallest_limit_bytes
    assert str(smallest) in str(refusal.value)
    assert smallest < 2 << 20
    for limit in (smallest, 3 * smallest):
        assert net.plan(shape, memory_limit=limit, streamed=streamed).workspace_bytes <= limit
    with pytest.raises(rb.CapacityError):
        net.plan(shape, memory_limit=smallest - 1, streamed=streamed)


def test_the_default_limit_comes_from_the_machine():
    plan = chain(64, 8).plan((3, 2000, 2000), machine=machine(memory_bytes=4 << 20))
    assert plan.workspace_bytes <= plan.memory_limit == 2 << 20
    with pytest.raises(rb.CapacityError, match="machine has"):
        chain(64, 8).plan((3, 2000, 2000), machine=machine(memory_bytes=1000))


def test_a_global_pool_stores_or_recomputes_and_says_which():
    net, shape = squeeze_excite(128), (3, 500, 500)
    roomy, tight = (
        net.plan(shape, memory_limit=limit, machine=SERVER) for limit in ("1GiB", "32MiB")
    )
    assert "stores conv_2" in str(roomy)
    assert "recomputes" not in str(roomy)
    assert "recomputes conv_1, conv_2" in str(tight)
    assert roomy.predicted_seconds < tight.predicted_seconds
    assert tight.binding_limit == "memory limit"


def test_a_dry_run_of_twenty_gigapixels_is_small():
    net = chain(64, 17)
    tracemalloc.start()
    try:
        plan = net.plan((1, 3, 140_000, 143_000), threads=2, machine=SERVER)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert plan.output_shape == (1, 3, 140_000, 143_000)
    assert plan.workspace_bytes < 64 << 20
    assert plan.layer_by_layer_bytes == 2 * 4 * 64 * 140_000 * 143_000
    assert plan.workspace_bytes == net.plan((3, 14_000, 143_000), 2, machine=SERVER).workspace_bytes


def test_a_size_that_the_graph_cannot_take_gets_the_nearest():
    with pytest.raises(rb.GeometryError, match=r"concat.*height 96 or 104 .*width 56 or 64"):
        unet(3).plan((3, 101, 60))


def test_index_bounds():
    with pytest.raises(rb.CapacityError, match=r"input.*indexes"):
        conv(3, 3).plan((3, 2**31, 2**31))
    with pytest.raises(rb.CapacityError, match=r"conv.*indexes 2,147,483,647"):
        conv(3, 64).plan((3, 4000, 4000), machine=machine(max_index=2**31 - 1))


def test_scales_fold_and_residuals_fuse():
    x = rb.Input(16)
    y = rb.BatchNorm2d([0] * 16, [1] * 16)(conv(16, 16)(x))
    (stage,) = stages(rb.Model(x, rb.Activation("relu")(y * 0.2 + x)), (16, 50, 50))
    assert [layer["fused"] for layer in stage["layers"] if layer["kind"] == "layer"] == [
        ["residual", "relu"]
    ]


def test_attention_over_many_keys_is_not_cut_into_strips_that_each_pack_them():
    draft = Draft()
    x = draft.input(noise(1, 1500, 128))
    q, k, v = (
        draft("Reshape", draft("MatMul", x, noise(128, 128, seed=seed)), [1, 1500, 2, 64])
        for seed in range(3)
    )
    scores = draft("Transpose", q, perm=[0, 2, 1, 3]), draft("Transpose", k, perm=[0, 2, 3, 1])
    y = draft("Softmax", draft("MatMul", *scores)), draft("Transpose", v, perm=[0, 2, 1, 3])
    y = draft("Reshape", draft("Transpose", draft("MatMul", *y), perm=[0, 2, 1, 3]), [1, 1500, 128])
    y = draft("MatMul", draft("Relu", draft("MatMul", y, noise(128, 2048))), noise(2048, 128))
    stages = draft.load(y).plan((1, 1500, 128), 1, machine=machine()).to_dict()["stages"]
    (own,) = (s for s in stages if any(x["algorithm"] == "attention" for x in s["layers"]))
    assert own["strip_columns"] >= 128
