"""Regions follow the chunks of the arrays that they are read from and written to."""

import threading

import numpy as np
import pytest
from commands import save_convolution
from reference import assert_same_bits
from scaffold import chain, conv, noise, run_python, squeeze_excite, unet

import rowband as rb


class Chunked:
    """Counts how often each chunk is touched."""

    def __init__(self, values, chunks):
        self.values, self.chunks, self.threads = values, chunks, set()
        self.shape, self.dtype = values.shape, values.dtype
        self.moves = np.zeros(-(-np.array(values.shape) // chunks), int)

    def _count(self, key):
        spans = zip(key, self.chunks, strict=True)
        self.moves[tuple(slice(s.start // n, -(-s.stop // n)) for s, n in spans)] += 1
        self.threads.add(threading.get_ident())

    def __getitem__(self, key):
        self._count(key)
        return self.values[key].copy()

    def __setitem__(self, key, values):
        self._count(key)
        self.values[key] = values


def moves(net, x, chunks, out_chunks=None, **options):
    """Of the average chunk, in and out."""
    expected = net(x, **options)
    source = Chunked(x, chunks)
    target = Chunked(np.full_like(expected, np.nan), out_chunks or chunks)
    net(source, out=target, **options)
    assert_same_bits(target.values, expected)
    return source.moves.mean(), target.moves.mean()


@pytest.mark.parametrize(
    "chunks", [(3, 8, 1500), (3, 1, 1500), (3, 700, 8), (1, 128, 128), (3, 100, 90), (3, 64, 1500)]
)
@pytest.mark.parametrize("out_chunks", [None, (3, 128, 128)])
def test_a_chunk_is_moved_less_than_twice(chunks, out_chunks):
    assert max(moves(chain(8), noise(3, 700, 1500), chunks, out_chunks, memory_limit="4MiB")) < 2


def test_chunks_that_span_images():
    assert max(moves(chain(8), noise(6, 3, 90, 200), (4, 3, 32, 64), memory_limit="4MiB")) < 2


@pytest.mark.parametrize("last", [False, True])
def test_a_loaded_model(tmp_path, last):
    save_convolution(tmp_path / "m.onnx", noise(3, 3, 3, 3), pads=[1] * 4)
    x, chunks = noise(1, 3, 500, 1500), (1, 3, 8, 1500)
    if last:
        x, chunks = x.transpose(0, 2, 3, 1), (1, 8, 1500, 3)
    net = rb.load(tmp_path / "m.onnx")
    assert max(moves(net, x, chunks, memory_limit="2MiB", channels_last=last)) < 2


@pytest.mark.parametrize("seed", range(24))
def test_any_chunks_give_the_same_bits(seed):
    random = np.random.default_rng(seed)
    wide = rb.Pipeline([rb.Pad(40), conv(3, 12, stride=2), rb.PixelShuffle(2), rb.Upsample(3)])
    net = [unet(), squeeze_excite(8), wide, conv(3, 2, 5, padding_mode="reflect")][seed % 4]
    chunks, out_chunks = (tuple(random.integers(1, [4, 4, 70, 70]).tolist()) for _ in range(2))
    x = noise(3, 3, 92, 120)
    with pytest.raises(rb.CapacityError) as refusal:
        net.plan(x.shape, memory_limit=1, streamed=True)
    limit = refusal.value.smallest_limit_bytes + int(random.integers(100_000, 900_000))
    moves(net, x, chunks, out_chunks, memory_limit=limit)


def test_reading_overlaps_the_computing_and_its_errors_reach_the_caller():
    source = Chunked(noise(3, 300, 300), (3, 64, 64))
    conv(3, 3)(source, memory_limit="1MiB")
    assert threading.get_ident() not in source.threads
    target = Chunked(np.zeros((3, 300, 300), "f4"), (3, 64, 64))
    target.values.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        conv(3, 3)(source, out=target, memory_limit="1MiB")
    assert not [each for each in threading.enumerate() if "regions" in each.name]


@pytest.mark.resident
def test_held_chunks_count_towards_the_limit():
    run_python("""
        class Endless:
            shape, dtype = (3, 1500, 6000), np.dtype("f4")

            def __getitem__(self, key):
                return np.ones([part.stop - part.start for part in key], "f4")

            def __setitem__(self, key, values):
                pass

        net = chain(8, 3)
        net(noise(3, 9, 9))
        for Endless.chunks in (3, 8, 6000), (3, 512, 512), (3, 1500, 6000):
            grown = peak_growth(lambda: net(Endless(), out=Endless(), memory_limit="16MiB"))
            assert grown <= 22 << 20, (Endless.chunks, grown)
    """)
