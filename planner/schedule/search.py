"""Choosing where to cut a network, what to store, and each stage's tiling, within a memory limit.

The leanest cuttings are on offer under every limit, so the smallest limit that works is exact.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from rowband.planner.integers import ceil_div
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.prices import Prices
from rowband.planner.requests import MOST_THREADS, Request
from rowband.planner.schedule import stages
from rowband.planner.schedule.buffers import StoredImage, beyond_budget, place_images
from rowband.planner.schedule.pricing import Setting, StageModel
from rowband.planner.schedule.stages import Section
from rowband.planner.schedule.tuning import Stage, Tuner, score

_MOST_STORAGE_BOUNDS = 4

# The search over cuts is quadratic. It is offered few beside the forced ones, and many only if the
# limit cannot hold an image, or nothing has fitted.
_FEW_CUTS, _MANY_CUTS = 5, 12

# A bound that lets the moments of an image's cells be stored where the image itself is not.
_PIXELS_PER_MOMENT = 64

# Storing an image costs little while the images are smaller than this.
_LARGE_ELEMENTS = 4 << 20

# The shares of the limit, once that is rounded down to a ladder, that stored images are offered.
_BUDGET_SHARES = (1.0, 2**-0.25, 0.5, 0.25, 0.0)

# Disk is used only by a schedule that takes at most this share of the time of the best without it.
_MOST_TIME_ON_DISK = 0.75

# Twice the disk must save this share of the time.
_WORTH_OF_DOUBLING_DISK = 0.03

_BISECTIONS = 10


def _rung(limit: float) -> float:
    """Rounded down to a ladder."""
    return limit and math.pow(2, math.floor(8 * math.log2(min(limit, 2**62))) / 8)


class Outcome:
    """A way to run the network. A batch goes through all its stages `pass_images` at a time."""

    def __init__(self, sections: list[Section], pass_images: int) -> None:
        self.sections, self.pass_images = sections, pass_images
        self.images = 1  # of the batch that its seconds are for
        self.stored: dict[int, StoredImage] = {}  # by their step
        self.tops: list[int] = []  # for each stage, where the images that live through it end
        self.stages: list[Stage] = []
        self.seconds, self.size_bytes, self.scratch_bytes = 0.0, 0, 0

    def resize(self, network: Network, slots: list[Any], images: int) -> bool:
        """With its network, to another size of their class. It must use no scratch. If it fails,
        it is of no more use."""
        elements, self.images = network.all_elements * self.images, max(images, 1)
        network.resize(slots)
        self.seconds *= network.all_elements * self.images / elements
        if self.stored:
            for index, image in self.stored.items():
                image.hold(network.steps[index], self.pass_images)
            self.tops = place_images(list(self.stored.values()), len(self.stages))
        else:
            self.pass_images = self.images
        self.size_bytes = 0
        for number in range(len(self.stages)):
            stage, top = self.stages[number], self.tops[number]
            if not stage.resize(self.pass_images):
                return False
            self.size_bytes = max(self.size_bytes, top + stage.size_bytes)
        return True

    def in_file(self, section: Section) -> tuple[int, ...]:
        """Those of a section's stored images that lie in scratch."""
        if not self.scratch_bytes:
            return ()
        return tuple([i for i in (*section.reads, *section.stored) if self.stored[i].in_file])


class _Race:
    """The best outcome so far that needs no disk, and the best that does."""

    def __init__(self) -> None:
        self.in_memory: Outcome | None = None
        self.on_disk: Outcome | None = None
        self._memory_score = self._disk_score = math.inf

    def hopeless_seconds(self) -> float:
        return min(self._memory_score, self._disk_score / _MOST_TIME_ON_DISK)

    def enter(self, outcome: Outcome) -> None:
        own = score(outcome.seconds, outcome.size_bytes)
        if not outcome.scratch_bytes:
            if own < self._memory_score:
                self.in_memory, self._memory_score = outcome, own
            return
        own *= 1 + _WORTH_OF_DOUBLING_DISK * math.log2(1 + outcome.scratch_bytes / (1 << 30))
        if own < self._disk_score:
            self.on_disk, self._disk_score = outcome, own

    def winner(self) -> Outcome | None:
        if self.in_memory is None or self.on_disk is None:
            return self.in_memory or self.on_disk
        gains = self.on_disk.seconds <= _MOST_TIME_ON_DISK * self.in_memory.seconds
        return self.on_disk if gains else self.in_memory


