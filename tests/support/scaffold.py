"""What tests build on: random data, small networks, forced kernels and other processes."""

import contextlib
import dataclasses
import itertools
import math
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from unittest import mock

import numpy as np

import rowband as rb
from rowband._graph.passes import banding
from rowband._layers.layer import shared_compiler
from rowband._layers.one_shot import recent_layers
from rowband.engine._executor import assume_leads
from rowband.planner.kernels import networks, offers
from rowband.planner.schedule.schedules import Schedule, rival_schedules
from rowband.planner.schedule.search import Search

ROOT = Path(__file__).resolve().parents[2]


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def conv(inputs, outputs, size=3, seed=0, **options):
    """A layer that roughly keeps the scale of its input."""
    per_group = inputs // options.get("groups", 1)
    weight = noise(outputs, per_group, size, size, seed=seed) * np.sqrt(1.5 / (per_group * size**2))
    return rb.Conv2d(weight, noise(outputs, seed=seed) / 10, **{"padding": size // 2, **options})


def chain(channels=16, depth=4, ends=3):
    widths = [ends, *[channels] * (depth - 1), ends]
    return rb.Pipeline(
        conv(a, b, seed=i, activation="relu" if i < depth - 1 else None)
        for i, (a, b) in enumerate(itertools.pairwise(widths))
    )


def unet(levels=2):
    x = rb.Input(3)
    y, skips = conv(3, 8, activation="relu")(x), []
    for _ in range(levels):
        skips.append(y)
        y = conv(8, 8, activation="relu")(rb.MaxPool2d(2)(y))
    for skip in reversed(skips):
        y = conv(16, 8, activation="relu")(rb.concat([rb.Upsample(2)(y), skip]))
    return rb.Model(x, conv(8, 1, 1)(y))


def squeeze_excite(channels=32):
    x = rb.Input(3)
    y = conv(channels, channels, activation="relu")(conv(3, channels, activation="relu")(x))
    gate = conv(channels, 8, 1, activation="relu")(rb.GlobalAvgPool2d()(y))
    return rb.Model(x, conv(channels, 3)(y * conv(8, channels, 1, activation="sigmoid")(gate)))


def with_norms(depth=3, channels=16):
    layers = [
        (conv(channels if i else 3, channels, seed=i), rb.InstanceNorm2d(), rb.Activation("relu"))
        for i in range(depth)
    ]
    return rb.Pipeline([*itertools.chain(*layers), conv(channels, 3)])


def machine(**changes):
    return dataclasses.replace(rb.Machine.detect(), **{"memory_bytes": 16 << 30, **changes})


def other_plans(net, shape, most, seed=0, threads=3, **options):
    """Some schedules that the planner considered, on more cores than this machine may have. Their
    teams start with uneven shares."""
    plan = net.plan(shape, threads, machine=machine(cores=threads), **options)
    rng = np.random.default_rng(seed)
    assume_leads(np.random.default_rng([seed, 1]).uniform(-0.4, 0.4, threads))
    rivals = [
        [part, *rival_schedules(part)] if isinstance(part, Schedule) else [part]
        for part in plan._parts
    ]
    drawn = [itertools.cycle([each[i] for i in rng.permutation(len(each))]) for each in rivals]
    count = min(most, max(map(len, rivals)))
    return [dataclasses.replace(plan, _parts=list(map(next, drawn))) for _ in range(count)]


def in_scratch(net, shape, folder):
    """Plans that keep every image between stages in scratch, on one thread and on three."""
    plans = []
    for threads in (1, 3):
        plan = net.plan(shape, threads, None, machine(cores=threads), scratch=folder)
        (part,) = plan._parts
        search = Search(part.network, part.request)
        outlines = search._placements(search.plain(math.inf).sections, 0)
        outcome = search.tuned(min(outlines, key=lambda each: max(each.tops)), math.inf, False)
        plans.append(
            dataclasses.replace(plan, _parts=[Schedule(part.network, part.request, outcome)])
        )
    return plans


def only_kernel(kernel, tile=0):
    """Within this, new layers use one kernel. It must be able to compute them."""

    def choose(offered):
        named = {each: "folded" if each.fold == 2 else each.name for each in offered}
        return [each for each, name in named.items() if (name, each.tile) == (kernel, tile)]

    return only_methods(choose)


@contextlib.contextmanager
def only_methods(choose, of_bytes=False):
    """Within this, new layers use what `choose` takes from their methods. Those include the integer
    ones, though this CPU may gain nothing by them, or the layer would be left in float32."""
    offered = networks.convolution_methods

    def methods(spec, isa):
        runs_bytes = of_bytes and isa.has_dot_products
        return choose(offered(spec, isa._replace(integer_share=0.5, has_dot_products=runs_bytes)))

    shared_compiler.cache_clear()
    recent_layers.clear()
    try:
        with (
            mock.patch.object(networks, "convolution_methods", methods),
            mock.patch.object(offers, "MOST_NARROW_OUTPUTS", 0),
            mock.patch.object(banding, "data_values", lambda _: set()),
        ):
            yield
    finally:
        shared_compiler.cache_clear()
        recent_layers.clear()


PRELUDE = "import numpy as np, rowband as rb\nfrom scaffold import *\n"


def run_python(code, *arguments, succeed=True, prelude=PRELUDE, timeout=300, **environment):
    """Run code in a fresh interpreter that has np, rb and this module's names."""
    path = filter(None, [str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")])
    result = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path), **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (result.returncode == 0) == succeed, result.stdout + result.stderr
    return result.stdout if succeed else result.stderr


def _process():
    import psutil

    return psutil.Process()


def thread_count():
    return _process().num_threads()


def resident_bytes(field="VmRSS"):
    if sys.platform != "linux":
        return _process().memory_info().rss
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def peak_growth(action):
    """How far the process's resident memory rises while an action runs."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes()
        action()
        return resident_bytes("VmHWM") - before
    # No other system lets the peak be reset, so it is watched.
    seen, done = [resident_bytes()], threading.Event()

    def watch():
        while not done.wait(0.002):
            seen.append(resident_bytes())

    threading.Thread(target=watch, daemon=True).start()
    try:
        action()
    finally:
        done.set()
    return max(*seen, resident_bytes()) - seen[0]
