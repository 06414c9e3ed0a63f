"""Images that are not in memory: memmaps, zarr and h5py."""

import sys
import threading

import h5py
import numpy as np
import pytest
import zarr
from reference import assert_same_bits
from scaffold import chain, conv, noise, run_python, squeeze_excite, unet

import rowband as rb


def on_disk(kind, path, shape, dtype):
    if kind == "memmap":
        return np.lib.format.open_memmap(path, "w+", dtype, shape)
    if kind == "zarr":
        return zarr.open(
            str(path), mode="w", shape=shape, dtype=dtype, chunks=(*shape[:-2], 100, 90)
        )
    return h5py.File(path, "w").create_dataset("image", shape, dtype)


@pytest.mark.parametrize("kind", ["memmap", "zarr", "h5py"])
@pytest.mark.parametrize("net", [unet(), squeeze_excite(16)])
def test_disk_to_disk(kind, net, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 240, 332), np.uint8)
    expected = net(pixels)
    x = on_disk(kind, tmp_path / "x", pixels.shape, np.uint8)
    x[...] = pixels
    assert_same_bits(net(x), expected)
    assert_same_bits(net(x, plan=net.plan(pixels.shape)), expected)
    out = on_disk(kind, tmp_path / "y", expected.shape, np.int8)
    assert net(x, out=out, memory_limit="1MiB") is out
    np.testing.assert_array_equal(out[...], np.clip(np.rint(expected), -128, 127))


@pytest.mark.parametrize("kind", ["memmap", "zarr", "h5py"])
def test_a_second_handle_of_the_input_is_no_out(kind, tmp_path):
    x = on_disk(kind, tmp_path / "x", (3, 200, 200), np.float32)
    x[...] = 1
    if kind == "memmap":
        again = np.load(tmp_path / "x", "r+")[::-1]
    else:
        again = zarr.open(str(tmp_path / "x"), mode="r+") if kind == "zarr" else x.file["image"]
    with pytest.raises(rb.GeometryError, match="overlaps the input"):
        conv(3, 3)(x, out=again)
    assert (x[...] == 1).all()


def test_a_copy_on_write_memmap_keeps_its_changes(tmp_path):
    on_disk("memmap", tmp_path / "x", (1, 3000, 2000), np.float32)
    x = np.load(tmp_path / "x", "c")
    x[...] = 2
    assert (rb.conv2d(x, [[[[3]]]]) == 6).all()
    assert (x == 2).all()


def test_an_array_like_that_returns_the_wrong_thing():
    class Short:
        shape, dtype = (3, 20, 20), np.dtype("f4")

        def __getitem__(self, key):
            return np.zeros((3, 5, 20), "f4")

    with pytest.raises(rb.GeometryError, match=r"shape \(3, 5, 20\)"):
        conv(3, 3)(Short())


@pytest.mark.parametrize("net", [conv(3, 3), chain(64, 8), squeeze_excite()])
def test_progress_rises_to_its_total_on_the_calling_thread(net):
    calls = []
    net(
        noise(2, 3, 500, 700),
        threads=1 if isinstance(net, rb.Conv2d) else None,  # a worker may take all of so little
        progress=lambda *counts: calls.append((*counts, threading.get_ident())),
    )
    done, totals, threads = zip(*calls, strict=True)
    assert len(done) > 1
    assert list(done) == sorted(set(done))
    assert set(totals) == {done[-1]}
    assert set(threads) == {threading.get_ident()}


def test_an_error_from_progress_cancels_the_run():
    net, x = chain(64, 8), noise(3, 900, 900)
    out = np.zeros_like(x)
    with pytest.raises(ZeroDivisionError):
        net(x, out=out, progress=lambda *_: 1 / 0)
    assert not out.all()
    assert net(x, out=out).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.resident
def test_an_array_like_is_never_held_whole():
    run_python("""
        class Endless:
            shape, dtype, written = (3, 5000, 6000), np.dtype("f8"), 0

            def __getitem__(self, key):
                return np.ones([part.stop - part.start for part in key])

            def __setitem__(self, key, values):
                self.written += values.size

        net, out = chain(8, 3), Endless()
        plan = net.plan(out.shape, memory_limit="8MiB", streamed=True)
        grown = peak_growth(lambda: net(Endless(), out=out, memory_limit="8MiB"))
        assert grown <= 1.1 * plan.workspace_bytes + (4 << 20), grown
        assert out.written == 3 * 5000 * 6000
    """)


@pytest.mark.parametrize(
    "first", [rb.Resize((700, 500), mode="bicubic"), rb.Activation("tanh"), rb.Pad(3), rb.Softmax()]
)
def test_an_image_without_a_batch_is_streamed_whatever_reads_it(first):
    for net in (first, rb.Pipeline([first, conv(3, 4)])):
        assert "NumPy" not in str(net.plan((3, 900, 900), memory_limit="2MiB", streamed=True))
