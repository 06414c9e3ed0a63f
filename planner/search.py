"""Choosing where to cut a network, what to store, and each stage's layout, within a memory limit.

The cuttings on offer do not depend on the limit, so the smallest limit that works is exact.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rowband.planner import stages
from rowband.planner.buffers import StoredImage, place_images, stored_image
from rowband.planner.geometry import ceil_div
from rowband.planner.pricing import Setting, StageModel
from rowband.planner.schedule import Schedule
from rowband.planner.stages import Section
from rowband.planner.steps import Network
from rowband.planner.tuning import Choice, Tuner, fix_stage, score

_MOST_STORAGE_BOUNDS = 4


class Cutting(NamedTuple):
    sections: tuple[Section, ...]
    pass_images: int


class Storage(NamedTuple):
    images: dict[int, StoredImage]  # by their step
    tops: list[int]  # for each stage, where the images that live through it end


class Outcome(NamedTuple):
    cutting: Cutting
    choices: list[Choice]
    seconds: float
    size_bytes: int


class Search:
    def __init__(
        self, network: Network, setting: Setting, threads: int, array_layout: str, streamed: bool
    ) -> None:
        """`setting.images` is the whole batch."""
        self.network, self.setting, self.threads = network, setting, threads
        self.array_layout, self.streamed = array_layout, streamed
        self._tuners: dict[tuple[Section, int], Tuner] = {}
        self._storages: dict[Cutting, Storage] = {}
        self.cuttings = list(dict.fromkeys(self._cuttings()))

    def tuner(self, section: Section, images: int) -> Tuner:
        if (section, images) not in self._tuners:
            steps = stages.stage_steps(self.network, section, self.array_layout)
            model = StageModel(steps, self.setting._replace(images=images))
            tuner = Tuner(model, self.threads, self.network.input_count, self.streamed)
            self._tuners[section, images] = tuner
        return self._tuners[section, images]

    def _fastest_cuts(self, forced: Sequence[int], optional: Sequence[int]) -> list[int]:
        """A shortest path through the cuts, with every image that crosses one stored."""
        places = sorted({*forced, *optional})
        crossing = stages.crossing_images(self.network, places)

        def seconds(start: int, end: int) -> float:
            wanted = set(crossing[end])
            sections = stages.sections_between(self.network, start, end, wanted, math.inf)
            choices = (self.tuner(section, 1).choose(math.inf, {}) for section in sections)
            return sum(choice.seconds for choice in choices if choice)

        cuts = [forced[0]]
        for first, last in pairwise(forced):
            between = [place for place in places if first < place < last]
            paths: dict[int, tuple[float, list[int]]] = {first: (0.0, [])}
            for end in (*between, last) if between else ():
                paths[end] = min(
                    (time + seconds(start, end), [*path, end])
                    for start, (time, path) in paths.items()
                )
            cuts += paths[last][1] if between else [last]
        return cuts

    def _cuttings(self) -> Iterator[Cutting]:
        """For a few bounds on the size of a stored image: fewest cuts, fastest cuts and most."""
        network, batch = self.network, self.setting.images
        forced = stages.forced_cuts(network)
        optional = stages.optional_cuts(network, forced)
        largest = {
            cut: max((network.steps[i].shape.elements for i in images), default=0)
            for cut, images in stages.crossing_images(network, [*forced, *optional]).items()
        }
        sizes = sorted(set(largest.values()) - {0}, reverse=True)
        for bound in (0, *sizes[:: max(1, ceil_div(len(sizes), _MOST_STORAGE_BOUNDS))]):
            allowed = [cut for cut in optional if largest[cut] <= bound]
            most = sorted({*forced, *allowed}) if allowed else forced
            for cuts in (forced, self._fastest_cuts(forced, allowed), most):
                sections = stages.cut(network, cuts, bound)
                if not any(section.stored for section in sections):
                    yield Cutting(sections, batch)
                    continue
                for images in (1, min(batch, self.threads)):
                    yield Cutting(sections, images)

    def _reads(self, section: Section) -> set[int]:
        """The stored images that a stage reads."""
        needed = {i for index in section.computed for i in self.network.steps[index].needs}
        return {i for i in needed - set(section.computed) if i >= self.network.input_count}

    def storage(self, cutting: Cutting) -> Storage:
        if cutting not in self._storages:
            lives: dict[int, range] = {}
            for number, section in enumerate(cutting.sections):
                lives |= {index: range(number, number + 1) for index in section.stored}
                lives |= {i: range(lives[i].start, number + 1) for i in self._reads(section)}
            lanes = self.setting.machine.vectors.lanes
            images = [
                stored_image(self.network.steps[i], cutting.pass_images, lanes) for i in lives
            ]
            offsets = place_images([image.size_bytes for image in images], list(lives.values()))
            placed, tops = {}, [0] * len(cutting.sections)
            for index, image, offset in zip(lives, images, offsets, strict=True):
                placed[index] = image._replace(offset=offset)
                for number in lives[index]:
                    tops[number] = max(tops[number], offset + image.size_bytes)
            self._storages[cutting] = Storage(placed, tops)
        return self._storages[cutting]

    def _arriving(self, cutting: Cutting, before: Sequence[Choice]) -> Counter[str]:
        """For the stage after those chosen, the bytes it reads by the split that wrote them."""
        arriving: Counter[str] = Counter()
        reads, images = self._reads(cutting.sections[len(before)]), self.storage(cutting).images
        for section, choice in zip(cutting.sections, before, strict=False):
            for index in reads.intersection(section.stored):
                if not stages.is_vector(self.network, index):
                    arriving[choice.split] += images[index].size_bytes
        return arriving

    def outcome(self, cutting: Cutting, choices: list[Choice]) -> Outcome:
        tops = self.storage(cutting).tops
        size = max(top + choice.size_bytes for top, choice in zip(tops, choices, strict=True))
        passes = ceil_div(self.setting.images, cutting.pass_images)
        seconds = passes * sum(choice.seconds for choice in choices) + self.setting.costs.call
        return Outcome(cutting, choices, seconds, size)

    def _within(self, cutting: Cutting, limit: float) -> Outcome | None:
        choices: list[Choice] = []
        for section, top in zip(cutting.sections, self.storage(cutting).tops, strict=True):
            tuner = self.tuner(section, cutting.pass_images)
            choice = tuner.choose(limit - top, self._arriving(cutting, choices))
            if choice is None:
                return None
            choices.append(choice)
        return self.outcome(cutting, choices)

    def best(self, limit: float) -> Outcome | None:
        outcomes = filter(None, (self._within(cutting, limit) for cutting in self.cuttings))
        return min(outcomes, key=lambda each: score(each.seconds, each.size_bytes), default=None)

    def smallest_bytes(self) -> int:
        return min(
            max(
                top + self.tuner(section, cutting.pass_images).smallest_bytes()
                for section, top in zip(cutting.sections, self.storage(cutting).tops, strict=True)
            )
            for cutting in self.cuttings
        )

    def neighbours(self, outcome: Outcome) -> Iterator[Outcome]:
        """Each cutting at its best, and the outcome with each other layout of each stage."""
        yield from filter(None, (self._within(cutting, math.inf) for cutting in self.cuttings))
        cutting, chosen = outcome.cutting, outcome.choices
        for number, section in enumerate(cutting.sections):
            tuner = self.tuner(section, cutting.pass_images)
            arriving = self._arriving(cutting, chosen[:number])
            for layout in tuner.layouts:
                if layout != chosen[number].layout:
                    other = tuner.choice(layout, chosen[number].region, arriving)
                    yield self.outcome(cutting, [*chosen[:number], other, *chosen[number + 1 :]])

    def schedule(self, outcome: Outcome, limit: float) -> Schedule:
        cutting, storage = outcome.cutting, self.storage(outcome.cutting)
        outputs = [~position for position in range(len(self.network.outputs))]
        arrays = [*range(self.network.input_count), *outputs, *storage.images]
        slots = {image: slot for slot, image in enumerate(arrays)}
        fixed, done = [], set[int]()
        for number, (section, choice) in enumerate(
            zip(cutting.sections, outcome.choices, strict=True)
        ):
            tuner, top = self.tuner(section, cutting.pass_images), storage.tops[number]
            arriving = self._arriving(cutting, outcome.choices[:number])
            stage = fix_stage(tuner.model, choice, top, slots, done)
            fixed.append(stage._replace(alternatives=tuner.alternatives(limit - top, arriving)))
            done.update(section.computed)
        arena = max(stage.offset + stage.size_bytes for stage in fixed)
        return Schedule(
            tuple(fixed),
            tuple(storage.images.values()),
            cutting.pass_images,
            arena,
            outcome.size_bytes - arena,
            outcome.seconds,
        )
