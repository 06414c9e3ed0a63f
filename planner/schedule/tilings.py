"""The tilings that a stage may take: its bands, its pieces and how threads share them."""

from rowband.planner.integers import ceil_div, round_up
from rowband.planner.schedule.bands import Axis

# Sizes in the image of the stage's finest step.
_BAND_ROWS = (1, 4, 8, 16, 32, 64, 128)
_STRIP_COLUMNS = (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_VOLUME_STRIP_COLUMNS = (8, 16, *_STRIP_COLUMNS)
_USUAL_BAND_ROWS = 16

# A piece is done as one band only up to this height.
_TALLEST_BAND = 256

# Strips of full height would each pass over all of a memory-mapped file. So they stop after about
# this many bytes of arrays, though not before this many times the rows that they compute twice.
_STRIP_ARRAY_BYTES = 128 << 20
_STRIP_HALOS = 32

# A few strips are made equal. Many keep a standard width, so the workspace is that of any image.
_MOST_EVEN_STRIPS = 3


class Tiling:
    """In the stage's coordinates. Teams take pieces, each in its own memory, and compute their
    overlaps twice. The threads of a team share each step, and meet after it."""

    split: str  # "none", "batch", "rows", "columns", or "steps" for a single team of several
    teams: int
    team_size: int
    threads: int
    piece_rows: int
    strip_columns: int
    band_rows: int  # 0: each piece is one band
    # What those two were rounded from, by which the tiling carries over to another size.
    nominal_columns: int
    nominal_rows: int


class TilingSpace:
    """The tilings for `height` × `width` of a stage: all of it, or a worker's piece.

    `array_bytes` are those that the stage loads and stores for one image.
    """

    def __init__(self, rows: Axis, columns: Axis, images: int, array_bytes: float) -> None:
        self.rows, self.columns, self.images = rows, columns, images
        self.height, self.width = rows.extent, columns.extent
        self.single_team, self.even_strips, self.is_volume = False, True, False
        self.fewest_down = (
            1 if array_bytes <= _STRIP_ARRAY_BYTES else self._pieces_down(array_bytes)
        )

    def _pieces_down(self, array_bytes: float) -> int:
        """Into how many a large image's strips are cut, so that a file is walked in order."""
        spans = zip(self.rows.spans(0, self.rows.period, False), self.rows.tracks, strict=True)
        halo = max([(span.end - span.start) * track.den / track.num for span, track in spans])
        wanted = -(-array_bytes // _STRIP_ARRAY_BYTES)
        return max(1, int(min(wanted, self.height / (_STRIP_HALOS * halo))))

    def _even_size(self, axis: Axis, extent: int, count: int) -> int:
        return min(axis.lattice_size(ceil_div(extent, count)), extent)

    def tiling(self, split: str, threads: int, columns: int, rows: int) -> Tiling | None:
        """From a nominal strip and band, unless the stage is too small to split that way."""
        tiling, down, across = Tiling(), 1, 1
        tiling.split, tiling.nominal_columns, tiling.nominal_rows = split, columns, rows
        tiling.teams, tiling.team_size = threads, 1
        if split == "rows":
            down = threads
        elif split == "columns":
            across = threads
        elif split == "batch":
            tiling.teams = min(threads, self.images)
        else:
            tiling.teams, tiling.team_size = 1, threads
        tiling.threads = tiling.teams * tiling.team_size
        target = self.columns.from_finest(columns)
        strips = round_up(ceil_div(self.width, target), across)
        if strips == 1 or (self.even_strips and strips <= _MOST_EVEN_STRIPS * across):
            tiling.strip_columns = self._even_size(self.columns, self.width, strips)
        else:
            tiling.strip_columns = min(self.columns.lattice_size(target), self.width)
        tiling.piece_rows = self._even_size(self.rows, self.height, down)
        if down > 1 and tiling.piece_rows == self.height:
            return None
        if across > 1 and tiling.strip_columns == self.width:
            return None
        if tiling.strip_columns < self.width and self.fewest_down > down:
            down = round_up(self.fewest_down, down)
            tiling.piece_rows = self._even_size(self.rows, self.height, down)
        band_rows = self.rows.lattice_size(self.rows.from_finest(rows)) if rows else 0
        tiling.band_rows = band_rows if band_rows < tiling.piece_rows else 0
        return tiling

    def few(self, threads: int) -> list[Tiling | None]:
        """Those that suit small images."""
        found = [self.tiling("none", 1, _STRIP_COLUMNS[-1], 0)]
        for split in self._splits(threads):
            if threads > 1:
                found.append(self.tiling(split, threads, _STRIP_COLUMNS[-1], 0))
            found.append(self.tiling(split, threads, _STRIP_COLUMNS[-1], _USUAL_BAND_ROWS))
        return found

    def _splits(self, threads: int) -> list[str]:
        splits = ["steps" if threads > 1 else "none"]
        if threads > 1 and not self.single_team:
            splits += ["rows", "columns", "batch"] if self.images > 1 else ["rows", "columns"]
        return splits

    def _add_bands(self, tilings: list[Tiling], whole: Tiling, threads: int) -> None:
        banded, last = [], 0
        for rows in _BAND_ROWS:
            tiling = self.tiling(whole.split, threads, whole.nominal_columns, rows)
            if tiling is not None and tiling.band_rows > last:
                banded.append(tiling)
                last = tiling.band_rows
        if whole.piece_rows <= self.rows.from_finest(_TALLEST_BAND) or not banded:
            tilings.append(whole)
        tilings.extend(banded)

    def candidates(self, threads: int) -> list[Tiling]:
        """For a ceiling on threads, and for its halves."""
        tilings: list[Tiling] = []
        for split in self._splits(threads):
            widths: dict[int, Tiling] = {}
            for columns in _VOLUME_STRIP_COLUMNS if self.is_volume else _STRIP_COLUMNS:
                tiling = self.tiling(split, threads, columns, 0)
                if tiling is not None:
                    widths[tiling.strip_columns] = tiling
            for tiling in widths.values():
                self._add_bands(tilings, tiling, threads)
        return tilings + self.candidates(ceil_div(threads, 2)) if threads > 1 else tilings
