"""The band layouts that a stage may take: its bands, its pieces and how threads share them."""

from collections.abc import Iterator
from typing import NamedTuple

from rowband.planner.bands import Axis
from rowband.planner.geometry import ceil_div, round_up

# Sizes in the image of the stage's finest step.
_BAND_ROWS = (1, 4, 8, 16, 32, 64, 128)
_STRIP_COLUMNS = (32, 64, 128, 256, 512, 1024, 2048, 4096)

# A piece is done as one band, and a row as one strip, only up to these sizes.
_TALLEST_BAND = 256
_WIDEST_STRIP = 8192

# Strips of full height would each pass over all of a memory-mapped file. So they stop after about
# this many bytes of arrays, though not before this many times the rows that they compute twice.
_STOREY_BYTES = 128 << 20
_STOREY_HALOS = 32

# A few strips are made equal. Many keep a standard width, so the workspace is that of any image.
_MOST_EVEN_STRIPS = 3


class Layout(NamedTuple):
    """In the stage's coordinates. Lanes take pieces, each in its own memory, and compute their
    overlaps twice. A team shares one lane and meets after every step."""

    split: str  # "none", "batch", "rows", "columns", or "steps" for a team
    lanes: int
    team: int
    piece_rows: int
    strip_columns: int
    band_rows: int  # 0: each piece is one band

    @property
    def threads(self) -> int:
        return self.lanes * self.team


def _even_size(axis: Axis, count: int) -> int:
    return min(axis.lattice_size(ceil_div(axis.extent, count)), axis.extent)


def _strips(columns: Axis, multiple: int, even: bool) -> list[int]:
    """Strip widths that give a multiple of some number of strips."""
    widths = []
    for target in map(columns.from_finest, (*_STRIP_COLUMNS, _WIDEST_STRIP)):
        count = round_up(ceil_div(columns.extent, target), multiple)
        if count == 1 or (even and count <= _MOST_EVEN_STRIPS * multiple):
            widths.append(_even_size(columns, count))
        else:
            widths.append(min(columns.lattice_size(target), columns.extent))
    return list(dict.fromkeys(widths))


def _band_heights(rows: Axis, piece_rows: int) -> list[int]:
    heights = dict.fromkeys(rows.lattice_size(rows.from_finest(size)) for size in _BAND_ROWS)
    fitting = [height for height in heights if height < piece_rows]
    return (
        [0, *fitting] if piece_rows <= rows.from_finest(_TALLEST_BAND) or not fitting else fitting
    )


def _storeys(rows: Axis, array_bytes: int) -> int:
    """Into how many storeys of strips a large image is cut, so that a file is walked in order."""
    wanted = ceil_div(array_bytes, _STOREY_BYTES)
    if wanted == 1:
        return 1
    computed = rows.spans(0, rows.period, clip=False)[1]
    halo = max(
        (last - first) / scale for (first, last), scale in zip(computed, rows.scales, strict=True)
    )
    return max(1, min(wanted, int(rows.extent / (_STOREY_HALOS * halo))))


def thread_counts(most: int) -> list[int]:
    """The ceiling and its halves."""
    return [most, *thread_counts(ceil_div(most, 2))] if most > 1 else [1]


def candidate_layouts(
    rows: Axis,
    columns: Axis,
    images: int,
    array_bytes: int,
    threads: int,
    single_lane: bool,
    even_strips: bool,
) -> Iterator[Layout]:
    """`array_bytes` are those that the stage loads and stores for one image."""
    fewest_down = _storeys(rows, array_bytes)
    for count in thread_counts(threads):
        # (split, lanes, team, pieces down, multiple of strips across)
        splits = [("steps" if count > 1 else "none", 1, count, 1, 1)]
        if count > 1 and not single_lane:
            splits += [("rows", count, 1, count, 1), ("columns", count, 1, 1, count)]
            if images > 1:
                splits.append(("batch", min(count, images), 1, 1, 1))
        for split, lanes, team, down, across in splits:
            piece_rows = _even_size(rows, down)
            if split == "rows" and piece_rows == rows.extent:
                continue
            for strip in _strips(columns, across, even_strips):
                if split == "columns" and strip == columns.extent:
                    continue
                height = piece_rows
                if strip < columns.extent and fewest_down > down:
                    height = _even_size(rows, round_up(fewest_down, down))
                for band_rows in _band_heights(rows, height):
                    yield Layout(split, lanes, team, height, strip, band_rows)
