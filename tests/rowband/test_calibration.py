import dataclasses

import numpy as np
import pytest
from reference import assert_same_bits
from scaffold import chain, noise, only_kernel, run_python

import rowband as rb
from rowband._api.calibration import _conv, fit
from rowband.planner.costs import PRICE_NAMES


def test_the_fit_recovers_known_prices():
    rng = np.random.default_rng(0)
    defaults = np.array(dataclasses.astuple(rb.Costs()))
    prices = defaults * rng.uniform(1, 4, len(defaults))
    units = rng.random((300, len(defaults))) ** 8 / defaults
    fitted = fit(units.tolist(), (units @ prices).tolist(), [i // 3 for i in range(300)])
    np.testing.assert_allclose(dataclasses.astuple(fitted), prices, rtol=0.05)


def test_a_probe_times_winograd_s_transforms_and_not_their_repair():
    """Outputs that are repaired have the same bits under any tile."""
    x, results = np.ones((80, 24, 24), np.float32), []
    for tile in (4, 6):
        with only_kernel("winograd", tile):
            results.append(_conv(80, 80, activation=None)(x))
    assert np.mean(results[0] != results[1]) > 0.5


def test_calibrated_prices_are_saved_and_change_no_bit(tmp_path):
    costs = rb.calibrate(tmp_path / "costs.json", seconds=1)
    assert rb.Costs.load(tmp_path / "costs.json") == costs != rb.Costs()
    net, x = chain(), noise(3, 200, 300)
    assert_same_bits(net(x, plan=net.plan(x.shape, costs=tmp_path / "costs.json")), net(x))


def test_a_path_that_cannot_be_written_is_refused_first(tmp_path):
    with pytest.raises(OSError, match="folder is missing"):
        rb.calibrate(tmp_path / "absent/costs.json", seconds=3000)


def test_the_environment_names_a_version_1_file(tmp_path):
    path = tmp_path / "costs.json"
    path.write_text('{"format": "rowband-costs", "version": 1, "call": 100}')
    code = "print(int(conv(3, 3).plan((3, 9, 9)).predicted_seconds))"
    assert run_python(code, ROWBAND_COSTS=str(path)).strip() == "100"
    assert "ROWBAND_COSTS" in run_python(code, succeed=False, ROWBAND_COSTS=f"{path}.absent")


@pytest.mark.parametrize("price", [-1, "1e-9", None, float("nan"), float("inf"), True])
def test_bad_prices(price):
    with pytest.raises(rb.FormatError, match=PRICE_NAMES[0]):
        rb.Costs.from_dict(rb.Costs().to_dict() | {PRICE_NAMES[0]: price})
