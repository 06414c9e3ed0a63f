"""How much of each step's image a piece or a band of a stage needs, along one axis.

A stage has coordinates of its own, those of its finest store. Pieces and bands lie on lattices in
them. The needs repeat with a period, so bounds come from one period, whatever the image's size.
engine/bands.pxd does the same arithmetic as it runs, and checks it against these bounds.
"""

from rowband.planner.integers import ceil_div, floor_div, gcd, round_up, tile_end, tile_start
from rowband.planner.kernels.steps import Link, Step

_MOST_PHASES = 32
_EXACT_PIECES = 3

# No image is longer, and products of two such numbers fit 64 bits.
_LONGEST = 2**31


class Track:
    """One step along the axis. It has num / den positions for each position of the stage."""

    extent: int
    period: int
    phase: int
    num: int
    den: int
    is_store: bool
    sources: list[int]
    links: list[Link]

    def scale(self, num: int, den: int) -> None:
        common = gcd(num, den)
        self.num, self.den = floor_div(num, common), floor_div(den, common)

    def place(self, position: int) -> int:
        return floor_div(position * self.num, self.den)


class Span:
    """Of one step, for one piece."""

    low: int  # what it holds, margins included
    high: int
    start: int  # what it computes
    end: int
    needed: bool


class Share:
    """Of one step, when the axis is cut into pieces."""

    held: int  # the most positions that a piece holds
    computed: int  # the most that a piece computes
    total: float  # computed by all the pieces together, overlaps included


class Carry:
    """Of one step, when rows are made in bands."""

    fresh: int  # the most rows that it makes in one band
    carried: int  # the most that it carries to the next
    ring: int  # the most in its ring at once: those carried in and those to carry on


def _cleared(spans: list[Span]) -> list[Span]:
    for span in spans:
        span.low = span.high = span.start = span.end = 0
        span.needed = False
    return spans


