"""A profile is a plan with the time that each step took."""

import json
import time

import numpy as np
import pytest
from drafting import Draft
from reference import assert_same_bits
from scaffold import conv, noise, squeeze_excite

import rowband as rb


def layers_of(plan):
    return [layer for stage in plan.to_dict()["stages"] for layer in stage["layers"]]


def dawdle(x):
    time.sleep(0.05)
    return x


def test_the_time_goes_to_the_step_that_took_it():
    net = rb.Pipeline([conv(3, 8), conv(8, 8, activation=dawdle, name="slow"), conv(8, 3)])
    profile = net.profile(noise(3, 20, 20), threads=1)
    slowest = max(layers_of(profile), key=lambda layer: layer["measured_seconds"])
    assert slowest["name"] == "slow" and slowest["measured_seconds"] >= 0.05
    assert "predicted measured notes" in " ".join(str(profile).split())


@pytest.mark.parametrize("threads", [1, 2])
def test_it_adds_up_and_leaves_the_result(threads):
    net, x = squeeze_excite(), noise(2, 3, 90, 100)
    out, started = np.empty_like(x), time.perf_counter()
    profile = net.profile(x, threads, out=out)
    assert 0 < profile.measured_seconds < time.perf_counter() - started
    assert_same_bits(out, net(x))
    assert_same_bits(net(x, plan=profile), out)
    total = sum(layer["measured_seconds"] for layer in layers_of(profile))
    assert json.loads(json.dumps(profile.to_dict()))["measured_seconds"] == pytest.approx(total)
    assert net.plan(x.shape).measured_seconds is None and "measured" not in str(net.plan(x.shape))


def test_whole_arrays_and_the_legs_around_a_fork_are_timed():
    draft = Draft()
    x = draft("Conv", draft.input(noise(1, 3, 9, 9)), noise(4, 3, 3, 3))
    y = draft("CumSum", draft("NonZero", draft("Relu", x)), np.int64(1))
    layers = layers_of(draft.load(y).profile(draft.feed))
    assert {"layer", "whole"} <= {layer["kind"] for layer in layers}
    assert all(layer["measured_seconds"] > 0 for layer in layers)
