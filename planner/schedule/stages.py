"""Cutting a network into stages. A stage runs band by band, from whole images to whole images."""

from bisect import bisect_right
from collections.abc import Sequence

from rowband.planner.integers import ceil_div
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.steps import Step


class Section:
    """The steps of one stage, by their index in the network. It holds for any size."""

    def __init__(
        self, network: Network, computed: list[int], stored: list[int], outputs: list[int]
    ) -> None:
        self.computed, self.stored = computed, stored  # the latter are kept for later stages
        self.outputs = outputs  # positions among the network's outputs
        self.key = tuple(computed), tuple(stored), tuple(outputs)
        needed = {source for index in computed for source in network.spec.patterns[index].needs}
        inputs = network.spec.input_count
        self.reads = [index for index in needed.difference(computed) if index >= inputs]


def crossing_images(network: Network, cuts: list[int]) -> dict[int, list[int]]:
    """For each of some cuts in order, the images made before it and read after it."""
    crossing: dict[int, list[int]] = {cut: [] for cut in cuts}
    for index in range(network.spec.input_count, len(network.steps)):
        last = network.spec.patterns[index].last_reader
        for cut in cuts[bisect_right(cuts, index) : bisect_right(cuts, last)]:
            crossing[cut].append(index)
    return crossing


def optional_cuts(network: Network, count: int) -> list[int]:
    """Cuts worth pricing: in each even share of the convolutions, the one that stores least."""
    steps, forced = network.steps, set(network.spec.forced_cuts)
    convolutions = [index for index, step in enumerate(steps) if step.method.is_convolution]
    places = [index for index in convolutions[1:] if index not in forced]
    crossing = crossing_images(network, places)
    elements = [(sum([steps[index].elements for index in crossing[cut]]), cut) for cut in places]
    share = max(1, ceil_div(len(places), count))
    return [min(elements[i : i + share])[1] for i in range(0, len(places), share)]


def cheap_images(
    network: Network, cuts: list[int], seconds: list[float], write_byte: float, read_byte: float
) -> set[int]:
    """Those that cross a cut, but take less time to compute again from stored images than to store.

    `seconds` are each step's, for one image.
    """
    steps, cheap = network.steps, set[int]()
    fetching = [4 * step.elements * read_byte for step in steps]
    for index in range(network.spec.input_count, len(steps)):
        step, pattern = steps[index], network.spec.patterns[index]
        again = seconds[index] + sum([fetching[source] for source in set(pattern.needs)])
        storing = fetching[index] + 4 * step.elements * write_byte
        if pattern.last_reader < cuts[bisect_right(cuts, index)]:
            fetching[index] = again
        elif again < storing and not step.is_vector() and not pattern.is_looked_up:
            fetching[index] = again
            cheap.add(index)
    return cheap


def _root(group: dict[int, int], index: int) -> int:
    while group[index] != index:
        group[index] = group[group[index]]
        index = group[index]
    return index


def _components(network: Network, computed: list[int]) -> list[list[int]]:
    """Steps that share no rows need not share bands."""
    group, first_reader = {index: index for index in computed}, dict[int, int]()
    for index in computed:
        step = network.steps[index]
        for source in step.sources:
            peer = source if source in group else first_reader.setdefault(source, index)
            group[_root(group, peer)] = _root(group, index)
    members: dict[int, list[int]] = {}
    for index in computed:
        members.setdefault(_root(group, index), []).append(index)
    return list(members.values())


def sections_between(
    network: Network, start: int, end: int, wanted: set[int], most_elements: float, cheap: set[int]
) -> list[Section]:
    """The stages that make the outputs and the `wanted` images among steps [start, end).

    An earlier image is read whole and added to `wanted`, unless it has more than `most_elements`
    or is `cheap`: then it is computed again, if it need not be looked up.
    """
    spec, stored = network.spec, wanted.intersection(range(start, end))
    outputs = [place for place, index in enumerate(spec.outputs) if start <= index < end]
    computed = stored.union([spec.outputs[place] for place in outputs])
    pending = list(computed)
    while pending:
        pattern = spec.patterns[pending.pop()]
        for source in pattern.needs:
            if source < spec.input_count or source in computed:
                continue
            step = network.steps[source]
            kept = step.elements <= most_elements and source not in cheap
            if source < start and (kept or step.is_vector() or spec.patterns[source].is_looked_up):
                wanted.add(source)
            else:
                computed.add(source)
                pending.append(source)
    return [
        Section(
            network,
            members,
            [index for index in members if index in stored],
            [place for place in outputs if spec.outputs[place] in members],
        )
        for members in _components(network, sorted(computed))
    ]


