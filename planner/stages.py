"""Cutting a network into stages. A stage runs band by band, from whole images to whole images."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rowband.planner.geometry import ceil_div
from rowband.planner.steps import CONVOLUTIONS, Network, Operand, Step

# The search over cuts is quadratic, so it is offered only this many beside the forced ones.
_MOST_OPTIONAL_CUTS = 5


class Section(NamedTuple):
    """The steps of one stage, by their index in the network."""

    computed: tuple[int, ...]
    stored: tuple[int, ...]  # kept whole for later stages
    outputs: tuple[int, ...]  # positions among the network's outputs


def is_vector(network: Network, index: int) -> bool:
    return network.steps[index].shape.extents == (1, 1)


def _barriers(network: Network, step: Step) -> list[int]:
    """What a step can read only once a stage has finished it."""
    if step.starts_stage:
        return step.needs
    return [i for i in step.needs if i == step.vector or network.steps[i].kernel == "total"]


def forced_cuts(network: Network) -> list[int]:
    """A cut at i puts step i in a new stage. The first and last bound the network."""
    cuts = [network.input_count]
    for index, step in enumerate(network.steps):
        if any(source >= cuts[-1] for source in _barriers(network, step)):
            cuts.append(index)
    return [*cuts, len(network.steps)]


def crossing_images(network: Network, cuts: Sequence[int]) -> dict[int, list[int]]:
    """For each cut, the images made before it and read after it."""
    last_read = {i: index for index, step in enumerate(network.steps) for i in step.needs}
    return {
        cut: [i for i in range(network.input_count, cut) if last_read.get(i, 0) >= cut]
        for cut in cuts
    }


def optional_cuts(network: Network, forced: Sequence[int]) -> list[int]:
    """Cuts worth pricing: in each even share of the convolutions, the one that stores least."""
    convolutions = [i for i, step in enumerate(network.steps) if step.kernel in CONVOLUTIONS]
    places = [i for i in convolutions[1:] if i not in forced]
    crossing = crossing_images(network, places)

    def elements(cut: int) -> int:
        return sum(network.steps[i].shape.elements for i in crossing[cut])

    share = max(1, ceil_div(len(places), _MOST_OPTIONAL_CUTS))
    return [min(places[i : i + share], key=elements) for i in range(0, len(places), share)]


def _components(network: Network, section: Section) -> Iterator[Section]:
    """Steps that share no rows need not share bands."""
    group = {index: index for index in section.computed}

    def root(index: int) -> int:
        while group[index] != index:
            group[index] = group[group[index]]
            index = group[index]
        return index

    first_reader: dict[int, int] = {}
    for index in section.computed:
        for source, _ in network.steps[index].inputs:
            peer = source if source in group else first_reader.setdefault(source, index)
            group[root(peer)] = root(index)
    for leader in dict.fromkeys(map(root, section.computed)):
        members = {index for index in section.computed if root(index) == leader}
        yield Section(
            tuple(sorted(members)),
            tuple(index for index in section.stored if index in members),
            tuple(i for i in section.outputs if network.outputs[i] in members),
        )


def sections_between(
    network: Network, start: int, end: int, wanted: set[int], most_elements: float
) -> list[Section]:
    """The stages that make the outputs and the `wanted` images among steps [start, end).

    An earlier image is read whole and added to `wanted`, unless it has more than `most_elements`:
    then it is computed again.
    """
    stored = tuple(i for i in range(start, end) if i in wanted)
    outputs = tuple(i for i, index in enumerate(network.outputs) if start <= index < end)
    computed = {*stored, *(network.outputs[i] for i in outputs)}
    pending = list(computed)
    while pending:
        for source in network.steps[pending.pop()].needs:
            if source < network.input_count or source in computed:
                continue
            small = network.steps[source].shape.elements <= most_elements
            if source < start and (small or is_vector(network, source)):
                wanted.add(source)
            else:
                computed.add(source)
                pending.append(source)
    return list(_components(network, Section(tuple(sorted(computed)), stored, outputs)))


def cut(network: Network, cuts: Sequence[int], most_elements: float) -> tuple[Section, ...]:
    wanted: set[int] = set()
    # An input that is also an output is only copied.
    sections = [Section((), (), (i,)) for i, index in enumerate(network.outputs) if index < cuts[0]]
    for start, end in reversed(list(pairwise(cuts))):
        sections[:0] = sections_between(network, start, end, wanted, most_elements)
    return tuple(sections)


def stage_steps(network: Network, section: Section, array_layout: str) -> tuple[Step, ...]:
    """A section's steps with their loads, changes of layout and stores, renumbered.

    A store's `image` is the network's step, or for an output the complement (~) of its position.
    The `input_layout` of a load and the `layout` of a store are those of the array.
    """
    steps: list[Step] = []
    made: dict[tuple[int, str], int] = {}

    def add(index: int, step: Step) -> None:
        made[index, step.layout] = len(steps)
        steps.append(step)

    def rows_of(index: int, layout: str) -> int:
        if (index, layout) not in made:
            source = network.steps[index]
            moved = Step("load", source.name, source.shape, layout=layout)
            if (index, source.layout) in made and index in section.computed:
                operand = Operand(made[index, source.layout])
                moved = moved._replace(kernel="relayout", inputs=(operand,))
            held = array_layout if source.kernel == "input" else source.layout
            add(index, moved._replace(input_layout=held, image=index))
        return made[index, layout]

    def store(index: int, image: int, layout: str) -> None:
        source = network.steps[index]
        name = source.name
        if source.kernel == "total":
            index = source.inputs[0].source
            source = network.steps[index]
        step = Step("store", name, source.shape, (Operand(rows_of(index, source.layout)),))
        steps.append(step._replace(layout=layout, input_layout=source.layout, image=image))

    for index in section.computed or [network.outputs[section.outputs[0]]]:
        step = network.steps[index]
        if step.kernel not in ("total", "input"):
            inputs = tuple(
                Operand(rows_of(source, step.layout_of_input(i)), reaches)
                for i, (source, reaches) in enumerate(step.inputs)
            )
            add(index, step._replace(inputs=inputs, image=index))
        if index in section.stored:
            store(index, index, step.layout)
        for position in section.outputs:
            if network.outputs[position] == index:
                store(index, ~position, array_layout)
    return tuple(steps)
