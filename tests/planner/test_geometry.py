"""The row arithmetic against brute force."""

from hypothesis import given
from hypothesis import strategies as st
from scaffold import chain, conv, unet

import rowband as rb
from rowband.planner.geometry import Window
from rowband.planner.integers import tile_end, tile_start
from rowband.planner.kernels.steps import Link
from rowband.planner.schedule.buffers import StoredImage, place_images

SMALL = st.integers(1, 6)
WINDOWS = st.builds(Window, SMALL, SMALL, SMALL, st.integers(0, 9), st.integers(0, 9))


@given(WINDOWS, st.integers(0, 30), SMALL)
def test_a_reach_is_the_hull_of_the_taps(window, start, count):
    taps = [
        output * window.stride - window.before + tap * window.dilation
        for output in range(start, start + count)
        for tap in range(window.size)
    ]
    link = Link(window.reach)
    assert (link.first(start), link.end(start + count)) == (min(taps), max(taps) + 1)


@given(WINDOWS, st.integers(1, 60))
def test_same_padding_is_the_least_for_its_outputs(window, extent):
    padded = window.padded_to_same(extent)
    assert padded.outputs(extent) == -(-extent // window.stride)
    assert padded.after - padded.before in (0, 1)
    if padded.after:
        assert padded._replace(after=padded.after - 1).outputs(extent) < padded.outputs(extent)


@given(SMALL, SMALL, st.integers(-20, 20), SMALL)
def test_a_grid_covers_with_whole_tiles(period, phase, start, count):
    edges = range(phase - 60 * period, 60, period)
    expected = max(e for e in edges if e <= start), min(e for e in edges if e >= start + count)
    assert (tile_start(start, period, phase), tile_end(start + count, period, phase)) == expected


@given(st.integers(1, 40), st.integers(1, 70), st.integers(0, 1))
def test_pieces_cover_each_store_once_within_their_bounds(sixteenths, size, which):
    x = rb.Input(3)
    strided = rb.Model(x, [chain()(x), conv(3, 16, stride=3)(x)])
    for stage in (unet(), strided)[which].plan((3, 16 * sixteenths, 64))._parts[0].outcome.stages:
        rows = stage.model.rows
        size = rows.lattice_size(size)
        pieces = [rows.spans(start, start + size) for start in range(0, rows.extent, size)]
        for index, step in enumerate(stage.model.steps):
            computed = [range(piece[index].start, piece[index].end) for piece in pieces]
            assert max(map(len, computed)) <= rows.pieces(size)[index].computed
            if step.method.is_store:
                assert [y for span in computed for y in span] == [*range(step.height)]


@given(st.lists(st.tuples(st.integers(1, 50), SMALL, SMALL), max_size=12))
def test_images_that_live_together_do_not_overlap(images):
    stored = [StoredImage() for _ in images]
    for image, (size, start, length) in zip(stored, images, strict=True):
        image.size_bytes, image.first, image.last = size, start, start + length - 1
    tops = place_images(stored, 12)
    cells = [
        (stage, image.offset + byte)
        for image in stored
        for stage in range(image.first, image.last + 1)
        for byte in range(image.size_bytes)
    ]
    assert len(cells) == len(set(cells))
    assert all(place < tops[stage] for stage, place in cells)
