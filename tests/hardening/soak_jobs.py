"""The calls that the soak repeats: one for each road through the engine."""

import pickle
import time

import numpy as np
from recurrent_reference import Net, parts
from scaffold import chain, conv, machine, noise, squeeze_excite, unet

import rowband as rb
from rowband._graph.matrices import matmul

# Plans with these costs split even small images among all the threads that they may use.
EAGER = rb.Costs(wake=0, barrier=0, step=0, repartition_byte=0)


class Job:
    """`call` takes the network and a thread count, and returns a list of arrays."""

    def __init__(self, network, call):
        self.network, self._call, self._pickle = network, call, pickle.dumps(network)
        self._expected = [array.copy() for array in call(self.new_network(), 1)]
        assert all(np.isfinite(array).all() and array.any() for array in self._expected)
        start = time.perf_counter()
        call(self.new_network(), 1)
        self.seconds = time.perf_counter() - start

    def new_network(self):
        return pickle.loads(self._pickle)

    def check(self, network):
        for array, expected in zip(self._call(network, 4), self._expected, strict=True):
            assert np.array_equal(array.view(np.uint32), expected.view(np.uint32)), "a wrong bit"


class Sliced:
    def __init__(self, array):
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def __getitem__(self, key):
        return self._array[key]


def plain(x, **options):
    return lambda net, threads: [net(x, threads=threads, **options)]


def crowded(x):
    """On more threads than this machine may have cores."""
    machines = {cores: machine(cores=cores) for cores in (1, 4)}
    return lambda net, threads: [
        net(x, plan=net.plan(x.shape, machine=machines[threads], costs=EAGER))
    ]


def inference(x):
    def call(layer, threads):
        y, last = layer(x, threads=threads)
        return [y, *parts(last)]

    return call


def training(x, lengths):
    def call(layer, threads):
        y, _, reserve = layer.forward_training(x, lengths=lengths, threads=threads)
        dx, dfirst, dweights = layer.backward(reserve, y, threads=threads)
        return [y, dx, *parts(dfirst), *dweights.values()]

    return call


def stacks(right):
    return lambda left, threads: [matmul(left, right, threads)]


def make_jobs():
    return [
        Job(conv(32, 32), plain(noise(32, 40, 40))),
        Job(conv(64, 160), crowded(noise(64, 30, 30))),
        Job(chain(16), crowded(noise(2, 3, 61, 83))),
        Job(unet(), crowded(noise(3, 64, 96))),
        Job(squeeze_excite(16), plain(noise(3, 100, 100), progress=lambda *_: None)),
        Job(conv(3, 8, activation=np.sin), crowded(noise(3, 70, 70))),
        Job(chain(8, 2), plain(Sliced(noise(3, 150, 150)), memory_limit="512KiB")),
        Job(Net("lstm", 64, 384).build(), inference(noise(30, 1, 64))),
        Job(Net("gru", 16, 48, 2, "both").build(), training(noise(20, 9, 16), range(12, 21))),
        Job(noise(40, 500), stacks(noise(500, 600))),
        Job(noise(4, 60, 300), stacks(noise(4, 300, 90))),
        # These are long enough for the engine to stop for signals.
        Job(Net("lstm", 8, 512).build(), inference(noise(600, 8, 8))),
        Job(chain(64, 4), plain(noise(3, 400, 400))),
    ]
