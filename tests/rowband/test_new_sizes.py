"""A new size repeats none of the work that needs no size, and its history changes no bit."""

from unittest import mock

import pytest
from drafting import Draft
from reference import assert_same_bits
from scaffold import noise, squeeze_excite, unet

from rowband._importers.onnx.translator import OnnxBody
from rowband.engine.weights import Parameters
from rowband.planner.schedule import classes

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