class Axis:
    """The rows or the columns of a stage."""

    def __init__(self, steps: list[Step], down: bool) -> None:
        self._steps, self._down, self.tracks = steps, down, [Track.__new__(Track) for _ in steps]
        self._spans, self._earlier = self._new_spans(), self._new_spans()
        self._has_scales = False
        self.lay_tracks()

    def forget(self) -> None:
        """The pieces and bands that were worked out."""
        self._pieces: dict[int, list[Share]] = {}
        self._bands: dict[int, list[Carry]] = {}

    def lay_tracks(self) -> None:
        """At the sizes that the steps have now."""
        down, keeps_scales = self._down, self._has_scales
        for index in range(len(self.tracks)):
            step, track = self._steps[index], self.tracks[index]
            track.extent = step.height if down else step.width
            track.phase = step.row_phase if down else step.column_phase
            links = step.rows.links if down else step.columns.links
            if not self._has_scales or links is not track.links:
                track.links, track.sources, keeps_scales = links, step.sources, False
                track.period, track.is_store = step.method.period(step, down), step.method.is_store
        self.extent = 1
        if not keeps_scales:
            for track in self.tracks:
                track.num = track.den = 0
            self.period = self._finest_num = self._finest_den = 1
            self._has_scales = self._find_scales() and self._measure()
        if self._has_scales:
            for track in self.tracks:
                if track.is_store:
                    self.extent = max(self.extent, ceil_div(track.extent * track.den, track.num))
        else:
            # A stage whose paths disagree in scale can only be done whole: it has one position.
            for track in self.tracks:
                track.num, track.den = track.extent, 1
            self.extent = self.period = self._finest_num = self._finest_den = 1
            for track in self.tracks:
                self._finest_num = max(self._finest_num, track.extent)
        self.forget()

    def _pass_scale(self, track: Track) -> int:
        """Between a step and its sources. Returns how many it set, or -1 if two paths disagree."""
        found = 0
        for position in range(len(track.links)):
            link, source = track.links[position], self.tracks[track.sources[position]]
            if track.num and source.num:
                ours, theirs = 1.0 * track.num * link.num, 1.0 * track.den * link.den
                if ours * source.den != theirs * source.num:
                    return -1
            elif track.num:
                source.scale(track.num * link.num, track.den * link.den)
                found += 1
            elif source.num:
                track.scale(source.num * link.den, source.den * link.num)
                found += 1
            if max(track.num, track.den, source.num, source.den) > _LONGEST:
                return -1
        return found

    def _find_scales(self) -> bool:
        """Sweeps back and forth until one finds nothing new. The last step is the seed."""
        count, backwards, found = len(self.tracks), True, 0
        while True:
            if not found:
                seed = count - 1
                while seed >= 0:
                    track = self.tracks[seed]
                    if not track.num:
                        break
                    seed -= 1
                if seed < 0:
                    return True
                track.num = track.den = 1
            found = 0
            for index in range(count):
                more = self._pass_scale(self.tracks[count - 1 - index if backwards else index])
                if more < 0:
                    return False
                found += more
            backwards = not backwards

    def _measure(self) -> bool:
        """Make the finest store the unit, and find the period."""
        num, den = 0, 1
        for track in self.tracks:
            if track.is_store and track.num * den > num * track.den:
                num, den = track.num, track.den
        for track in self.tracks:
            if num != den:
                track.scale(track.num * den, track.den * num)
            if max(track.num, track.den, track.period) > _LONGEST:
                return False
            if track.num * self._finest_den > self._finest_num * track.den:
                self._finest_num, self._finest_den = track.num, track.den
            tile = floor_div(track.period * track.den, gcd(track.period * track.den, track.num))
            if max(tile, self.period) > _LONGEST:
                return False
            self.period *= floor_div(tile, gcd(self.period, tile))
        return True

    def _new_spans(self) -> list[Span]:
        return [Span.__new__(Span) for _ in self.tracks]

    def spans(self, start: int, end: int, clip: bool = True) -> list[Span]:
        """For [start, end) of the stage."""
        return self._find_spans(_cleared(self._new_spans()), start, end, clip)

    def _find_spans(self, spans: list[Span], start: int, end: int, clip: bool) -> list[Span]:
        for index in range(len(spans) - 1, -1, -1):
            track, span = self.tracks[index], spans[index]
            if track.is_store:
                span.low, span.high = track.place(start), track.place(end)
            first, last = span.low, span.high
            if clip:
                first, last = max(first, 0), min(last, track.extent)
            if first >= last:
                continue
            first = span.start = tile_start(first, track.period, track.phase)
            last = span.end = tile_end(last, track.period, track.phase)
            if clip:
                span.start, span.end = max(first, 0), min(last, track.extent)
            span.low, span.high = min(span.low, span.start), max(span.high, span.end)
            for position in range(len(track.links)):
                link, source = track.links[position], spans[track.sources[position]]
                low, high = link.first(first), link.end(last)
                source.low = min(source.low, low) if source.needed else low
                source.high = max(source.high, high) if source.needed else high
                source.needed = True
        return spans

    def from_finest(self, size: int) -> int:
        """A size in the finest step's image, in the stage's coordinates."""
        return ceil_div(size * self._finest_den, self._finest_num)

    def lattice_size(self, size: int) -> int:
        """The nearest size at or above this whose lattice meets few phases of the period."""
        if size >= self.period:
            return round_up(size, self.period)
        phases = min(_MOST_PHASES, self.period // size)
        while self.period % phases:
            phases -= 1
        return self.period // phases

    def _phases(self, size: int) -> int:
        return floor_div(self.period, gcd(size, self.period))

    def pieces(self, size: int) -> list[Share]:
        size = min(size, self.extent)
        shares = self._pieces.get(size)
        if shares is not None:
            return shares
        count, shares = ceil_div(self.extent, size), [Share.__new__(Share) for _ in self.tracks]
        for share in shares:
            share.held, share.computed, share.total = 0, 0, 0.0
        exact = count <= _EXACT_PIECES
        samples = count if exact else self._phases(size)
        for sample in range(samples):
            spans = self._find_spans(
                _cleared(self._spans), sample * size, (sample + 1) * size, exact
            )
            for index in range(len(spans)):
                span, share = spans[index], shares[index]
                share.held = max(share.held, span.high - span.low)
                share.computed = max(share.computed, span.end - span.start)
                share.total += span.end - span.start
        if not exact:
            wholes = self.pieces(self.extent)
            for index in range(len(shares)):
                track, share, whole = self.tracks[index], shares[index], wholes[index]
                share.held = min(share.held, whole.held)
                share.computed = min(share.computed, whole.computed)
                overlap = max(share.total / samples - 1.0 * size * track.num / track.den, 0.0)
                share.total = min(whole.total + (count - 1) * overlap, 1.0 * count * share.computed)
        self._pieces[size] = shares
        return shares

    def _edge(self, spans: list[Span], position: int) -> list[Span]:
        """When the stores stand at a position, each step stands at its span's end, and carries
        the rows from its start."""
        for index in range(len(spans) - 1, -1, -1):
            track, span = self.tracks[index], spans[index]
            goal = track.place(position) if track.is_store else span.end
            goal = span.end = tile_end(goal, track.period, track.phase)
            span.start = min(span.start, goal) if span.needed else goal
            for number in range(len(track.links)):
                link, source = track.links[number], spans[track.sources[number]]
                keep, needed = link.first(goal), link.end(goal)
                source.start = min(source.start, keep) if source.needed else keep
                source.end = max(source.end, needed) if source.needed else needed
                source.needed = True
        return spans

    def bands(self, size: int) -> list[Carry]:
        carries = self._bands.get(size)
        if carries is not None:
            return carries
        carries = [Carry.__new__(Carry) for _ in self.tracks]
        for carry in carries:
            carry.fresh = carry.carried = carry.ring = 0
        earlier, edge = self._earlier, self._edge(_cleared(self._spans), 0)
        for phase in range(self._phases(size)):
            earlier, edge = edge, self._edge(_cleared(earlier), (phase + 1) * size)
            for index in range(len(carries)):
                carry, before, after = carries[index], earlier[index], edge[index]
                fresh, carried = after.end - before.end, after.end - after.start
                carry.fresh, carry.carried = max(carry.fresh, fresh), max(carry.carried, carried)
                carry.ring = max(carry.ring, before.end - before.start + min(carried, fresh))
        self._bands[size] = carries
        return carries
