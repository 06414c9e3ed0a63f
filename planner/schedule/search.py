"""Choosing where to cut a network, what to store, and each stage's tiling, within a memory limit.

The cuttings on offer do not depend on the limit, so the smallest limit that works is exact.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from rowband.planner.integers import ceil_div
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.prices import Prices
from rowband.planner.requests import MOST_THREADS, Request
from rowband.planner.schedule import stages
from rowband.planner.schedule.buffers import StoredImage, place_images
from rowband.planner.schedule.pricing import Setting, StageModel
from rowband.planner.schedule.stages import Section
from rowband.planner.schedule.tilings import Tiling
from rowband.planner.schedule.tuning import Stage, Tuner, score

_MOST_STORAGE_BOUNDS = 4

# What carries over to another size: the sections, the images of a pass, and any tilings.
Outline = tuple[list[Section], int, Sequence[Tiling | None]]


class Outcome:
    """A way to run the network. A batch goes through all its stages `pass_images` at a time."""

    def __init__(self, sections: list[Section], pass_images: int) -> None:
        self.sections, self.pass_images = sections, pass_images
        self.stored: dict[int, StoredImage] = {}  # by their step
        self.tops: list[int] = []  # for each stage, where the images that live through it end
        self.stages: list[Stage] = []
        self.seconds, self.size_bytes = 0.0, 0


class Search:
    def __init__(self, network: Network, request: Request) -> None:
        self.network, self.request, under = network, request, request.under
        self.images = max(request.images, 1)
        self.threads = min(under.threads, under.machine.cores, MOST_THREADS)
        self.prices = Prices(under.costs, under.machine)
        ends = *range(network.spec.input_count), *network.spec.outputs
        self._array_bytes = 4 * self.images * sum([network.steps[i].elements for i in ends])
        self._tuners: dict[tuple[object, int], Tuner] = {}

    def _new_tuner(self, section: Section, images: int) -> Tuner:
        steps = stages.stage_steps(self.network, section, not self.request.channels_last)
        setting = Setting(self.prices, images, self.network.weight_bytes, self._array_bytes)
        inputs = self.network.spec.input_count
        return Tuner(StageModel(steps, setting), self.request, self.threads, inputs)

    def tuner(self, section: Section, images: int) -> Tuner:
        tuner = self._tuners.get((section.key, images))
        if tuner is None:
            tuner = self._tuners[section.key, images] = self._new_tuner(section, images)
        return tuner

    def _stage_seconds(self, start: int, end: int, wanted: list[int]) -> float:
        sections = stages.sections_between(self.network, start, end, set(wanted), math.inf)
        found = [self.tuner(section, 1).choose(math.inf, {}) for section in sections]
        return sum([stage.seconds for stage in found if stage is not None])

    def _fastest_cuts(
        self, optional: list[int], crossing: dict[int, list[int]], seconds: dict[object, float]
    ) -> list[int]:
        """A shortest path through the cuts, with every image that crosses one stored."""
        cuts = self.network.spec.forced_cuts[:1]
        for first, last in pairwise(self.network.spec.forced_cuts):
            between = [place for place in optional if first < place < last]
            paths: dict[int, tuple[float, list[int]]] = {first: (0.0, [])}
            for end in [*between, last] if between else []:
                for start in paths:
                    if (start, end) not in seconds:
                        seconds[start, end] = self._stage_seconds(start, end, crossing[end])
                paths[end] = min(
                    [(time + seconds[at, end], [*path, end]) for at, (time, path) in paths.items()]
                )
            cuts += paths[last][1] if between else [last]
        return cuts

    def _cuts(self) -> Iterator[tuple[list[int], float]]:
        """For a few bounds on the size of a stored image, the largest first: the fewest cuts, the
        fastest and the most. A schedule that is run in pieces keeps no image between stages."""
        network, forced = self.network, self.network.spec.forced_cuts
        if self.request.piece is not None:
            yield forced, 0
            return
        optional, seconds = stages.optional_cuts(network), dict[object, float]()
        crossing = stages.crossing_images(network, sorted({*forced, *optional}))
        largest = {
            cut: max([network.steps[index].elements for index in images], default=0)
            for cut, images in crossing.items()
        }
        sizes = sorted(set(largest.values()) - {0}, reverse=True)
        for bound in (*sizes[:: max(1, ceil_div(len(sizes), _MOST_STORAGE_BOUNDS))], 0):
            allowed = [cut for cut in optional if largest[cut] <= bound]
            yield forced, bound
            if allowed:
                yield self._fastest_cuts(allowed, crossing, seconds), bound
                yield sorted({*forced, *allowed}), bound

    def _least_seconds(self) -> list[float]:
        floors = []
        for index in range(len(self.network.steps)):
            step, pattern = self.network.steps[index], self.network.spec.patterns[index]
            seconds = 0.0 if pattern.is_total else step.method.effort(step, self.prices).seconds
            floors.append(seconds * self.images / self.threads)
        return floors

    def _outlines(self, hopeless: list[float]) -> Iterator[Outcome]:
        """Outcomes with no stages yet. Those whose arithmetic alone takes longer than the number
        in `hopeless` are given up early, so recomputing does not make a deep search quadratic."""
        network, seen, floors = self.network, set[object](), self._least_seconds()
        for cuts, bound in self._cuts():
            sections = stages.cut(network, cuts, bound, floors, hopeless[0])
            key = tuple([section.key for section in sections])
            if not sections or key in seen:
                continue
            seen.add(key)
            stores = self.request.piece is None and any([each.stored for each in sections])
            for images in sorted({1, min(self.images, self.threads)}) if stores else [self.images]:
                yield self._outline(sections, images)

    def _outline(self, sections: list[Section], pass_images: int) -> Outcome:
        outcome = Outcome(sections, pass_images)
        for number in range(len(sections)):
            section = sections[number]
            for index in section.stored:
                image = outcome.stored[index] = StoredImage()
                image.first = image.last = number
                image.is_sum = self.network.spec.patterns[index].is_total
                image.hold(self.network.steps[index], pass_images)
            for index in section.reads:
                image = outcome.stored[index]
                image.last = number
        outcome.tops = place_images(list(outcome.stored.values()), len(sections))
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
        outcome.seconds += self.prices.call
        return outcome

    def _tuned(
        self, outcome: Outcome, limit: float, precedents: Sequence[Tiling | None]
    ) -> Outcome | None:
        if max(outcome.tops) > limit:
            return None
        for number in range(len(outcome.sections)):
            section, top = outcome.sections[number], outcome.tops[number]
            if precedents:
                tuner = self._new_tuner(section, outcome.pass_images)
                stage = tuner.follow(
                    precedents[number], limit - top, self.arriving(outcome, number)
                )
            else:
                tuner = self.tuner(section, outcome.pass_images)
                stage = tuner.choose(limit - top, self.arriving(outcome, number))
            if stage is None:
                return None
            outcome.stages.append(stage)
        return self._summed(outcome)

    def best(self, limit: float) -> Outcome | None:
        best, hopeless = None, [math.inf]
        for outline in self._outlines(hopeless):
            outcome = self._tuned(outline, limit, ())
            if outcome is not None and score(outcome.seconds, outcome.size_bytes) < hopeless[0]:
                best, hopeless[0] = outcome, score(outcome.seconds, outcome.size_bytes)
        return best

    def follow(self, outline: Outline, limit: float) -> Outcome | None:
        """With the outline's cuts, and its tilings where those serve."""
        sections, pass_images, tilings = outline
        return self._tuned(self._outline(sections, pass_images), limit, tilings)

    def fewest_sections(self) -> list[Section]:
        """With nothing computed twice."""
        return stages.cut(self.network, self.network.spec.forced_cuts, math.inf, (), math.inf)

    def plain_outline(self, sections: list[Section]) -> Outline:
        """What suits small images: each stage whole, with the threads sharing its steps."""
        images = 1 if any([each.stored for each in sections]) else self.images
        return sections, images, [None] * len(sections)

    def smallest_bytes(self) -> int:
        smallest = math.inf
        for outline in self._outlines([math.inf]):
            most = max(outline.tops)
            for section, top in zip(outline.sections, outline.tops, strict=True):
                if most < smallest:
                    most = max(
                        most, top + self.tuner(section, outline.pass_images).smallest_bytes()
                    )
            smallest = min(smallest, most)
        return int(smallest)

    def rivals(self, chosen: Outcome) -> Iterator[Outcome]:
        """Each cutting at its best, and the chosen one with each other tiling of each stage."""
        for outline in self._outlines([math.inf]):
            tuned = self._tuned(outline, math.inf, ())
            if tuned is not None and tuned.seconds != chosen.seconds:
                yield tuned
        for number, own in enumerate(chosen.stages):
            tuner = self.tuner(chosen.sections[number], chosen.pass_images)
            for _, _, tiling in tuner.tilings():
                if tiling is not own.tiling:
                    other = self._outline(chosen.sections, chosen.pass_images)
                    other.stages += chosen.stages
                    arriving = self.arriving(chosen, number)
                    other.stages[number] = tuner.stage(tiling, own.region, arriving)
                    yield self._summed(other)