def cut(
    network: Network,
    cuts: Sequence[int],
    most_elements: float,
    cheap: set[int],
    seconds: Sequence[float],
    most: float,
) -> list[Section]:
    """Given each step's `seconds`, it gives up and returns none once they add up to over `most`."""
    wanted: set[int] = set()
    # An input that is also an output is only copied.
    outputs = enumerate(network.spec.outputs)
    backwards = [Section(network, [], [], [i]) for i, index in outputs if index < cuts[0]][::-1]
    for place in range(len(cuts) - 1, 0, -1):
        start, end = cuts[place - 1], cuts[place]
        sections = sections_between(network, start, end, wanted, most_elements, cheap)
        if seconds:
            most -= sum([seconds[index] for section in sections for index in section.computed])
        if most < 0:
            return []
        backwards += reversed(sections)
    return backwards[::-1]


class _Assembly:
    """A section's steps with their loads, changes of layout and stores, renumbered."""

    def __init__(self, network: Network, planar_arrays: bool) -> None:
        self.network, self.planar_arrays = network, planar_arrays
        self.transfers = network.spec.transfers
        self.steps: list[Step] = []
        self.made: dict[int, int] = {}  # by 2 * the network's index + planar

    def _add(self, index: int, step: Step) -> int:
        step.image = index
        self.made[2 * index + step.method.planar] = len(self.steps)
        self.steps.append(step)
        return len(self.steps) - 1

    def _rows_of(self, index: int, planar: bool) -> int:
        found = self.made.get(2 * index + planar)
        if found is not None:
            return found
        source, found = self.network.steps[index], self.made.get(2 * index + (not planar))
        held = self.planar_arrays if index < self.network.spec.input_count else source.method.planar
        other = None if found is None else self.steps[found]
        if other is None or other.method.is_load:
            step = self.transfers.of(self.transfers.loads, source, held, planar)
            step.is_stored = index >= self.network.spec.input_count
            return self._add(index, step)
        step = self.transfers.of(self.transfers.relayouts, source, held, planar)
        step.sources = [found]  # type: ignore[list-item]
        return self._add(index, step)

    def _store(self, index: int, image: int, planar: bool) -> None:
        source, pattern = self.network.steps[index], self.network.spec.patterns[index]
        name = source.name
        if pattern.is_total:
            index = source.sources[0]
            source = self.network.steps[index]
        step = self.transfers.of(self.transfers.stores, source, source.method.planar, planar)
        step.name, step.image = name, image
        step.sources = [self._rows_of(index, source.method.planar)]
        self.steps.append(step)

    def add_section(self, section: Section) -> None:
        spec = self.network.spec
        for index in section.computed or [spec.outputs[section.outputs[0]]]:
            step, pattern = self.network.steps[index], spec.patterns[index]
            if index >= spec.input_count and not pattern.is_total:
                step = step.copy()
                sources: list[int] = []
                for source in step.sources:
                    planar = step.method.planar if sources else step.method.planar_input
                    sources.append(self._rows_of(source, planar))
                step.sources = sources
                self._add(index, step)
            if index in section.stored:
                self._store(index, index, step.method.planar)
            for place in section.outputs if pattern.is_output else ():
                if spec.outputs[place] == index:
                    self._store(index, ~place, self.planar_arrays)


def stage_steps(
    network: Network, section: Section, planar_arrays: bool, in_file: tuple[int, ...]
) -> list[Step]:
    """A load's input layout and a store's own layout are those of the array. `in_file` are the
    stored images that lie in scratch."""
    assembly = _Assembly(network, planar_arrays)
    assembly.add_section(section)
    for step in assembly.steps if in_file else ():
        moves = step.method.is_load or step.method.is_store
        step.in_file = (step.image if moves else step.lookup) in in_file
    return assembly.steps