class Search:
    def __init__(self, network: Network, request: Request) -> None:
        self.network, self.request, under = network, request, request.under
        self.images = max(request.images, 1)
        self.threads = min(under.threads, under.machine.cores, MOST_THREADS)
        self.prices = Prices(under.costs, under.machine)
        ends = *range(network.spec.input_count), *network.spec.outputs
        self._array_bytes = 4 * self.images * sum([network.steps[i].elements for i in ends])
        self._tuners: dict[object, Tuner] = {}
        self.lacked_disk = False  # whether more room in scratch would have given it more to try

    def tuner(self, outcome: Outcome, section: Section) -> Tuner:
        network, in_file, images = self.network, outcome.in_file(section), outcome.pass_images
        key = section.key, images, in_file
        tuner = self._tuners.get(key)
        if tuner is None:
            steps = stages.stage_steps(network, section, not self.request.channels_last, in_file)
            setting = Setting(self.prices, images, network.weight_bytes, self._array_bytes)
            tuner = self._tuners[key] = Tuner(
                StageModel(steps, setting), self.request, self.threads, network.spec.input_count
            )
        return tuner

    def _stage_seconds(self, start: int, end: int, wanted: list[int], budget: float) -> float:
        sections = stages.sections_between(self.network, start, end, set(wanted), math.inf, set())
        outcome = Outcome(sections, 1)
        found = [self.tuner(outcome, section).choose(budget, {}) for section in sections]
        return sum([math.inf if stage is None else stage.seconds for stage in found])

    def _fastest_cuts(
        self,
        optional: list[int],
        crossing: dict[int, list[int]],
        seconds: dict[object, float],
        budget: float,
    ) -> list[int]:
        """A shortest path through the cuts, with every image that crosses one stored, and each
        stage's bands within the budget."""
        cuts = self.network.spec.forced_cuts[:1]
        for first, last in pairwise(self.network.spec.forced_cuts):
            between = [place for place in optional if first < place < last]
            paths: dict[int, tuple[float, list[int]]] = {first: (0.0, [])}
            for end in [*between, last] if between else []:
                for start in paths:
                    if (key := (start, end, budget)) not in seconds:
                        seconds[key] = self._stage_seconds(start, end, crossing[end], budget)
                ways = paths.items()
                paths[end] = min([(t + seconds[at, end, budget], [*p, end]) for at, (t, p) in ways])
            cuts += paths[last][1] if between else [last]
        return cuts

    def _cuts(self, count: int, limit: float) -> Iterator[tuple[list[int], float]]:
        """For a few bounds on the size of a stored image, the largest first: the fewest cuts, the
        fastest (with no limit, and under any that is given) and the most. A schedule that is run
        in pieces keeps no image between stages."""
        network, forced = self.network, self.network.spec.forced_cuts
        if self.request.piece is not None:
            yield forced, 0
            return
        optional, seconds = stages.optional_cuts(network, count), dict[object, float]()
        crossing = stages.crossing_images(network, sorted({*forced, *optional}))
        largest = {
            cut: max([network.steps[index].elements for index in images], default=0)
            for cut, images in crossing.items()
        }
        sizes = sorted(set(largest.values()) - {0}, reverse=True)
        bounds = sizes[:: max(1, ceil_div(len(sizes), _MOST_STORAGE_BOUNDS))]
        if sizes and any([step.method.name == "moments" for step in network.steps]):
            bounds.append(sizes[0] / _PIXELS_PER_MOMENT)
        for bound in (*sorted(bounds, reverse=True), 0):
            allowed = [cut for cut in optional if largest[cut] <= bound]
            yield forced, bound
            if allowed:
                yield self._fastest_cuts(allowed, crossing, seconds, math.inf), bound
                if 0 < limit < math.inf:
                    yield self._fastest_cuts(allowed, crossing, seconds, _rung(limit)), bound
                yield sorted({*forced, *allowed}), bound

    def _offers(self, race: _Race, limit: float) -> Iterator[tuple[list[int], float]]:
        yield from self._cuts(_FEW_CUTS, math.inf)
        if race.in_memory is None or limit < 4 * self.network.most_elements:
            yield from self._cuts(_MANY_CUTS, limit)

    def _least_seconds(self) -> list[float]:
        floors = []
        for index in range(len(self.network.steps)):
            step, pattern = self.network.steps[index], self.network.spec.patterns[index]
            seconds = 0.0 if pattern.is_total else step.method.effort(step, self.prices).seconds
            floors.append(seconds)
        return floors

    def _cheap_sets(self, cuts: list[int], bound: float, floors: list[float]) -> list[set[int]]:
        """What to compute again below the bound: nothing, or what a store's price says."""
        found, prices = [set[int]()], self.prices
        if bound > _LARGE_ELEMENTS:
            offers = [(4 * prices.memory_byte, 2 * prices.memory_byte)]
            if self.request.under.scratch is not None:
                offers.append((prices.scratch_write_byte, prices.scratch_read_byte))
            found += [stages.cheap_images(self.network, cuts, floors, *each) for each in offers]
        return found

    def _budgets(self, limit: float) -> list[float]:
        """For the stored images. A larger limit offers much the same ones, and some larger."""
        if self.request.under.scratch is None or self.request.piece is not None:
            return [math.inf]
        top = _rung(limit)
        return [math.inf, *[top * share for share in _BUDGET_SHARES]]

    def _outlines(self, race: _Race, limit: float) -> Iterator[Outcome]:
        """Outcomes with no stages yet. Those whose arithmetic alone would lose the race are given
        up early, so recomputing does not make a deep search quadratic."""
        network, seen, floors = self.network, set[object](), self._least_seconds()
        for cuts, bound in self._offers(race, limit):
            for cheap in self._cheap_sets(cuts, bound, floors):
                most = race.hopeless_seconds() * self.threads / self.images
                sections = stages.cut(network, cuts, bound, cheap, floors, most)
                key = tuple([section.key for section in sections])
                if sections and key not in seen:
                    seen.add(key)
                    yield from self._placements(sections, limit)

    def _placements(self, sections: list[Section], limit: float) -> Iterator[Outcome]:
        stores = self.request.piece is None and any([each.stored for each in sections])
        for images in sorted({1, min(self.images, self.threads)}) if stores else [self.images]:
            held = math.inf
            for budget in self._budgets(limit):
                if budget == math.inf or budget < held:
                    outcome = self._outline(sections, images, budget)
                    if outcome.scratch_bytes > self.request.under.scratch_room:
                        self.lacked_disk = True
                        if not budget:
                            yield from self._filling_disk(sections, images)
                            break
                        continue
                    held = max(outcome.tops)
                    yield outcome
                    has_fitted = len(outcome.stages) == len(sections)
                    if has_fitted and not outcome.scratch_bytes and 8 * held <= limit:
                        break  # they leave the bands nearly all of the memory

    def _filling_disk(self, sections: list[Section], pass_images: int) -> list[Outcome]:
        """The leanest placement, if any, that uses a disk which cannot take every image."""
        found: list[Outcome] = []
        low, high = 0.0, float(max(self._outline(sections, pass_images, math.inf).tops))
        for _ in range(_BISECTIONS):
            outcome = self._outline(sections, pass_images, (low + high) / 2)
            if outcome.scratch_bytes > self.request.under.scratch_room:
                low = (low + high) / 2
            else:
                high, found = (low + high) / 2, [outcome] if outcome.scratch_bytes else []
        return found

    def _outline(self, sections: list[Section], pass_images: int, budget: float) -> Outcome:
        outcome = Outcome(sections, pass_images)
        for number in range(len(sections)):
            section = sections[number]
            for index in section.stored:
                image = outcome.stored[index] = StoredImage()
                image.first = image.last = number
                image.accesses, image.in_file = 1, False
                image.is_sum = self.network.spec.patterns[index].is_total
                image.hold(self.network.steps[index], pass_images)
            for index in section.reads:
                image = outcome.stored[index]
                image.last, image.accesses = number, image.accesses + 1
        images, count = list(outcome.stored.values()), len(sections)
        if budget < math.inf:
            beyond = beyond_budget(images, count, budget)
            for image in beyond:
                image.in_file = True
            for index, image in outcome.stored.items():
                image.hold(self.network.steps[index], pass_images)
            outcome.scratch_bytes = max(place_images(beyond, count))
            images = [each for each in images if not each.in_file]
        outcome.tops = place_images(images, count)
        return outcome

    def arriving(self, outcome: Outcome, number: int) -> dict[str, int]:
        """The bytes that a stage reads, by the split that wrote them."""
        arriving: dict[str, int] = {}
        section = outcome.sections[number]
        for index in section.reads:
            step, image = self.network.steps[index], outcome.stored[index]
            if not step.is_vector():
                writer = outcome.stages[image.first]
                arriving[writer.split] = arriving.get(writer.split, 0) + image.size_bytes
        return arriving

    def _summed(self, outcome: Outcome) -> Outcome:
        for number in range(len(outcome.stages)):
            stage, top = outcome.stages[number], outcome.tops[number]
            outcome.size_bytes = max(outcome.size_bytes, top + stage.size_bytes)
            outcome.seconds += stage.seconds
        outcome.seconds *= ceil_div(self.images, outcome.pass_images)
        outcome.seconds, outcome.images = outcome.seconds + self.prices.call, self.images
        return outcome

    def tuned(self, outcome: Outcome, limit: float, quickly: bool) -> Outcome | None:
        if max(outcome.tops) > limit:
            return None
        for number in range(len(outcome.sections)):
            section, top = outcome.sections[number], outcome.tops[number]
            tuner, arriving = self.tuner(outcome, section), self.arriving(outcome, number)
            if quickly:
                stage = tuner.choose_quickly(limit - top, arriving)
            else:
                stage = tuner.choose(limit - top, arriving)
            if stage is None:
                return None
            outcome.stages.append(stage)
        return self._summed(outcome)

    def best(self, limit: float) -> Outcome | None:
        race = _Race()
        for outline in self._outlines(race, limit):
            outcome = self.tuned(outline, limit, False)
            if outcome is not None:
                race.enter(outcome)
        return race.winner()

    def plain(self, limit: float) -> Outcome | None:
        """What suits small images: the fewest stages, with nothing computed twice."""
        cuts = self.network.spec.forced_cuts
        sections = stages.cut(self.network, cuts, math.inf, set(), (), math.inf)
        images = 1 if any([each.stored for each in sections]) else self.images
        return self.tuned(self._outline(sections, images, math.inf), limit, True)

    def _cause(self, outcome: Outcome, number: int, band_bytes: int) -> str:
        """What takes most of a stage's least memory."""
        steps = self.network.steps
        if band_bytes > outcome.tops[number]:
            return ""
        living = outcome.stored.items()
        _, index = max([(im.size_bytes, i) for i, im in living if im.first <= number <= im.last])
        readers = [step.name for step in steps if step.lookup == index]
        if readers:
            return f"the whole image that {readers[0]!r} reads"
        return f"the whole image that {steps[index].name!r} makes"

    def smallest(self) -> tuple[int, str]:
        """The least bytes that any schedule takes, and their cause if that is not the bands."""
        smallest, cause = math.inf, ""
        for outline in self._outlines(_Race(), 0):
            most, where = max(outline.tops), (0, 0)
            for number, section in enumerate(outline.sections):
                if most < smallest:
                    band_bytes = self.tuner(outline, section).smallest_bytes()
                    if outline.tops[number] + band_bytes > most:
                        most, where = outline.tops[number] + band_bytes, (number, band_bytes)
            if most < smallest:
                smallest, cause = most, self._cause(outline, *where)
        return int(smallest), cause

    def rivals(self, chosen: Outcome) -> Iterator[Outcome]:
        """Each cutting at its best, and the chosen one with each other tiling of each stage."""
        for outline in self._outlines(_Race(), math.inf):
            tuned = self.tuned(outline, math.inf, False)
            if tuned is not None and tuned.seconds != chosen.seconds:
                yield tuned
        for number, own in enumerate(chosen.stages):
            tuner = self.tuner(chosen, chosen.sections[number])
            for _, _, tiling in tuner.tilings():
                if tiling is not own.tiling:
                    other = Outcome(chosen.sections, chosen.pass_images)
                    other.stored, other.tops = chosen.stored, chosen.tops
                    other.scratch_bytes = chosen.scratch_bytes
                    other.stages += chosen.stages
                    arriving = self.arriving(chosen, number)
                    other.stages[number] = tuner.stage(tiling, own.region, arriving)
                    yield self._summed(other)
