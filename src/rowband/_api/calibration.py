"""Fitting the cost configuration to this machine."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._calls.allocation import release_memory
from rowband._calls.arguments import real
from rowband._calls.requests import conditions
from rowband._layers.convolution import Conv2d
from rowband._layers.model import Pipeline
from rowband._layers.sampling import MaxPool2d, PixelShuffle, Upsample
from rowband.engine._executor import run_whole
from rowband.machine.documents import FilePath, check_writable
from rowband.machine.errors import GeometryError, import_extra
from rowband.planner.costs import PRICE_NAMES, Costs
from rowband.planner.schedule.schedules import Schedule, rival_schedules

_TILINGS_PER_PROBE = 3
_SLOWEST_TILING = 1.6  # times the chosen one's predicted time: slower tilings never compete
_TURN_SECONDS = 0.002

# In the fit, a sample's error counts 1. Errors between tilings of one probe count more, since they
# decide plans, and a weak pull to the defaults settles prices that the samples cannot tell apart.
_CONTRAST_WEIGHT = 2.0
_DEFAULTS_WEIGHT = 0.15


def _conv(inputs: int, outputs: int, size: int = 3, groups: int = 1, **options: Any) -> Conv2d:
    """Its weights are random: Winograd's kernels sum a filter that repeats itself directly."""
    shape = outputs, inputs // groups, size, size
    weight = np.random.default_rng(0).standard_normal(shape, np.float32) / (size * shape[1] ** 0.5)
    return Conv2d(weight, padding=size // 2, groups=groups, **{"activation": "relu", **options})


def _probes() -> Iterator[tuple[list[Any], tuple[int, int, int]]]:
    """Every kernel, in and out of each cache. The first few already cover the main prices."""
    yield [_conv(80, 80)], (80, 48, 60)
    yield [_conv(192, 96, 1)], (192, 44, 50)
    yield [_conv(3, 24)], (3, 300, 400)
    yield [_conv(2, 6)], (2, 20, 24)
    yield [_conv(120, 120, groups=120)], (120, 50, 70)
    yield [_conv(320, 320)], (320, 12, 16)
    yield [_conv(3, 48), *(_conv(48, 48) for _ in range(5)), _conv(48, 3)], (3, 150, 420)
    yield [_conv(32, 128, 1), _conv(128, 128, groups=128), _conv(128, 32, 1)], (32, 140, 300)
    yield [_conv(96, 192, stride=2)], (96, 36, 36)
    yield [_conv(1, 1, 5)], (1, 900, 1100)
    yield [_conv(2, 16), _conv(16, 16), _conv(16, 16), _conv(16, 2)], (2, 300, 1500)
    yield [_conv(32, 32, activation="silu"), MaxPool2d(2), Upsample(2)], (32, 100, 140)
    yield [_conv(24, 48, 1, activation="gelu"), PixelShuffle(4)], (24, 100, 160)
    yield [_conv(160, 160, 5, groups=160, stride=2)], (160, 44, 44)
    yield [_conv(48, 48, 5)], (48, 70, 90)
    yield [_conv(640, 640, 1)], (640, 10, 12)
    yield [_conv(56, 4)], (56, 160, 280)
    yield [_conv(4, 56, 5, stride=2)], (4, 200, 260)
    yield [_conv(72, 72)], (72, 200, 260)
    yield [_conv(96, 96, groups=12)], (96, 40, 48)
    yield [_conv(8, 8, activation=np.abs)], (8, 90, 120)
    yield [_conv(224, 224) for _ in range(3)], (224, 36, 44)
    yield [_conv(448, 448) for _ in range(3)], (448, 16, 20)
    yield [_conv(4, 20)], (4, 700, 800)


class _Sample(NamedTuple):
    group: tuple[int, int]  # the probe and the thread ceiling
    units: list[float]
    run: Callable[[], None]


def _samples(number: int, layers: list[Any], shape: tuple[int, int, int]) -> Iterator[_Sample]:
    model, x = Pipeline(layers), np.ones(shape, np.float32)
    sized, _ = model._session.sized(shape, False)
    pipeline = sized.partition.pipeline
    assert pipeline is not None
    y = np.ones(sized.shapes(sized.partition.outputs)["output"], np.float32)
    for threads in dict.fromkeys((1, conditions().threads)):
        (chosen,) = sized.plan(
            conditions(threads, costs=Costs(), precision="float32"), False, False, "thorough"
        )._parts
        assert isinstance(chosen, Schedule)
        slowest = _SLOWEST_TILING * chosen.predicted_seconds
        rivals = [each for each in rival_schedules(chosen) if each.predicted_seconds < slowest]
        random.Random(number).shuffle(rivals)
        for schedule in (chosen, *rivals[:_TILINGS_PER_PROBE]):
            program = model._session.program(pipeline, schedule, sized)
            run = functools.partial(run_whole, program, (x,), (y,))
            yield _Sample((number, threads), schedule.work_units(), run)


def _best_seconds(run: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def fit(units: Sequence[Sequence[float]], seconds: Sequence[float], groups: Sequence[Any]) -> Costs:
    """Non-negative least squares on relative errors. The unknowns are multiples of the defaults."""
    nnls = import_extra("scipy.optimize", "scipy", "calibrate()").nnls
    defaults = np.array([getattr(Costs(), name) for name in PRICE_NAMES])
    shares = np.array(units) * defaults / np.array(seconds)[:, None]
    together = np.array([[one == other for other in groups] for one in groups], float)
    contrasts = shares - together @ shares / together.sum(axis=1, keepdims=True)
    overall = 1 / np.median(shares.sum(axis=1))
    pull = _DEFAULTS_WEIGHT / overall * np.eye(len(defaults))
    trust = np.ones(len(shares))
    for _ in range(3):
        # Each round trusts less the samples that the last one explained worst.
        rows = np.vstack(
            [shares * trust[:, None], _CONTRAST_WEIGHT * contrasts * trust[:, None], pull]
        )
        wanted = np.concatenate([trust, np.zeros_like(trust), np.full(len(pull), _DEFAULTS_WEIGHT)])
        multiples = nnls(rows, wanted, maxiter=100 * len(pull))[0]
        trust = 1 / np.hypot(1, (shares @ multiples - 1) / 0.15)
    return Costs(**dict(zip(PRICE_NAMES, (multiples * defaults).tolist(), strict=True)))


def calibrate(path: FilePath | None = None, seconds: float = 20.0) -> Costs:
    """Time the kernels for about `seconds`, and return the prices that explain the times.

    They are also saved to `path`, if given, for `costs=` or ROWBAND_COSTS. Prices change schedules,
    never a result. Nothing else should be running meanwhile.
    """
    if not 0 < real(seconds, "seconds") <= 3600:
        raise GeometryError(f"seconds={seconds} must be above 0 and at most 3600")
    if path is not None:
        check_writable(path)
    deadline = time.perf_counter() + seconds
    import_extra("scipy.optimize", "scipy", "calibrate()")
    samples: list[_Sample] = []
    best: list[float] = []
    for number, probe in enumerate(_probes()):
        for sample in _samples(number, *probe):
            samples.append(sample)
            best.append(_best_seconds(sample.run))
        if time.perf_counter() > deadline:
            break
    # Later rounds let each sample meet a quiet moment of the machine.
    for index in itertools.cycle(range(len(samples))):
        if time.perf_counter() > deadline:
            break
        best[index] = min(best[index], _best_seconds(samples[index].run))
    costs = fit([sample.units for sample in samples], best, [sample.group for sample in samples])
    release_memory()
    if path is not None:
        costs.save(path)
    return costs
